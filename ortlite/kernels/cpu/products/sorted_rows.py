"""The layout that several formats share: rows sorted by their count of entries, in groups.

In each block and chunk, the rows with the most entries come first. That way the exit of a tile's
inner loop is predicted, and neighbours, which advance together as a group, need little padding. A
group has a head of 16-bit words: its count, and its rows within the chunk, times ROW_SCALE. Its
entries alternate between the rows. Each is a value and a one-byte column within the block. Padding
has the column after the block's last, which is a row of zeros in the slice.

A format may turn each whole square of a group's entries, whose `side` is the group's size. A row's
entries then come that many at a time, except for the last few.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ortlite.codegen.builder import Code
from ortlite.codegen.jit import Kernel, generated
from ortlite.codegen.memory import Pointer
from ortlite.codegen.team import current_team
from ortlite.codegen.values import Float, Int
from ortlite.framework.arrays import Array
from ortlite.framework.rounding import divide_up, round_up
from ortlite.framework.sparse_tensor import SparseTensor
from ortlite.graph.ir import Constant
from ortlite.kernels.cpu.products.entries import (
    Entries,
    bits_of,
    csr_arguments,
    csr_entries,
    unpacked,
)
from ortlite.kernels.cpu.products.format import Packing
from ortlite.kernels.cpu.products.tiles import TileTask
from ortlite.kernels.cpu.tiling import HALF_PANEL, even_piece
from ortlite.sparse.host import as_csr

ROW_SCALE = HALF_PANEL  # Rows are numbered in such steps: one instruction then gives their sums.

# A chunk's rows are sorted together, and it is the least that a task takes.
_SMALL_CHUNK, _LARGE_CHUNK = 128, 768
_SPARE_COLUMNS = 16  # Tiles read past the last entry.


def shared_chunk(rows: int, group: int) -> int:
    """Large chunks have longer runs of equal counts, but each thread needs one for itself."""
    shares = min(current_team().size, max(rows // _SMALL_CHUNK, 1))
    return even_piece(divide_up(rows, shares), _LARGE_CHUNK, group)


class SortedRows(Packing):
    kind = "sparse"

    @classmethod
    def group(cls) -> int:
        """The rows in one."""
        raise NotImplementedError

    @classmethod
    def chunk_for(cls, rows: int) -> int:
        return shared_chunk(rows, cls.group())

    def pack(self, matrix: Constant, transposed: bool) -> None:
        matrix, group = as_csr(matrix), self.group()
        given, shape = self.locate(matrix)
        counts, dtype = np.zeros(shape, np.uint8), self.traits.dtype
        _count_entries(matrix.indices.dtype, transposed).by_name(**given, counts=counts)

        cursors, size = self.form_groups(counts)
        self.arrays["values"] = self.allocate((size,), dtype)
        self.arrays["columns"] = self.allocate((size + _SPARE_COLUMNS,), np.uint8)
        self.arrays["values"].fill(0)
        self.arrays["columns"].fill(self.block)
        place = _place_entries(matrix.indices.dtype, transposed, bits_of(dtype))
        place.by_name(**given, **self.arrays, cursors=cursors, group=group)

    def locate(self, matrix: SparseTensor) -> tuple[dict[str, Array | int], tuple[int, int]]:
        """What `placed_entries` asks for, with each feature's column; and the places' shape."""
        (rows, depth, *_), group = self.traits, self.group()
        chunk_count = divide_up(rows, self.chunk)
        self.numbers = {"chunk": self.chunk, "chunk_count": chunk_count, "side": 1}
        places = round_up(self.chunk, group)  # in a chunk, with empty rows to fill its groups
        row_chunks, row_places = np.divmod(np.arange(rows), self.chunk)
        blocks, columns = np.divmod(np.arange(depth), self.block)
        given = csr_arguments(matrix) | {
            "row_places": row_chunks * places + row_places,
            "block_places": blocks * chunk_count * places,
            "column_of": columns,
        }
        return given, (self.block_count * chunk_count, places)

    def form_groups(self, counts: Array) -> tuple[Array, int]:
        """From each chunk's counts by row: where each row's entries start, and the total."""
        group = self.group()
        order = np.argsort(~counts, axis=1, kind="stable")
        longest = np.take_along_axis(counts, order[:, ::group], axis=1)
        rows = order.reshape(-1, group) * ROW_SCALE
        self.arrays["heads"] = np.column_stack([longest.ravel(), rows]).astype(np.uint16)
        sizes = longest.astype(np.int64) * group
        group_starts = np.cumsum(sizes).reshape(sizes.shape) - sizes
        self.arrays["starts"] = group_starts[:, 0].copy()
        cursors = np.empty(counts.shape, np.int64)
        in_order = group_starts[..., None] + np.arange(group)
        np.put_along_axis(cursors, order, in_order.reshape(counts.shape), axis=1)
        return cursors, int(sizes.sum())

    def unpack(self) -> Constant:
        return unpacked(self, _walk, self.arrays["heads"].shape[1] - 1)

    def multiply_pruned(self, *, one_token: bool) -> Kernel:
        return _multiply_pruned(self.group(), 1 if one_token else self.panel())


class Group(NamedTuple):
    """Some rows of one block. Their entries alternate, from `start` up to `stop`."""

    start: Int
    stop: Int
    chunk_start: Int  # the chunk's first row within the task
    chunk_sums: Pointer[Float]
    sums_pitch: int
    rows: Pointer[Int]  # within the chunk, times ROW_SCALE

    def sums(self, row: Int | int) -> Pointer[Float]:
        return self.chunk_sums + self.rows[row] * self.sums_pitch // ROW_SCALE


class Groups:
    """The arguments that describe SortedRows, and a loop over a task's groups of `size` rows."""

    def __init__(self, code: Code, task: TileTask, size: int, sums_pitch: int) -> None:
        self._code, self._task, self._size, self._sums_pitch = code, task, size, sums_pitch
        self.chunk, chunk_count = code.integer("chunk"), code.integer("chunk_count")
        self._heads = code.integers(np.uint16, "heads")
        self.columns = code.integers(np.uint8, "columns")
        self._first_chunk = task.block_number * chunk_count + task.first_row // self.chunk
        self.first_entry = code.integers(name="starts")[self._first_chunk]

    def each(self, *, with_empty: bool = False) -> Iterator[Group]:
        """Empty groups always come in the first block, which must write every sum."""
        code, task, size = self._code, self._task, self._size
        head_words = (self.chunk + (size - 1)) // size * (size + 1)
        heads = code.variable(self._heads + self._first_chunk * head_words)
        entry = code.variable(self.first_entry)
        shortest = 0 if with_empty else task.block_number.at_most(1).in_register()
        with code.loop(0, task.rows, self.chunk) as chunk_start:
            sums = (task.sums + chunk_start * self._sums_pitch).in_register()
            with code.loop(0, head_words, size + 1) as offset:
                head, start = heads.get() + offset, entry.get()
                length = head[0]
                with code.when(length >= shortest):
                    entry.set(start + length * size)
                    yield Group(start, entry.get(), chunk_start, sums, self._sums_pitch, head + 1)
            heads.set(heads.get() + head_words)


def _row_entries(code: Code, start: Int, stop: Int, member: Int, size: int) -> Iterator[Int]:
    """Those of one `member` of a group, in order."""
    side, length = code.integer("side"), (stop - start) // size
    with code.loop(0, length) as step:
        run = side.where(step < (length & (0 - side)), 1)
        within = step & (run - 1)
        yield start + (step - within) * size + member * run + within


@generated
def _multiply_pruned(code: Code, size: int, pitch: int) -> None:
    """Makes NaN of a sum whose entries meet fewer such values than there are."""
    task, lanes = TileTask(code), min(pitch, code.lanes)
    groups = Groups(code, task, size, pitch)

    def count(start: Pointer[Float]) -> Float:
        return code.vector(0.0, lanes).where(start.load(lanes).is_finite(), 1.0)

    with code.loop(0, task.lanes, lanes) as lane:
        present = code.variable(code.vector(0.0, lanes))
        with code.loop(0, task.features) as feature:
            present.set(present.get() + count(task.slice + feature * pitch + lane))
        with code.when((present.get() > 0.0).bits() > 0):
            for group in groups.each(with_empty=True):
                # A row that only fills up the group has the number of one in the next chunk.
                with (
                    code.loop(0, size) as row,
                    code.when(group.rows[row] < groups.chunk * ROW_SCALE),
                ):
                    met = code.variable(code.vector(0.0, lanes))
                    for entry in _row_entries(code, group.start, group.stop, row, size):
                        features = task.slice + groups.columns[entry] * pitch
                        met.set(met.get() + count(features + lane))
                    sums = group.sums(row) + lane
                    sums.store(sums.load(lanes).where(met.get() >= present.get(), math.nan))


def placed_entries(code: Code, index_type: np.dtype[Any], transposed: bool) -> Entries:
    """With, for each entry's row, its place in a table of blocks."""
    row_places, block_places = code.integers(name="row_places"), code.integers(name="block_places")
    for entry, row, feature in csr_entries(code, index_type, transposed):
        yield entry, block_places[feature] + row_places[row], feature


@generated
def _count_entries(code: Code, index_type: np.dtype[Any], transposed: bool) -> None:
    counts = code.integers(np.uint8, "counts")
    for _, place, _ in placed_entries(code, index_type, transposed):
        counts[place] += 1


@generated
def _place_entries(
    code: Code, index_type: np.dtype[Any], transposed: bool, bits: np.dtype[Any]
) -> None:
    cursors, column_of = code.integers(name="cursors"), code.integers(name="column_of")
    source, values = code.integers(bits, "source"), code.integers(bits, "values")
    columns, group = code.integers(np.uint8, "columns"), code.integer("group")
    for entry, place, feature in placed_entries(code, index_type, transposed):
        cursor = cursors[place]
        columns[cursor], values[cursor] = column_of[feature], source[entry]
        cursors[place] = cursor + group


def _walk(code: Code, size: int) -> Entries:
    block, chunk = code.integer("block"), code.integer("chunk")
    columns = code.integers(np.uint8, "columns")
    head, start = code.variable(code.integers(np.uint16, "heads")), code.variable(code.constant(0))
    with code.loop(0, code.integer("depth"), block) as first_feature:
        with code.loop(0, code.integer("rows"), chunk) as first_row, code.loop(0, chunk, size):
            stop = start.get() + head.get()[0] * size
            with code.loop(0, size) as member:
                row = first_row + head.get()[member + 1] // ROW_SCALE
                for entry in _row_entries(code, start.get(), stop, member, size):
                    with code.when(columns[entry] < block):
                        yield entry, row, first_feature + columns[entry]
            head.set(head.get() + (size + 1))
            start.set(stop)
