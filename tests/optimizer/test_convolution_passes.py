import numpy as np
import pytest

import ortlite
from ortlite.graph.load import load_model
from ortlite.optimizer.expand.batch_normalization import expand_batch_normalization
from ortlite.optimizer.simplify.convolution_scales import fold_convolution_scales
from ortlite.optimizer.simplify.dead_code import remove_dead_code
from ortlite.optimizer.simplify.window_padding import fold_window_padding
from tests.support.models import assert_same, make_model, node, prune, run_ort, sparse_initializer

RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((2, 6, 5, 6), np.float32)
W = prune(RANDOM.standard_normal((6, 3, 2, 1), np.float32), 0.7)
WEIGHTS = {
    "w": W,
    **{name: RANDOM.uniform(0.5, 2, 6).astype(np.float32) for name in "bsomv"},
    "channels": RANDOM.uniform(0.5, 2, (6, 1, 1)).astype(np.float32),
    "one": np.float32(3),
    "zero": np.float32(0),
    "taller": np.ones((1, 1, 1, 1, 1), np.float32),
    "pads": np.array([0, 0, 1, 2, 0, 0, 0, 1]),
    "crops": np.array([0, 0, 1, -1, 0, 0, 0, 1]),
    "batches": np.array([1, 0, 1, 2, 0, 0, 0, 1]),
}


def rewritten(nodes, outputs=("y",), **weights):
    """The graph after the passes, once a session has given ONNX Runtime's results for it."""
    model = make_model(nodes, {"x": X}, outputs, WEIGHTS | weights)
    results = ortlite.InferenceSession(model).run(None, {"x": X})
    assert_same(results, run_ort(model, {"x": X}), rtol=1e-5, atol=1e-5)
    graph = load_model(model).graph
    expand_batch_normalization(graph)
    fold_convolution_scales(graph)
    fold_window_padding(graph)
    remove_dead_code(graph)
    return graph


def op_types(graph):
    return [each.op_type for each in graph.nodes]


def conv(inputs="x w", output="c", **attributes):
    return node("Conv", inputs, output, group=2, **attributes)


@pytest.mark.parametrize("op_type", ["Conv", "ConvTranspose"])
@pytest.mark.parametrize("inputs", ["x w", "x w b"])
@pytest.mark.parametrize("sparse", [False, True])
def test_normalization_and_arithmetic_fold_and_zeros_stay(op_type, inputs, sparse):
    nodes = [
        node(op_type, inputs, "c", group=2),
        node("BatchNormalization", "c s o m v", "n", epsilon=0.1),
        node("Mul", "channels n", "p"),
        node("Sub", "p one", "d"),
        node("Div", "d channels"),
    ]
    graph = rewritten(nodes, w=sparse_initializer(W) if sparse else W)
    assert op_types(graph) == [op_type]
    assert isinstance(graph.constants["w"], ortlite.SparseTensor) == sparse
    assert_same(np.asarray(ortlite.to_dense(graph.constants["w"])) != 0, W != 0)


def test_a_shared_weight_is_left_for_its_other_reader():
    nodes = [conv("x w b"), node("Mul", "c channels", "p"), conv("p w b", "y")]
    assert op_types(rewritten(nodes)) == ["Conv", "Conv"]


@pytest.mark.parametrize(
    ("op_type", "inputs"),
    [("Mul", "c b"), ("Sub", "one c"), ("Div", "one c"), ("Add", "c c"), ("Add", "c taller")],
)
def test_other_arithmetic_stays(op_type, inputs):
    assert op_types(rewritten([conv(), node(op_type, inputs)])) == ["Conv", op_type]


def test_an_infinite_factor_stays_out_of_the_weight():
    graph = rewritten([conv("x w b"), node("Div", "c zero")])
    assert op_types(graph) == ["Conv", "Div"]


def test_normalization_that_cannot_fold_becomes_arithmetic():
    nodes = [conv(), node("BatchNormalization", "c s o m v")]
    assert op_types(rewritten(nodes, outputs=["c", "y"])) == ["Conv", "Mul", "Add"]


def test_normalization_in_training_stays():
    nodes = [node("BatchNormalization", "x s o m v", "y mean variance", training_mode=1)]
    assert op_types(rewritten(nodes)) == ["BatchNormalization"]


@pytest.mark.parametrize(
    ("inputs", "mode", "reader", "folds"),
    [
        ("x pads", "constant", conv("p w", "y", pads=[1, 0, 2, 0]), True),
        ("x pads zero", "constant", conv("p w", "y", auto_pad="VALID"), True),
        ("x pads", "constant", node("AveragePool", "p", kernel_shape=[3, 3]), True),
        ("x pads", "constant", node("AveragePool", "p", kernel_shape=[3, 3], pads=[1] * 4), False),
        ("x pads", "constant", node("MaxPool", "p", kernel_shape=[3, 3]), False),
        ("x pads", "constant", conv("p w", "y", auto_pad="SAME_UPPER"), False),
        ("x pads one", "constant", conv("p w", "y"), False),
        ("x pads", "reflect", conv("p w", "y"), False),
        ("x crops", "constant", conv("p w", "y"), False),
        ("x batches", "constant", conv("p w", "y"), False),
    ],
    ids=lambda value: getattr(value, "op_type", None),
)
def test_padding(inputs, mode, reader, folds):
    graph = rewritten([node("Pad", inputs, "p", mode=mode), reader])
    assert ("Pad" not in op_types(graph)) == folds
