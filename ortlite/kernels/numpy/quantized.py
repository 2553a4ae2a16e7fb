"""Linear quantisation, and products of quantised operands, with exact integer sums.

A sparse operand stays sparse where its zero point is 0: an absent entry is the integer 0.
"""

from typing import Any

import ml_dtypes
import numpy as np

from ortlite.framework.arrays import Array, Shape
from ortlite.framework.element_types import dtype_of
from ortlite.framework.rounding import divide_up
from ortlite.graph.extensions import INTERNAL
from ortlite.kernels.numpy.casts import convert
from ortlite.kernels.numpy.common import normalize_axis, spread
from ortlite.kernels.numpy.convolution import conv
from ortlite.kernels.onnx_convolution import Ints, check_bias
from ortlite.kernels.registry import dense_or_sparse, kernel
from ortlite.kernels.sparse.entries import Operand, combine, dense, map_entries
from ortlite.kernels.sparse.products import matmul

_FLOAT32, _FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)


@kernel("QuantizeLinear", since=10)
def quantize_linear(
    x: Array,
    scale: Array,
    zero_point: Array | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Array:
    if zero_point is None:
        zero_point = np.zeros((), dtype_of(output_dtype) if output_dtype else np.uint8)
    elif output_dtype and dtype_of(output_dtype) != zero_point.dtype:
        raise ValueError(f"output_dtype is {dtype_of(output_dtype)}, unlike the zero point's type")
    working = dtype_of(precision) if precision else _real_type(scale)
    scale = _granular(scale, x.shape, axis, block_size)
    steps = convert(x, working) / convert(scale, working)
    return _requantize(steps, _granular(zero_point, x.shape, axis, block_size), bool(saturate))


@dense_or_sparse("DequantizeLinear", since=10)
def dequantize_linear(
    x: Operand,
    scale: Operand,
    zero_point: Operand | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Operand:
    dtype = dtype_of(output_dtype) if output_dtype else _real_type(scale)
    if zero_point is not None:
        zero_point = _granular(dense(zero_point), x.shape, axis, block_size)
    factors = convert(_granular(dense(scale), x.shape, axis, block_size), _FLOAT32)
    steps = centered(x, zero_point, _FLOAT32)
    return combine(lambda values, by: convert(values * by, dtype), steps, factors)


@kernel("DynamicScale", domain=INTERNAL)
def dynamic_scale(x: Array) -> Array:
    """DynamicQuantizeLinear's scale and zero point, as two float32 values."""
    low, high = x.min(initial=0), x.max(initial=0)
    scale = np.float32((high - low) / 255 if high != low else 1)
    return np.array([scale, np.rint((0 - low) / scale).clip(0, 255)], np.float32)


@kernel("DynamicQuantizeLinear", since=11)
def dynamic_quantize_linear(x: Array) -> tuple[Array, Array, Array]:
    scale, steps = map(np.asarray, dynamic_scale(x))
    zero_point = _requantize(steps, np.zeros((), np.uint8))
    return _requantize(x / scale, zero_point), scale, zero_point


@dense_or_sparse("MatMulInteger", since=10)
def matmul_integer(
    a: Operand, b: Operand, a_zero_point: Operand | None = None, b_zero_point: Operand | None = None
) -> Array:
    return _to_int32(_matmul_sums(a, a_zero_point, b, b_zero_point))


@dense_or_sparse("QLinearMatMul", since=10)
def qlinear_matmul(
    a: Operand,
    a_scale: Operand,
    a_zero_point: Operand,
    b: Operand,
    b_scale: Operand,
    b_zero_point: Operand,
    y_scale: Operand,
    y_zero_point: Operand,
) -> Array:
    sums = _matmul_sums(a, a_zero_point, b, b_zero_point)
    factors = rescaling(per_row(a_scale), per_column(b_scale), per_row(y_scale))
    return _requantize(sums.astype(np.float32) * factors, per_row(y_zero_point))


@dense_or_sparse("ConvInteger", since=10)
def conv_integer(
    x: Operand,
    w: Operand,
    x_zero_point: Operand | None = None,
    w_zero_point: Operand | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Array:
    if x_zero_point is not None:
        x_zero_point = dense(x_zero_point).reshape(())
    if w_zero_point is not None:
        w_zero_point = per_channel(w_zero_point, w.ndim)
    sums = conv(
        dense(centered(x, x_zero_point, _FLOAT64)),
        centered(w, w_zero_point, _FLOAT64),
        auto_pad=auto_pad,
        dilations=dilations,
        group=group,
        kernel_shape=kernel_shape,
        pads=pads,
        strides=strides,
    )
    return _to_int32(sums)


@dense_or_sparse("QLinearConv", since=10)
def qlinear_conv(
    x: Operand,
    x_scale: Operand,
    x_zero_point: Operand,
    w: Operand,
    w_scale: Operand,
    w_zero_point: Operand,
    y_scale: Operand,
    y_zero_point: Operand,
    bias: Operand | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Array:
    sums = conv_integer(
        x,
        w,
        x_zero_point,
        w_zero_point,
        auto_pad=auto_pad,
        dilations=dilations,
        group=group,
        kernel_shape=kernel_shape,
        pads=pads,
        strides=strides,
    )
    if bias is not None:
        check_bias(bias.shape, sums.shape[1])
        sums += per_channel(bias, x.ndim - 1)
    factors = rescaling(
        dense(x_scale).reshape(()), per_channel(w_scale, x.ndim - 1), dense(y_scale).reshape(())
    )
    return _requantize(sums.astype(np.float32) * factors, dense(y_zero_point).reshape(()))


def centered(x: Operand, zero_point: Array | None, dtype: np.dtype[Any]) -> Operand:
    """`x - zero_point` in a floating-point type. This is where pruned weights become zeros."""
    if zero_point is None:
        return map_entries(lambda values: convert(values, dtype), x)
    if np.broadcast_shapes(x.shape, zero_point.shape) != x.shape:
        raise ValueError(f"a zero point of shape {zero_point.shape} does not fit {x.shape}")
    if x.dtype == np.int32:  # wider than float32's integers
        return combine(lambda values, zero: (values - zero).astype(dtype), x, zero_point)
    return combine(
        lambda values, zero: convert(values, dtype) - zero, x, convert(zero_point, dtype)
    )


def integer_range(dtype: np.dtype[Any]) -> tuple[int, int]:
    limits = ml_dtypes.iinfo(dtype)  # type: ignore[no-untyped-call]
    return int(limits.min), int(limits.max)


def rescaling(a_scale: Array, b_scale: Array, y_scale: Array) -> Array:
    """What takes a product's integer sums to steps of the result."""
    return np.asarray(
        convert(a_scale, _FLOAT32) * convert(b_scale, _FLOAT32) / convert(y_scale, _FLOAT32)
    )


def per_row(parameter: Operand) -> Array:
    """A scale or zero point of a product's left side, shaped to broadcast against it."""
    array = per_column(parameter)
    return array[:, None] if array.ndim == 1 else array


def per_column(parameter: Operand) -> Array:
    array = dense(parameter)
    return array.reshape(()) if array.size == 1 else array


def per_channel(parameter: Operand, rank: int) -> Array:
    """A parameter for the first of a tensor's last `rank` axes."""
    return spread(dense(parameter), 0, rank)


def _granular(parameter: Array, shape: Shape, axis: int, block_size: int) -> Array:
    """A per-tensor, per-axis or blocked parameter, shaped to broadcast against the tensor."""
    if parameter.size == 1:
        return parameter.reshape(())
    axis = normalize_axis(axis, len(shape))
    if block_size > 0:
        wanted = (*shape[:axis], divide_up(shape[axis], block_size), *shape[axis + 1 :])
    else:
        wanted = (shape[axis],)
    if parameter.shape != wanted:
        raise ValueError(f"a scale or zero point has shape {parameter.shape}, but needs {wanted}")
    if block_size > 0:
        return parameter.take(np.arange(shape[axis]) // block_size, axis)
    return spread(parameter, axis, len(shape))


def _real_type(scale: Operand) -> np.dtype[Any]:
    return scale.dtype if scale.dtype.itemsize == 2 else _FLOAT32


def _requantize(steps: Array, zero_point: Array, saturate: bool = True) -> Array:
    steps, offset = convert(np.asarray(steps), _FLOAT32), convert(zero_point, _FLOAT32)
    if "float" in zero_point.dtype.name:
        return convert(np.asarray(steps + offset), zero_point.dtype, saturate)
    low, high = integer_range(zero_point.dtype)
    codes = np.fmin(np.fmax(np.rint(steps) + offset, low), high)
    return np.asarray(codes).astype(zero_point.dtype)


def _matmul_sums(a: Operand, a_zero: Operand | None, b: Operand, b_zero: Operand | None) -> Array:
    """In float64, which holds these sums exactly and, unlike integers, has BLAS."""
    left = centered(a, None if a_zero is None else per_row(a_zero), _FLOAT64)
    right = centered(b, None if b_zero is None else per_column(b_zero), _FLOAT64)
    return dense(matmul(left, right))


def _to_int32(sums: Array) -> Array:
    return sums.astype(np.int64).astype(np.int32)  # wraps, as an int32 accumulator would
