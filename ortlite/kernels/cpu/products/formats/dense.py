"""Every value, as [block][row][input within the block], so that a task reads one stream."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from ortlite.codegen.builder import Code
from ortlite.codegen.jit import Kernel, generated
from ortlite.codegen.memory import Pointer
from ortlite.codegen.script import ABSOLUTE
from ortlite.codegen.target import CACHE_LINE, current_target
from ortlite.codegen.team import current_team
from ortlite.codegen.values import Float, Int
from ortlite.framework.arrays import Array, address_of
from ortlite.framework.rounding import divide_up
from ortlite.framework.sparse_tensor import SparseTensor
from ortlite.graph.ir import Constant
from ortlite.kernels.cpu.layout.copying import copy_stage
from ortlite.kernels.cpu.products.format import FLOATS, Packing, Traits, streaming_cost
from ortlite.kernels.cpu.products.non_finite import Zeros
from ortlite.kernels.cpu.products.tiles import BLOCK, DenseRows, TileTask, multiply_dense
from ortlite.kernels.cpu.tiling import even_piece
from ortlite.plan.views import View
from ortlite.sparse.host import densify

_DOT_ROWS = 4
_PREFETCH_BYTES = 4096


class Dense(Packing):
    name = "dense"
    kind = "dense"

    @classmethod
    def takes(cls, traits: Traits, *, one_token: bool) -> bool:
        has_absent = traits.zeros is Zeros.ABSENT and traits.density < 1
        return traits.dtype in FLOATS and not has_absent

    @classmethod
    def cost(cls, traits: Traits, *, one_token: bool) -> float:
        cycles = 1 / current_target().lanes
        return streaming_cost(traits.dtype.itemsize, cycles) if one_token else 1.0

    @classmethod
    def cut(cls, traits: Traits) -> tuple[int, int]:
        return even_piece(traits.depth, BLOCK), traits.chunk or 4 * current_target().dense_rows

    def pack(self, matrix: Constant, transposed: bool) -> None:
        array = densify(matrix) if isinstance(matrix, SparseTensor) else matrix
        array = np.require(array.T if transposed else array, requirements="A")
        rows, depth, dtype, *_ = self.traits
        memory = self.allocate((self.block_count * rows + _DOT_ROWS - 1, self.block), dtype)
        self.arrays, self.numbers = {"values": memory}, {"all_rows": rows, "block": self.block}
        values = self._blocks()
        # The one-token tile reads whole blocks, and whole sets of rows.
        memory[1 - _DOT_ROWS :] = values[-1, :, depth - (self.block_count - 1) * self.block :] = 0
        stages = []
        for first, block in zip(range(0, depth, self.block), values, strict=True):
            source = array[:, first : first + self.block]
            if dtype == np.float32:
                stages.append(copy_stage(_view(source), _view(block[:, : source.shape[1]])))
            else:
                block[:, : source.shape[1]] = source
        current_team().run_stages(*stages)

    def unpack(self) -> Array:
        rows, depth, *_ = self.traits
        return self._blocks().transpose(1, 0, 2).reshape(rows, -1)[:, :depth]

    def _blocks(self) -> Array:
        return self.arrays["values"][: 1 - _DOT_ROWS].reshape(self.block_count, -1, self.block)

    def tile(self) -> Kernel:
        return dense_tile(self.traits.dtype)

    def one_token_tile(self) -> Kernel:
        return dense_one_token_tile(
            self.traits.dtype, divide_up(self.block, current_target().lanes)
        )


FORMAT = Dense


def _view(array: Array) -> View:
    return View.of(array, ABSOLUTE, address_of(array))


def _rows_of(code: Code, task: TileTask, dtype: np.dtype[Any]) -> tuple[Pointer[Float], Int]:
    """The task's first row of weights, and the distance to the next."""
    block, all_rows = code.integer("block"), code.integer("all_rows")
    first = task.block_number * all_rows + task.first_row
    return code.floats(dtype, "values") + first * block, block


@generated
def dense_tile(code: Code, dtype: np.dtype[Any]) -> None:
    task, together = TileTask(code), code.target.dense_rows
    weights, block = _rows_of(code, task, dtype)
    if dtype == np.float32:
        multiply_dense(code, task, lambda first: DenseRows(weights + first * block, block))
        return
    widened = code.local(together * BLOCK // 2 + CACHE_LINE // 8).aligned(CACHE_LINE).as_floats()

    def widen(first: Int) -> DenseRows:
        """Whole vectors at once: to widen each weight as it is broadcast would halve the speed."""
        source = weights + first * block
        for offset, mask in code.vectors((task.rows - first).at_most(together) * block):
            (widened + offset).store((source + offset).load(code.lanes, mask))
        return DenseRows(widened, block, source=source)

    multiply_dense(code, task, widen)


@generated
def dense_one_token_tile(code: Code, dtype: np.dtype[Any], vectors: int) -> None:
    """A dot product for each row, which is so many `vectors` long."""
    task, lanes = TileTask(code), code.lanes
    weights, block = _rows_of(code, task, dtype)
    *whole, last = range(0, vectors * lanes, lanes)
    masks = {**dict.fromkeys(whole), last: code.first_lanes(block - last)}
    features = {
        at: (task.slice + at).load(lanes, code.first_lanes(task.features - at)) for at in masks
    }
    row = code.variable(weights)
    with code.loop(0, task.rows, _DOT_ROWS) as first:
        totals = []
        for _ in range(_DOT_ROWS):
            for line in range(0, vectors * lanes * dtype.itemsize, CACHE_LINE):
                (row.get() + (_PREFETCH_BYTES + line) // dtype.itemsize).prefetch(level=2)
            terms = [
                (row.get() + at).load(lanes, mask) * features[at] for at, mask in masks.items()
            ]
            totals.append(functools.reduce(operator.add, terms))
            row.set((row.get() + block).in_register())
        sums = task.sums + first
        sums.store(sums.load(_DOT_ROWS) + _totals(totals))


def _totals(vectors: Sequence[Float]) -> Float:
    """A vector with the sum of each one's lanes."""
    count, step = len(vectors), 1
    while len(vectors) > 1:
        lanes = range(vectors[0].lanes)
        own = [n + len(lanes) if n & step else n for n in lanes]
        beside = [pick ^ step for pick in own]
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors, step = [a.shuffle(b, own) + a.shuffle(b, beside) for a, b in pairs], 2 * step
    total = vectors[0]
    while (half := total.lanes // 2) >= count:
        total = total.shuffle(total, range(half)) + total.shuffle(total, range(half, 2 * half))
    return total
