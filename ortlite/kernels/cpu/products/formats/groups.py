"""Sparse rows in groups of four, for many tokens: each entry multiplies a row of the slice."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np

from ortlite.codegen.builder import Code
from ortlite.codegen.jit import Kernel, generated
from ortlite.codegen.memory import Pointer
from ortlite.codegen.target import CACHE_LINE
from ortlite.codegen.values import Float, Int
from ortlite.graph.ir import Constant
from ortlite.kernels.cpu.products.format import FLOATS, Traits, streaming_cost
from ortlite.kernels.cpu.products.sorted_rows import Group, Groups, SortedRows
from ortlite.kernels.cpu.products.tiles import BLOCK, Lookahead, Registers, TileTask, widths
from ortlite.kernels.cpu.tiling import PANEL, even_piece

GROUP = 4
BREAK_EVEN_DENSITY = 0.55  # With many tokens, this format is the quicker up to that.
_FIXED_COST = 0.05
_PREFETCH_ENTRIES, _PREFETCH_LINES = 256, 3


class RowGroups(SortedRows):
    name = "groups of rows"

    @classmethod
    def takes(cls, traits: Traits, *, one_token: bool) -> bool:
        return traits.dtype in FLOATS

    @classmethod
    def cost(cls, traits: Traits, *, one_token: bool) -> float:
        if not one_token:
            return _FIXED_COST + (1 - _FIXED_COST) * traits.density / BREAK_EVEN_DENSITY
        nbytes = traits.density * (traits.dtype.itemsize + 1) + 2.5 / BLOCK
        return streaming_cost(nbytes, traits.density * 0.67 + 2.5 / BLOCK, traits.cached)

    @classmethod
    def group(cls) -> int:
        return GROUP

    @classmethod
    def cut(cls, traits: Traits) -> tuple[int, int]:
        return even_piece(traits.depth, BLOCK), traits.chunk or cls.chunk_for(traits.rows)

    def pack(self, matrix: Constant, transposed: bool) -> None:
        super().pack(matrix, transposed)
        words = self.arrays["columns"].view(np.uint32)
        self._same_columns = bool(np.all(words == (words & 0xFF) * 0x01010101))
        # To ask for under half of each group would only upset the processor's own prefetching.
        group_bytes = self.traits.density * self.block * GROUP * self.traits.dtype.itemsize
        self._fetches = group_bytes <= 2 * _PREFETCH_LINES * CACHE_LINE

    def tile(self) -> Kernel:
        return groups_tile(self.traits.dtype, self._same_columns)

    def one_token_tile(self) -> Kernel:
        return groups_one_token_tile(self.traits.dtype, self._fetches)

    def form(self) -> Hashable:
        return super().form(), self._same_columns, self._fetches


FORMAT = RowGroups


@generated
def groups_tile(code: Code, dtype: np.dtype[Any], same_columns: bool) -> None:
    """If a group's rows have the `same_columns`, as after block pruning, they share their loads."""
    task, lookahead, values = TileTask(code), Lookahead(code), code.floats(dtype, "values")
    groups = Groups(code, task, GROUP, PANEL)
    for vectors in widths(code, task.lanes, PANEL // code.lanes):
        together = GROUP  # as many rows as have room for their sums in registers
        while together > 1 and together * vectors > code.target.registers - 4:
            together //= 2
        short_of_loads = together == GROUP and vectors > 1 and not same_columns
        one_load = short_of_loads or (together > 1 and dtype != np.float32)
        upcoming = _Upcoming(code, task, groups, 1 if same_columns else together)
        for group in groups.each():
            _fetch_ahead(groups, group, values)
            lookahead.fetch_row()
            with code.loop(0, GROUP, together) as first:
                registers = Registers(code, together, vectors)
                if together < GROUP:  # Otherwise the group before has left them.
                    upcoming.aim(group.start + first)
                rows = [group.sums(first + n).in_register() for n in range(together)]
                with code.loop(group.start + first, group.stop, GROUP) as entry:
                    weights = _weights(code, values + entry, together, one_load)
                    for row, features in enumerate(upcoming.take(registers, entry, together)):
                        registers.add(row, next(weights), features)
                registers.store(rows, task.block_number)


def _fetch_ahead(groups: Groups, group: Group, values: Pointer[Float]) -> None:
    for line in range(_PREFETCH_LINES):
        ahead = _PREFETCH_ENTRIES + line * CACHE_LINE // values.dtype.itemsize
        (values + group.start + ahead).prefetch()
    (groups.columns + group.start + _PREFETCH_ENTRIES).prefetch()


def _weights(code: Code, values: Pointer[Float], count: int, one_load: bool) -> Iterator[Float]:
    """Each is a load of its own, or a shuffle of `one_load`."""
    if not one_load:
        yield from (values[row] for row in range(count))
        return
    loaded = Float.joined([values.load(count)] * (code.lanes // count)).opaque()
    for row in range(count):
        yield loaded.shuffle(loaded, [lane - lane % count + row for lane in range(code.lanes)])


class _Upcoming:
    """The rows of the slice that the next entries take. Loads then never wait for an address."""

    def __init__(self, code: Code, task: TileTask, groups: Groups, count: int) -> None:
        self._slice, self._groups = task.slice, groups
        self._rows = [code.variable(task.slice) for _ in range(count)]
        self.aim(groups.first_entry)

    def aim(self, entry: Int) -> None:
        columns = _columns(self._groups, entry)
        for n, row in enumerate(self._rows):
            row.set((self._slice + _column(columns, n) * PANEL).in_register())

    def take(self, registers: Registers, entry: Int, count: int) -> Iterator[list[Float]]:
        """The features for `count` entries. After each one's arithmetic, aim at its successor.

        Bunched at the end of the loop, that integer work takes the ports that the FMAs need.
        """
        columns = _columns(self._groups, entry + GROUP)
        for n, row in enumerate(self._rows):
            yield from [registers.load(row.get())] * (count // len(self._rows))
            columns = columns.in_register(here=True)
            row.set((self._slice + _column(columns, n) * PANEL).in_register(here=True))


def _columns(groups: Groups, entry: Int) -> Int:
    """A byte for each row of a group, from one load, since loads are what limits the tiles."""
    return (groups.columns + entry).as_integers(np.uint32)[0]


def _column(columns: Int, row: int) -> Int:
    return (columns >> (8 * row)) & 0xFF


@generated
def groups_one_token_tile(code: Code, dtype: np.dtype[Any], fetches: bool) -> None:
    """A group's rows are the lanes. It serves where a second packing would gain too little."""
    task, values = TileTask(code), code.floats(dtype, "values")
    groups = Groups(code, task, GROUP, sums_pitch=1)
    for group in groups.each():
        if fetches:
            _fetch_ahead(groups, group, values)
        totals = code.variable(code.vector(0.0, GROUP))
        with code.loop(group.start, group.stop, GROUP) as entry:
            features, columns = code.vector(0.0, GROUP), _columns(groups, entry)
            for row in range(GROUP):  # Scalar loads beat a gather on most processors.
                features = features.with_lane(row, task.slice[_column(columns, row)])
            totals.set(totals.get() + (values + entry).load(GROUP) * features)
        for row in range(GROUP):
            group.sums(row)[0] += totals.get().lane(row)
