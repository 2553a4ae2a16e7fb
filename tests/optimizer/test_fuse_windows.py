"""Convolutional graphs, in sessions, against the same graphs as written."""

from unittest import mock

import numpy as np
import pytest

import ortlite
from ortlite.kernels.cpu.workspace import Workspaces
from tests.support.convolution import random_case
from tests.support.models import assert_same, make_model, node, sparse_initializer, sparse_proto
from tests.support.twins import any_shape, check_twin, kernels, whole_numbers

RANDOM = np.random.default_rng(0)
SAME = {"pads": [1, 1, 1, 1]}
WEIGHTS = {
    "w": whole_numbers(RANDOM, (6, 6, 3, 3), 0.1),
    "one": whole_numbers(RANDOM, (6, 6, 1, 1), 0.3),
    "each": whole_numbers(RANDOM, (6, 1, 3, 3)),
    "b": whole_numbers(RANDOM, 6),
    "twice": np.array([1, 1, 2, 2], np.float32),
    "stretch": np.array([1, 2, 1, 1], np.float32),
    "spatial": np.array([-1, 2]),
    "pads": np.array([0, 1, -1, 2, 1, 0, 3, 0]),
    "seven": np.float32(7),
}
# Batch and image size change, and one input is NHWC in memory.
FEEDS = [
    {"x": whole_numbers(RANDOM, (1, 6, 9, 17))},
    {"x": whole_numbers(RANDOM, (3, 6, 4, 5))},
    {"x": whole_numbers(RANDOM, (1, 8, 12, 6)).transpose(0, 3, 1, 2)},
]


def check(nodes, outputs=("y",), **options):
    model = make_model(nodes, any_shape(FEEDS[0]), outputs, WEIGHTS)
    return check_twin(model, *FEEDS, **options)


def conv(inputs, output):
    return node("Conv", inputs, output, **({} if " one" in inputs else SAME))


@pytest.mark.parametrize("activation", ["Relu", "LeakyRelu", "HardSwish", "Sigmoid"])
@pytest.mark.parametrize(
    "layer",
    [
        conv("x w b", "c"),
        conv("x one b", "c"),
        node("Conv", "x each b", "c", group=6, **SAME),
        node("ConvTranspose", "x w b", "c", **SAME),
        node("MaxPool", "x", "c", kernel_shape=[3, 3], **SAME),
    ],
    ids=["3x3", "1x1", "depthwise", "transposed", "pool"],
)
@pytest.mark.usefixtures("guard_pages")
def test_bias_residual_and_activation_are_one_kernel(layer, activation):
    rows = check([layer, node("Add", "c x", "s"), node(activation, "s")], rtol=1e-5, atol=1e-6)
    assert [(row.op_type, row.weights) for row in rows] == [(layer.op_type, (*layer.input[1:],))]


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(
    "nodes",
    [
        [conv("r one", "c"), node("Add", "c a", "s")],
        [conv("r w", "c"), node("Add", "c a", "s")],
        [conv("a w", "c"), node("Add", "c a", "s")],
        [conv("a one", "c"), node("Add", "c a", "s")],
        [conv("r w", "c"), node("Add", "c a", "t"), conv("t w", "u"), node("Add", "u a", "s")],
        [node("Conv", "a each", "s", group=6, **SAME)],
        [node("Conv", "a each", "c", group=6, **SAME), node("Sub", "c a", "s")],
        [node("ConvTranspose", "r w", "c", **SAME), node("Add", "c a", "s")],
    ],
    ids=lambda nodes: "; ".join(" ".join([each.op_type, *each.input]) for each in nodes),
)
def test_a_buffer_is_overwritten_only_when_nothing_needs_it(nodes, threads):
    check([conv("x w b", "a"), conv("x one", "r"), *nodes, conv("s one", "y")], threads=threads)


@pytest.mark.parametrize("axis", [0, 1, 3])
@pytest.mark.parametrize("parts", ["a r", "a a x r", "low high r", "high low r", "pair r a"])
@pytest.mark.parametrize("outputs", [["y"], ["joined", "a"]])
def test_concat(parts, axis, outputs):
    nodes = [
        conv("x w b", "a"),
        conv("x one", "r"),
        node("Concat", "r a", "pair", axis=axis),
        node("Split", "pair", "low high", axis=axis, num_outputs=2),
        node("Concat", parts, "joined", axis=axis),
        node("MaxPool", "joined", kernel_shape=[2, 2]),
    ]
    assert all(row.kind != "numpy" for row in check(nodes, outputs))


@pytest.mark.parametrize(
    ("last", "generated"),
    [
        (node("Resize", ["c", "", "twice"]), True),
        (node("Resize", ["c", "", "twice"], mode="linear"), False),
        (node("Resize", ["c", "", "stretch"]), False),
        (node("Pad", "c pads seven"), True),
        (node("Pad", "c pads", mode="edge"), False),
        (node("GlobalAveragePool", "c"), True),
        (node("ReduceMean", "c spatial", keepdims=0), True),
        (node("ReduceMax", "c spatial"), True),
        (node("AveragePool", "c", kernel_shape=[99, 99], strides=[99, 99], ceil_mode=1), True),
        (node("AveragePool", "c", kernel_shape=[3, 2], strides=[2, 2], ceil_mode=1), True),
        (node("MaxPool", "c", "y indices", kernel_shape=[2, 2]), False),
        (node("InstanceNormalization", "c b b", epsilon=0.5), True),
    ],
    ids=lambda value: getattr(value, "op_type", None),
)
@pytest.mark.usefixtures("guard_pages")
def test_what_stays_in_the_region(last, generated):
    rows = check([conv("x w", "c"), last], last.output, rtol=1e-5, atol=1e-5)
    assert all(row.kind != "numpy" for row in rows) == generated


def test_each_layer_is_sparse_only_where_that_is_quicker():
    nodes = [conv("x w", "a"), conv("a full", "c"), node("Conv", "c each", group=6)]
    weights = WEIGHTS | {"full": sparse_initializer(np.ones((6, 6, 3, 3), np.float32))}
    model = make_model(nodes, any_shape(FEEDS[0]), weights=weights)
    rows = check_twin(model, *FEEDS)
    expected = [("sparse", "w"), ("dense", "full"), ("dense", "each")]
    assert [(row.kind, row.weights[0]) for row in rows] == expected
    assert {row.kind for row in check_twin(model, *FEEDS, sparse_kernels="off")} == {"dense"}


@pytest.mark.parametrize("op_type", ["Conv", "ConvTranspose"])
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_a_sparse_initializer_is_never_made_dense(op_type, rank, monkeypatch):
    w = whole_numbers(RANDOM, (5, 5, *[3] * rank), 0.1)
    feeds = {"x": whole_numbers(RANDOM, (2, 5, *[6] * rank))}
    nodes = [node(op_type, "x w", strides=[2] * rank)]
    expected = ortlite.InferenceSession(make_model(nodes, feeds, weights={"w": w})).run(None, feeds)
    monkeypatch.setattr("ortlite.sparse.host.scatter", lambda *_: pytest.fail("it became dense"))
    session = ortlite.InferenceSession(
        make_model(nodes, feeds, weights={"w": sparse_initializer(w)})
    )
    assert_same(session.run(None, feeds), expected)
    (row,) = session.explain()
    assert (row.kind, row.density) == ("sparse", pytest.approx(np.count_nonzero(w) / w.size))


def test_a_weight_far_too_large_to_be_dense():
    size = 100_000
    w = sparse_proto(np.float32([2, 3]), [[0, 1, 0], [size - 1, 0, 2]], (size, size, 3))
    x = np.zeros((1, size, 3), np.float32)
    x[0, :2] = [[1, 2, 3], [4, 5, 6]]
    model = make_model([node("Conv", "x w")], {"x": x}, weights={"w": w})
    (y,) = ortlite.InferenceSession(model).run(None, {"x": x})
    assert (y[0, 0, 0], y[0, -1, 0], np.count_nonzero(y)) == (8, 9, 2)


@pytest.mark.parametrize("op_type", ["Conv", "ConvTranspose"])
def test_an_empty_batch_and_a_bad_input_reach_the_numpy_twin(op_type):
    nodes = [node(op_type, "x w b", "c", name="first"), node("Relu", "c")]
    model = make_model(nodes, any_shape(FEEDS[0]), weights=WEIGHTS)
    empty = {"x": np.zeros((0, 6, 5, 5), np.float32)}
    assert kernels(check_twin(model, empty, FEEDS[0], falls_back=True)) == [op_type]
    with pytest.raises(ortlite.Error, match=r"'first'.* 4 channels"):
        ortlite.InferenceSession(model).run(None, {"x": np.zeros((1, 4, 5, 5), np.float32)})


@pytest.mark.parametrize(
    ("nodes", "buffers"),
    [
        ([conv("x w", "c"), node("Add", "c a", "s")], 1),
        ([conv("x one", "c"), node("Add", "c a", "s")], 1),
        ([node("Conv", "a each", "s", group=6, **SAME)], 1),
        ([conv("x one", "c"), node("Concat", "a c", "s", axis=1)], 2),
        ([conv("a w", "s")], 2),
    ],
    ids=["residual", "residual of 1x1", "depthwise", "concat", "plain"],
)
def test_results_share_memory_with_what_they_replace(nodes, buffers):
    feeds = {"x": whole_numbers(RANDOM, (1, 6, 12, 12))}
    nodes = [conv("x w b", "a"), *nodes, node("MaxPool", "s", kernel_shape=[2, 2])]
    session = ortlite.InferenceSession(make_model(nodes, feeds, weights=WEIGHTS))
    with mock.patch.object(Workspaces, "run", autospec=True, side_effect=Workspaces.run) as spy:
        session.run(None, feeds)
    assert spy.call_args.args[1].workspace_bytes == buffers * feeds["x"].nbytes


@pytest.mark.parametrize("seed", range(16))
@pytest.mark.usefixtures("guard_pages")
def test_a_weight_and_bias_that_are_fed(seed):
    case = random_case(seed, size=12, channels=[1, 20][seed % 2])
    w = np.asfortranarray(case.w) if seed % 3 == 0 else case.w
    feeds = {"x": case.x, "w": w, "b": whole_numbers(RANDOM, len(w))}
    nodes = [node("Conv", "x w b", "c", **case.attributes), node("Relu", "c")]
    rows = check_twin(make_model(nodes, feeds), feeds)
    assert [(row.op_type, row.kind) for row in rows] == [("Conv", "dense")]


def test_a_bias_that_is_too_short_is_not_broadcast():
    model = make_model([conv("x w b", "y")], FEEDS[0], weights=WEIGHTS | {"b": np.float32([1])})
    with pytest.raises(ortlite.Error, match=r"the bias has shape \(1,\)"):
        ortlite.InferenceSession(model).run(None, FEEDS[0])
