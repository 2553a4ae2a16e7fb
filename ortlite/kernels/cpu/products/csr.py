"""An unpacked CSR matrix times a dense one.

This serves matrices that arrive with a run, and constants too thinly filled to pack in blocks.
Their columns reach all over the dense side, so the time goes to cache misses: the kernel asks for
each dense row some entries before it needs it.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ortlite.codegen.builder import Code
from ortlite.codegen.jit import generated
from ortlite.codegen.script import Argument, Call, Linear, Stage
from ortlite.codegen.target import CACHE_LINE, current_target
from ortlite.codegen.team import current_team
from ortlite.framework.allocator import aligned_empty
from ortlite.framework.arrays import Array, address_of
from ortlite.framework.rounding import divide_up
from ortlite.framework.sparse_tensor import SparseTensor, parts_of
from ortlite.kernels.cpu.products.non_finite import Witness

TILE_VECTORS = 8  # accumulators across one output row
LOOKAHEAD = 16  # entries between a prefetch and its use
CACHED_BYTES = 1 << 20  # a dense side up to this size needs no prefetch
TASK_WORK = 1 << 18  # multiply-adds that are worth handing to another thread
TASKS_PER_THREAD = 8


def csr_times_dense(matrix: SparseTensor, dense: Array) -> tuple[Array, bool]:
    """`matrix @ dense`, for a float32 CSR matrix on the host and a float32 array of rank 2.

    Also says whether the result may hold inf or NaN.
    """
    if matrix.shape[1] != dense.shape[0] or not matrix.dtype == dense.dtype == np.float32:
        raise ValueError(f"the CSR kernel cannot multiply {matrix} by {dense.dtype} {dense.shape}")
    values, indices, indptr = (part.numpy() for part in parts_of(matrix))
    dense = np.ascontiguousarray(dense)
    width = dense.shape[1]
    result = aligned_empty((matrix.shape[0], width), np.float32)
    if result.size == 0:
        return result, False

    team, suspect = current_team(), np.zeros(1, np.int64)
    tasks = 1 + matrix.nnz * width // TASK_WORK if team.size > 1 else 1
    bounds = _row_bounds(indptr, min(tasks, TASKS_PER_THREAD * team.size))
    lanes = current_target().lanes if width > 1 else 1
    tile = TILE_VECTORS * lanes

    def columns(start: int, count: int, tiles: int) -> Stage:
        kernel = _rows(
            divide_up(count, lanes),
            lanes,
            count % lanes != 0,
            dense.nbytes > CACHED_BYTES,
            indices.dtype,
            indptr.dtype,
        )
        source, target = (Linear(address_of(x) + 4 * start, (4 * tile,)) for x in (dense, result))
        arguments: tuple[Argument, ...] = (
            Linear(address_of(bounds), (0, bounds.itemsize)),
            *map(address_of, (suspect, values, indices, indptr)),
            *(matrix.nnz - 1, source, target, width, count % lanes),
        )
        return Stage((tiles, bounds.size - 1), [Call(kernel, arguments)])

    whole, rest = divmod(width, tile)
    stages = [columns(0, tile, whole)] if whole else []
    team.run_stages(*stages, *([columns(whole * tile, rest, 1)] if rest else []))
    return result, bool(suspect[0])


def _row_bounds(indptr: Array, tasks: int) -> Array:
    """Cuts that give each task about as many entries: a graph's degrees are far from even."""
    shares = np.arange(tasks + 1) * int(indptr[-1]) // tasks
    bounds = indptr.searchsorted(shares.astype(indptr.dtype)).astype(np.int64)
    bounds[-1] = indptr.size - 1
    return bounds


@generated
def _rows(
    code: Code,
    vectors: int,
    lanes: int,
    ragged: bool,
    prefetch: bool,
    index_type: np.dtype[Any],
    pointer_type: np.dtype[Any],
) -> None:
    """One tile of columns, `vectors` wide, of the rows from `bounds[0]` to `bounds[1]`."""
    bounds, suspect, values = code.integers(), code.integers(), code.floats()
    indices, indptr = code.integers(index_type), code.integers(pointer_type)
    last_entry, dense, result = code.integer(), code.floats(), code.floats()
    width, tail = code.integer(), code.integer()
    masks = [None] * (vectors - 1) + [code.first_lanes(tail) if ragged else None]
    # A row need not start on a cache line, so its last element may lie in one more.
    lines = [*range(0, vectors * lanes - 1, CACHE_LINE // 4), vectors * lanes - 1]

    witness = Witness(code, lanes)
    with code.loop(bounds[0], bounds[1]) as row:
        totals = [code.variable(code.vector(0.0, lanes)) for _ in masks]
        with code.loop(indptr[row], indptr[row + 1]) as entry:
            if prefetch:
                coming = dense + indices[(entry + LOOKAHEAD).at_most(last_entry)] * width
                for offset in lines:
                    (coming + offset).prefetch(level=2)
            source, value = dense + indices[entry] * width, values[entry].broadcast(lanes)
            for vector, (total, mask) in enumerate(zip(totals, masks, strict=True)):
                total.set(total.get() + value * (source + vector * lanes).load(lanes, mask))
        for vector, (total, mask) in enumerate(zip(totals, masks, strict=True)):
            (result + row * width + vector * lanes).store(total.get(), mask)
        witness.see([total.get() for total in totals])
    with code.when(witness.suspects()):
        suspect[0] = 1
