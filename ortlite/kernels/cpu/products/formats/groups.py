"""Sparse rows in groups of four, for many tokens: each entry multiplies a row of the slice.

Loads limit the tile. One gives four weights, and one four columns: those of a group's four rows,
or, in turned squares, four of one row.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np

from ortlite.codegen.builder import Code, Variable
from ortlite.codegen.jit import Kernel, generated
from ortlite.codegen.memory import Pointer
from ortlite.codegen.target import CACHE_LINE, current_target
from ortlite.codegen.values import Float, Int
from ortlite.framework.rounding import divide_up
from ortlite.graph.ir import Constant
from ortlite.kernels.cpu.products.entries import bits_of
from ortlite.kernels.cpu.products.format import FLOATS, Traits, streaming_cost
from ortlite.kernels.cpu.products.sorted_rows import Group, Groups, SortedRows
from ortlite.kernels.cpu.products.tiles import (
    BLOCK,
    Lookahead,
    Registers,
    TileTask,
    lane_totals,
    widths,
)
from ortlite.kernels.cpu.tiling import HALF_PANEL, PANEL, even_piece

GROUP = 4
_NARROW_BLOCK = 255  # With the row of zeros, it is what a one-byte column reaches.
_SQUARE = GROUP * GROUP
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
        heads = 2.5 / cls.longest_block()
        nbytes = traits.density * (traits.dtype.itemsize + 1) + heads
        return streaming_cost(nbytes, traits.density * 0.67 + heads, traits.cached)

    @classmethod
    def group(cls) -> int:
        return GROUP

    @classmethod
    def panel(cls) -> int:
        return HALF_PANEL if _has_few_registers() else PANEL

    @classmethod
    def longest_block(cls) -> int:
        return _NARROW_BLOCK if _has_few_registers() else BLOCK

    @classmethod
    def cut(cls, traits: Traits) -> tuple[int, int]:
        block = even_piece(traits.depth, cls.longest_block())
        return block, traits.chunk or cls.chunk_for(traits.rows)

    def pack(self, matrix: Constant, transposed: bool) -> None:
        super().pack(matrix, transposed)
        words = self.arrays["columns"].view(np.uint32)
        self._same_columns = bool(np.all(words == (words & 0xFF) * 0x01010101))
        self._squares = _has_few_registers() and not self._same_columns
        if self._squares:
            self.numbers["side"] = GROUP
            turn = _turn_squares(bits_of(self.traits.dtype))
            turn.by_name(**self.arrays, head_words=self.arrays["heads"].size)
        # To ask for under half of each group would only upset the processor's own prefetching.
        group_bytes = self.traits.density * self.block * GROUP * self.traits.dtype.itemsize
        self._fetches = group_bytes <= 2 * _PREFETCH_LINES * CACHE_LINE

    def tile(self) -> Kernel:
        return groups_tile(self.traits.dtype, self._same_columns, self._squares)

    def one_token_tile(self) -> Kernel:
        return groups_one_token_tile(self.traits.dtype, self._fetches, self._squares)

    def form(self) -> Hashable:
        return super().form(), self._same_columns, self._fetches


FORMAT = RowGroups


def _has_few_registers() -> bool:
    """As with AVX2. Half a panel then lets rows share loads, and adds to each sum half as often."""
    return current_target().registers <= 16


@generated
def _turn_squares(code: Code, bits: np.dtype[Any]) -> None:
    heads, start = code.integers(np.uint16, "heads"), code.variable(code.constant(0))
    arrays = code.integers(bits, "values"), code.integers(np.uint8, "columns")
    with code.loop(0, code.integer("head_words"), GROUP + 1) as head:
        stop = start.get() + heads[head] * GROUP
        with code.loop(start.get(), _end_of_squares(start.get(), stop), _SQUARE) as entry:
            for array in arrays:
                square = (array + entry).load(_SQUARE)
                turned = [n % GROUP * GROUP + n // GROUP for n in range(_SQUARE)]
                (array + entry).store(square.shuffle(square, turned))
        start.set(stop)


def _end_of_squares(start: Int, stop: Int) -> Int:
    return start + ((stop - start) & -_SQUARE)


@generated
def groups_tile(code: Code, dtype: np.dtype[Any], same_columns: bool, squares: bool) -> None:
    """If a group's rows have the `same_columns`, as after block pruning, they share their loads."""
    task, panel, values = TileTask(code), RowGroups.panel(), code.floats(dtype, "values")
    groups, lookahead = Groups(code, task, GROUP, panel), Lookahead(code, panel)
    rows_ahead = divide_up(RowGroups.longest_block(), BLOCK)  # so that BLOCK groups fetch a slice
    for vectors in widths(code, task.lanes, panel // code.lanes):
        together = GROUP  # as many rows as have room for their sums in registers
        while together > 1 and together * vectors > code.target.registers - 4:
            together //= 2
        short_of_loads = together == GROUP and vectors > 1 and not same_columns
        one_load = short_of_loads or (together > 1 and dtype != np.float32)
        aimed = GROUP if squares else 1 if same_columns else together
        upcoming = _Upcoming(code, task, groups, aimed)
        for group in groups.each():
            if together == GROUP or not _has_few_registers():  # Otherwise loads are too scarce.
                _fetch_ahead(groups, group, values)
            lookahead.fetch_rows(rows_ahead)
            rest = _end_of_squares(group.start, group.stop) if squares else group.start
            for first in _first_rows(code, together):
                registers = Registers(code, together, vectors)
                rows = [group.sums(first + n).in_register() for n in range(together)]
                if squares:
                    if together < GROUP:  # Otherwise the entries before have left them.
                        upcoming.aim(group.start + first * GROUP)
                    with code.loop(group.start + first * GROUP, rest, _SQUARE) as entry:
                        _multiply_square(code, registers, together, values, entry, upcoming)
                if together < GROUP and not squares:
                    upcoming.aim(rest + first)
                with code.loop(rest + first, group.stop, GROUP) as entry:
                    weights = _weights(code, values + entry, together, one_load)
                    taken: Iterator[list[Float]]
                    if together < GROUP and squares:  # Too few are left to be worth aiming at.
                        taken = map(registers.load, upcoming.rows_at(entry, together))
                    else:
                        taken = upcoming.take(registers, together, entry + GROUP)
                    for row, features in enumerate(taken):
                        registers.add(row, next(weights), features)
                registers.store(rows, task.block_number)


def _first_rows(code: Code, together: int) -> Iterator[Int | int]:
    """Of each part of a group. With few registers, a loop over the parts would spill."""
    if _has_few_registers():
        yield from range(0, GROUP, together)
    else:
        with code.loop(0, GROUP, together) as first:
            yield first


def _multiply_square(
    code: Code, sums: Registers, rows: int, values: Pointer[Float], entry: Int, upcoming: _Upcoming
) -> None:
    starts = [*(entry + row * GROUP for row in range(rows)), entry + _SQUARE]
    for row, (start, following) in enumerate(itertools.pairwise(starts)):
        weights = _weights(code, values + start, GROUP, one_load=True)
        for features in upcoming.take(sums, GROUP, following):
            sums.add(row, next(weights), features)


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
        self._slice, self._groups, self._pitch = task.slice, groups, RowGroups.panel()
        self._rows = [code.variable(task.slice) for _ in range(count)]
        self.aim(groups.first_entry)

    def aim(self, entry: Int) -> None:
        for row, start in zip(self._rows, self.rows_at(entry, len(self._rows)), strict=True):
            row.set(start)

    def rows_at(self, entry: Int, count: int) -> Iterator[Pointer[Float]]:
        columns = _columns(self._groups, entry)
        for n in range(count):
            yield (self._slice + _column(columns, n) * self._pitch).in_register()

    def take(self, registers: Registers, count: int, following: Int) -> Iterator[list[Float]]:
        """The features for `count` entries. After each one's arithmetic, aim at its successor.

        Bunched at the end of the loop, that integer work takes the ports that the FMAs need.
        """
        columns = _columns(self._groups, following)
        for n, row in enumerate(self._rows):
            yield from [registers.load(row.get())] * (count // len(self._rows))
            columns = columns.in_register(here=True)
            row.set((self._slice + _column(columns, n) * self._pitch).in_register(here=True))


def _columns(groups: Groups, entry: Int) -> Int:
    """A byte for each of four entries."""
    return (groups.columns + entry).as_integers(np.uint32)[0]


def _column(columns: Int, row: int) -> Int:
    return (columns >> (8 * row)) & 0xFF


@generated
def groups_one_token_tile(code: Code, dtype: np.dtype[Any], fetches: bool, squares: bool) -> None:
    """Four entries are the lanes. It serves where a second packing would gain too little."""
    task, values = TileTask(code), code.floats(dtype, "values")
    groups, zero = Groups(code, task, GROUP, sums_pitch=1), code.vector(0.0, GROUP)

    def add(total: Variable[Float], entry: Int) -> None:
        features, columns = zero, _columns(groups, entry)
        for n in range(GROUP):  # Scalar loads beat a gather on most processors.
            features = features.with_lane(n, task.slice[_column(columns, n)])
        total.set(total.get() + (values + entry).load(GROUP) * features)

    for group in groups.each():
        if fetches:
            _fetch_ahead(groups, group, values)
        totals, rest = code.variable(zero), group.start
        if squares:
            of_rows = [code.variable(zero) for _ in range(GROUP)]
            rest = _end_of_squares(group.start, group.stop)
            with code.loop(group.start, rest, _SQUARE) as entry:
                for row, total in enumerate(of_rows):
                    add(total, entry + row * GROUP)
            totals.set(lane_totals([total.get() for total in of_rows]))
        with code.loop(rest, group.stop, GROUP) as entry:
            add(totals, entry)
        for row in range(GROUP):
            group.sums(row)[0] += totals.get().lane(row)
