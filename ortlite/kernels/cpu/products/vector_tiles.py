"""Tiles for a single token, which would fill only one lane of the others.

Here the slice and the sums are plain vectors, and the lanes run along the weights.
"""

from __future__ import annotations

import operator

from ortlite.codegen.builder import Code
from ortlite.codegen.jit import generated
from ortlite.codegen.target import host_features
from ortlite.codegen.values import Float
from ortlite.kernels.cpu.products.tiles import BLOCK, GROUP, Group, SparseGroups, TileTask, column

_DOT_ROWS = 4
_PREFETCH_FLOATS = 1024


@generated
def sparse_vector_tile(code: Code) -> None:
    """A group's rows are the lanes."""
    task = TileTask(code)
    groups = SparseGroups(code, task, sums_pitch=1)
    has_lookup = code.lanes == 16 and host_features().get("avx512f")
    table = [(task.slice + at).load(16) for at in range(0, BLOCK, 16)] if has_lookup else []
    for group in groups.each():
        totals = (
            _by_lookup(code, groups, group, table)
            if table
            else _by_loads(code, groups, group, task)
        )
        for row in range(GROUP):
            group.sums(row)[0] += totals.lane(row)


def _by_loads(code: Code, groups: SparseGroups, group: Group, task: TileTask) -> Float:
    """Four scalar loads beat a gather on most processors."""
    totals = code.variable(code.vector(0.0, GROUP))
    with code.loop(group.start, group.stop, GROUP) as entry:
        features = code.vector(0.0, GROUP)
        columns = groups.columns(entry)
        for row in range(GROUP):
            features = features.with_lane(row, task.slice[column(columns, row)])
        totals.set(totals.get() + (groups.values + entry).load(GROUP) * features)
    return totals.get()


def _by_lookup(code: Code, groups: SparseGroups, group: Group, table: list[Float]) -> Float:
    """With AVX-512 the whole slice is in registers, and 16 entries pick from them at once."""
    totals = code.variable(code.vector(0.0))
    with code.loop(group.start, group.stop, code.lanes) as entry:
        columns = (groups.column_bytes + entry).load(code.lanes)
        features = table[0].look_up(table[1], columns)
        for pair in range(2, len(table), 2):
            picked = table[pair].look_up(table[pair + 1], columns)
            features = picked.where(columns >= pair * code.lanes, features)
        present = code.lane_numbers() < group.stop - entry
        products = (groups.values + entry).load(code.lanes, present) * features
        totals.set((totals.get() + products).where(present & (columns < BLOCK), totals.get()))
    return totals.get().across(operator.add, apart=GROUP)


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
