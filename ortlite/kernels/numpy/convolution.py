"""Convolution as one matrix product per filter tap, so that there is no im2col buffer."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ortlite.framework.allocator import check_allocation
from ortlite.framework.arrays import Array, Shape
from ortlite.framework.element_types import working_type
from ortlite.framework.sparse_tensor import SparseTensor
from ortlite.kernels.convolution_problem import LoopCounts
from ortlite.kernels.onnx_convolution import (
    Ints,
    check_bias,
    lower_conv,
    lower_conv_transpose,
)
from ortlite.kernels.registry import kernel
from ortlite.kernels.sparse.weights import is_finite, non_finite_places
from ortlite.kernels.windows import overlaps
from ortlite.sparse.host import linear_entries

# Multiplies one tap's weights by a matrix of [channels, positions].
_TapProduct = Callable[[Shape, Array], Array]


@kernel("Conv")
def conv(
    x: Array,
    w: Array | SparseTensor,
    b: Array | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Array:
    counts = lower_conv(
        x.shape,
        w.shape,
        auto_pad=auto_pad,
        dilations=dilations,
        group=group,
        kernel_shape=kernel_shape,
        pads=pads,
        strides=strides,
    )
    return forward(counts, x, w, b)


@kernel("ConvTranspose")
def conv_transpose(
    x: Array,
    w: Array | SparseTensor,
    b: Array | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    output_padding: Ints = None,
    output_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Array:
    counts = lower_conv_transpose(
        x.shape,
        w.shape,
        auto_pad=auto_pad,
        dilations=dilations,
        group=group,
        kernel_shape=kernel_shape,
        output_padding=output_padding,
        output_shape=output_shape,
        pads=pads,
        strides=strides,
    )
    return backward_data(counts, x, w, b)


def forward(
    counts: LoopCounts, x: Array, w: Array | SparseTensor, bias: Array | None = None
) -> Array:
    """The convolution of NCHW `x` with KCYX `w`."""
    y = _start_from(bias, counts.output_shape, x.dtype)
    if x.size and y.size:
        product = _tap_product(counts, w, y.dtype, transposed=False)
        for tap, outputs, inputs in overlaps(counts.axes):
            _accumulate(_at(y, outputs), product(tap, _by_channel(_at(x, inputs), y.dtype)))
    if any(axis.pad_start > 0 or axis.pad_end > 0 for axis in counts.axes) and not is_finite(w):
        y[:, _spoiled_by_padding(counts, w)] = np.nan
    return y.astype(x.dtype, copy=False)


def _spoiled_by_padding(counts: LoopCounts, w: Array | SparseTensor) -> Array:
    """The channels and positions at which inf or NaN in the weight meets the padding's zeros."""
    channels, _, *taps = non_finite_places(w)
    spoiled = np.zeros(counts.output_shape[1:], bool)
    for number, (axis, tap) in enumerate(zip(counts.axes, taps, strict=True), start=1):
        # If any of a channel's taps is outside, so is its first or its last.
        first, last = np.full(len(spoiled), np.inf), np.full(len(spoiled), -np.inf)
        np.minimum.at(first, channels, tap * axis.dilation)
        np.maximum.at(last, channels, tap * axis.dilation)
        starts = np.arange(axis.output) * axis.stride - axis.pad_start
        outside = (first[:, None] + starts < 0) | (last[:, None] + starts >= axis.input)
        np.moveaxis(spoiled, number, 1)[outside] = True
    return spoiled


def backward_data(
    counts: LoopCounts, dy: Array, w: Array | SparseTensor, bias: Array | None = None
) -> Array:
    """The adjoint of `forward` in its input."""
    dx = _start_from(bias, counts.input_shape, dy.dtype)
    if dy.size and dx.size:
        product = _tap_product(counts, w, dx.dtype, transposed=True)
        for tap, outputs, inputs in overlaps(counts.axes):
            _accumulate(_at(dx, inputs), product(tap, _by_channel(_at(dy, outputs), dx.dtype)))
    return dx.astype(dy.dtype, copy=False)


def backward_weights(counts: LoopCounts, x: Array, dy: Array) -> Array:
    """The adjoint of `forward` in its weight."""
    dw = _start_from(None, counts.weight_shape, x.dtype)
    if x.size and dy.size:
        for tap, outputs, inputs in overlaps(counts.axes):
            left = _grouped(_by_channel(_at(dy, outputs), dw.dtype), counts.groups)
            right = _grouped(_by_channel(_at(x, inputs), dw.dtype), counts.groups)
            _at(dw, tap)[...] = (left @ right.mT).reshape(dw.shape[:2])
    return dw.astype(x.dtype, copy=False)


def _at(array: Array, places: Sequence[int | slice]) -> Array:
    """The view at `places` along the spatial axes."""
    return array[(slice(None), slice(None), *places)]


def _start_from(bias: Array | None, shape: Shape, dtype: np.dtype[Any]) -> Array:
    """The array to sum in."""
    dtype = working_type(dtype)
    check_allocation(shape, dtype, "the convolution's result")
    total = np.zeros(shape, dtype)
    if bias is not None:
        check_bias(bias.shape, shape[1])
        np.moveaxis(total, 1, -1)[...] = bias
    return total


def _by_channel(block: Array, dtype: np.dtype[Any]) -> Array:
    return np.ascontiguousarray(block.swapaxes(0, 1), dtype).reshape(block.shape[1], -1)


def _accumulate(block: Array, by_channel: Array) -> None:
    swapped = block.swapaxes(0, 1)
    swapped += by_channel.reshape(swapped.shape)


def _grouped(matrix: Array, groups: int) -> Array:
    return matrix.reshape(groups, -1, matrix.shape[1])


def _tap_product(
    counts: LoopCounts, w: Array | SparseTensor, dtype: np.dtype[Any], *, transposed: bool
) -> _TapProduct:
    if isinstance(w, SparseTensor):
        return _sparse_tap_product(counts, w, dtype, transposed=transposed)

    def product(tap: Shape, block: Array) -> Array:
        weights = _grouped(_at(w, tap).astype(dtype), counts.groups)
        weights = weights.mT if transposed else weights
        multiply = np.multiply if weights.shape[2] == 1 else np.matmul  # depthwise needs no sum
        result: Array = multiply(weights, _grouped(block, counts.groups))
        return result

    return product


def _sparse_tap_product(
    counts: LoopCounts, w: SparseTensor, dtype: np.dtype[Any], *, transposed: bool
) -> _TapProduct:
    import scipy.sparse

    positions, values = linear_entries(w)
    filter_shape = w.shape[2:]
    pairs, taps = np.divmod(positions, math.prod(filter_shape))
    rows, columns = np.divmod(pairs, w.shape[1])
    columns += rows // (w.shape[0] // counts.groups) * w.shape[1]
    shape = (counts.output_channels, counts.input_channels)

    def product(tap: Shape, block: Array) -> Array:
        chosen = taps == np.ravel_multi_index(tap, filter_shape)
        entries = values[chosen].astype(dtype), (rows[chosen], columns[chosen])
        matrix = scipy.sparse.coo_array(entries, shape=shape)
        result: Array = (matrix.T if transposed else matrix).tocsr() @ block
        return result

    return product
