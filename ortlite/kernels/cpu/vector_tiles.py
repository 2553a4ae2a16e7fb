"""Tiles for a single token, which would fill only one lane of the others.

Here the slice and the sums are plain vectors, and the lanes run along the weights.
"""

from __future__ import annotations

import operator

from ortlite.codegen.builder import Code
from ortlite.codegen.jit import generated
from ortlite.kernels.cpu.tiles import GROUP, SparseGroups, TileTask

_DOT_ROWS = 4
_PREFETCH_FLOATS = 1024


@generated
def sparse_vector_tile(code: Code) -> None:
    """A group's rows are the lanes. Four scalar loads beat a gather on most processors."""
    task = TileTask(code)
    groups = SparseGroups(code, task, sums_pitch=1)
    for group in groups:
        totals = code.variable(code.vector(0.0, GROUP))
        with code.loop(group.start, group.stop, GROUP) as entry:
            features = code.vector(0.0, GROUP)
            for row, column in enumerate(groups.columns(entry)):
                features = features.with_lane(row, task.slice[column])
            totals.set(totals.get() + (groups.values + entry).load(GROUP) * features)
        for row in range(GROUP):
            group.sums[group.rows[row]] += totals.get().lane(row)


@generated
def dense_vector_tile(code: Code) -> None:
    """A dot product for each row of a DenseWeight."""
    task, weights, block_stride = TileTask(code), code.floats(), code.integer()
    row_stride, _adjacent = code.integer(), code.integer()
    weights += task.block * block_stride
    with code.loop(0, task.rows, _DOT_ROWS) as first:
        rows = [weights + (first + n).at_most(task.rows - 1) * row_stride for n in range(_DOT_ROWS)]
        totals = [code.variable(code.vector(0.0)) for _ in rows]
        for offset, mask in code.vectors(task.depth):
            features = (task.slice + offset).load(code.lanes, mask)
            for row, total in zip(rows, totals, strict=True):
                (row + offset + _PREFETCH_FLOATS).prefetch()
                total.set(total.get() + (row + offset).load(code.lanes, mask) * features)
        for n, total in enumerate(totals):
            task.sums[first + n] += total.get().across(operator.add).lane(0)
