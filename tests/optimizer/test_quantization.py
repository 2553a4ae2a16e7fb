"""Quantised operators, as written and on generated kernels, against ORT and integer NumPy."""

import ml_dtypes
import numpy as np
import pytest

import ortlite
from benchmarks.models import token_feeds
from tests.support.models import assert_same, make_model, node, run_ort, sparse_initializer

RNG = np.random.default_rng(9)
QUANTISED = ("Quantize", "Dequantize", "Integer", "QLinear")


def codes(shape, dtype, zero_point=0, pruned=0.0):
    limits = np.iinfo(dtype)
    values = RNG.integers(limits.min, limits.max + 1, shape)
    return np.where(RNG.random(shape) < pruned, zero_point, values).astype(dtype)


def scales(shape=()):
    return np.asarray(RNG.uniform(0.01, 0.03, shape), np.float32)


def check(model, feeds, expected=None, *, lowered=True, **tolerance):
    """Both ways of running agree with the oracle. Returns the rows of the optimised one."""
    expected = run_ort(model, feeds) if expected is None else expected
    as_written = ortlite.SessionOptions()
    as_written.graph_optimization_level = ortlite.GraphOptimizationLevel.ORT_DISABLE_ALL
    for options in (as_written, None):
        session = ortlite.InferenceSession(model, options)
        assert_same(session.run(None, feeds), expected, **tolerance)
    rows = list(session.explain())
    assert lowered != any(map(is_quantised_on_numpy, rows))
    return rows


def is_quantised_on_numpy(row):
    return row.kind == "numpy" and any(word in row.op_type for word in QUANTISED)


def row_of(rows, weight):
    (row,) = [row for row in rows if weight in row.weights]
    return row


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int16, np.uint16])
@pytest.mark.parametrize("axis", [None, 0, -1])
def test_quantize_and_dequantize(dtype, axis):
    x = (RNG.integers(-600, 600, (5, 3, 21)) / 4).astype(np.float32)  # many exact ties
    x[0, 0, :2] = np.inf, -1e30
    shape = () if axis is None else x.shape[axis]
    weights = {"s": np.asarray(RNG.choice([0.5, 0.3, 1.5], shape), "f"), "z": codes(shape, dtype)}
    steps = [
        node("QuantizeLinear", "x s z", "q", axis=axis),
        node("Transpose", "q", "t"),
        node("Transpose", "t", "u"),
        node("DequantizeLinear", "u s z", axis=axis),
    ]
    check(make_model(steps, {"x": x}, ["q", "y"], weights), {"x": x})


def test_default_zero_point_and_fed_scale():
    feeds = {"x": np.float32([-1, 0.25, 0.75, 300]), "s": np.array(0.5, "f")}
    steps = [node("QuantizeLinear", "x s", "q"), node("DequantizeLinear", "q s")]
    expected = [np.uint8([0, 0, 2, 255]), np.float32([0, 0, 1, 127.5])]
    check(make_model(steps, feeds, ["q", "y"]), feeds, expected)


def test_blocks_and_narrow_types_keep_their_own_kernels():
    x = np.float32([[1, 2, 30, -40, 5], [0, -1, 3, 4, -9]])
    weights = {"s": np.float32([[1, 2, 4], [1, 1, 1]]), "z": np.ones((2, 3), ml_dtypes.int4)}
    steps = [
        node("QuantizeLinear", "x s z", "q", block_size=2),
        node("DequantizeLinear", "q s z", block_size=2),
    ]
    expected = np.float32([[1, 2, 12, -18, 4], [0, -1, 3, 4, -9]])
    check(make_model(steps, {"x": x}, weights=weights), {"x": x}, [expected], lowered=False)


@pytest.mark.parametrize(
    "x",
    [
        RNG.normal(size=(2, 7, 33)),
        RNG.uniform(1, 2, 40),
        -RNG.uniform(1, 2, (3, 3)),
        np.zeros((2, 5)),
        np.array(3.0),
    ],
)
def test_dynamic_quantize(x):
    feeds, outputs = {"x": x.astype(np.float32)}, ["y", "scale", "zero"]
    check(make_model([node("DynamicQuantizeLinear", "x", outputs)], feeds, outputs), feeds)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize("per_column", [False, True])
def test_pruned_matmul_integer_reaches_the_sparse_kernel(dtype, per_column):
    zero = codes(48 if per_column else (), dtype)
    a, w = codes((2, 9, 70), np.uint8), codes((70, 48), dtype, zero, 0.9)
    weights = {"w": w, "az": np.uint8(131), "wz": zero}
    model = make_model([node("MatMulInteger", "a w az wz")], {"a": a}, weights=weights)
    expected = (a.astype(np.int32) - 131) @ (w.astype(np.int32) - zero)
    assert row_of(check(model, {"a": a}, [expected]), "w").kind == "sparse"


@pytest.mark.parametrize(
    ("depth", "lowered"), [(258, True), (259, True), (3000, True), (9000, False)]
)
@pytest.mark.parametrize("on_the_left", [False, True])
def test_sums_beyond_float32_stay_exact(depth, lowered, on_the_left):
    """A weight on the left is multiplied in float32."""
    a, w = codes((5, depth), np.uint8) | 0xF1, np.full((depth, 3), 255, np.uint8)
    a[0], w[0, 1] = 255, 254
    expected = a.astype(np.int32) @ w.astype(np.int32)
    if on_the_left:
        a, w, expected = a.T.copy(), w.T.copy(), expected.T
    model = make_model(
        [node("MatMulInteger", "w a" if on_the_left else "a w")], {"a": a}, weights={"w": w}
    )
    check(model, {"a": a}, [expected], lowered=lowered or not on_the_left)


def test_both_operands_fed():
    feeds = {
        "a": codes((2, 4, 30), np.int8),
        "b": codes((2, 30, 5), np.uint8),
        "bz": codes((), np.uint8),
    }
    model = make_model([node("MatMulInteger", ["a", "b", "", "bz"])], feeds)
    check(model, feeds, [feeds["a"].astype(np.int32) @ (feeds["b"].astype(np.int32) - feeds["bz"])])


def test_zero_point_for_each_row():
    a, w, zero = codes((4, 4), np.uint8), codes((4, 5), np.int8), codes(4, np.uint8)
    model = make_model([node("MatMulInteger", "a w z")], {"a": a}, weights={"w": w, "z": zero})
    check(model, {"a": a}, [(a.astype(np.int32) - zero[:, None]) @ w], lowered=False)


@pytest.mark.parametrize("zero_point", [0, 7])
def test_an_absent_entry_is_the_integer_zero(zero_point):
    a, w = codes((3, 40), np.uint8), codes((40, 16), np.int8, 0, 0.9)
    weights = {"w": sparse_initializer(w), "z": np.int8(zero_point), "s": np.float32(0.5)}
    centered = w.astype(np.int32) - zero_point
    steps = [node("MatMulInteger", ["a", "w", "", "z"]), node("DequantizeLinear", "w s z", "real")]
    expected = [a @ centered, (centered / 2).astype(np.float32)]
    check(make_model(steps, {"a": a}, ["y", "real"], weights), {"a": a}, expected)


@pytest.mark.parametrize("per_column", [False, True])
def test_qlinear_matmul(per_column):
    shape = 24 if per_column else ()
    a, zero = codes((11, 50), np.uint8), codes(shape, np.uint8)
    weights = {"as": scales(), "az": np.uint8(120), "w": codes((50, 24), np.uint8, zero, 0.9)}
    weights |= {"ws": scales(shape), "wz": zero, "ys": np.float32(0.2), "yz": np.uint8(100)}
    model = make_model([node("QLinearMatMul", ["a", *weights])], {"a": a}, weights=weights)
    assert row_of(check(model, {"a": a}), "w").kind == "sparse"


CONVOLUTIONS = [{}, {"pads": [1, 0, 2, 1], "strides": [2, 1]}, {"group": 2, "dilations": [2, 1]}]


@pytest.mark.parametrize("attributes", CONVOLUTIONS)
def test_conv_integer(attributes):
    x = codes((2, 8, 9, 7), np.uint8)
    w = codes((16, 8 // attributes.get("group", 1), 3, 2), np.uint8, 90, 0.9)
    weights = {"w": w, "xz": np.uint8(17), "wz": np.uint8(90)}
    model = make_model([node("ConvInteger", "x w xz wz", **attributes)], {"x": x}, weights=weights)
    assert row_of(check(model, {"x": x}), "w").density < 0.2


@pytest.mark.parametrize("attributes", CONVOLUTIONS)
@pytest.mark.parametrize("bias_size", [0, 5000, 2**25])
def test_qlinear_conv(attributes, bias_size):
    x = codes((2, 8, 9, 7), np.uint8)
    w = codes((16, 8 // attributes.get("group", 1), 3, 2), np.uint8, 128, 0.9)
    weights = {
        "xs": scales(),
        "xz": np.uint8(17),
        "w": w,
        "ws": scales(16),
        "wz": np.full(16, 128, np.uint8),
    }
    weights |= {"ys": np.float32(0.2 + bias_size * 4e-6), "yz": np.uint8(100)}
    if bias_size:
        weights["b"] = RNG.integers(-bias_size, bias_size, 16).astype(np.int32)
    steps = [
        node("QLinearConv", ["x", *weights], "c", **attributes),
        node("MaxPool", "c", kernel_shape=[2, 2]),
    ]
    check(make_model(steps, {"x": x}, ["c", "y"], weights), {"x": x})


def test_pruned_qdq_weight_reaches_the_sparse_kernel():
    x, zero = RNG.normal(size=(9, 64)).astype(np.float32), codes(48, np.int8)
    weights = {"s": scales(), "z": np.uint8(128), "ws": scales(48), "wz": zero}
    weights["w"] = codes((48, 64), np.int8, zero[:, None], 0.9)
    steps = [
        node("QuantizeLinear", "x s z", "q"),
        node("DequantizeLinear", "q s z", "a"),
        node("DequantizeLinear", "w ws wz", "real", axis=0),
        node("Transpose", "real", "t"),
        node("MatMul", "a t"),
    ]
    rows = check(make_model(steps, {"x": x}, weights=weights), {"x": x}, atol=1e-4)
    assert row_of(rows, "w").kind == "sparse"


@pytest.mark.parametrize(
    ("step", "weights", "message"),
    [
        (node("DequantizeLinear", "a s"), {"s": scales(3)}, r"shape \(3,\), but needs \(4,\)"),
        (node("DequantizeLinear", "a s", axis=2), {"s": scales(4)}, "axis 2"),
        (
            node("MatMulInteger", ["a", "w", "", "z"]),
            {"w": codes((4, 5), "u1"), "z": codes(4, "u1")},
            "MatMulInteger",
        ),
        (node("MatMulInteger", "a w"), {"w": codes((5, 4), "u1")}, "MatMul"),
    ],
)
def test_faults_are_named(step, weights, message):
    a = codes((2, 4), np.uint8)
    with pytest.raises(ortlite.Error, match=message):
        ortlite.InferenceSession(make_model([step], {"a": a}, weights=weights)).run(None, {"a": a})


def test_quantised_minilm(download):
    path = download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")
    session = ortlite.InferenceSession(path)
    for feeds in (token_feeds(1, 37, 0), token_feeds(3, 16, 1)):
        ours, theirs = session.run(None, feeds)[0].ravel(), run_ort(path, feeds)[0].ravel()
        assert ours @ theirs / np.linalg.norm(ours) / np.linalg.norm(theirs) >= 0.99
    for row in session.explain():
        assert row.kind != "reference"
        assert not is_quantised_on_numpy(row)


def test_dynamic_quantize_of_nothing():
    feeds, outputs = {"x": np.zeros((0, 3), np.float32)}, ["y", "scale", "zero"]
    model = make_model(
        [node("DynamicQuantizeLinear", "x", outputs)], {"x": ("f", ["n", 3])}, outputs
    )
    check(model, feeds, [np.zeros((0, 3), np.uint8), np.float32(1), np.uint8(0)], lowered=False)
