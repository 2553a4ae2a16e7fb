"""Forward convolution, with a dense or a sparse weight and no im2col buffer.

Once the input is padded, each tap of a filter lies at a fixed offset from the start of its window.
"""

from __future__ import annotations

import math

from ortlite.devices.driver import WARP
from ortlite.framework.arrays import Shape
from ortlite.framework.rounding import divide_up
from ortlite.framework.tensor import Tensor
from ortlite.kernels.convolution_problem import LoopCounts
from ortlite.kernels.device.launch import WARPS, Operand, Source, empty, launch
from ortlite.kernels.device.layout import pad, strides_of, tabulate_offsets, walk
from ortlite.kernels.device.products import DENSE_TILE, Factor
from ortlite.kernels.device.sliced_matrix import Columns, SlicedMatrix, multiply_into
from ortlite.kernels.device.sparse_matrix import SparseMatrix

# A group with fewer output channels, as in a depthwise layer, would leave most of a tile empty.
_FEWEST_TILED_ROWS = 16


def convolve(
    counts: LoopCounts,
    x: Tensor,
    weight: Factor,
    bias: Tensor | None = None,
    orders: tuple[Shape, Shape, Shape] | None = None,
) -> Tensor:
    """`weight` has a row for each output channel.

    `orders` holds the transpositions that bring the input, the weight and the result to NCHW and
    KCYX. By default they are in those formats.
    """
    windows, device = counts.axes, x.device
    x_order, weight_order, y_order = orders or (tuple(range(x.ndim)),) * 3
    before = (0, 0, *(axis.pad_start for axis in windows))
    x = pad(x, x_order, before, (*counts.input_shape[:2], *(axis.padded for axis in windows)))
    batch_stride, channel_stride, *spatial_strides = strides_of(x.shape)
    steps = list(zip(windows, spatial_strides, strict=True))

    tap_strides = (0, channel_stride, *(axis.dilation * stride for axis, stride in steps))
    tap_shape = (1, *counts.weight_shape[1:])
    taps = tabulate_offsets(
        _in_format(tap_shape, weight_order), _in_format(tap_strides, weight_order), device
    )

    y = empty(_in_format(counts.output_shape, y_order), x.dtype, device)
    y_strides = [strides_of(y.shape)[position] for position in y_order]
    y_channel_stride = y_strides.pop(1)
    positions = (counts.batch, *counts.output_shape[2:])
    window_strides = (batch_stride, *(axis.stride * stride for axis, stride in steps))
    count, channels = math.prod(positions), counts.output_channels
    rows, group_stride = channels // counts.groups, counts.weight_shape[1] * channel_stride
    if isinstance(weight, SlicedMatrix):
        strides = window_strides, tuple(y_strides)
        where = Columns(positions, *strides, taps, y_channel_stride, counts.groups, group_stride)
        multiply_into(y, weight, x, where, bias, (1, 0), (1, bias is not None))
        return y
    arguments: list[Operand] = [x, taps, bias, y, rows, count]
    arguments += walk(positions, window_strides, tuple(y_strides))
    arguments += group_stride, y_channel_stride, bias is not None

    if isinstance(weight, Tensor) and rows < _FEWEST_TILED_ROWS:
        weight = _as_full_rows(weight)
    if isinstance(weight, SparseMatrix):
        groups = divide_up(channels, WARPS) * divide_up(count, 4 * WARP)
        source = weight.source
        launch(device, source, "sparse_convolution", groups, *weight.parts, channels, *arguments)
    else:
        groups = counts.groups * divide_up(rows, DENSE_TILE) * divide_up(count, DENSE_TILE)
        source = Source("dense.c", x.dtype)
        launch(device, source, "dense_convolution", groups, weight, taps.size, *arguments)
    return y


def _as_full_rows(weight: Tensor) -> SparseMatrix:
    """CSR over the weight's own memory, with every element an entry."""
    rows, depth = weight.shape[0], math.prod(weight.shape[1:])
    indices = tabulate_offsets((rows, depth), (0, 1), weight.device)
    indptr = tabulate_offsets((rows + 1,), (depth,), weight.device)
    return SparseMatrix(weight.shape, weight.reshape((weight.size,)), indices, indptr)


def _in_format(values: Shape, order: Shape) -> Shape:
    return tuple(value for _, value in sorted(zip(order, values, strict=True)))
