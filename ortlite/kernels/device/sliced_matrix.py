"""A pruned float32 weight in slices that fit shared memory, and its product (source/sliced.c)."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from ortlite.devices.discovery import get_driver
from ortlite.devices.driver import WARP
from ortlite.framework.arrays import Shape
from ortlite.framework.device import Device
from ortlite.framework.rounding import divide_up
from ortlite.framework.sparse_tensor import SparseTensor
from ortlite.framework.tensor import Tensor
from ortlite.kernels.device.launch import (
    FLOAT32,
    WARPS,
    Operand,
    Source,
    check_size,
    empty,
    groups_for,
    launch,
)
from ortlite.kernels.device.layout import walk, zeros
from ortlite.sparse.everyday import to_device
from ortlite.sparse.host import linear_entries

SLICE = 64
SHARED_BYTES = 36 << 10  # what its kernel takes; OpenCL promises only 32 KiB
ROWS_PER_WARP = (12, 4)  # More rows reuse a slice better, and fewer make more groups.
_WIDTH = 4 * WARP
_GROUPS_PER_PROCESSOR = 2  # as many as its registers hold
_MOST_VECTOR_COLUMNS = 8
_TRIPLE = np.dtype([("weights", "<f4", 3), ("lines", "u1", 3), ("last", "i1")])
_PREFETCHED = 2 * WARP  # triples past the end that the kernel may touch


@dataclass(frozen=True)
class SlicedMatrix:
    shape: Shape  # a convolution's weight keeps its axes; all but the first make the depth
    triples: Tensor
    starts: Tensor  # of each row's run of triples, in one slice after another
    is_finite: bool

    @staticmethod
    def of(csr: SparseTensor, shape: Shape, device: Device) -> SlicedMatrix:
        rows, depth = csr.shape
        runs = count_runs(csr.shape)
        check_size(max(runs, depth))
        positions, values = linear_entries(csr)
        row, column = np.divmod(positions, depth)
        run = column // SLICE * rows + row
        order = np.argsort(run, kind="stable")
        run, feature, values = run[order], column[order] % SLICE, values[order]

        counts = np.bincount(run, minlength=runs)
        starts = np.concatenate([[0], np.cumsum(np.maximum(1, (counts + 2) // 3))])
        check_size(4 * (int(starts[-1]) + _PREFETCHED))
        triple, place = np.divmod(np.arange(len(run)) - (np.cumsum(counts) - counts)[run], 3)
        triple += starts[run]
        triples = np.zeros(starts[-1] + _PREFETCHED, _TRIPLE)
        triples["lines"] = SLICE
        triples["weights"][triple, place] = values
        triples["lines"][triple, place] = feature % 4 * (SLICE // 4) + feature // 4
        triples["last"][starts[1:] - 1] = -1
        parts = (to_device(part, device) for part in (triples.view("i4"), starts.astype("i4")))
        return SlicedMatrix(shape, next(parts), next(parts), bool(np.isfinite(values).all()))

    @property
    def parts(self) -> tuple[Tensor, Tensor]:
        return self.triples, self.starts

    @property
    def depth(self) -> int:
        return math.prod(self.shape[1:])

    def to_dense(self) -> Tensor:
        device, rows = self.starts.device, self.shape[0]
        y = zeros(self.shape, FLOAT32, device)
        groups = groups_for(self.starts.size)
        launch(device, sliced_source(), "unslice", groups, *self.parts, rows, self.depth, y)
        return y

    def __str__(self) -> str:
        return f"slices of {SLICE} features"


@dataclass(frozen=True)
class Columns:
    """Where the columns of x, and those of the result, lie. Strides count elements."""

    shape: Shape  # Columns are numbered along these axes.
    x_strides: Shape
    y_strides: Shape
    features: int | Tensor  # the stride between a column's features, or a table of their offsets
    y_row_stride: int
    channel_groups: int = 1  # Each has its share of the weight's rows, and its own x.
    x_group_stride: int = 0


def count_runs(shape: Shape) -> int:
    """Each takes a triple, even if it has no entry."""
    return shape[0] * divide_up(shape[1], SLICE)


def sliced_source(
    rows_per_warp: int = ROWS_PER_WARP[-1], *, along_depth: bool = False, taps: bool = False
) -> Source:
    names = "SLICE", "ROWS", "ALONG_DEPTH", "TAPS"
    values = SLICE, rows_per_warp, int(along_depth), int(taps)
    return Source("sliced.c", defines=tuple(zip(names, values, strict=True)))


def multiply_into(
    y: Tensor,
    weight: SlicedMatrix,
    x: Tensor,
    columns: Columns,
    c: Tensor | None,
    c_strides: Shape,
    factors: tuple[float, float],
) -> None:
    """y = alpha * weight @ x + beta * c, where `factors` are alpha and beta."""
    device, count, depth = y.device, math.prod(columns.shape), weight.depth
    if y.size == 0:
        return
    rows, features = weight.shape[0] // columns.channel_groups, columns.features
    taps, stride = (features, 0) if isinstance(features, Tensor) else (None, features)
    operands: list[Operand] = [*weight.parts, weight.shape[0], depth, x, taps, c]
    geometry: list[Operand] = [rows, count]
    geometry += walk(columns.shape, columns.x_strides, columns.y_strides)
    geometry += stride, columns.x_group_stride, columns.y_row_stride, *c_strides
    geometry += map(np.float32, factors)
    is_aligned = stride == 1 and not any(step % 4 for step in (depth, *columns.x_strides))
    layout = {"along_depth": is_aligned, "taps": taps is not None}

    if count <= _MOST_VECTOR_COLUMNS:
        groups = columns.channel_groups * count * divide_up(rows, WARPS)
        source = sliced_source(**layout)
        launch(device, source, "sliced_vector_product", groups, *operands, y, *geometry)
        return
    strips = columns.channel_groups * divide_up(count, _WIDTH)
    rows_per_warp, splits = _tiling(rows, strips, depth, get_driver(device).processors)
    groups = strips * divide_up(rows, rows_per_warp * WARPS) * splits
    parts = y if splits == 1 else empty((splits, y.size), FLOAT32, device)
    source = sliced_source(rows_per_warp, **layout)
    launch(device, source, "sliced_product", groups, *operands, parts, *geometry, splits, y.size)
    if splits > 1:
        launch(device, source, "add_splits", groups_for(y.size), parts, y, splits, y.size)


def _tiling(rows: int, strips: int, depth: int, processors: int) -> tuple[int, int]:
    """The rows for a warp, and into how many parts to split the depth to keep the device busy."""
    room, slices = _GROUPS_PER_PROCESSOR * processors, divide_up(depth, SLICE)
    for rows_per_warp in ROWS_PER_WARP:
        groups = strips * divide_up(rows, rows_per_warp * WARPS)
        share = divide_up(slices, max(1, room // groups))
        if share > 1 and rows > rows_per_warp * WARPS // 2:
            break
    return rows_per_warp, divide_up(slices, share)
