"""The operators that ONNX Runtime's quantiser and optimiser write for 8-bit models.

Sums of products are exact. The others dequantise, compute in float32, and quantise again.
"""

from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np

from ortlite.framework.arrays import Array
from ortlite.kernels.broadcasting import check_broadcast
from ortlite.kernels.numpy.activations import leaky_relu, sigmoid, softmax
from ortlite.kernels.numpy.common import normalize_axis
from ortlite.kernels.numpy.microsoft import DOMAIN, embed_layer_normalization, multi_head_attention
from ortlite.kernels.numpy.pooling import average_pool_1, global_average_pool
from ortlite.kernels.numpy.quantized import (
    dequantize_linear,
    dynamic_quantize_linear,
    matmul_integer,
    per_column,
    quantize_linear,
)
from ortlite.kernels.numpy.recurrent import Direction, lstm
from ortlite.kernels.onnx_convolution import Ints
from ortlite.kernels.registry import kernel
from ortlite.kernels.sparse.entries import dense

_ONE_AXIS_OPSET = 13  # Before it, Softmax takes all axes from its own on.


@kernel("QuantizeLinear", domain=DOMAIN)
def quantize(x: Array, scale: Array, zero_point: Array | None = None, *, axis: int = 1) -> Array:
    return quantize_linear(x, scale, zero_point, axis=axis)


@kernel("DequantizeLinear", domain=DOMAIN)
def dequantize(x: Array, scale: Array, zero_point: Array | None = None, *, axis: int = 1) -> Array:
    return dense(dequantize_linear(x, scale, zero_point, axis=axis))


@kernel("MatMulIntegerToFloat", domain=DOMAIN)
def scaled_product(
    a: Array,
    b: Array,
    a_scale: Array,
    b_scale: Array,
    a_zero: Array | None = None,
    b_zero: Array | None = None,
    bias: Array | None = None,
) -> Array:
    sums = matmul_integer(a, b, a_zero, b_zero).astype(np.float32)
    y = sums * (per_column(a_scale).astype(np.float32) * per_column(b_scale))
    if bias is not None:
        check_broadcast("the bias", bias.shape, y.shape)
        y += bias
    return np.asarray(y, a_scale.dtype)


@kernel("DynamicQuantizeMatMul", domain=DOMAIN)
def dynamic_product(
    a: Array, b: Array, b_scale: Array, b_zero: Array | None = None, bias: Array | None = None
) -> Array:
    codes, scale, zero = dynamic_quantize_linear(a)
    return scaled_product(codes, b, scale, b_scale, zero, b_zero, bias)


@kernel("QGemm", domain=DOMAIN)
def gemm(
    a: Array,
    a_scale: Array,
    a_zero: Array,
    b: Array,
    b_scale: Array,
    b_zero: Array,
    bias: Array | None = None,
    y_scale: Array | None = None,
    y_zero: Array | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Array:
    if a.ndim != 2 or b.ndim != 2:
        raise ValueError("both operands must be matrices")
    sums = matmul_integer(a.T if transA else a, b.T if transB else b, a_zero, b_zero)
    if bias is not None:
        check_broadcast("the bias", bias.shape, sums.shape)
        sums += bias
    y: Array = sums.astype(np.float32) * (a_scale * b_scale * np.float32(alpha))
    return y if y_scale is None else _codes(y, y_scale, y_zero, a)


@kernel("QAttention", domain=DOMAIN)
def attention(
    x: Array,
    weights: Array,
    bias: Array,
    x_scale: Array,
    weight_scale: Array,
    mask: Array | None = None,
    x_zero: Array | None = None,
    weight_zero: Array | None = None,
    past: Array | None = None,
    *,
    num_heads: int,
    scale: float = 0.0,
    mask_filter_value: float = -10000.0,
    unidirectional: int = 0,
    do_rotary: Literal[0] = 0,
    past_present_share_buffer: Literal[0] = 0,
    output_count: int,
) -> tuple[Array, ...]:
    projected = scaled_product(x, weights, x_scale, weight_scale, x_zero, weight_zero, bias)
    query, key, value = np.split(projected, 3, -1)
    y, *present = multi_head_attention(
        *(query, key, value, None, mask, None),
        *(() if past is None else past),
        num_heads=num_heads,
        scale=scale,
        mask_filter_value=mask_filter_value,
        unidirectional=unidirectional,
    )
    return (y, np.stack(present)) if output_count > 1 else (y,)


@kernel("QEmbedLayerNormalization", domain=DOMAIN)
def embed(
    tokens: Array,
    segments: Array | None,
    token_table: Array,
    position_table: Array,
    segment_table: Array | None,
    gain: Array,
    shift: Array,
    mask: Array | None,
    *parameters: Array,
    epsilon: float = 1e-12,
) -> tuple[Array, ...]:
    if len(parameters) != 10:
        raise ValueError("it needs a scale and a zero point for each of its five weights")

    def real(codes: Array, place: int) -> Array:
        return dequantize(codes, *parameters[place::5])

    tables = real(token_table, 0), real(position_table, 1)
    by_segment = None if segment_table is None else real(segment_table, 2)
    return embed_layer_normalization(
        tokens, segments, *tables, by_segment, real(gain, 3), real(shift, 4), mask, epsilon=epsilon
    )[:2]


@kernel("DynamicQuantizeLSTM", domain=DOMAIN)
def dynamic_lstm(
    x: Array,
    w: Array,
    r: Array,
    b: Array | None,
    lengths: Array | None,
    initial_h: Array | None,
    initial_c: Array | None,
    peepholes: Array | None,
    w_scale: Array,
    w_zero: Array,
    r_scale: Array,
    r_zero: Array,
    *,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int | None = None,
    input_forget: int = 0,
) -> tuple[Array, ...]:
    """Unlike in ONNX Runtime, the inputs and states are not rounded to 8 bits."""

    def real(codes: Array, scale: Array, zero: Array) -> Array:
        scale, zero = (each.reshape(len(codes), -1, 1) for each in (scale, zero))
        return np.asarray((codes.swapaxes(1, 2).astype(np.float32) - zero) * scale)

    weights = real(w, w_scale, w_zero), real(r, r_scale, r_zero)
    return lstm(
        *(x, *weights, b, lengths, initial_h, initial_c, peepholes),
        activations=activations,
        activation_alpha=activation_alpha,
        activation_beta=activation_beta,
        clip=clip,
        direction=direction,
        hidden_size=hidden_size,
        input_forget=input_forget,
    )


def _register_binary(op_type: str, function: np.ufunc) -> None:
    @kernel(op_type, domain=DOMAIN)
    def binary(
        a: Array,
        a_scale: Array,
        a_zero: Array | None,
        b: Array,
        b_scale: Array,
        b_zero: Array | None,
        y_scale: Array,
        y_zero: Array | None = None,
    ) -> Array:
        y = function(dequantize(a, a_scale, a_zero), dequantize(b, b_scale, b_zero))
        return _codes(y, y_scale, y_zero, a)


_register_binary("QLinearAdd", np.add)
_register_binary("QLinearMul", np.multiply)


@kernel("QLinearSigmoid", domain=DOMAIN)
def linear_sigmoid(
    x: Array, scale: Array, zero: Array | None, y_scale: Array, y_zero: Array | None = None
) -> Array:
    return _codes(sigmoid(dequantize(x, scale, zero)), y_scale, y_zero, x)


@kernel("QLinearLeakyRelu", domain=DOMAIN)
def linear_leaky_relu(
    x: Array,
    scale: Array,
    zero: Array | None,
    y_scale: Array,
    y_zero: Array | None = None,
    *,
    alpha: float = 0.01,
) -> Array:
    return _codes(leaky_relu(dequantize(x, scale, zero), alpha=alpha), y_scale, y_zero, x)


@kernel("QLinearSoftmax", domain=DOMAIN)
def linear_softmax(
    x: Array,
    scale: Array,
    zero: Array | None,
    y_scale: Array,
    y_zero: Array,
    *,
    opset: int,
    axis: int = -1,
) -> Array:
    real, axis = dequantize(x, scale, zero), normalize_axis(axis, x.ndim)
    if opset < _ONE_AXIS_OPSET and x.size:
        real = real.reshape(*x.shape[:axis], -1)
    return _codes(softmax(real, axis=axis).reshape(x.shape), y_scale, y_zero, x)


@kernel("QLinearGlobalAveragePool", domain=DOMAIN)
def linear_global_average_pool(
    x: Array, scale: Array, zero: Array, y_scale: Array, y_zero: Array, *, channels_last: int = 0
) -> Array:
    y = _by_channel(global_average_pool, dequantize(x, scale, zero), channels_last)
    return _codes(y, y_scale, y_zero, x)


@kernel("QLinearAveragePool", domain=DOMAIN)
def linear_average_pool(
    x: Array,
    scale: Array,
    zero: Array | None,
    y_scale: Array,
    y_zero: Array | None = None,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    channels_last: int = 0,
    count_include_pad: int = 0,
    pads: Ints = None,
    strides: Ints = None,
) -> Array:
    def pool(planes: Array) -> Array:
        return average_pool_1(
            planes,
            kernel_shape=kernel_shape,
            auto_pad=auto_pad,
            ceil_mode=ceil_mode,
            count_include_pad=count_include_pad,
            pads=pads,
            strides=strides,
        )

    return _codes(_by_channel(pool, dequantize(x, scale, zero), channels_last), y_scale, y_zero, x)


@kernel("QLinearConcat", domain=DOMAIN)
def linear_concat(y_scale: Array, y_zero: Array, *triples: Array, axis: int) -> Array:
    if not triples or len(triples) % 3:
        raise ValueError("each tensor to join needs a scale and a zero point")
    parts = [dequantize(*triples[first : first + 3]) for first in range(0, len(triples), 3)]
    return quantize(np.concatenate(parts, axis), y_scale, y_zero)


@kernel("QLinearWhere", domain=DOMAIN)
def linear_where(
    condition: Array,
    a: Array,
    a_scale: Array,
    a_zero: Array,
    b: Array,
    b_scale: Array,
    b_zero: Array,
    y_scale: Array,
    y_zero: Array,
) -> Array:
    y = np.where(condition, dequantize(a, a_scale, a_zero), dequantize(b, b_scale, b_zero))
    return quantize(y, y_scale, y_zero)


def _codes(y: Array, scale: Array, zero: Array | None, like: Array) -> Array:
    """Without a zero point, the result has the input's type."""
    return quantize(np.asarray(y), scale, np.zeros((), like.dtype) if zero is None else zero)


def _by_channel(pool: Callable[[Array], Array], x: Array, channels_last: int) -> Array:
    return np.moveaxis(pool(np.moveaxis(x, -1, 1)), 1, -1) if channels_last else pool(x)
