"""A plan that was bound at some sizes must be right at all others that it accepts."""

import concurrent.futures
import itertools

import numpy as np
import pytest

import ortlite
from ortlite.allocators import set_allocation_limit
from ortlite.lowering.cpu import region_binding
from tests.support.memory import traced_memory
from tests.support.models import assert_same, parse_model, run_ort
from tests.support.twins import check_twin, whole_numbers

RNG = np.random.default_rng(0)
CONSTANTS = {
    "sparse": whole_numbers(RNG, (12, 12), 0.2),
    "dense": whole_numbers(RNG, (12, 12)),
    "table": whole_numbers(RNG, (400, 12)),
    "filters": whole_numbers(RNG, (4, 12, 5), 0.3),
    "stencils": whole_numbers(RNG, (12, 1, 3)),
    "spreads": whole_numbers(RNG, (12, 3, 4), 0.3),
    "images": whole_numbers(RNG, (4, 3, 3, 3), 0.3),
    "channels": whole_numbers(RNG, (3, 1, 3, 3)),
    "doubled": np.array([1, 1, 2], np.float32),
    "heads": np.array([0, 0, 3, 4]),
    "planes": np.array([0, 3, 4, -1]),
    "twice": np.array([1, 2, 1]),
    "nought": np.array(0),
    "unit": np.array(1),
    "far": np.array([2**63 - 1]),
    "early": np.array([-(2**63)]),
    **{name: np.array([n]) for n, name in enumerate(["zero", "one", "two", "three"])},
    **{name: np.array([-n]) for n, name in enumerate(["minus", "back"], 1)},
}
# Each makes y from a, which is (batch, length, 12). So is t, transposed; n and b are vectors.
BODIES = {
    "products": "p = MatMul(a, sparse) q = MatMul(p, dense) y = Add(q, a)",
    "attention": """h = Reshape(a, heads) q = Transpose<perm=[0, 2, 1, 3]>(h)
        k = Transpose<perm=[0, 2, 3, 1]>(h) s = MatMul(q, k) p = Softmax(s) v = MatMul(p, q)
        m = Transpose<perm=[0, 2, 1, 3]>(v) like = Concat<axis=0>(b, n, minus)
        y = Reshape(m, like)""",
    "square": "y = MatMul(a, t)",
    "long sum": "y = MatMul(t, a)",
    "reductions": "m = ReduceMax(a, one) s = Sub(a, m) y = ReduceSum(s, two)",
    "positions": "p = Slice(table, zero, n) y = Add(a, p)",
    "range": """l = Squeeze(n) r = Range(nought, l, unit) f = Cast<to=1>(r) y = Mul(t, f)""",
    "root": """f = Cast<to=1>(n) r = Sqrt(f) c = Ceil(r) i = Cast<to=7>(c)
        y = Slice(a, zero, i, one)""",
    "half": "h = Div(n, two) y = Slice(a, h, far, one)",
    "reversed": "y = Slice(a, minus, early, one, back)",
    "clamped": "e = Mul(three, three) y = Slice(a, zero, e, one)",
    "skew": """pads = Concat<axis=0>(zero, zero, zero, zero, zero, n) p = Pad(a, pads)
        like = Concat<axis=0>(b, minus) f = Reshape(p, like) y = Slice(f, n, far, one)""",
    "joined": "p = MatMul(a, sparse) y = Concat<axis=1>(a, p, a)",
    "split": "c = Concat<axis=1>(a, a, a) p, q = Split<axis=1, num_outputs=2>(c) y = Neg(q)",
    "tiled": "r = Tile(a, twice) y = Abs(r)",
    "expanded": """g = Gather<axis=1>(a, nought) u = Unsqueeze(g, one) like = Shape(a)
        e = Expand(u, like) f = Flatten<axis=2>(e) y = Abs(f)""",
    "picked": """like = Shape(a) i = ConstantOfShape<value=int64[1]{-1}>(like)
        y = GatherElements<axis=1>(a, i)""",
    "convolution": "y = Conv<pads=[6, 6], dilations=[3]>(t, filters)",
    "strided": 'y = Conv<auto_pad="SAME_UPPER", strides=[3]>(t, filters)',
    "depthwise": "y = Conv<pads=[1, 1], group=12>(t, stencils)",
    "transposed": "y = ConvTranspose<strides=[2], pads=[1, 1]>(t, spreads)",
    "average": "y = AveragePool<kernel_shape=[3], strides=[2], pads=[1, 1]>(t)",
    "resize": "y = Resize(t, , doubled)",
    "image": "i = Reshape(t, planes) y = Conv<pads=[1, 1, 1, 1], strides=[2, 2]>(i, images)",
    "strips": "i = Reshape(t, planes) y = Conv<pads=[1, 1, 1, 1], group=3>(i, channels)",
}
# At and around the widths of vectors, panels and blocks, where plans end.
EDGES = [1, 2, 3, 4, 12, *[n + d for n in (16, 48, 64, 96, 192, 256) for d in (-1, 0, 1)]]


def model_of(name):
    body = BODIES[name]
    text = f"""g (float[i, j, 12] x) => (y) {{
        a = Neg(x) t = Transpose<perm=[0, 2, 1]>(a)
        b = Shape<end=1>(x) n = Shape<start=1, end=2>(a)
        {body}
    }}"""
    return parse_model(text, {k: v for k, v in CONSTANTS.items() if k in body})


def feeds_of(batch, length):
    return {"x": whole_numbers(np.random.default_rng(length), (batch, length, 12))}


@pytest.fixture
def bindings(monkeypatch):
    """Lists each time that a region is bound in Python."""
    calls, bind = [], region_binding.RegionBinder.bind

    def counted(*arguments, **keywords):
        calls.append(1)
        return bind(*arguments, **keywords)

    monkeypatch.setattr(region_binding.RegionBinder, "bind", counted)
    return calls


@pytest.mark.usefixtures("guard_pages")
@pytest.mark.parametrize("name", BODIES)
def test_sizes_at_the_ends_of_each_range(name):
    rng = np.random.default_rng(len(name))
    shapes = [(2, 29), (2, 35), *[(2, n) for n in rng.permutation(EDGES)]]
    shapes += zip(rng.integers(1, 5, 12), rng.choice(EDGES, 12), strict=True)
    feeds = [feeds_of(*shape) for shape in shapes]
    check_twin(model_of(name), *feeds, threads=1 + len(name) % 2, atol=1e-4)


@pytest.mark.usefixtures("guard_pages", "target")
@pytest.mark.parametrize("name", ["attention", "convolution", "image"])
def test_each_tiling_agrees_with_ort(name):
    session = ortlite.InferenceSession(model := model_of(name))
    for length in (21, 30, 2, 63, 17, 33, 130, 65):
        feeds = feeds_of(1, length)
        assert_same(session.run(None, feeds), run_ort(model, feeds), atol=1e-4)


@pytest.mark.parametrize("name", BODIES)
def test_new_lengths_are_not_bound_again(name, bindings):
    session = ortlite.InferenceSession(model_of(name))
    for length in range(66, 126):
        session.run(None, feeds_of(1, length))
    assert len(bindings) <= 12


@pytest.mark.usefixtures("guard_pages")
def test_a_batch_in_pieces_takes_new_lengths(monkeypatch, bindings):
    monkeypatch.setattr(region_binding, "LARGE_BATCH_BYTES", 0)
    monkeypatch.setattr(region_binding, "piece_size", lambda *_: 2)
    feeds = [feeds_of(7, length) for length in range(66, 90)]
    check_twin(model_of("attention"), *feeds, atol=1e-4)
    assert len(bindings) <= 6


def test_a_size_that_only_the_run_tells_is_a_variable_too(bindings):
    model = parse_model(
        """g (float[n, 12] x, int64[2] wanted) => (y) {
            p = MatMul(x, sparse) r = Reshape(p, wanted) y = Softmax(r)
        }""",
        {"sparse": CONSTANTS["sparse"]},
    )
    feeds = [{"x": feeds_of(1, n)["x"][0], "wanted": np.array([3, 4 * n])} for n in range(17, 47)]
    check_twin(model, *feeds, atol=1e-6)
    assert len(bindings) <= 6


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        ("y = Add(a, z)", "broadcast"),
        ("like = Shape(z) y = Reshape(a, like)", "reshape"),
        ("y = Concat<axis=1>(a, z)", "Concat"),
        ("p = Transpose(a) y = MatMul(p, z)", "MatMul"),
    ],
)
def test_sizes_that_were_equal_in_the_trace_are_checked(body, complaint):
    text = f"g (float[i, 3] x, float[j, 3] z) => (y) {{ a = Neg(x) {body} }}"
    session, ones = ortlite.InferenceSession(parse_model(text)), np.ones((20, 3), np.float32)
    for length in (5, 7, 9):
        session.run(None, {"x": ones[:length], "z": ones[:length]})
    with pytest.raises(ortlite.Error, match=complaint):
        session.run(None, {"x": ones[:6], "z": ones[:8]})


def test_the_allocation_limit_holds_at_a_new_length():
    session = ortlite.InferenceSession(model_of("square"))
    former = set_allocation_limit(1 << 20)
    try:
        for length in (300, 301, 302):
            session.run(None, feeds_of(1, length))
        with pytest.raises(ortlite.Error, match="limited to"):
            session.run(None, feeds_of(1, 513))
    finally:
        set_allocation_limit(former)


def test_memory_is_flat_over_thousands_of_shapes_from_several_threads():
    session = ortlite.InferenceSession(model_of("products"))
    x, weights = feeds_of(1, 4000)["x"][0], (CONSTANTS["sparse"] @ CONSTANTS["dense"])
    expected = -x @ weights - x
    shapes = np.random.default_rng(0).permutation([*itertools.product(range(1, 21), range(1, 201))])

    def run(shape):
        count = shape[0] * shape[1]
        (y,) = session.run(None, {"x": x[:count].reshape(*shape, 12)})
        assert (y.reshape(count, 12) == expected[:count]).all()

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(run, shapes[:2000]))
        with traced_memory() as memory:
            list(pool.map(run, shapes[2000:]))
    assert memory.kept < 2 << 20
