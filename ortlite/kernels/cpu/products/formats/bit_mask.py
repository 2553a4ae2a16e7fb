"""The non-zeros and a bit for each element, for one token: vectors are expanded in registers.

A strip of 64 rows lies along the lanes. It has a word of bits for each input feature, and its
values follow in that order. The expanded zeros are multiplied, so inf and NaN need no remedy.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import numpy as np

from ortlite.codegen.builder import Code
from ortlite.codegen.jit import Kernel, generated
from ortlite.codegen.target import CACHE_LINE, current_target
from ortlite.framework.arrays import Array
from ortlite.framework.rounding import divide_up
from ortlite.framework.sparse_tensor import SparseTensor
from ortlite.graph.ir import Constant
from ortlite.kernels.cpu.products.entries import (
    Entries,
    bits_of,
    csr_arguments,
    csr_entries,
    unpacked,
)
from ortlite.kernels.cpu.products.format import FLOATS, Packing, Traits, streaming_cost
from ortlite.kernels.cpu.products.non_finite import Zeros
from ortlite.kernels.cpu.products.tiles import LONG_BLOCK, TileTask
from ortlite.kernels.cpu.tiling import even_piece
from ortlite.sparse.host import as_csr

_STRIP = 64
_PREFETCH_BYTES, _PREFETCH_WORDS = 4096, 128


class BitMask(Packing):
    name = "a bit mask"
    kind = "sparse"

    @classmethod
    def takes(cls, traits: Traits, *, one_token: bool) -> bool:
        return one_token and traits.dtype in FLOATS and traits.zeros is not Zeros.ABSENT

    @classmethod
    def cost(cls, traits: Traits, *, one_token: bool) -> float:
        target = current_target()
        cycles = 0.18 if target.has("avx512f") else 0.22 if target.has("avx2") else 1.2
        padded = divide_up(traits.rows, _STRIP) * _STRIP / traits.rows
        nbytes = traits.density * traits.dtype.itemsize + padded / 8
        return streaming_cost(nbytes, cycles * padded, traits.cached)

    @classmethod
    def cut(cls, traits: Traits) -> tuple[int, int]:
        return even_piece(traits.depth, LONG_BLOCK), _STRIP

    def pack(self, matrix: Constant, transposed: bool) -> None:
        matrix, (rows, depth, dtype, *_) = as_csr(matrix), self.traits
        masks = self.allocate((divide_up(rows, _STRIP), depth), np.uint64)
        masks.fill(0)
        given: dict[str, Array | int] = {**csr_arguments(matrix), "masks": masks, "depth": depth}
        _mark_entries(matrix.indices.dtype, transposed).by_name(**given)

        counts = np.bitwise_count(masks)
        starts = np.cumsum(counts, dtype=np.int64).reshape(masks.shape) - counts
        values = self.allocate((matrix.nnz + _STRIP,), dtype)  # The tile reads whole vectors.
        values[matrix.nnz :] = 0
        place = _place_entries(matrix.indices.dtype, transposed, bits_of(dtype))
        place.by_name(**given, starts=starts, values=values)
        self.arrays = {"masks": masks, "values": values, "starts": starts[:, :: self.block].copy()}
        self.numbers = {"depth": depth, "block": self.block, "block_count": self.block_count}

    def unpack(self) -> SparseTensor:
        return unpacked(self, _walk)

    def one_token_tile(self) -> Kernel:
        lines = self.traits.density * _STRIP * self.traits.dtype.itemsize / CACHE_LINE
        return bit_mask_tile(self.traits.dtype, int(lines) + 1)

    def form(self) -> Hashable:
        return super().form(), self.one_token_tile()


FORMAT = BitMask


@generated
def bit_mask_tile(code: Code, dtype: np.dtype[Any], lines: int) -> None:
    """A word's values take up to so many cache `lines`, on average."""
    task = TileTask(code)
    lanes = code.lanes if code.target.has("avx512f") else min(code.lanes, 8)
    all_masks, all_values = code.integers(name="masks"), code.floats(dtype, "values")
    depth, block = code.integer("depth"), code.integer("block")
    starts, block_count = code.integers(name="starts"), code.integer("block_count")
    with code.loop(0, task.rows, _STRIP) as row:
        strip = (task.first_row + row) // _STRIP
        masks = all_masks + strip * depth + task.block_number * block
        values = code.variable(all_values + starts[strip * block_count + task.block_number])
        totals = {lane: code.variable(code.vector(0.0, lanes)) for lane in range(0, _STRIP, lanes)}
        with code.loop(0, task.features) as feature:
            for line in range(lines):
                (values.get() + (_PREFETCH_BYTES + line * CACHE_LINE) // dtype.itemsize).prefetch()
            (masks + feature + _PREFETCH_WORDS).prefetch()
            factor, word = code.vector(task.slice[feature], lanes), masks[feature]
            for lane, total in totals.items():
                if lanes == 8:  # A load is quicker than a shift and a mask.
                    bits = (masks + feature).as_integers(np.uint8)[lane // 8]
                else:
                    bits = (word >> lane) & ((1 << lanes) - 1)
                total.set(total.get() + values.get().expand(lanes, bits) * factor)
                values.set((values.get() + bits.count_bits()).in_register())
        for lane, total in totals.items():
            sums = task.sums + row + lane
            sums.store(sums.load(lanes) + total.get())


def _words(code: Code, index_type: np.dtype[Any], transposed: bool) -> Entries:
    """Each entry's number, the number of its word, and its bit there."""
    depth = code.integer("depth")
    for entry, row, feature in csr_entries(code, index_type, transposed):
        yield entry, row // _STRIP * depth + feature, code.constant(1) << row % _STRIP


@generated
def _mark_entries(code: Code, index_type: np.dtype[Any], transposed: bool) -> None:
    masks = code.integers(name="masks")
    for _, word, bit in _words(code, index_type, transposed):
        masks[word] |= bit


@generated
def _place_entries(
    code: Code, index_type: np.dtype[Any], transposed: bool, bits: np.dtype[Any]
) -> None:
    masks, starts = code.integers(name="masks"), code.integers(name="starts")
    source, values = code.integers(bits, "source"), code.integers(bits, "values")
    for entry, word, bit in _words(code, index_type, transposed):
        values[starts[word] + (masks[word] & (bit - 1)).count_bits()] = source[entry]


def _walk(code: Code) -> Entries:
    masks, depth = code.integers(name="masks"), code.integer("depth")
    entry = code.variable(code.constant(0))
    with code.loop(0, code.integer("rows"), _STRIP) as first_row, code.loop(0, depth) as feature:
        rest = code.variable(masks[first_row // _STRIP * depth + feature])
        with code.loop(0, rest.get().count_bits()):
            yield entry.get(), first_row + rest.get().lowest_bit(), feature
            rest.set(rest.get() & (rest.get() - 1))
            entry.set(entry.get() + 1)
