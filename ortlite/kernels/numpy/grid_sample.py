"""GridSample."""

import functools
import itertools
import math
from typing import Literal

import numpy as np

from ortlite.framework.arrays import Array
from ortlite.kernels.numpy.common import result_shape, widen
from ortlite.kernels.numpy.resize import cubic_filter, triangle_filter
from ortlite.kernels.registry import kernel

Mode = Literal["nearest", "linear", "cubic", "bilinear", "bicubic"]  # the last two before opset 20
Padding = Literal["zeros", "border", "reflection"]


@kernel("GridSample")
def grid_sample(
    x: Array,
    grid: Array,
    *,
    mode: Mode = "linear",
    padding_mode: Padding = "zeros",
    align_corners: int = 0,
) -> Array:
    batch, channels, *extent = x.shape
    if not extent or (grid.ndim, len(grid), grid.shape[-1]) != (x.ndim, batch, len(extent)):
        raise ValueError("the grid must have the input's rank and batch, and a coordinate an axis")
    shape = result_shape((batch, channels, *grid.shape[1:-1]), x.dtype)
    points = widen(grid).reshape(batch, math.prod(shape[2:]), len(extent))
    neighbours = [
        _neighbours(points[..., -1 - axis], size, mode, padding_mode, bool(align_corners))
        for axis, size in enumerate(extent)
    ]
    pixels = np.ascontiguousarray(np.moveaxis(widen(x), 1, -1))  # a pixel's channels in one piece
    pixels = pixels.reshape(batch * math.prod(extent), channels)
    samples = np.arange(batch)[:, None]
    total = np.zeros((*points.shape[:2], channels), np.promote_types(pixels.dtype, points.dtype))
    for corner in itertools.product(*neighbours):
        positions, weights = zip(*corner, strict=True)
        rows = samples
        for position, size in zip(positions, extent, strict=True):
            rows = rows * size + position
        term = pixels.take(rows, 0).astype(total.dtype, copy=False)
        term *= functools.reduce(np.multiply, weights)[..., None]
        total += term
    return total.swapaxes(1, 2).reshape(shape).astype(x.dtype, copy=False)


def _neighbours(
    coordinates: Array, size: int, mode: Mode, padding: Padding, align_corners: bool
) -> list[tuple[Array, Array]]:
    """Along one axis, the pixels that each point reads, and their weights."""
    low, span = (0, size - 1) if align_corners else (-0.5, size)
    source = low + (coordinates + 1) / 2 * span
    if mode == "nearest":
        taps = [(np.rint(source), np.ones_like(source))]
    else:
        weigh, radius = (cubic_filter, 2) if mode.endswith("cubic") else (triangle_filter, 1)
        nearby = (np.floor(source) + offset for offset in range(1 - radius, radius + 1))
        taps = [(position, weigh(position - source)) for position in nearby]

    def inside(position: Array, weight: Array) -> tuple[Array, Array]:
        if padding == "zeros":
            weight = np.where((position >= 0) & (position < size), weight, 0)
        elif padding == "reflection":
            position = low + span - np.abs((position - low) % (2 * span) - span)
        return np.nan_to_num(position).clip(0, size - 1).astype(np.intp), weight

    return list(itertools.starmap(inside, taps))
