import json
from pathlib import Path

import numpy as np
import pytest

import ortlite
from ortlite.allocators import get_allocator
from ortlite.codegen.team import Team
from ortlite.lowering.cpu import batch_pieces, region_binding
from tests.support.models import assert_same, make_model, node, parse_model, run_ort
from tests.support.twins import any_shape, check_twin, whole_numbers

RNG = np.random.default_rng(0)
LARGE = 2**40
# Axes of one length, so that cutting the wrong one gives wrong values, and not an error.
CUBE = whole_numbers(RNG, (7, 7, 7))
WEIGHTS = {
    "w": whole_numbers(RNG, (7, 7), 0.4),
    "cube": whole_numbers(RNG, (7, 7, 7)),
    "filter": whole_numbers(RNG, (7, 7, 3)),
    "vector": whole_numbers(RNG, 7),
    "picks": RNG.integers(0, 7, (7, 7, 7)),
    **{f"at{n}": np.array([n]) for n in range(3)},
    "back": np.array([-1]),
    "start": np.array([-LARGE]),
    "end": np.array([LARGE]),
    "three": np.array(3),
    "rows": np.array([49, 7]),
    "columns": np.array([7, 49]),
    "line": np.array([343]),
    "wider": np.array([7, 2, 7, 7]),
    "twice_inside": np.array([1, 2, 1]),
    "twice_outside": np.array([2, 1, 1]),
    "margins": np.array([0, 1, 0, 0, 2, 0]),
    "shift": np.array([1, 0, 0, -1, 0, 0]),
}


@pytest.fixture
def cuts(monkeypatch):
    """Every batch that can be cut goes in pieces of two items. Lists the cuts that were bound."""
    found, bind = [], batch_pieces.Pieces.bind

    def recording_bind(pieces, *arguments):
        binding = bind(pieces, *arguments)
        found.append(pieces._cut)
        return binding

    monkeypatch.setattr(region_binding, "LARGE_BATCH_BYTES", 0)
    monkeypatch.setattr(region_binding, "piece_size", lambda *_: 2)
    monkeypatch.setattr(batch_pieces.Pieces, "bind", recording_bind)
    return found


def between_kernels(body):
    """`body` makes b from a."""
    text = f"g (float[i, j, k] x) => (y) {{ a = Neg(x)\n{body}\ny = Relu(b) }}"
    return parse_model(text, {name: value for name, value in WEIGHTS.items() if name in body})


@pytest.mark.usefixtures("guard_pages")
@pytest.mark.parametrize(
    ("body", "axis"),
    [
        ("b = Add(a, vector)", 0),
        ("b = Add(a, cube)", 0),
        ("b = Softmax<axis=1>(a)", 0),
        ("b = Softmax<axis=0>(a)", 1),
        ("m = ReduceMax(a, at0) b = Sub(a, m)", 1),
        ("b = MatMul(a, w)", 0),
        ("b = MatMul(w, a)", 0),
        ("s = Softmax<axis=0>(a) b = MatMul(s, w)", 1),
        ("s = Softmax<axis=0>(a) b = MatMul(w, s)", 2),
        ("s = Softmax<axis=0>(a) b = MatMul(s, cube)", 1),
        ("s = Softmax<axis=0>(a) p = MatMul(cube, s) b = Add(p, a)", 2),
        ("s = Softmax<axis=0>(a) b = MatMul(s, a)", None),
        ("b = MatMul(a, vector)", None),
        ("m = Gather(a, three) b = Gemm<transA=1>(m, w)", 2),
        ("m = Gather(a, three) b = Gemm<transB=1>(w, m)", 1),
        ("m = Gather(a, three) n = Abs(w) b = Gemm<transB=1>(m, m, n)", None),
        ("s = MatMul(a, a) p = Softmax(s) b = MatMul(p, a)", 0),
        ("s = MatMul(a, w) p = Softmax(s) t = Transpose<perm=[1, 0, 2]>(p) b = Add(t, a)", None),
        ("b = Transpose(a)", 2),
        ("b = Transpose<perm=[1, 2, 0]>(a)", 1),
        ("t = Transpose<perm=[1, 0, 2]>(a) b = Add(a, t)", 2),
        ("b = Reshape(a, rows)", 0),
        ("b = Reshape(a, columns)", 0),
        ("s = Softmax<axis=0>(a) b = Reshape(s, columns)", 1),
        ("s = Softmax<axis=0>(a) b = Reshape(s, rows)", 2),
        ("s = Softmax<axis=0>(a) b = Reshape(s, line)", None),
        ("u = Unsqueeze(a, at1) b = Expand(u, wider)", 0),
        ("s = Shape(x) e = Expand(w, s) b = Concat<axis=1>(e, a)", 0),
        ("s = Shape(x) c = ConstantOfShape<value=float[1]{2}>(s) b = Concat<axis=2>(c, a)", 0),
        ("b = Concat<axis=0>(a, x)", 1),
        ("b = Gather<axis=0>(a, three)", 1),
        ("b = Gather<axis=-2>(a, three)", 0),
        ("b = GatherElements<axis=0>(a, picks)", None),
        ("b = Slice(a, at1, end, at1)", 0),
        ("b = Slice(a, at1, end, at0)", 1),
        ("b = Slice(a, back, start, at0, back)", 1),
        ("u, v = Split<axis=1, num_outputs=2>(a) b = Concat<axis=1>(v, u)", 0),
        ("u, v = Split<axis=0, num_outputs=2>(a) b = Concat<axis=0>(v, u)", 1),
        ("b = Tile(a, twice_inside)", 0),
        ("b = Tile(a, twice_outside)", 1),
        ("b = Pad(a, margins)", 0),
        ("b = Pad(a, shift)", 1),
        ("b = Conv<pads=[1, 1]>(a, filter)", 0),
        ("b = Conv(a, x)", None),
        ("b = ConvTranspose<strides=[2]>(a, filter)", 0),
        ("s = Softmax<axis=0>(a) b = MaxPool<kernel_shape=[2]>(s)", None),
        ("b = GlobalAveragePool(a)", 0),
        ("b = InstanceNormalization(a, vector, vector)", 0),
    ],
)
@pytest.mark.parametrize("threads", [1, 2])
def test_the_batch_is_the_outermost_axis_whose_positions_do_not_mix(cuts, body, axis, threads):
    check_twin(between_kernels(body), {"x": CUBE}, threads=threads, rtol=1e-4, atol=1e-4)
    assert [cut.axes["x"] + 3 for cut in cuts] == [axis] * (axis is not None)


def test_a_parameter_that_names_the_batch_leaves_it_whole(cuts):
    model = parse_model("""g (float[i, j, k] x) => (y) <int64[1] sizes = {7}> {
        a = Softmax<axis=1>(x)
        b = Split(a, sizes)
        y = Softmax(b)
    }""")
    check_twin(model, {"x": CUBE}, rtol=1e-5)
    assert not cuts


def random_graph(rng):
    """Work on cubes, each along a random axis. Some intermediates are outputs too."""
    names, nodes = ["x", "z"], []
    for step in range(rng.integers(2, 7)):
        a, b = names[-1], rng.choice([*names, "cube", "w"])
        axis, result = f"at{rng.integers(3)}", f"v{step}"
        choices = [
            [node("Add", [a, b], result)],
            [node("MatMul", rng.permutation([a, b]).tolist(), result)],
            [node("Transpose", a, result, perm=rng.permutation(3).tolist())],
            [node("Slice", [a, "back", "start", axis, "back"], result)],
            [node("ReduceMax", [a, axis], f"m{step}"), node("Sub", [a, f"m{step}"], result)],
            [
                node("Shape", a, f"s{step}"),
                node("Flatten", a, f"f{step}", axis=int(rng.integers(4))),
                node("Abs", f"f{step}", f"m{step}"),
                node("Reshape", [f"m{step}", f"s{step}"], result),
            ],
        ]
        nodes += choices[rng.integers(len(choices))]
        names.append(result)
    return nodes, [*(name for name in names[2:-1] if rng.random() < 0.2), names[-1]]


@pytest.mark.usefixtures("guard_pages")
def test_random_graphs_give_the_same_results_in_pieces(cuts):
    rng = np.random.default_rng(1)
    feeds = {"x": np.sign(CUBE), "z": np.sign(CUBE).T[::-1]}
    weights = WEIGHTS | {name: np.sign(WEIGHTS[name]) for name in ("w", "cube")}
    for number in range(150):
        nodes, outputs = random_graph(rng)
        model = make_model(nodes, any_shape(feeds), outputs, weights)
        check_twin(model, feeds, threads=1 + number % 3, rtol=1e-5)
    assert 40 < len(cuts) < 140


ENCODER = parse_model(
    """g (int64[n, t] ids, int64[n, t] mask) => (float[n, t, 64] y, float[n, 64] first)
    <int64[1] last = {2}, int64 zero = {0}> {
        embedded = Gather(table, ids)
        wide = MatMul(embedded, up)
        active = Relu(wide)
        narrow = MatMul(active, down)
        kept = Cast<to=1>(mask)
        column = Unsqueeze(kept, last)
        y = Mul(narrow, column)
        first = Gather<axis=1>(y, zero)
    }""",
    {
        "table": whole_numbers(RNG, (50, 64)),
        "up": whole_numbers(RNG, (64, 1024), 0.1),
        "down": whole_numbers(RNG, (1024, 64), 0.1),
    },
)


def tokens(batch):
    rng = np.random.default_rng(batch)
    return {"ids": rng.integers(0, 50, (batch, 33)), "mask": rng.integers(0, 2, (batch, 33))}


def encoder(**options):
    return ortlite.InferenceSession(ENCODER, ortlite.SessionOptions(**options))


@pytest.mark.parametrize("threads", [1, 3])
def test_a_large_batch_needs_no_large_workspace(threads):
    session, arena = encoder(intra_op_num_threads=threads), get_allocator("cpu")
    before, feeds = arena.stats().bytes_in_use, tokens(1001)
    assert_same(session.run(None, feeds), run_ort(ENCODER, feeds))
    assert arena.stats().bytes_in_use - before < 1001 * 33 * 1024 * 4 / 20


def recorded_sizes(monkeypatch):
    sizes = []

    def recording_size(*arguments):
        sizes.append(batch_pieces.piece_size(*arguments))
        return sizes[-1]

    monkeypatch.setattr(region_binding, "piece_size", recording_size)
    return sizes


@pytest.mark.parametrize(
    ("width", "density", "threads", "expected"),
    [
        (4096, 0.1, 1, [64]),  # a whole panel, though fewer rows would outweigh the weights
        (4096, 0.1, 6, [0]),  # too few pieces for each thread
        (4096, 1.0, 1, [128]),  # enough to pay for reading the weights
        (512, 0.1, 1, []),  # a small batch
    ],
)
def test_the_size_of_a_piece(monkeypatch, width, density, threads, expected):
    sizes = recorded_sizes(monkeypatch)
    rng = np.random.default_rng(2)
    up, down = (whole_numbers(rng, shape, density) for shape in [(48, width), (width, 48)])
    text = "g (float[n, 48] x) => (y) { h = MatMul(x, up) y = MatMul(h, down) }"
    model = parse_model(text, {"up": up, "down": down})
    check_twin(model, {"x": whole_numbers(rng, (1000, 48))}, threads=threads)
    assert sizes == expected


SLIDING_WINDOW = parse_model("""g (float[n, 64] x, float[t, 64] past, float[1, 64] new) => (y)
<int64[1] start = {-64}, int64[1] end = {1000000}> {
    latest = Neg(new)
    all = Concat<axis=0>(past, latest)
    window = Slice(all, start, end)
    h = MatMul(x, window)
    y = MatMul(h, window)
}""")


def window_feeds(items, past):
    shapes = {"x": (items, 64), "past": (past, 64), "new": (1, 64)}
    return {name: whole_numbers(RNG, shape) for name, shape in shapes.items()}


@pytest.mark.parametrize(("past", "is_cut"), [(64, True), (20_000, False)])
def test_pieces_do_not_each_make_a_large_copy(monkeypatch, past, is_cut):
    sizes = recorded_sizes(monkeypatch)
    check_twin(SLIDING_WINDOW, window_feeds(20_000, past), threads=1)
    assert [size > 0 for size in sizes] == [is_cut]


@pytest.mark.parametrize(("past", "is_cut"), [(64, True), (70_000, False)])
def test_what_all_items_share_counts_toward_the_limit_of_a_piece(cuts, past, is_cut):
    check_twin(SLIDING_WINDOW, window_feeds(8, past), threads=2)
    assert len(cuts) == is_cut


@pytest.mark.parametrize("item", [0, 100, 200])
def test_an_index_out_of_range_in_any_piece_is_reported(item):
    feeds = tokens(201)
    feeds["ids"][item, 5] = 50
    with pytest.raises(ortlite.Error, match=r"Gather.*50"):
        encoder(intra_op_num_threads=2).run(None, feeds)


def test_a_long_run_stops_between_its_pieces(monkeypatch):
    session, options, calls, run = encoder(), ortlite.RunOptions(), [], Team.run

    def run_and_terminate(team, script, slots, scratch, stages):
        run(team, script, slots, scratch, stages)
        calls.append(len(stages) / script.stage_count)
        options.terminate = True

    monkeypatch.setattr(Team, "run", run_and_terminate)
    with pytest.raises(ortlite.Error, match="terminate"):
        session.run(None, tokens(1001), options)
    assert sum(calls) < 0.5


def test_a_profile_has_one_time_for_each_step_of_a_large_batch(tmp_path):
    session = encoder(enable_profiling=True, profile_file_prefix=str(tmp_path / "trace"))
    (profiled, _), feeds = session.run(None, tokens(201)), tokens(201)
    events = json.loads(Path(session.end_profiling()).read_text())
    steps = [event["name"] for event in events if event["cat"] == "Node"]
    assert steps == [row.name for row in session.explain()]
    assert_same(session.run(None, feeds)[0], profiled)
