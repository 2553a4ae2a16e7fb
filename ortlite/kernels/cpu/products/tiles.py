"""The inner loops of every product: weights times one slice of activations.

A slice is a block of input features, each a row of PANEL lanes, small enough to stay in the first
cache level. Each weight is one broadcast, multiplied with a whole row and added to a row of sums.
Lanes are computed in whole vectors, so slices and sums are scratch memory, never a tensor's.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ortlite.codegen.builder import Code, Variable
from ortlite.codegen.jit import generated
from ortlite.codegen.memory import Pointer
from ortlite.codegen.values import Float, Int
from ortlite.kernels.cpu.tiling import LINE, PANEL

BLOCK = 96  # input features in a slice: 24 KiB of a first-level cache of 32
GROUP = 4  # rows of a sparse weight that are packed together
ROW_SCALE = PANEL // 2  # Rows are numbered in such steps: one instruction then gives their sums.
SPARE_ROWS = 8  # A tile may write this many rows of sums past the last.
_UNROLLED = 4
_PREFETCH_ENTRIES = 256


class TileTask:
    """The arguments that all tiles begin with."""

    def __init__(self, code: Code) -> None:
        self.block, self.depth = code.integer(), code.integer()  # the slice's number and rows
        self.slice, self.sums, self.lanes = code.floats(), code.floats(), code.integer()
        self.rows = code.integer()


class _Lookahead:
    """The arguments for two sets of rows that will be needed soon: the next slice, and results.

    Asking for a row now and then hides their cache and TLB misses behind the arithmetic.
    """

    def __init__(self, code: Code) -> None:
        self._code = code
        self._streams = [(code.floats(), code.integer(), code.integer()) for _ in range(2)]
        self._row = code.variable(code.constant(0))
        self._count = self._streams[0][2].at_least(self._streams[1][2])

    def fetch_row(self) -> None:
        row = self._row.get()
        with self._code.when(row < self._count):
            for start, stride, count in self._streams:
                with self._code.when(row < count):
                    for lane in range(0, PANEL, LINE):
                        (start + row * stride + lane).prefetch(level=2)
            self._row.set(row + 1)


class _Registers:
    """Running sums for some rows, each `vectors` wide."""

    def __init__(self, code: Code, rows: int, vectors: int) -> None:
        self._code, self._vectors = code, vectors
        self._totals: list[list[Variable[Float]]] = [
            [code.variable(code.vector(0.0)) for _ in range(vectors)] for _ in range(rows)
        ]

    def load(self, row: Pointer[Float]) -> list[Float]:
        lanes = self._code.lanes
        return [(row + lanes * n).load(lanes) for n in range(self._vectors)]

    def add(self, row: int, weight: Float, features: Sequence[Float]) -> None:
        weights = self._code.vector(weight)
        for total, vector in zip(self._totals[row], features, strict=True):
            total.set(total.get() + weights * vector)

    def store(self, rows: Sequence[Pointer[Float]], block: Int) -> None:
        """Add to what earlier blocks left. Doing so last gives those loads time to arrive."""
        code = self._code
        with code.when(block > 0):
            for row, totals in zip(rows, self._totals, strict=True):
                for total, earlier in zip(totals, self.load(row), strict=True):
                    total.set(total.get() + earlier)
        for row, totals in zip(rows, self._totals, strict=True):
            for n, total in enumerate(totals):
                (row + code.lanes * n).store(total.get())


def lane_step(lanes: int) -> int:
    """Tiles come in every width that is a multiple of this, for vectors of `lanes`."""
    return max(lanes, 8)


def widths(code: Code, lanes: Int, most: int) -> Iterator[int]:
    """Write a loop's body for each width up to `most` vectors; the one that covers `lanes` runs."""
    step = lane_step(code.lanes)
    steps = ((lanes + (step - 1)) // step).at_most(most * code.lanes // step)
    for count in code.cases(steps, range(1, most * code.lanes // step + 1)):
        yield count * step // code.lanes


class Group(NamedTuple):
    """GROUP rows of one block. Their entries alternate, from `start` up to `stop`."""

    start: Int
    stop: Int
    chunk_sums: Pointer[Float]
    sums_pitch: int
    rows: Pointer[Int]  # within the chunk, times ROW_SCALE

    def sums(self, row: Int | int) -> Pointer[Float]:
        return self.chunk_sums + self.rows[row] * self.sums_pitch // ROW_SCALE


class SparseGroups:
    """The arguments that describe a SparseWeight, and a loop over a task's groups."""

    def __init__(self, code: Code, task: TileTask, sums_pitch: int) -> None:
        self._code, self._task, self._sums_pitch = code, task, sums_pitch
        first_row, self.chunk_rows, chunk_count = code.integer(), code.integer(), code.integer()
        self._heads, starts = code.integers(np.uint16), code.integers()
        self.values, self.column_bytes = code.floats(), code.integers(np.uint8)
        self._first_chunk = task.block * chunk_count + first_row // self.chunk_rows
        self.first_entry = starts[self._first_chunk]

    def columns(self, entry: Int) -> Int:
        """A byte for each row of a group, from one load, since loads are what limits the tiles."""
        return (self.column_bytes + entry).as_integers(np.uint32)[0]

    def each(self, *, with_empty: bool = False) -> Iterator[Group]:
        """Empty groups always come in the first block, which must write every sum."""
        code, task = self._code, self._task
        head_words = (self.chunk_rows + (GROUP - 1)) // GROUP * (GROUP + 1)
        heads = code.variable(self._heads + self._first_chunk * head_words)
        entry = code.variable(self.first_entry)
        shortest = 0 if with_empty else task.block.at_most(1).in_register()
        with code.loop(0, task.rows, self.chunk_rows) as chunk_start:
            sums = (task.sums + chunk_start * self._sums_pitch).in_register()
            with code.loop(0, head_words, GROUP + 1) as offset:
                head, start = heads.get() + offset, entry.get()
                length = head[0]
                with code.when(length >= shortest):
                    for line in range(3):
                        (self.values + start + (_PREFETCH_ENTRIES + line * LINE)).prefetch()
                    (self.column_bytes + start + _PREFETCH_ENTRIES).prefetch()
                    entry.set(start + length * GROUP)
                    yield Group(start, entry.get(), sums, self._sums_pitch, head + 1)
            heads.set(heads.get() + head_words)


@generated
def sparse_tile(code: Code, same_columns: bool) -> None:
    """If a group's rows have the `same_columns`, as after block pruning, they share their loads."""
    task, lookahead = TileTask(code), _Lookahead(code)
    groups = SparseGroups(code, task, PANEL)
    for vectors in widths(code, task.lanes, PANEL // code.lanes):
        together = GROUP  # as many rows as have room for their sums in registers
        while together > 1 and together * vectors > code.target.registers - 4:
            together //= 2
        short_of_loads = together == GROUP and vectors > 1 and not same_columns
        upcoming = _Upcoming(code, task, groups, 1 if same_columns else together)
        for group in groups.each():
            lookahead.fetch_row()
            with code.loop(0, GROUP, together) as first:
                registers = _Registers(code, together, vectors)
                if together < GROUP:  # Otherwise the group before has left them.
                    upcoming.aim(group.start + first)
                rows = [group.sums(first + n).in_register() for n in range(together)]
                with code.loop(group.start + first, group.stop, GROUP) as entry:
                    weights = _weights(code, groups.values + entry, together, short_of_loads)
                    for row, features in enumerate(upcoming.take(registers, entry, together)):
                        registers.add(row, next(weights), features)
                registers.store(rows, task.block)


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

    def __init__(self, code: Code, task: TileTask, groups: SparseGroups, count: int) -> None:
        self._slice, self._groups = task.slice, groups
        self._rows = [code.variable(task.slice) for _ in range(count)]
        self.aim(groups.first_entry)

    def aim(self, entry: Int) -> None:
        columns = self._groups.columns(entry)
        for n, row in enumerate(self._rows):
            row.set((self._slice + column(columns, n) * PANEL).in_register())

    def take(self, registers: _Registers, entry: Int, count: int) -> Iterator[list[Float]]:
        """The features for `count` entries. After each one's arithmetic, aim at its successor.

        Bunched at the end of the loop, that integer work takes the ports that the FMAs need.
        """
        columns = self._groups.columns(entry + GROUP)
        for n, row in enumerate(self._rows):
            yield from [registers.load(row.get())] * (count // len(self._rows))
            columns = columns.in_register(here=True)
            row.set((self._slice + column(columns, n) * PANEL).in_register(here=True))


def column(columns: Int, row: int) -> Int:
    return (columns >> (8 * row)) & 0xFF


@generated
def dense_tile(code: Code, packed: bool) -> None:
    """Reads weights of any strides: from block to block, from row to row, and within a row.

    `packed` weights are adjacent within a row, and their rows follow one another.
    """
    task, lookahead = TileTask(code), _Lookahead(code)
    together, widest = code.target.dense_rows, code.target.dense_vectors
    weights, block_stride = code.floats(), code.integer()
    row_stride, depth_stride = code.integer(), code.integer()

    weights += task.block * block_stride
    with code.loop(0, task.rows, together) as first:
        with code.loop(0, together // 2):
            lookahead.fetch_row()
        # Rows past the last repeat it, and go to the spare rows of the sums.
        rows = [weights + (first + n).at_most(task.rows - 1) * row_stride for n in range(together)]
        rows = [row.in_register() for row in rows]
        later_rows = rows[0] + row_stride * (2 * together) if packed else None
        with code.loop(0, task.lanes, widest * code.lanes) as lane:
            for vectors in widths(code, task.lanes - lane, widest):
                registers = _Registers(code, together, vectors)
                for feature, offset in _steps(code, task.depth, depth_stride, later_rows):
                    features = registers.load(task.slice + lane + feature * PANEL)
                    for n, row in enumerate(rows):
                        registers.add(n, row[offset], features)
                sums = task.sums + first * PANEL + lane
                registers.store([sums + n * PANEL for n in range(together)], task.block)


def _steps(
    code: Code, depth: Int, stride: Int, later_rows: Pointer[Float] | None
) -> Iterator[tuple[Int, Int]]:
    """Each feature, and its offset in a row of weights. Packed weights have `later_rows` to fetch.

    The loop is unrolled: its counting would take a fifth of the instructions.
    """
    offset, whole = code.variable(code.constant(0)), depth & -_UNROLLED
    for start, stop, unrolled in ((0, whole, _UNROLLED), (whole, depth, 1)):
        with code.loop(start, stop, unrolled) as first:
            if later_rows is None:
                for n in range(unrolled):
                    yield first + n, offset.get()
                    offset.set((offset.get() + stride).in_register())
            else:
                for line in range(0, unrolled * code.target.dense_rows, LINE):
                    (later_rows + first * code.target.dense_rows + line).prefetch()
                shared = first.in_register()
                yield from ((first + n, shared + n) for n in range(unrolled))
