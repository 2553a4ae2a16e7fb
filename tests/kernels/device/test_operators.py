"""Each device operator, as a node of a model, against ONNX Runtime."""

import functools

import numpy as np
import onnx
import pytest

import ortlite
from ortlite import backend
from ortlite.kernels.device.formulas import FORMULAS
from ortlite.lowering.device.operations import OPERATORS
from ortlite.plan.expression import FUNCTIONS
from tests.support.backend_cases import FAILING, load_cases, run_case
from tests.support.devices import PROVIDERS, load
from tests.support.models import assert_same, make_model, node, prune, run_ort

BINARY = ["Add", "Div", "Max", "Min", "Mul", "Pow", "PRelu", "Sub"]
UNARY = {name for name, text in FORMULAS.items() if name[0].isupper() and "{1}" not in text}
UNARY = UNARY - {"IsNaN", "Not"} | {"Clip", "Gelu"}
SPECIAL = [0.0, -0.0, 0.5, -0.5, 1.5, 2.5, -2.5, 1.0, -1.0, 30.0, -30.0]


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def check(device, nodes, feeds, weights=(), opset=21):
    """Every node but the copies must run on the device."""
    model = make_model(nodes, feeds, ["y"], weights, opset=opset)
    session = load(model, device)
    assert_same(session.run(None, feeds), run_ort(model, feeds), rtol=2e-5, atol=2e-6)
    assert {row.device for row in session.explain()} == {str(device)}


@pytest.mark.parametrize("op_type", sorted(UNARY - FUNCTIONS.keys()))
def test_unary(device, op_type):
    x = np.concatenate([3 * normal(290), np.float32(SPECIAL)])
    check(device, [node(op_type, "x")], {"x": x}, opset=24)


@pytest.mark.parametrize("part", range(3))
def test_unary_functions_that_fuse(device, part):
    """Each row takes another function, so that there are few programs to compile."""
    op_types = sorted(UNARY & FUNCTIONS.keys())[part::3]
    x = np.concatenate([3 * normal(290), np.float32(SPECIAL)])
    rows = np.arange(len(op_types), dtype=np.float32)[:, None]
    nodes, chosen = [], "x"
    for name in op_types:
        nodes += [node(name, "x", name), node("Equal", f"rows {name}.row", f"{name}.is")]
        result = "y" if name == op_types[-1] else f"{name}.chosen"
        nodes.append(node("Where", [f"{name}.is", name, chosen], result))
        chosen = result
    numbers = {f"{name}.row": np.float32(row) for row, name in enumerate(op_types)}
    check(device, nodes, {"x": x, "rows": rows}, numbers, opset=24)


@pytest.mark.parametrize(
    ("op_type", "attributes", "opset"),
    [
        ("Celu", {"alpha": 2.0}, 21),
        ("Clip", {"min": -0.5}, 10),
        ("Clip", {"min": -0.5, "max": 0.25}, 7),
        ("Elu", {"alpha": 0.3}, 21),
        ("Gelu", {"approximate": "tanh"}, 21),
        ("HardSigmoid", {"alpha": 0.7, "beta": 0.1}, 21),
        ("LeakyRelu", {"alpha": 1.5}, 21),
        ("Selu", {"alpha": 0.7, "gamma": 2.0}, 21),
        ("ThresholdedRelu", {"alpha": 0.5}, 21),
        ("Softmax", {}, 11),
        ("Softmax", {}, 13),
        ("Softmax", {"axis": 1}, 13),
        ("LogSoftmax", {"axis": 0}, 11),
        ("LogSoftmax", {"axis": 0}, 13),
        ("ReduceMean", {"axes": [-1]}, 13),
        ("ReduceMean", {"axes": [2, 0], "keepdims": 0}, 13),
        ("ReduceMean", {}, 18),
        ("ReduceSum", {"axes": [1]}, 11),
        ("ReduceSum", {"noop_with_empty_axes": 1}, 13),
        ("GlobalAveragePool", {}, 21),
    ],
)
def test_attributes_have_their_opsets_meaning(device, op_type, attributes, opset):
    check(device, [node(op_type, "x", **attributes)], {"x": normal(3, 5, 37)}, opset=opset)


@pytest.mark.parametrize("inputs", [["low"], ["", "high"], ["low", "high"], ["high", "low"]])
def test_clip_takes_bounds_as_inputs(device, inputs):
    bounds = {"low": np.float32(-0.5), "high": np.float32(0.25)}
    check(device, [node("Clip", ["x", *inputs])], {"x": normal(50)}, bounds)


@pytest.mark.parametrize(
    "op_type", ["Relu", "Clip", "HardSigmoid", "Sign", "Softplus", "Max", "Min"]
)
def test_nan_goes_through(device, op_type):
    x = np.float32([np.nan, 1])
    inputs = "x z" if op_type in BINARY else "x"
    model = make_model([node(op_type, inputs)], {"x": x}, weights={"z": x[::-1]})
    session = load(model, device)
    assert np.isnan(session.run(None, {"x": x})[0]).tolist() == [True, op_type in BINARY]


@pytest.mark.parametrize("op_type", [*BINARY, "Sum"])
def test_binary(device, op_type):
    check(device, [node(op_type, "a b")], {"a": normal(4, 3, 29), "b": normal(3, 1).round() + 3})


@pytest.mark.parametrize(
    "shapes",
    [
        [(), (5,)],
        [(2, 1, 3), (4, 1)],
        [(0, 3), (1, 3)],
        [(2, 1) * 4, (1, 2) * 4],
        [(2,) * 10, (2,)],
        [(3, 1), (4,), (2, 1, 1)],
    ],
)
def test_broadcasting(device, shapes):
    feeds = {name: normal(*shape) for name, shape in zip("abc", shapes, strict=False)}
    check(device, [node("Sum", list(feeds))], feeds)


def test_softmax_with_large_and_masked_scores(device):
    x = 1000 * normal(9, 70)
    x[:, ::3] = -np.inf
    check(device, [node("Softmax", "x")], {"x": x})


@pytest.mark.parametrize(
    ("axis", "factors"),
    [(-1, [(70,), (70,)]), (-1, [(70,)]), (1, [(5, 70), (5, 70)]), (-1, [(5, 70), (5, 70)])],
)
def test_layer_normalization(device, axis, factors):
    weights = {
        name: normal(*shape) + len(name)
        for name, shape in zip(["w", "bias"], factors, strict=False)
    }
    norm = node("LayerNormalization", ["x", *weights], axis=axis, epsilon=0.01)
    check(device, [norm], {"x": normal(3, 5, 70)}, weights)


@pytest.mark.parametrize(
    "change",
    [
        node("Transpose", "r"),
        node("Transpose", "r", perm=[0, 2, 1, 3]),
        node("Transpose", "r", perm=[0, 2, 3, 1]),
        node("Transpose", "r", perm=[2, 3, 0, 1]),
        node("Reshape", "r shape"),
        node("Flatten", "r", axis=2),
        node("Unsqueeze", "r axes"),
        node("ReduceSum", "r axes"),
    ],
)
def test_layout_changes_stay_on_the_device(device, change):
    weights = {"shape": np.array([0, -1, 7]), "axes": np.array([1])}
    check(device, [node("Relu", "x", "r"), change], {"x": normal(2, 33, 5, 7)}, weights)


@pytest.mark.parametrize(
    ("w_shape", "attributes"),
    [
        ((20, 6, 3, 2), {"auto_pad": "SAME_LOWER", "strides": [2, 1]}),
        ((6, 1, 3, 3), {"group": 6, "pads": [1, 0, 2, 1], "dilations": [2, 1]}),
    ],
)
def test_convolution_with_a_fed_weight(device, w_shape, attributes):
    feeds = {"x": normal(2, 6, 9, 8) / 4, "w": normal(*w_shape), "b": normal(w_shape[0])}
    check(device, [node("Conv", "x w b", **attributes)], feeds)


def test_a_fed_weight_may_change_its_shape(device):
    free = {name: (np.float32, [f"{name}{axis}" for axis in range(4)]) for name in "xw"}
    model = make_model([node("Conv", "x w")], free)
    session = load(model, device)
    for size in 2, 3, 4:
        feeds = {"x": normal(2, size, 9, 8), "w": normal(5, size, size, 2)}
        assert_same(session.run(None, feeds), run_ort(model, feeds), atol=1e-5)


def test_gemm_of_any_rank_with_a_sparse_weight(device):
    x, weight, c = normal(2, 9, 3), prune(normal(9, 7), 0.8), normal(2, 1, 7)
    gemm = node("Gemm", "x w c", transA=1, beta=0.5)
    if onnx.defs.onnx_opset_version() < 29:
        pytest.skip("Gemm takes any rank from opset 29, which this onnx lacks")
    model = make_model([gemm], {"x": x}, weights={"w": weight, "c": c}, opset=29)
    session = load(model, device)
    assert_same(session.run(None, {"x": x}), [x.swapaxes(1, 2) @ weight + c / 2], atol=1e-5)


def test_onnx_node_cases_of_the_device_operators(device, monkeypatch):
    on_device = functools.partial(ortlite.InferenceSession, providers=[PROVIDERS[device.kind]])
    monkeypatch.setattr(backend, "InferenceSession", on_device)
    cases = [case for case in load_cases() if _is_one_device_node(case.model.graph)]
    cases = [case for case in cases if case.name not in FAILING]
    assert len(cases) > 100
    for case in cases:
        run_case(case)


def _is_one_device_node(graph):
    first, *others = graph.node
    is_float = graph.input and graph.input[0].type.tensor_type.elem_type == onnx.TensorProto.FLOAT
    # Each formula is a program to compile, and the tests above have run these.
    return is_float and not others and first.op_type in OPERATORS - {*UNARY, *BINARY, "Gemm"}


def test_subnormal_numbers_are_kept(device):
    x = np.float32([1e-38, 3e-42, -1e-44])
    model = make_model([node("Mul", "x half")], {"x": x}, weights={"half": np.float32(0.5)})
    session = load(model, device)
    assert session.run(None, {"x": x})[0].tolist() == (x / 2).tolist()


def run(device, nodes, x, weights=()):
    model = make_model(nodes, {"x": x}, weights=weights)
    session = load(model, device)
    return session.run(None, {"x": x})[0]


@pytest.mark.parametrize("shape", [(1, 4_000_000), (4_000_000, 2), (3, 2047), (9, 2049)])
def test_long_sums_keep_their_digits(device, shape):
    x, axis = np.full(shape, 0.1, np.float32), np.array([np.argmax(shape)])
    total = run(device, [node("ReduceSum", "x axis")], x, {"axis": axis})
    np.testing.assert_allclose(total, max(shape) * np.float64(x[0, 0]), rtol=1e-6)
    assert (run(device, [node("ReduceMean", "x axis")], x, {"axis": axis}) == x[0, 0]).all()
    shares = run(device, [node("Softmax", "x", axis=int(axis[0]))], x * normal(*shape))
    np.testing.assert_allclose(shares.sum(axis[0], np.float64), 1, rtol=1e-6)


@pytest.mark.parametrize("op_type", ["ReduceSum", "ReduceMean"])
def test_a_sum_with_an_inf_is_inf(device, op_type):
    x = np.ones(5000, np.float32)
    x[7] = np.inf
    assert run(device, [node(op_type, "x")], x).tolist() == [np.inf]


@pytest.mark.parametrize("length", [768, 5001])
@pytest.mark.parametrize(("offset", "spread"), [(100.1, 0), (30000, 1), (-7e6, 2)])
def test_layer_normalization_far_from_zero(device, length, offset, spread):
    x = np.tile(np.float32(offset + spread * (np.arange(length) % 4)), (40, 1))
    centred = x - x.mean(-1, np.float64, keepdims=True)
    expected = centred / np.sqrt(centred.var(-1, keepdims=True) + 1e-5)
    y = run(device, [node("LayerNormalization", "x w")], x, {"w": np.ones(length, np.float32)})
    np.testing.assert_allclose(y, expected, atol=1e-5)


def test_instance_normalization_of_a_large_plane(device):
    x = np.resize(np.float32([30.25, 30]), (1, 1, 2048, 2048))
    nodes = [node("Relu", "x", "r"), node("InstanceNormalization", "r w b")]
    y = run(device, nodes, x, {"w": np.float32([1]), "b": np.float32([0])})
    np.testing.assert_allclose(y, np.sign(x - 30.125), atol=1e-3)


@pytest.mark.parametrize("op_type", ["Erf", "Tanh", "Sigmoid"])
def test_bounded_functions_stay_within_their_bounds(device, op_type):
    x = np.float32([3.9195516, 8.99925, np.inf, *np.linspace(2, 20, 100_000)])
    y = run(device, [node(op_type, "x")], np.concatenate([x, -x]))
    assert 0.999999 < np.abs(y).max() <= 1


@pytest.mark.parametrize(
    ("op", "weights"),
    [
        (node("Gemm", "x w c"), {"w": normal(8, 4), "c": normal(3, 4)}),
        (node("Gemm", "x w c"), {"w": prune(normal(8, 4), 0.9), "c": normal(3, 4)}),
        (node("LayerNormalization", "x w"), {"w": normal(3, 8)}),
        (node("BiasGelu", "x w", domain="com.microsoft"), {"w": normal(3, 8)}),
    ],
)
def test_an_operand_may_not_widen_the_result(device, op, weights):
    model = make_model([op], {"x": (np.float32, ["n", 8])}, weights=weights)
    session = load(model, device)
    with pytest.raises(ortlite.Error, match="does not broadcast"):
        session.run(None, {"x": normal(1, 8)})
