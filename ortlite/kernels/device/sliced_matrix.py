"""A pruned float32 weight in slices that fit shared memory, and its product (source/sliced.c)."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from ortlite.devices.driver import WARP, Driver
from ortlite.framework.arrays import Shape
from ortlite.framework.device import Device
from ortlite.framework.rounding import divide_up
from ortlite.framework.sparse_tensor import SparseTensor
from ortlite.framework.tensor import Tensor
from ortlite.kernels.device.columns import Columns
from ortlite.kernels.device.elementwise import NO_EPILOGUE, Epilogue, Sums
from ortlite.kernels.device.layout import zeros
from ortlite.kernels.device.programs import Source
from ortlite.kernels.device.script import WARPS, Script, check_size, groups_for
from ortlite.plan.sizes import larger
from ortlite.plan.views import FLOAT32, View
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

    def to_dense(self, script: Script) -> View:
        y, groups = zeros(script, self.shape, FLOAT32), groups_for(self.starts.size)
        script.launch(_source(), "unslice", groups, *self.parts, self.shape[0], self.depth, y)
        return y

    def __str__(self) -> str:
        return f"slices of {SLICE} features"


def count_runs(shape: Shape) -> int:
    """Each takes a triple, even if it has no entry."""
    return shape[0] * divide_up(shape[1], SLICE)


def _source(
    epilogue: Epilogue = NO_EPILOGUE, *, along_depth: bool = False, windows: bool = False
) -> Source:
    layout = {"ALONG_DEPTH": int(along_depth), "WINDOWS": int(windows)}
    sizes = {"SLICE": SLICE, "ROWS": max(ROWS_PER_WARP)}
    return epilogue.source("columns.h", "sliced.c", dtype=FLOAT32, **sizes, **layout)


def multiply(
    script: Script,
    weight: SlicedMatrix,
    columns: Columns,
    epilogue: Epilogue,
    shape: Shape,
    axis: int,
    *,
    channel_groups: int = 1,
    along_depth: bool = False,
) -> View:
    """The product has this shape, with the weight's rows along `axis`.

    Each group of channels has its share of the rows. `along_depth` promises that the columns are
    contiguous, and aligned to four elements.
    """
    count, rows = columns.positions, weight.shape[0] // channel_groups
    source = _source(epilogue, along_depth=along_depth, windows=columns.taps is not None)
    tiling: tuple[int, ...] = ()
    if count <= _MOST_VECTOR_COLUMNS:
        name, splits = "sliced_vector_product", 1
        groups = channel_groups * count * divide_up(rows, WARPS)
    else:
        strips = channel_groups * divide_up(count, _WIDTH)
        tiling = rows_per_warp, splits = _tiling(rows, strips, weight.depth, script.driver)
        name, groups = "sliced_product", strips * divide_up(rows, rows_per_warp * WARPS) * splits
    sums = Sums(script, epilogue, shape, axis, parts=splits)
    matrix = *weight.parts, weight.shape[0], weight.depth, rows
    script.launch(source, name, groups, *matrix, *tiling, *columns.arguments(), *sums.arguments())
    return sums.finish(source)


def _tiling(rows: int, strips: int, depth: int, driver: Driver) -> tuple[int, int]:
    """The rows for a warp, and into how many parts to split the depth to keep a GPU busy."""
    room = 1 if driver.is_cpu else _GROUPS_PER_PROCESSOR * driver.processors
    slices = divide_up(depth, SLICE)
    for rows_per_warp in ROWS_PER_WARP:
        groups = strips * divide_up(rows, rows_per_warp * WARPS)
        share = divide_up(slices, larger(1, room // groups))
        if share > 1 and rows > rows_per_warp * WARPS // 2:
            break
    return rows_per_warp, divide_up(slices, share)
