"""A scatter that reduces whole rows, as a graph network collects its messages.

The updates are grouped by their row first. Each row's total then stays in registers, so sums are
float64 without a float64 copy of the result.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ortlite.codegen.builder import Code
from ortlite.codegen.jit import generated
from ortlite.codegen.target import CACHE_LINE
from ortlite.codegen.values import Float
from ortlite.framework.allocator import aligned_empty
from ortlite.framework.arrays import Array

TILE_VECTORS = 4  # totals across one row
LOOKAHEAD = 16  # updates between a prefetch and its use

_COMBINERS: dict[str, Callable[[Float, Float], Float]] = {
    "add": lambda total, update: total + update,
    "mean": lambda total, update: total + update,
    "mul": lambda total, update: total * update,
    "max": lambda total, update: update.where(update.is_nan(), total.at_least(update)),
    "min": lambda total, update: update.where(update.is_nan(), total.at_most(update)),
}


def reduce_rows(x: Array, rows: Array, updates: Array, reduction: str) -> Array:
    """A copy of the float32 matrix x, with each `updates[i]` in turn combined into `rows[i]`."""
    height, width = x.shape
    if updates.shape != (*rows.shape, width) or not x.dtype == updates.dtype == np.float32:
        raise ValueError(f"the scatter kernel cannot take {updates.dtype} {updates.shape}")
    rows = rows.astype(np.int64)  # a copy, which nobody can change once it is checked
    if rows.size and not 0 <= rows.min() <= rows.max() < height:
        raise IndexError(f"a row is not among the {height} of the data")
    bounds, order = np.zeros(height + 2, np.int64), np.zeros(len(rows) + LOOKAHEAD, np.int64)
    _group()(rows, len(rows), bounds, height, order)
    result = aligned_empty(x.shape, np.float32)
    x, updates = np.ascontiguousarray(x), np.ascontiguousarray(updates)
    _reduce(reduction)(x, updates, result, bounds, order, height, width)
    return result


@generated
def _group(code: Code) -> None:
    """A counting sort. It leaves the updates of row r in `order[bounds[r] : bounds[r + 1]]`."""
    rows, count = code.integers(), code.integer()
    bounds, height, order = code.integers(), code.integer(), code.integers()
    with code.loop(0, count) as update:
        tally = bounds + (rows[update] + 2)
        tally[0] += 1
    with code.loop(2, height + 2) as row:
        bounds[row] += bounds[row - 1]
    with code.loop(0, count) as update:
        cursor = bounds + (rows[update] + 1)
        order[cursor[0]] = update
        cursor[0] += 1


@generated
def _reduce(code: Code, reduction: str) -> None:
    x, updates, result = code.floats(), code.floats(), code.floats()
    bounds, order, height, width = code.integers(), code.integers(), code.integer(), code.integer()
    lanes, combine = code.lanes, _COMBINERS[reduction]
    tile = TILE_VECTORS * lanes

    def working(vector: Float) -> Float:
        return vector.widened() if reduction in ("add", "mean") else vector

    with code.loop(0, height) as row, code.loop(0, width, tile) as column:
        first, stop, here = bounds[row], bounds[row + 1], row * width + column
        columns = (width - column).at_most(tile)
        for vectors, last_mask in code.vector_counts(columns, TILE_VECTORS):
            parts = [(n * lanes, last_mask if n == vectors - 1 else None) for n in range(vectors)]
            totals = [code.variable(working((x + here + at).load(lanes, on))) for at, on in parts]
            with code.loop(first, stop) as entry:
                coming = updates + (order[entry + LOOKAHEAD] * width + column)
                for offset in range(0, vectors * lanes, CACHE_LINE // 4):
                    (coming + offset).prefetch(level=2)
                (coming + (columns - 1)).prefetch(level=2)  # a row need not start on a line
                update = updates + (order[entry] * width + column)
                for total, (at, on) in zip(totals, parts, strict=True):
                    total.set(combine(total.get(), working((update + at).load(lanes, on))))
            for total, (at, on) in zip(totals, parts, strict=True):
                value = total.get()
                if reduction == "mean":
                    value /= (stop - first + 1).to_float64()
                (result + here + at).store(value.narrowed(), on)
