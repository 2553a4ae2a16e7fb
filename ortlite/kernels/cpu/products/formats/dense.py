"""Every value, as [block][row][input within the block], so that a task reads one stream."""

from __future__ import annotations

import functools
import operator
from typing import Any

import numpy as np

from ortlite.codegen.builder import Code
from ortlite.codegen.jit import Kernel, generated
from ortlite.codegen.memory import Pointer
from ortlite.codegen.target import CACHE_LINE, current_target
from ortlite.codegen.values import Float, Int, Mask
from ortlite.framework.arrays import Array
from ortlite.framework.rounding import divide_up
from ortlite.graph.ir import Constant
from ortlite.kernels.cpu.products.format import FLOATS, Packing, Traits, streaming_cost
from ortlite.kernels.cpu.products.non_finite import Zeros
from ortlite.kernels.cpu.products.tiles import (
    BLOCK,
    DenseRows,
    RowsFrom,
    TileTask,
    lane_totals,
    multiply_dense,
)
from ortlite.kernels.cpu.tiling import even_piece

_DOT_ROWS = 4
_WIDENED = 8  # at once
_WIDENED_SPARE_ROWS = 16  # Tiles read two register tiles on, or one step; and then a vector.


class Dense(Packing):
    name = "dense"
    kind = "dense"

    @classmethod
    def takes(cls, traits: Traits, *, one_token: bool) -> bool:
        has_absent = traits.zeros is Zeros.ABSENT and traits.density < 1
        return traits.dtype in FLOATS and not has_absent

    @classmethod
    def cost(cls, traits: Traits, *, one_token: bool) -> float:
        cycles = 0.5 / current_target().lanes
        return streaming_cost(traits.dtype.itemsize, cycles, traits.cached) if one_token else 1.0

    @classmethod
    def cut(cls, traits: Traits) -> tuple[int, int]:
        return even_piece(traits.depth, BLOCK), traits.chunk or 4 * current_target().dense_rows

    def pack(self, matrix: Constant, transposed: bool) -> None:
        rows, _, dtype, *_ = self.traits
        widened = _WIDENED_SPARE_ROWS + divide_up(current_target().lanes, self.block)
        spare = _DOT_ROWS - 1 if dtype == np.float32 else widened  # Tiles read on.
        memory = self.allocate((self.block_count * rows + spare, self.block), dtype)
        self.arrays, self.numbers = {"values": memory}, {"all_rows": rows, "block": self.block}
        self._blocks = memory[:-spare].reshape(self.block_count, rows, self.block)
        memory[-spare:] = 0
        self.fill_blocks(self._blocks, matrix, transposed)

    def unpack(self) -> Array:
        rows, depth, *_ = self.traits
        return self._blocks.transpose(1, 0, 2).reshape(rows, -1)[:, :depth]

    def tile(self) -> Kernel:
        return dense_tile(self.traits.dtype)

    def one_token_tile(self) -> Kernel:
        # A cached 16-bit weight waits for the adders, which widen it too. Others wait for memory.
        dtype, lanes = self.traits.dtype, current_target().lanes
        adjacent = lanes // _DOT_ROWS if self.traits.cached and dtype != np.float32 else 1
        return dense_one_token_tile(dtype, divide_up(self.block, lanes), adjacent)


FORMAT = Dense


def _rows_of(code: Code, task: TileTask, dtype: np.dtype[Any]) -> tuple[Pointer[Float], Int]:
    """The task's first row of weights, and the distance to the next."""
    block, all_rows = code.integer("block"), code.integer("all_rows")
    first = task.block_number * all_rows + task.first_row
    return code.floats(dtype, "values") + first * block, block


@generated
def dense_tile(code: Code, dtype: np.dtype[Any]) -> None:
    task = TileTask(code)
    weights, block = _rows_of(code, task, dtype)
    rows_from = _in_place if dtype == np.float32 else _widened
    multiply_dense(code, task, rows_from(code, task, weights, block))


def _in_place(code: Code, task: TileTask, weights: Pointer[Float], block: Int) -> RowsFrom:
    together = code.target.dense_rows

    def rows_from(first: Int) -> DenseRows:
        start = weights + first * block
        later = start + block * (2 * together)

        def fetch(feature: Int, count: int) -> None:
            for line in range(0, count * together, CACHE_LINE // weights.dtype.itemsize):
                (later + feature * together + line).prefetch()

        return DenseRows(start, block, meanwhile=fetch)

    return rows_from


def _widened(code: Code, task: TileTask, weights: Pointer[Float], block: Int) -> RowsFrom:
    """Two buffers take turns: the next rows are widened into one while the other is multiplied.

    To widen each weight as it is broadcast would halve the speed.
    """
    together, in_place = code.target.dense_rows, _in_place(code, task, weights, block)
    size, words = block * together, (together * BLOCK + 2 * _WIDENED) // 2 + CACHE_LINE // 8
    buffers = [code.local(words).aligned(CACHE_LINE).as_floats() for _ in range(2)]
    ready, spare = map(code.variable, buffers)

    def widen(source: Pointer[Float], result: Pointer[Float], start: Int | int) -> None:
        with code.loop(start, size, _WIDENED) as at:
            (result + at).store((source + at).load(_WIDENED))

    def rows_from(first: Int) -> DenseRows:
        narrow, current, following = in_place(first), ready.get(), spare.get()
        source = narrow.start + size
        ready.set(following)
        spare.set(current)
        widen(source, following, task.features * together)  # what a short block leaves out

        def widen_some(feature: Int, count: int) -> None:
            narrow.meanwhile(feature, count)
            for at in range(0, count * together, _WIDENED):
                place = feature * together + at
                (following + place).store((source + place).load(_WIDENED))

        return DenseRows(current, block, meanwhile=widen_some)

    widen(weights, ready.get(), 0)
    return rows_from


@generated
def dense_one_token_tile(code: Code, dtype: np.dtype[Any], vectors: int, adjacent: int) -> None:
    """A dot product for each row, which is so many `vectors` long.

    The rows are read as a few streams, far apart. The processor then has more loads in flight than
    any prefetching of one stream gives it. The `adjacent` rows of each share one sum across lanes.
    """
    task, lanes = TileTask(code), code.lanes
    weights, block = _rows_of(code, task, dtype)
    *whole, last = range(0, vectors * lanes, lanes)
    masks = {**dict.fromkeys(whole), last: code.first_lanes(block - last)}
    features = {
        at: (task.slice + at).load(lanes, code.first_lanes(task.features - at)) for at in masks
    }
    part = (task.rows + (_DOT_ROWS * adjacent - 1)) // (_DOT_ROWS * adjacent) * adjacent
    with code.loop(0, part, adjacent) as first:
        rows, totals = [first + part * n for n in range(_DOT_ROWS)], []
        for row in [row + n for row in rows for n in range(adjacent)]:
            start = (weights + row * block).in_register()
            terms = [_part_of_row(start + at, lanes, on) * features[at] for at, on in masks.items()]
            totals.append(functools.reduce(operator.add, terms))
        sums = lane_totals(totals)
        for n, row in enumerate(rows):
            own = sums.shuffle(sums, range(n * adjacent, (n + 1) * adjacent))
            (task.sums + row).store((task.sums + row).load(adjacent) + own)


def _part_of_row(start: Pointer[Float], lanes: int, mask: Mask | None) -> Float:
    """Only AVX-512 masks a load of 16-bit items, so these read on into the spare rows."""
    if mask is None or start.dtype == np.float32:
        return start.load(lanes, mask)
    return start.load(lanes).where(mask, 0.0)
