"""Spells ONNX Runtime's 8-bit operators in standard ones, which later passes take to kernels."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from onnx import TensorProto

from ortlite.graph.facts import Unknown, require
from ortlite.graph.ir import Node
from ortlite.kernels.numpy.microsoft import DOMAIN as MICROSOFT
from ortlite.optimizer.emitter import OPSET
from ortlite.optimizer.expand.attention import multi_head_attention
from ortlite.optimizer.expand.spelling import Speller, Spelling, integers


def _standard(op_type: str, emit: Speller, x: str, scale: str, zero: str = "", **axis: int) -> str:
    emit.require_float32(scale)
    return emit.node("", op_type, [x, scale, zero][: 2 + bool(zero)], axis, version=21)


_real = functools.partial(_standard, "DequantizeLinear")


def _codes(emit: Speller, y: str, scale: str, zero: str, like: str) -> str:
    """Without a zero point, the result has the input's type."""
    if (dtype := emit.dtype(like)) is None:
        raise Unknown
    return emit("QuantizeLinear", y, scale, zero or np.zeros((), dtype))


def _single(emit: Speller, parameter: str) -> str:
    """One value for a whole tensor may come as a vector, which must not add to a result's rank."""
    is_vector = parameter and emit.shape(parameter) == (1,)
    return emit("Reshape", parameter, integers()) if is_vector else parameter


def _scaled_product(
    emit: Speller,
    a: str,
    b: str,
    a_scale: str,
    b_scale: str,
    a_zero: str = "",
    b_zero: str = "",
    bias: str = "",
) -> str:
    emit.require_float32(a_scale, b_scale, bias)
    sums = emit("Cast", emit("MatMulInteger", a, b, a_zero, b_zero), to=TensorProto.FLOAT)
    factors = emit("Mul", _single(emit, a_scale), _single(emit, b_scale))
    return emit.biased(emit("Mul", sums, factors), bias)


def _dynamic_product(
    emit: Speller, a: str, b: str, b_scale: str, b_zero: str = "", bias: str = ""
) -> str:
    emit.require_float32(a)
    codes, scale, zero = outputs = [
        emit.graph.fresh_name(f"{emit.stem}/{part}") for part in ("codes", "scale", "zero_point")
    ]
    emit.add(Node("DynamicQuantizeLinear", [a], outputs, version=OPSET, name=codes))
    return _scaled_product(emit, codes, b, scale, b_scale, zero, b_zero, bias)


def _gemm(
    emit: Speller,
    a: str,
    a_scale: str,
    a_zero: str,
    b: str,
    b_scale: str,
    b_zero: str,
    bias: str = "",
    y_scale: str = "",
    y_zero: str = "",
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> str:
    emit.require_float32(a_scale, b_scale)
    require(len(emit.shape(a)) == len(emit.shape(b)) == 2)
    left, right = (emit("Transpose", x) if flip else x for x, flip in ((a, transA), (b, transB)))
    sums = emit.biased(emit("MatMulInteger", left, right, a_zero, b_zero), bias)
    factors = emit("Mul", emit("Mul", a_scale, b_scale), alpha)
    y = emit("Mul", emit("Cast", sums, to=TensorProto.FLOAT), factors)
    return _codes(emit, y, y_scale, y_zero, a) if y_scale else y


def _attention(
    emit: Speller,
    x: str,
    weights: str,
    bias: str,
    x_scale: str,
    weight_scale: str,
    mask: str = "",
    x_zero: str = "",
    weight_zero: str = "",
    past: str = "",
    *,
    do_rotary: int = 0,  # The kernel takes these two only where they have no effect.
    past_present_share_buffer: int = 0,
    **attributes: Any,
) -> str:
    hidden, rest = divmod(emit.fixed_size(weights, -1), 3)
    require(not past and not rest)
    projected = _scaled_product(emit, x, weights, x_scale, weight_scale, x_zero, weight_zero, bias)
    query, key, value = (emit.slice(projected, n * hidden, (n + 1) * hidden) for n in range(3))
    return multi_head_attention(emit, query, key, value, "", mask, **attributes)[0]


def _embed(
    emit: Speller,
    tokens: str,
    segments: str,
    token_table: str,
    position_table: str,
    segment_table: str,
    gain: str,
    shift: str,
    mask: str,
    *parameters: str,
    epsilon: float = 1e-12,
) -> tuple[str, str]:
    require(len(parameters) == 10 and len(emit.shape(tokens)) == 2)

    def real(codes: str, place: int) -> str:
        return _real(emit, codes, *parameters[place::5])

    total = emit.biased(
        real(emit("Gather", token_table, tokens), 0),
        real(emit("Gather", position_table, emit.positions(tokens, 1)), 1),
        segments and segment_table and real(emit("Gather", segment_table, segments), 2),
    )
    if mask:
        present = emit("Cast", emit("Equal", mask, np.ones((), np.int32)), to=TensorProto.INT32)
        lengths = emit("ReduceSum", present, integers(1), keepdims=0)
    else:
        lengths = emit("ConstantOfShape", emit.size(tokens, 0), value=np.zeros(1, np.int32))
    normalized = emit("LayerNormalization", total, real(gain, 3), real(shift, 4), epsilon=epsilon)
    return normalized, lengths


def _lstm(emit: Speller, x: str, w: str, r: str, *others: str, **attributes: Any) -> list[str]:
    """On dequantised weights, which are then folded."""

    def real(codes: str, scale: str, zero: str) -> str:
        shape = integers(emit.fixed_size(codes, 0), 1, -1)
        steps, zero = (emit("Cast", each, to=TensorProto.FLOAT) for each in (codes, zero))
        steps = emit("Sub", steps, emit("Reshape", zero, shape))
        return emit("Transpose", emit("Mul", steps, emit("Reshape", scale, shape)), perm=[0, 2, 1])

    *states, w_scale, w_zero, r_scale, r_zero = others
    emit.require_float32(x, w_scale, r_scale)
    inputs = [x, real(w, w_scale, w_zero), real(r, r_scale, r_zero), *states]
    outputs = [emit.graph.fresh_name(f"{emit.stem}/{part}") for part in "yhc"]
    emit.add(Node("LSTM", inputs, outputs, attributes, version=OPSET, name=outputs[0]))
    return outputs


def _binary(op_type: str, emit: Speller, *inputs: str) -> str:
    a, b, (scale, zero, *_) = inputs[:3], inputs[3:6], (*inputs[6:], "")
    return _codes(emit, emit(op_type, _real(emit, *a), _real(emit, *b)), scale, zero, a[0])


def _unary(
    op_type: str,
    emit: Speller,
    x: str,
    scale: str,
    zero: str,
    y_scale: str,
    y_zero: str = "",
    *,
    channels_last: int = 0,
    opset: int = OPSET,
    **attributes: Any,
) -> str:
    y = _real(emit, x, scale, zero)
    if channels_last:
        require((last := len(emit.shape(x)) - 1) > 1)
        y = emit("Transpose", y, perm=[0, last, *range(1, last)])
    y = emit.node("", op_type, [y], attributes, version=max(opset, 1))
    if channels_last:
        y = emit("Transpose", y, perm=[0, *range(2, last + 1), 1])
    return _codes(emit, y, y_scale, y_zero, x)


def _concat(emit: Speller, scale: str, zero: str, *triples: str, axis: int) -> str:
    require(triples and len(triples) % 3 == 0 and all(triples))
    parts = [_real(emit, *triples[first : first + 3]) for first in range(0, len(triples), 3)]
    return emit("QuantizeLinear", emit("Concat", *parts, axis=axis), scale, zero)


def _where(emit: Speller, condition: str, *others: str) -> str:
    y = emit("Where", condition, _real(emit, *others[:3]), _real(emit, *others[3:6]))
    return emit("QuantizeLinear", y, *others[6:])


_SPELLINGS: dict[str, Spelling] = {
    "DequantizeLinear": _real,
    "DynamicQuantizeLSTM": _lstm,
    "DynamicQuantizeMatMul": _dynamic_product,
    "MatMulIntegerToFloat": _scaled_product,
    "QAttention": _attention,
    "QEmbedLayerNormalization": _embed,
    "QGemm": _gemm,
    "QLinearAdd": functools.partial(_binary, "Add"),
    "QLinearAveragePool": functools.partial(_unary, "AveragePool"),
    "QLinearConcat": _concat,
    "QLinearGlobalAveragePool": functools.partial(_unary, "GlobalAveragePool"),
    "QLinearLeakyRelu": functools.partial(_unary, "LeakyRelu"),
    "QLinearMul": functools.partial(_binary, "Mul"),
    "QLinearSigmoid": functools.partial(_unary, "Sigmoid"),
    "QLinearSoftmax": functools.partial(_unary, "Softmax", axis=-1),
    "QLinearWhere": _where,
    "QuantizeLinear": functools.partial(_standard, "QuantizeLinear"),
}
SPELLINGS = {(MICROSOFT, op_type): spelling for op_type, spelling in _SPELLINGS.items()}
