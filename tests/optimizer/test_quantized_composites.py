"""ONNX Runtime's 8-bit operators: spelled out, and on their own kernels, against ONNX Runtime.

Weights have 7 bits, since with more its sums saturate on AVX2.
"""

import logging

import numpy as np
import onnx
import pytest
from onnxruntime.quantization import (
    CalibrationDataReader,
    QuantFormat,
    QuantType,
    quantize_dynamic,
    quantize_static,
)

import ortlite
from tests.support.integers import codes
from tests.support.models import assert_same, make_model, node, run_ort

pytestmark = pytest.mark.usefixtures("guard_pages")

RNG = np.random.default_rng(0)
F32, U8, I8 = np.float32, np.uint8, np.int8


def floats(*shape):
    return RNG.standard_normal(shape, F32)


def scales(*shape):
    return RNG.uniform(0.01, 0.03, shape).astype(F32)


def quantized(*shape, dtype=U8):
    return codes(RNG, shape, dtype), scales(), np.asarray(RNG.integers(70, 120), dtype)


def weight(*shape):
    return RNG.integers(-63, 64, shape).astype(I8)


def results(model, feeds, *, optimized):
    options = ortlite.SessionOptions()
    if not optimized:
        options.graph_optimization_level = ortlite.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = ortlite.InferenceSession(model, options)
    return session.run(None, feeds), session.explain()


def assert_close(actual, expected, tolerance=1e-4):
    """A code may round the other way, but few do."""
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        if ours.dtype.itemsize == 1:
            steps = abs(ours.astype(int) - theirs)
            assert steps.max() <= 1
            assert steps.mean() <= 0.03
        else:
            assert_same(ours, theirs, rtol=tolerance, atol=tolerance)


X, XS, XZ = quantized(2, 5, 24)
OUT, SIGNED_OUT, UNIT = (F32(0.05), U8(110)), (F32(0.05), I8(-9)), (F32(1 / 256), U8(0))
TABLES = [quantized(*shape) for shape in [(30, 8), (9, 8), (2, 8), (8,), (8,)]]
TOKENS, MASK = np.int32([[3, 29, 0], [7, 7, 1]]), np.int32([[1, 1, 0], [1, 1, 1]])
CASES = {  # the operator, its operands, its attributes; the first operand is fed
    "quantize": ("QuantizeLinear", [floats(3, 4), scales(3), I8([0, 5, -7])], {"axis": 0}),
    "dequantize": ("DequantizeLinear", quantized(3, 4), {}),
    "dynamic": ("DynamicQuantizeMatMul", [floats(2, 5, 24), weight(24, 7), scales()], {}),
    "dynamic by column": (
        "DynamicQuantizeMatMul",
        [floats(5, 24), weight(24, 7), scales(7), weight(7), floats(7)],
        {},
    ),
    "to float": (
        "MatMulIntegerToFloat",
        [X, weight(24, 7), scales(1), scales(7), XZ, None, floats(7)],
        {},
    ),
    "gemm": ("QGemm", [X[0], XS, XZ, weight(24, 7), scales(), I8(3)], {}),
    "gemm to codes": (
        "QGemm",
        [X[0].T, XS, XZ, weight(7, 24), scales(7), weight(7), weight(7) * np.int32(99), *OUT],
        {"transA": 1, "transB": 1, "alpha": 0.5},
    ),
    "attention": (
        "QAttention",
        [X, weight(24, 24), floats(24), XS, scales() / 9, np.int32([5, 3]), XZ, I8(0)],
        {"num_heads": 2},
    ),
    "embedding": (
        "QEmbedLayerNormalization",
        [TOKENS, 1 - MASK, *(t[0] for t in TABLES), MASK, *(t[n] for n in (1, 2) for t in TABLES)],
        {},
    ),
    "add": ("QLinearAdd", [X, XS, XZ, *quantized(24), *OUT], {}),
    "add, no last zero point": (
        "QLinearAdd",
        [X.view(I8), XS, I8(4), weight(5, 1), scales(), I8(0), F32(0.05)],
        {},
    ),
    "mul": ("QLinearMul", [*quantized(9, 8, dtype=I8), *quantized(8, dtype=I8), *SIGNED_OUT], {}),
    "sigmoid": ("QLinearSigmoid", [X, XS, XZ, *UNIT], {}),
    "leaky relu": ("QLinearLeakyRelu", [X, XS, XZ, *OUT], {"alpha": 0.2}),
    "softmax": ("QLinearSoftmax", [X, XS, XZ, *UNIT], {"opset": 13, "axis": 1}),
    "old softmax": ("QLinearSoftmax", [X, XS, XZ, *UNIT], {"opset": 11, "axis": 1}),
    "global pool": ("QLinearGlobalAveragePool", [*quantized(2, 9, 3, 5), *OUT], {}),
    "global pool, channels last": (
        "QLinearGlobalAveragePool",
        [*quantized(2, 3, 5, 9), *OUT],
        {"channels_last": 1},
    ),
    "pool": (
        "QLinearAveragePool",
        [*quantized(2, 3, 7, 6), *OUT],
        {"kernel_shape": [3, 2], "pads": [1, 0, 1, 1], "strides": [2, 1]},
    ),
    "concat": ("QLinearConcat", [*OUT, X, XS, XZ, *quantized(2, 3, 24)], {"axis": 1}),
    "where": ("QLinearWhere", [floats(5, 24) > 0, X, XS, XZ, *quantized(2, 5, 24), *OUT], {}),
}


def one_node(op_type, operands, attributes, outputs=("y",)):
    named = {f"x{n}": np.asarray(x) for n, x in enumerate(operands) if x is not None}
    names = [f"x{n}" * (x is not None) for n, x in enumerate(operands)]
    first = next(name for name, value in named.items() if value.ndim)
    feeds = {first: np.ascontiguousarray(named.pop(first))}
    step = node(op_type, names, list(outputs), domain="com.microsoft", **attributes)
    return make_model([step], feeds, list(outputs), named), feeds


@pytest.mark.parametrize("optimized", [True, False], ids=["spelled", "whole"])
@pytest.mark.parametrize("case", CASES)
def test_an_operator(case, optimized):
    op_type = CASES[case][0]
    model, feeds = one_node(*CASES[case], ("y", "lengths") if case == "embedding" else ("y",))
    actual, rows = results(model, feeds, optimized=optimized)
    assert_close(actual, run_ort(model, feeds))
    assert any(row.op_type == op_type for row in rows) != optimized
    if optimized and any(part in op_type for part in ("MatMul", "Gemm", "Attention")):
        assert sum(row.reason.startswith("int8") for row in rows) == 1


@pytest.mark.parametrize("optimized", [True, False], ids=["spelled", "whole"])
def test_an_lstm_is_within_the_rounding_of_its_inputs(optimized):
    operands = [floats(4, 3, 6), weight(2, 6, 20), weight(2, 5, 20), floats(2, 40), *[None] * 4]
    operands += [scales(2, 20), np.zeros((2, 20), I8), scales(2), I8([0, 0])]
    attributes = {"hidden_size": 5, "direction": "bidirectional"}
    model, feeds = one_node("DynamicQuantizeLSTM", operands, attributes, "yhc")
    assert_close(results(model, feeds, optimized=optimized)[0], run_ort(model, feeds), 0.05)


@pytest.mark.parametrize(
    ("op_type", "operands", "attributes", "words"),
    [
        ("QGemm", [X, XS, XZ, weight(24, 7), scales(), I8(0)], {}, "matrices"),
        ("QLinearConcat", [*OUT, X, XS], {"axis": 0}, "a scale and a zero point"),
        (
            "DynamicQuantizeMatMul",
            [floats(5, 24), weight(24, 7), scales(), None, floats(2, 5, 7)],
            {},
            "broadcast",
        ),
    ],
)
def test_operands_that_do_not_fit(op_type, operands, attributes, words):
    with pytest.raises(ortlite.Error, match=words):
        results(*one_node(op_type, operands, attributes), optimized=True)


def small_network():
    steps = [
        node("Conv", "x w b", "first", pads=[1, 1, 1, 1]),
        node("Relu", "first", "positive"),
        node("MaxPool", "positive", "small", kernel_shape=[2, 2], strides=[2, 2]),
        node("Conv", "small v", "second"),
        node("Sigmoid", "second", "gate"),
        node("Mul", "gate second", "gated"),
        node("Add", "gated small", "total"),
        node("Concat", "total small", "both", axis=1),
        node("GlobalAveragePool", "both", "means"),
        node("Flatten", "means", "features"),
        node("Gemm", "features u c", transB=1),
    ]
    weights = {"w": floats(8, 3, 3, 3) / 5, "b": floats(8), "v": floats(8, 8, 1, 1) / 3}
    feeds = {"x": floats(2, 3, 10, 12)}
    model = make_model(steps, feeds, weights=weights | {"u": floats(5, 16), "c": floats(5)})
    model.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("y", 1, [2, 5]))
    return model, feeds


@pytest.mark.parametrize("dtype", [QuantType.QUInt8, QuantType.QInt8], ids=str)
@pytest.mark.parametrize("spelling", ["dynamic", "qdq", "microsoft qdq", "operators"])
def test_what_the_quantiser_writes(spelling, dtype, tmp_path, caplog):
    caplog.set_level(logging.ERROR)
    (source, feeds), path = small_network(), tmp_path / "model.onnx"

    class Samples(CalibrationDataReader):
        samples = iter([feeds])

        def get_next(self):
            return next(self.samples, None)

    if spelling == "dynamic":
        quantize_dynamic(source, path, reduce_range=True, weight_type=dtype)
    else:
        kind = QuantFormat.QOperator if spelling == "operators" else QuantFormat.QDQ
        options = {"extra_options": {"UseQDQContribOps": spelling == "microsoft qdq"}}
        options |= {"per_channel": True, "reduce_range": True, "activation_type": dtype}
        quantize_static(source, path, Samples(), kind, **options)
    (actual,), rows = results(model := onnx.load(path), feeds, optimized=True)
    (expected,) = run_ort(model, feeds)
    np.testing.assert_allclose(actual, expected, atol=1.01 * np.ptp(expected) / 200)
    assert sum(row.reason.startswith("int8") for row in rows) == 3
    assert not [row for row in rows if row.kind == "numpy" and "shape arithmetic" not in row.reason]
