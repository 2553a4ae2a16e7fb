import numpy as np
import pytest
from onnx import TensorProto, helper

from ortlite.graph.load import load_model
from tests.support.models import make_model, node, parse_model, sparse_initializer

WEIGHTS = {
    "w": sparse_initializer(np.eye(12, 5, dtype=np.float32)),
    "filters": np.ones((7, 2, 3), np.float32),
    "wide": np.ones((2, 1, 1, 12), np.float32),
    "zero": np.int64([0]),
    "one": np.int64([1]),
    "heads": np.int64([-1, 4]),
    "copies": np.int64([0, 0, 2, -1]),
}


def inferred(body, **options):
    inputs = "float[b, s, 12] x, float[b, s, 12] other, int64[2] fed, int64[n] unsized, bool test"
    model = parse_model(f"g ({inputs}) => (y) {{ {body} }}", WEIGHTS)
    return load_model(model, **options).graph.type_of("y")


@pytest.mark.parametrize(
    ("body", "dtype", "shape"),
    [
        ("y = MatMul(x, w)", "float32", ("b", "s", 5)),
        ("y = Less(x, other)", "bool", ("b", "s", 12)),
        ("y = ArgMax<axis=1, keepdims=0>(x)", "int64", ("b", 12)),
        ("y = Conv(x, filters)", "float32", ("b", 7, None)),
        ("y = LayerNormalization(x, wide)", "float32", ("b", "s", 12)),
        ("y = NonZero(x)", "int64", (3, None)),
        ("y = Reshape(x, copies)", "float32", ("b", "s", 2, 6)),
        ("y = Reshape(x, fed)", "float32", (None, None)),
        ("y = Reshape(x, unsized)", "float32", None),
        ("y = Squeeze(x)", "float32", None),
        (
            "d = Shape<end=2>(x)  t = Concat<axis=0>(d, heads)  y = Reshape(x, t)",
            "float32",
            ("b", "s", 3, 4),
        ),
        # Feeds need not honour the names of dimensions, so nothing cancels across two inputs.
        (
            "d = Shape<end=2>(other)  t = Concat<axis=0>(d, heads)  y = Reshape(x, t)",
            "float32",
            ("b", "s", None, 4),
        ),
        ("y = Transpose<perm=[0, 0, 7]>(x)", "float32", None),
        ("q = SplitToSequence(x)  y = SequenceAt(q, zero)", "float32", None),
        (
            """y = If(test) <then_branch = a () => (r) { r = MatMul(x, w) },
                             else_branch = b () => (r) { r = Neg(x) }>""",
            "float32",
            ("b", "s", None),
        ),
        (
            "y = Loop(one, , x) <body = b (i, c, h) => (c, r) { r = Concat<axis=2>(h, h) }>",
            "float32",
            (None, None, None),
        ),
        (
            "y = Loop(one, , x) <body = b (i, c, h) => (c, r) { r = Unsqueeze(h, zero) }>",
            "float32",
            None,
        ),
    ],
)
def test_type_and_shape(body, dtype, shape):
    assert (inferred(body).dtype, inferred(body).shape) == (np.dtype(dtype), shape)


def test_named_dimensions_can_be_fixed():
    assert inferred("y = Flatten<axis=2>(x)", dimensions={"b": 2, "s": 5}).shape == (10, 12)


def test_declared_shapes_of_results_are_not_trusted():
    nodes = [node("Neg", "x", "a"), node("Abs", "a")]
    model = make_model(nodes, {"x": (np.float32, ["n", -1])}, {"y": (np.float32, [1, 128])})
    model.graph.value_info.append(helper.make_tensor_value_info("a", TensorProto.DOUBLE, [1, 128]))
    graph = load_model(model).graph
    assert graph.types["a"] == graph.types["y"] == graph.types["x"]
    assert graph.types["x"].shape == ("n", None)
    assert graph.output_types[0].shape == (1, 128)


def test_inference_goes_on_past_a_node_of_another_domain():
    nodes = [node("Mystery", "x", "a", domain="other"), node("Add", "a x")]
    graph = load_model(make_model(nodes, {"x": (np.float16, [2])})).graph
    assert graph.types["a"].dtype is None
    assert (graph.types["y"].dtype, graph.types["y"].shape) == (np.float16, None)


def test_every_value_of_a_real_export_has_a_type_and_rank(minilm):
    graph = load_model(minilm(0.9, sparse=True)).graph
    types = [graph.types[name] for name in graph.producers()]
    assert all(each.dtype is not None and each.shape is not None for each in types)
    assert graph.types[graph.outputs[0]].shape[-1] == 384
