"""Pooling, one window tap at a time."""

import math
from collections.abc import Sequence

import numpy as np

from ortlite.framework.allocator import check_allocation
from ortlite.framework.arrays import Array, Shape
from ortlite.framework.status import invalid_argument
from ortlite.kernels.numpy.common import sum_type, wide_sum, widen
from ortlite.kernels.onnx_convolution import Ints
from ortlite.kernels.registry import kernel
from ortlite.kernels.windows import (
    UNCOUNTED_OVERHANG_OPSET,
    Axis,
    onnx_axes,
    overlaps,
    pooling_axes,
    window_sizes,
)

_PLANES = (slice(None), slice(None))
_LONGEST_NARROW_SUM = 64  # taps along an axis


@kernel("MaxPool")
def max_pool(
    x: Array,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = None,
    pads: Ints = None,
    storage_order: int = 0,
    strides: Ints = None,
    output_count: int = 1,
) -> Array | tuple[Array, Array]:
    stated = onnx_axes(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad)
    axes = pooling_axes(stated, ceil_mode)
    lowest = np.iinfo(x.dtype).min if x.dtype.kind in "iu" else -np.inf
    y = _pool(np.maximum, x, axes, lowest)
    if output_count == 1:
        return y
    plane = math.prod(x.shape[2:])
    places = np.arange(plane).reshape(x.shape[2:], order="F" if storage_order else "C")
    indices = np.full(y.shape, -1, np.int64)
    for _, outputs, inputs in overlaps(axes):
        found, largest = (array[_PLANES + outputs] for array in (indices, y))
        candidates = x[_PLANES + inputs]
        is_maximum = (candidates == largest) | np.isnan(candidates)
        np.copyto(found, places[inputs], where=is_maximum & (found < 0))
    starts = np.arange(math.prod(x.shape[:2])).reshape(x.shape[:2] + (1,) * len(axes)) * plane
    return y, indices + starts


@kernel("AveragePool", since=UNCOUNTED_OVERHANG_OPSET)
def average_pool(
    x: Array,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Array:
    stated = onnx_axes(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad)
    return _average(x, stated, pooling_axes(stated, ceil_mode), count_include_pad)


@kernel("AveragePool")
def average_pool_1(
    x: Array,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    pads: Ints = None,
    strides: Ints = None,
) -> Array:
    stated = onnx_axes(x.shape[2:], kernel_shape, strides, None, pads, auto_pad)
    axes = pooling_axes(stated, ceil_mode)
    return _average(x, stated if ceil_mode else axes, axes, count_include_pad)


def _average(x: Array, stated: Sequence[Axis], axes: Sequence[Axis], count_padding: int) -> Array:
    total = _pool(np.add, widen(x), axes, 0)
    total /= window_sizes(stated, axes, count_padding).astype(total.dtype)
    return total.astype(x.dtype, copy=False)


@kernel("LpPool", since=2)
def lp_pool(
    x: Array,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = None,
    p: int = 2,
    pads: Ints = None,
    strides: Ints = None,
) -> Array:
    stated = onnx_axes(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad)
    total = _pool(np.add, _powers(x, p), pooling_axes(stated, ceil_mode), 0)
    return np.asarray(total ** (1 / p), x.dtype)


@kernel("GlobalMaxPool")
def global_max_pool(x: Array) -> Array:
    return np.asarray(x.max(axis=_spatial(x), keepdims=True))


@kernel("GlobalAveragePool")
def global_average_pool(x: Array) -> Array:
    total = wide_sum(x, _spatial(x))
    return np.asarray(total / math.prod(x.shape[2:]), x.dtype)


@kernel("GlobalLpPool", since=2)
def global_lp_pool(x: Array, *, p: int = 2) -> Array:
    return np.asarray(wide_sum(_powers(x, p), _spatial(x)) ** (1 / p), x.dtype)


@kernel("MaxUnpool", since=9)
def max_unpool(
    x: Array,
    indices: Array,
    output_shape: Array | None = None,
    *,
    kernel_shape: Sequence[int],
    pads: Ints = None,
    strides: Ints = None,
) -> Array:
    """The indices count through the output, so those of a MaxPool lead back to its input."""
    axes = onnx_axes(x.shape[2:], kernel_shape, strides, None, pads)
    spatial = [(a.input - 1) * a.stride + a.filter - a.pad_start - a.pad_end for a in axes]
    shape = (*x.shape[:2], *spatial) if output_shape is None else tuple(output_shape.tolist())
    if len(shape) != x.ndim or min(shape) < 0:
        raise invalid_argument(f"the output's shape would be {shape}, for an input of {x.shape}")
    if indices.shape != x.shape:
        raise invalid_argument(f"the indices have shape {indices.shape}, but X has {x.shape}")
    check_allocation(shape, x.dtype, "MaxUnpool's result")
    y = np.zeros(shape, x.dtype)
    if (stray := indices[(indices < 0) | (indices >= y.size)]).size:
        raise invalid_argument(f"index {stray[0]} is outside an output of shape {shape}")
    y.reshape(-1)[indices] = x
    return y


def _pool(combine: np.ufunc, x: Array, axes: Sequence[Axis], initial: float) -> Array:
    """A window is a product of ranges, so it is reduced along one axis after another."""
    for position, axis in enumerate(axes, start=2):
        shape = (*x.shape[:position], axis.output, *x.shape[position + 1 :])
        is_long_sum = combine is np.add and axis.filter > _LONGEST_NARROW_SUM
        dtype = (sum_type(x) if is_long_sum else None) or x.dtype
        check_allocation(shape, dtype, "the pooled result")
        y = np.full(shape, initial, dtype)
        before = (slice(None),) * position
        for _, outputs, inputs in axis.overlaps():
            block = y[*before, outputs]
            combine(block, x[*before, inputs], out=block)
        x = y
    return x


def _spatial(x: Array) -> Shape:
    if x.ndim < 3:
        raise invalid_argument("the input needs a batch, a channel and a spatial dimension")
    return tuple(range(2, x.ndim))


def _powers(x: Array, p: int) -> Array:
    if p < 1:
        raise invalid_argument(f"p is {p}, but must be at least 1")
    return np.asarray(np.abs(widen(x)) ** p)
