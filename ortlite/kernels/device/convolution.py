"""Forward convolution, with a dense or a sparse weight, and pooling. Neither copies its input."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ortlite.devices.driver import WARP
from ortlite.framework.rounding import divide_up
from ortlite.framework.tensor import Tensor
from ortlite.kernels.convolution_problem import LoopCounts
from ortlite.kernels.device import sliced_matrix
from ortlite.kernels.device.columns import Columns, in_space
from ortlite.kernels.device.elementwise import NO_EPILOGUE, Epilogue, Sums
from ortlite.kernels.device.layout import contiguous
from ortlite.kernels.device.products import DENSE_TILE, Factor
from ortlite.kernels.device.script import WARPS, Script, groups_for, struct
from ortlite.kernels.device.sliced_matrix import SlicedMatrix
from ortlite.kernels.device.sparse_matrix import SparseMatrix
from ortlite.kernels.windows import Axis
from ortlite.plan.views import View

# A group with fewer output channels, as in a depthwise layer, would leave most of a tile empty.
_FEWEST_TILED_ROWS = 16


def convolve(
    script: Script,
    counts: LoopCounts,
    x: View,
    weight: Factor,
    taps: Tensor | None,
    epilogue: Epilogue = NO_EPILOGUE,
) -> View:
    """x and the result are NCHW, and `weight` has a row for each output channel.

    `taps` locates its columns. A dense or sliced filter of one tap, with no padding, needs none.
    """
    channels, has_windows = counts.output_channels, int(taps is not None)
    rows, depth = channels // counts.groups, math.prod(counts.weight_shape[1:])
    group_stride = counts.weight_shape[1] * x.strides[1] * (counts.groups > 1)
    if has_windows:
        columns = Columns.of_windows(x, counts.axes, taps, group_stride)
    else:
        pairs = zip(counts.axes, x.strides[2:], strict=True)
        steps = (axis.stride * stride * (axis.output > 1) for axis, stride in pairs)
        shape = (counts.batch, *counts.output_shape[2:], depth)
        picked = x._replace(shape=shape, strides=(x.strides[0], *steps, x.strides[1]))
        columns = Columns.of(picked, group_stride)
    if isinstance(weight, SlicedMatrix):
        return sliced_matrix.multiply(
            script, weight, columns, epilogue, counts.output_shape, 1, channel_groups=counts.groups
        )

    sums, count = Sums(script, epilogue, counts.output_shape, 1, x.dtype), columns.positions
    rest = *columns.arguments(), *sums.arguments()
    if isinstance(weight, SparseMatrix):
        source = weight.source(epilogue, windows=True)
        groups = divide_up(channels, WARPS) * divide_up(count, 4 * WARP)
        script.launch(source, "sparse_convolution", groups, *weight.parts, channels, rows, *rest)
        return sums.finish(source)
    files = "columns.h", "tiles.h", "convolution.c"
    source, weight = (
        epilogue.source(*files, dtype=x.dtype, WINDOWS=has_windows),
        contiguous(script, weight),
    )
    if rows < _FEWEST_TILED_ROWS:
        groups = groups_for(channels * count)
        script.launch(source, "thin_convolution", groups, weight, channels, rows, depth, *rest)
    else:
        groups = counts.groups * divide_up(rows, DENSE_TILE) * divide_up(count, DENSE_TILE)
        script.launch(source, "dense_convolution", groups, weight, rows, depth, *rest)
    return sums.finish(source)


def pool(
    script: Script,
    x: View,
    windows: Sequence[Axis],
    counted: Sequence[tuple[int, int]] | None,
    epilogue: Epilogue = NO_EPILOGUE,
) -> View:
    """The maximum of each window; or its average, over the taps in each axis's `counted` range."""
    columns = Columns.of_windows(x, windows)
    sums = Sums(script, epilogue, (*x.shape[:2], *(axis.output for axis in windows)), 1)
    space = in_space(windows)
    ranges = [(0, 1)] * (len(space) - len(counted or ())) + list(counted or ())
    taps, dilations = [axis.filter for axis in space], [axis.dilation for axis in space]
    window = struct(taps, dilations, *zip(*ranges, strict=True))
    source = epilogue.source("columns.h", "pooling.c", WINDOWS=1, AVERAGE=int(counted is not None))
    arguments = window, x.shape[1], *columns.arguments(), *sums.arguments()
    script.launch(source, "pool", groups_for(x.shape[1] * columns.positions), *arguments)
    return sums.finish(source)
