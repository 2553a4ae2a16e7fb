"""The layout of sparse 8-bit rows that lie across the lanes, and pick their features by a shuffle.

A step has a quad of weights for each of a group's rows, and picks their features from a window:
neighbouring features of one token. So it takes one shuffle and one `dot` for each token, and no
lane is idle however few tokens there are. Windows overlap, which lets a row run ahead of the
others; one that has nothing left in the window is padded with zeros. In each block and chunk, rows
are sorted by their count. A group's head is its count of steps, and then its rows.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple

import numpy as np

from ortlite.codegen.builder import Code
from ortlite.codegen.jit import generated
from ortlite.codegen.memory import Pointer
from ortlite.codegen.quads import PAIR_LIMIT, QUAD, Dot, zipped_bytes
from ortlite.codegen.values import Int
from ortlite.framework.arrays import Array
from ortlite.framework.rounding import divide_up, round_up
from ortlite.framework.sparse_tensor import SparseTensor
from ortlite.graph.ir import Constant
from ortlite.kernels.cpu.layout.copying import flipped
from ortlite.kernels.cpu.products.entries import csr_arguments
from ortlite.kernels.cpu.products.format import Packing
from ortlite.kernels.cpu.products.integer_tiles import BYTE_BLOCK, ROW_QUADS, IntegerTask, scattered
from ortlite.kernels.cpu.tiling import PANEL
from ortlite.sparse.host import as_csr, densify

_SORTING_NETWORK = ((0, 1), (2, 3), (0, 2), (1, 3), (1, 2))


class Geometry(NamedTuple):
    group: int  # rows, one for each lane
    window: int  # features
    stride: int  # from one window to the next


class Windows(Packing):
    kind = "sparse"
    geometry: ClassVar[Geometry]

    def pack(self, matrix: Constant, transposed: bool) -> None:
        array = densify(matrix) if isinstance(matrix, SparseTensor) else matrix
        array, (rows, depth, *_) = array.T if transposed else array, self.traits
        parts = [
            self._packed(array[row : row + self.chunk, first : first + self.block])
            for first in range(0, depth, self.block)
            for row in range(0, rows, self.chunk)
        ]
        heads, *steps = zip(*parts, strict=True)
        starts = np.cumsum([0, *map(len, steps[0])])
        self.arrays = {"heads": np.concatenate(heads), "starts": starts}
        for name, pieces in zip(("windows", "picks", "values"), steps, strict=True):
            shape = (int(starts[-1]) + 1, *pieces[0].shape[1:])  # never empty
            self.arrays[name] = self.allocate(shape, pieces[0].dtype)
            np.concatenate(pieces, out=self.arrays[name][:-1])
        self.numbers = {"chunk": self.chunk, "chunk_count": divide_up(rows, self.chunk)}

    def unpack(self) -> Array:
        (rows, depth, dtype, *_), heads = self.traits, self.arrays["heads"].astype(np.int64)
        windows, picks, values = (self.arrays[name][:-1] for name in ("windows", "picks", "values"))
        chunks = np.arange(len(heads)) // divide_up(self.chunk, self.geometry.group)
        blocks, chunks = np.divmod(chunks, self.numbers["chunk_count"])
        group_rows = chunks[:, None] * self.chunk + heads[:, 1:]
        firsts = np.repeat(group_rows * depth + blocks[:, None] * self.block, heads[:, 0], axis=0)
        firsts += windows[:, None].astype(np.int64) * self.geometry.stride
        return scattered((rows, depth), dtype, firsts[..., None] + self.decoded(picks), values)

    @staticmethod
    def encoded(picks: Array) -> Array:
        """Bytes of [steps, group, QUAD] as they are stored."""
        return picks.copy()

    @staticmethod
    def decoded(picks: Array) -> Array:
        return picks

    def _packed(self, part: Array) -> tuple[Array, Array, Array, Array]:
        """The heads, windows, picks and weights of one block of one chunk."""
        group = self.geometry.group
        whole = np.zeros((round_up(self.chunk, group), part.shape[1]), np.int8)
        whole[: len(part)] = part
        matrix = as_csr(whole)
        order = np.argsort(-np.diff(matrix.indptr.numpy()), kind="stable").reshape(-1, group)
        heads = np.column_stack([np.zeros(len(order)), order]).astype(np.uint16)
        most = len(heads) * divide_up(part.shape[1], 2)  # Each step gets on by a pair or more.
        windows, picks = np.empty(most, np.uint16), np.empty((most, group, QUAD), np.uint8)
        values = np.empty(picks.shape, np.int8)
        steps: dict[str, Array] = {"windows": windows, "picks": picks, "values": values}
        _take_steps(matrix.indices.dtype, self.geometry).by_name(
            **csr_arguments(matrix), **steps, heads=heads, groups=len(heads)
        )
        count = int(heads[:, 0].sum())
        return heads, windows[:count].copy(), self.encoded(picks[:count]), values[:count].copy()


@generated
def _take_steps(code: Code, index_type: np.dtype[Any], geometry: Geometry) -> None:
    """Each step takes the last window that holds the earliest feature still to come."""
    indptr, indices = code.integers(index_type, "indptr"), code.integers(index_type, "indices")
    source, heads = code.integers(np.int8, "source"), code.integers(np.uint16, "heads")
    windows = code.integers(np.uint16, "windows")
    picks, values = code.integers(np.uint8, "picks"), code.integers(np.int8, "values")
    group, step = geometry.group, code.variable(code.constant(0))
    cursors, stops = code.local(group), code.local(group)
    with code.loop(0, code.integer("groups")) as number:
        head, first_step = heads + number * (group + 1), step.get()
        with code.loop(0, group) as member:
            cursors[member], stops[member] = (indptr[head[member + 1] + n] for n in range(2))
        with code.repeat() as leave:
            earliest = code.variable(code.constant(BYTE_BLOCK))
            with code.loop(0, group) as member, code.when(cursors[member] < stops[member]):
                earliest.set(earliest.get().at_most(indices[cursors[member]]))
            leave(earliest.get().equals(BYTE_BLOCK))
            windows[step.get()] = window = earliest.get() // geometry.stride
            with code.loop(0, group) as member:
                first, origin = cursors[member], window * geometry.stride
                left, count, entries = stops[member] - first, code.constant(0), []
                for n in range(QUAD):
                    entry = (first + n).where(left > n, 0)  # There is one, or the loop had ended.
                    pick = indices[entry] - origin
                    count = (count + 1).where((left > n) & (pick < geometry.window), count)
                    entries.append(source[entry] * 256 + pick)
                count, entries = _quad_of(code, entries, count)
                for n, entry in enumerate(entries):
                    at = (step.get() * group + member) * QUAD + n
                    picks[at], values[at] = entry, entry >> 8
                cursors[member] = first + count
            step.set(step.get() + 1)
        head[0] = step.get() - first_step


def _quad_of(code: Code, entries: list[Int], most: Int) -> tuple[Int, list[Int]]:
    """As many of the first entries as `dot` can take, and zeros. Each is a weight over a byte."""
    count = code.variable(most)
    with code.repeat() as leave:
        quad = [entry.where(count.get() > n, 0) for n, entry in enumerate(entries)]
        fits = most >= 0
        if Dot.current().limits_pairs:  # The lowest pairs with the highest.
            for a, b in _SORTING_NETWORK:
                quad[a], quad[b] = quad[a].at_most(quad[b]), quad[a].at_least(quad[b])
            quad = [quad[0], quad[3], quad[1], quad[2]]
            for total in ((quad[n] >> 8) + (quad[n + 1] >> 8) for n in (0, 2)):
                fits &= (total >= -PAIR_LIMIT) & (total <= PAIR_LIMIT)
        leave(fits)
        count.set(count.get() - 1)
    return count.get(), quad


class Group(NamedTuple):
    """Some rows of one block, and where their steps start and stop."""

    start: Int
    stop: Int
    chunk_start: Int  # the chunk's first row within the task
    rows: Pointer[Int]  # within the chunk


class Steps:
    """The arguments that describe Windows, a loop over a task's groups, and their ends."""

    def __init__(self, code: Code, task: IntegerTask, size: int) -> None:
        self._code, self._task, self._size, self._chunk = code, task, size, code.integer("chunk")
        self.picks, self.values = (code.integers(np.int32, name) for name in ("picks", "values"))
        self.windows = code.integers(np.uint16, "windows")
        number = task.block_number * code.integer("chunk_count") + task.first_row // self._chunk
        self._head_words = (self._chunk + (size - 1)) // size * (size + 1)
        self._heads = code.integers(np.uint16, "heads") + number * self._head_words
        self._first = code.integers(name="starts")[number]

    def groups(self) -> Iterator[Group]:
        code = self._code
        heads, start = code.variable(self._heads), code.variable(self._first)
        with code.loop(0, self._task.rows, self._chunk) as chunk_start:
            with code.loop(0, self._head_words, self._size + 1) as offset:
                head, first = heads.get() + offset, start.get()
                start.set(first + head[0])
                yield Group(first, start.get(), chunk_start, head + 1)
            heads.set(heads.get() + self._head_words)

    def add_square(self, group: Group, square: Pointer[Int], lane: Int) -> None:
        """`square` has a vector of the group's sums for each of as many tokens, from `lane` on."""
        code, task, size = self._code, self._task, self._size
        by_row = flipped([(square + token * size).load(size) for token in range(size)])
        sums = (task.totals + (group.chunk_start * PANEL + lane)).in_register()
        with code.when(task.block_number.equals(0)):
            origins = (code.integers(np.int32, "origins") + group.chunk_start).in_register()
            for member, total in enumerate(by_row):
                row = group.rows[member]
                (sums + row * PANEL).store(total + origins[row])
        with code.when(task.block_number > 0):
            for member, total in enumerate(by_row):
                place = sums + group.rows[member] * PANEL
                place.store(place.load(size) + total)

    def add_vector(self, group: Group, totals: Int) -> None:
        """The group's sums for a single token."""
        finished = self._code.integers(np.int32, "spare")
        finished.store(totals)
        scalars = finished.in_register()  # Loads are quicker than taking a register apart.
        for member in range(self._size):
            self._task.totals[group.chunk_start + group.rows[member]] += scalars[member]


def by_token(task: IntegerTask, first: Int, lane: Int, lanes: int) -> list[Int]:
    """For each of `lanes` tokens from `lane` on, a vector of the slice's features from `first`."""
    rows = task.quads + (first * ROW_QUADS + lane // QUAD)
    short = [(rows + n * ROW_QUADS).load(lanes // QUAD) for n in range(QUAD * lanes)]
    return flipped([zipped_bytes(short[n : n + QUAD]) for n in range(0, len(short), QUAD)])
