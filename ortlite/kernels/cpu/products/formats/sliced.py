"""Sliced ELL, for one token and few entries: a group of sparse rows lies across the lanes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ortlite.codegen.builder import Code
from ortlite.codegen.jit import Kernel, generated
from ortlite.codegen.memory import Pointer
from ortlite.codegen.target import current_target
from ortlite.codegen.values import Float, Int
from ortlite.kernels.cpu.products.format import FLOATS, Traits, streaming_cost
from ortlite.kernels.cpu.products.sorted_rows import Groups, SortedRows
from ortlite.kernels.cpu.products.tiles import TileTask
from ortlite.kernels.cpu.tiling import even_piece

# With AVX-512 the slice is in registers. Either way it ends in the zero that padding reads.
_IN_REGISTERS, _IN_MEMORY = 128, 256
_PREFETCH_ENTRIES = 512


class SlicedRows(SortedRows):
    name = "sliced ELL"

    @classmethod
    def takes(cls, traits: Traits, *, one_token: bool) -> bool:
        return one_token and traits.dtype in FLOATS

    @classmethod
    def cost(cls, traits: Traits, *, one_token: bool) -> float:
        per_entry, block = 0.4 if _looks_up() else 0.66, cls.cut(traits)[0]
        nbytes = traits.density * (traits.dtype.itemsize + 1) + 2 / block
        return streaming_cost(nbytes, traits.density * per_entry + 3 / block, traits.cached)

    @classmethod
    def group(cls) -> int:
        return 16 if _looks_up() else 8

    @classmethod
    def cut(cls, traits: Traits) -> tuple[int, int]:
        longest = (_IN_REGISTERS if _looks_up() else _IN_MEMORY) - 1
        return even_piece(traits.depth, longest), cls.chunk_for(traits.rows)

    def one_token_tile(self) -> Kernel:
        return sliced_tile(self.traits.dtype)


FORMAT = SlicedRows


def _looks_up() -> bool:
    return current_target().has("avx512f")


@generated
def sliced_tile(code: Code, dtype: np.dtype[Any]) -> None:
    task, values, size = TileTask(code), code.floats(dtype, "values"), SlicedRows.group()
    groups, lanes = Groups(code, task, size, sums_pitch=1), min(size, code.lanes)
    table = [(task.slice + at).load(lanes) for at in range(0, _IN_REGISTERS * _looks_up(), lanes)]
    finished = code.local(size // 2).as_floats()
    for group in groups.each():
        totals = {lane: code.variable(code.vector(0.0, lanes)) for lane in range(0, size, lanes)}
        with code.loop(group.start, group.stop, size) as entry:
            (values + entry + _PREFETCH_ENTRIES).prefetch()
            (groups.columns + entry + _PREFETCH_ENTRIES).prefetch()
            for lane, total in totals.items():
                columns = groups.columns + entry + lane
                if table:
                    features = _looked_up(table, columns.load(lanes))
                else:
                    features = _loaded(code, task.slice, columns, lanes)
                total.set(total.get() + (values + entry + lane).load(lanes) * features)
        for lane, total in totals.items():
            (finished + lane).store(total.get())
        scalars = finished.in_register()  # Loads are quicker than taking a register apart.
        for row in range(size):
            group.sums(row)[0] += scalars[row]


def _looked_up(table: Sequence[Float], columns: Int) -> Float:
    if len(table) == 2:
        return table[0].look_up(table[1], columns)
    half = len(table) // 2
    is_low = (columns & (half * columns.lanes)).equals(0)
    return _looked_up(table[:half], columns).where(is_low, _looked_up(table[half:], columns))


def _loaded(code: Code, slice_: Pointer[Float], columns: Pointer[Int], lanes: int) -> Float:
    """Scalar loads beat a gather on most processors."""
    features = code.vector(0.0, lanes)
    for first in range(0, lanes, 4):
        word = (columns + first).as_integers(np.uint32)[0]
        for n in range(4):
            features = features.with_lane(first + n, slice_[(word >> (8 * n)) & 0xFF])
    return features
