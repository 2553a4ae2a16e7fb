"""Sparse 8-bit rows across the lanes, for processors that can shuffle 64 bytes at once.

A step has a quad of weights for each of a group's rows, and picks their features from a window: 64
neighbouring features of one token. So it takes one shuffle and one `dot` for each token, and no
lane is idle however few tokens there are. Windows overlap by half, which lets a row run ahead of
the others; one that has nothing left in the window is padded with zeros. In each block and chunk,
rows are sorted by their count. A group's head is its count of steps, and then its rows.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from ortlite.codegen.builder import Code
from ortlite.codegen.jit import Kernel, generated
from ortlite.codegen.memory import Pointer
from ortlite.codegen.quads import QUAD, dot, look_up_bytes, looks_up_bytes, zipped_bytes
from ortlite.codegen.values import Int
from ortlite.framework.arrays import Array
from ortlite.framework.rounding import divide_up, round_up
from ortlite.framework.sparse_tensor import SparseTensor
from ortlite.graph.ir import Constant
from ortlite.kernels.cpu.layout.copying import flipped
from ortlite.kernels.cpu.products.entries import csr_arguments
from ortlite.kernels.cpu.products.format import Packing, Traits, streaming_cost
from ortlite.kernels.cpu.products.integer_tiles import BYTE_BLOCK, ROW_QUADS, IntegerTask, scattered
from ortlite.kernels.cpu.products.sorted_rows import shared_chunk
from ortlite.kernels.cpu.tiling import PANEL, even_piece
from ortlite.sparse.host import as_csr, densify

GROUP = 16  # rows; and the most tokens in one pass, so that their sums form a square
_WINDOW, _STRIDE = 64, 32  # features in a window, and from one to the next
_STEP = 2 * GROUP  # quads: the picks, then the weights
_SQUARE = GROUP * GROUP  # quads in one window of every token of a pass
_PREFETCH_STEPS = 24


class WindowedQuads(Packing):
    name = "windows"
    kind = "sparse"
    few_tokens = 48

    @classmethod
    def takes(cls, traits: Traits, *, one_token: bool) -> bool:
        return traits.dtype == np.int8 and looks_up_bytes()

    @classmethod
    def cost(cls, traits: Traits, *, one_token: bool) -> float:
        padded = 0.95 * traits.density + 0.06  # fitted to weights that were pruned by magnitude
        return streaming_cost(2 * padded, padded / GROUP) if one_token else 0.04 + 1.85 * padded

    @classmethod
    def cut(cls, traits: Traits) -> tuple[int, int]:
        block = even_piece(traits.depth, BYTE_BLOCK, _WINDOW)
        return block, traits.chunk or shared_chunk(traits.rows, GROUP)

    def pack(self, matrix: Constant, transposed: bool) -> None:
        array = densify(matrix) if isinstance(matrix, SparseTensor) else matrix
        array, (rows, depth, *_) = array.T if transposed else array, self.traits
        parts = [
            _packed(array[row : row + self.chunk, first : first + self.block], self.chunk)
            for first in range(0, depth, self.block)
            for row in range(0, rows, self.chunk)
        ]
        heads, windows, steps = zip(*parts, strict=True)
        starts = np.cumsum([0, *map(len, steps)])
        memory = self.allocate((int(starts[-1]) + 1, 2, GROUP, QUAD), np.int8)
        np.concatenate(steps, out=memory[:-1])
        self.arrays = {"heads": np.concatenate(heads), "starts": starts, "steps": memory}
        self.arrays["windows"] = np.concatenate(windows)
        self.numbers = {"chunk": self.chunk, "chunk_count": divide_up(rows, self.chunk)}

    def unpack(self) -> Array:
        (rows, depth, dtype, *_), heads = self.traits, self.arrays["heads"].astype(np.int64)
        chunks = np.arange(len(heads)) // divide_up(self.chunk, GROUP)
        blocks, chunks = np.divmod(chunks, self.numbers["chunk_count"])
        group_rows = chunks[:, None] * self.chunk + heads[:, 1:]
        firsts = np.repeat(group_rows * depth + blocks[:, None] * self.block, heads[:, 0], axis=0)
        firsts += self.arrays["windows"][:, None].astype(np.int64) * _STRIDE
        picks, weights = self.arrays["steps"][:-1].swapaxes(0, 1)
        return scattered((rows, depth), dtype, firsts[..., None] + picks, weights)

    def tile(self) -> Kernel:
        return windowed_quads_tile()

    def one_token_tile(self) -> Kernel:
        return windowed_quads_one_token_tile()


FORMAT = WindowedQuads


def _packed(part: Array, chunk: int) -> tuple[Array, Array, Array]:
    """The heads, windows and steps of one block of one chunk."""
    whole = np.zeros((round_up(chunk, GROUP), part.shape[1]), np.int8)
    whole[: len(part)] = part
    matrix = as_csr(whole)
    order = np.argsort(-np.diff(matrix.indptr.numpy()), kind="stable").reshape(-1, GROUP)
    heads = np.column_stack([np.zeros(len(order)), order]).astype(np.uint16)
    most = len(heads) * divide_up(part.shape[1], QUAD)  # Each step gets on by a quad or more.
    windows, steps = np.zeros(most, np.uint8), np.zeros((most, 2, GROUP, QUAD), np.int8)
    _take_steps(matrix.indices.dtype).by_name(
        **csr_arguments(matrix), heads=heads, groups=len(heads), windows=windows, steps=steps
    )
    count = int(heads[:, 0].sum())
    return heads, windows[:count], steps[:count].copy()


@generated
def _take_steps(code: Code, index_type: np.dtype[Any]) -> None:
    """Each step takes the last window that holds the earliest feature still to come."""
    indptr, indices = code.integers(index_type, "indptr"), code.integers(index_type, "indices")
    source, heads = code.integers(np.int8, "source"), code.integers(np.uint16, "heads")
    windows, steps = code.integers(np.uint8, "windows"), code.integers(np.int8, "steps")
    cursors, stops = code.local(GROUP), code.local(GROUP)
    step = code.variable(code.constant(0))
    with code.loop(0, code.integer("groups")) as group:
        head, first_step = heads + group * (GROUP + 1), step.get()
        with code.loop(0, GROUP) as member:
            cursors[member], stops[member] = (indptr[head[member + 1] + n] for n in range(2))
        with code.repeat() as leave:
            earliest = code.variable(code.constant(BYTE_BLOCK))
            with code.loop(0, GROUP) as member, code.when(cursors[member] < stops[member]):
                earliest.set(earliest.get().at_most(indices[cursors[member]]))
            leave(earliest.get().equals(BYTE_BLOCK))
            windows[step.get()] = window = earliest.get() // _STRIDE
            with code.loop(0, GROUP) as member:
                picks = steps + (step.get() * _STEP + member) * QUAD
                first = cursors[member]
                with code.loop(first, stops[member].at_most(first + QUAD)) as entry:
                    pick = indices[entry] - window * _STRIDE
                    fits = pick < _WINDOW
                    picks[entry - first] = pick.where(fits, 0)
                    picks[entry - first + GROUP * QUAD] = source[entry].where(fits, 0)
                    cursors[member] = (entry + 1).where(fits, cursors[member])
            step.set(step.get() + 1)
        head[0] = step.get() - first_step


class _Steps:
    """The arguments that describe the packing, and loops over it."""

    def __init__(self, code: Code, task: IntegerTask) -> None:
        self._code, self._task, self._chunk = code, task, code.integer("chunk")
        self._steps, self._windows = (
            code.integers(np.int32, "steps"),
            code.integers(np.uint8, "windows"),
        )
        number = task.block_number * code.integer("chunk_count") + task.first_row // self._chunk
        self._head_words = (self._chunk + (GROUP - 1)) // GROUP * (GROUP + 1)
        self._heads = code.integers(np.uint16, "heads") + number * self._head_words
        self._first = code.integers(name="starts")[number]

    def groups(self) -> Iterator[tuple[Int, Int, Int, Pointer[Int]]]:
        """Where each one's steps start and stop, its chunk's first row, and its rows in that."""
        code = self._code
        heads, start = code.variable(self._heads), code.variable(self._first)
        with code.loop(0, self._task.rows, self._chunk) as chunk_start:
            with code.loop(0, self._head_words, GROUP + 1) as offset:
                head, first = heads.get() + offset, start.get()
                start.set(first + head[0])
                yield first, start.get(), chunk_start, head + 1
            heads.set(heads.get() + self._head_words)

    def totals(
        self, start: Int, stop: Int, table: Pointer[Int], pitch: int, tokens: int
    ) -> list[Int]:
        """A group's sums for each token. Its windows are `pitch` quads apart."""
        code = self._code
        totals = [code.variable(code.integer_vector(0)) for _ in range(tokens)]
        with code.loop(start, stop) as number:
            step = (self._steps + number * _STEP).in_register()
            window = (table + self._windows[number] * pitch).in_register()
            for half in (0, GROUP):
                (step + (_PREFETCH_STEPS * _STEP + half)).prefetch()
            picks, weights = step.load(GROUP), (step + GROUP).load(GROUP)
            for token, total in enumerate(totals):
                features = look_up_bytes((window + token * GROUP).load(GROUP), picks)
                total.set(dot(total.get(), features, weights))
        return [total.get() for total in totals]


@generated
def windowed_quads_tile(code: Code) -> None:
    task, square = IntegerTask(code), code.integers(np.int32, "spare")
    steps, origins = _Steps(code, task), code.integers(np.int32, "origins")
    table = square + 2 * _SQUARE
    with code.loop(0, task.lanes, GROUP) as lane:
        _fill_windows(code, task, lane, table)
        tokens = (task.lanes - lane).at_most(GROUP)
        for start, stop, chunk_start, rows in steps.groups():
            for count in code.cases(tokens, range(1, GROUP + 1)):
                for token, total in enumerate(steps.totals(start, stop, table, _SQUARE, count)):
                    (square + token * GROUP).store(total)
            by_row = flipped([(square + token * GROUP).load(GROUP) for token in range(GROUP)])
            sums = (task.totals + (chunk_start * PANEL + lane)).in_register()
            with code.when(task.block_number.equals(0)):
                firsts = (origins + chunk_start).in_register()
                for member, total in enumerate(by_row):
                    row = rows[member]
                    (sums + row * PANEL).store(total + firsts[row])
            with code.when(task.block_number > 0):
                for member, total in enumerate(by_row):
                    place = sums + rows[member] * PANEL
                    place.store(place.load(GROUP) + total)


def _fill_windows(code: Code, task: IntegerTask, lane: Int, table: Pointer[Int]) -> None:
    """As [window][token][feature]. Half of the window before the first is written too."""
    half = GROUP // 2
    with code.loop(0, task.features, _WINDOW) as first:
        rows = task.quads + (first * ROW_QUADS + lane // QUAD)
        short = [(rows + n * ROW_QUADS).load(GROUP // QUAD) for n in range(_WINDOW)]
        quads = [zipped_bytes(short[n : n + QUAD]) for n in range(0, _WINDOW, QUAD)]
        window = table + first // _STRIDE * _SQUARE
        for token, features in enumerate(flipped(quads)):
            place = window + token * GROUP
            place.store(features)
            (place + (half - _SQUARE)).store(features.shuffle(features, range(half)))
            (place + _SQUARE).store(features.shuffle(features, range(half, GROUP)))


@generated
def windowed_quads_one_token_tile(code: Code) -> None:
    task, finished = IntegerTask(code), code.integers(np.int32, "spare")
    steps = _Steps(code, task)
    for start, stop, chunk_start, rows in steps.groups():
        finished.store(steps.totals(start, stop, task.quads, _STRIDE // QUAD, 1)[0])
        scalars = finished.in_register()  # Loads are quicker than taking a register apart.
        for member in range(GROUP):
            task.totals[chunk_start + rows[member]] += scalars[member]
