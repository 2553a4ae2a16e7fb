"""Sparse 8-bit rows, as quads: four weights, and their four one-byte columns.

The layout is that of SortedRows, with a quad for an entry. For many tokens a tile takes row after
row, and interleaves the four features of each quad. For one, a group's rows lie across the lanes.
A weight that does not fit a byte is several entries in one column, and padding has the weight 0.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from ortlite.codegen.builder import Code
from ortlite.codegen.jit import Kernel, generated
from ortlite.codegen.memory import Pointer
from ortlite.codegen.quads import PAIR_LIMIT, QUAD, Dot, dot
from ortlite.codegen.target import CACHE_LINE
from ortlite.codegen.values import Int
from ortlite.framework.arrays import Array
from ortlite.graph.ir import Constant
from ortlite.kernels.cpu.products.format import INTEGERS, Traits, streaming_cost
from ortlite.kernels.cpu.products.integer_tiles import (
    ROW_QUADS,
    IntegerRegisters,
    IntegerTask,
    deal_slice,
    quads_of,
    scattered,
)
from ortlite.kernels.cpu.products.sorted_rows import ROW_SCALE, Groups, SortedRows, placed_entries
from ortlite.kernels.cpu.products.tiles import widths
from ortlite.kernels.cpu.tiling import PANEL, even_piece
from ortlite.sparse.host import as_csr

GROUP = 16
_BLOCK = 256  # what a one-byte column reaches
_KINDS = 4  # of weights: large and small positive ones, then large and small negative ones
_FIXED_COST = 0.05
_PREFETCH_QUADS = 256


class SparseQuads(SortedRows):
    """The low bits of a row's number in a head count its quads of padding, as far as they reach."""

    name = "sparse quads"

    @classmethod
    def takes(cls, traits: Traits, *, one_token: bool) -> bool:
        return traits.dtype in INTEGERS

    @classmethod
    def break_even_density(cls) -> float:
        return 0.55 if Dot.current().limits_pairs else 0.5

    @classmethod
    def cost(cls, traits: Traits, *, one_token: bool) -> float:
        if not one_token:
            return _FIXED_COST + (1 - _FIXED_COST) * traits.density / cls.break_even_density()
        entries = traits.density + 2 / _BLOCK
        return streaming_cost(2 * entries + 2 / _BLOCK, entries + 2 / _BLOCK)

    @classmethod
    def group(cls) -> int:
        return GROUP

    @classmethod
    def cut(cls, traits: Traits) -> tuple[int, int]:
        return even_piece(traits.depth, _BLOCK), traits.chunk or cls.chunk_for(traits.rows)

    def pack(self, matrix: Constant, transposed: bool) -> None:
        """Two weights of one sign become neighbours only if both are small."""
        matrix = as_csr(matrix)
        given, shape = self.locate(matrix)
        variant = matrix.indices.dtype, transposed, self.traits.dtype
        counts = np.zeros((*shape, _KINDS), np.uint16)
        _count_pieces(*variant).by_name(**given, counts=counts)
        large_plus, small_plus, large_minus, small_minus = np.moveaxis(counts, -1, 0)
        plus, minus = large_plus + small_plus, large_minus + small_minus
        room = np.maximum(
            plus + np.maximum(large_plus, minus), minus + np.maximum(large_minus, plus)
        )
        quads = (room + (QUAD - 1)) // QUAD
        cursors, size = self.form_groups(quads)
        heads = self.arrays["heads"].reshape(len(quads), -1, GROUP + 1)
        in_order = np.sort(quads, axis=1)[:, ::-1].reshape(len(quads), -1, GROUP)
        heads[..., 1:] += np.minimum(heads[..., :1] - in_order, ROW_SCALE - 1)
        for name, dtype in (("values", np.int8), ("columns", np.uint8)):
            self.arrays[name] = self.allocate((size + 1, QUAD), dtype)
            self.arrays[name].fill(0)
        counts[..., 1::2], counts[..., ::2] = counts[..., ::2], 0  # Small ones follow the large.
        place = _place_pieces(*variant)
        place.by_name(**given, **self.arrays, ranks=counts, quads=quads, cursors=cursors)

    def unpack(self) -> Array:
        (rows, depth, dtype, *_), heads = self.traits, self.arrays["heads"].astype(np.int64)
        chunks = np.arange(len(heads)) // (len(heads) // len(self.arrays["starts"]))
        blocks, chunks = np.divmod(chunks, self.numbers["chunk_count"])
        group_rows = chunks[:, None] * self.chunk + heads[:, 1:] // ROW_SCALE
        firsts = np.repeat(group_rows * depth + blocks[:, None] * self.block, heads[:, 0], axis=0)
        values, columns = self.arrays["values"][:-1], self.arrays["columns"][:-1]
        return scattered((rows, depth), dtype, firsts.reshape(-1, 1) + columns, values)

    def tile(self) -> Kernel:
        return sparse_quads_tile()

    def one_token_tile(self) -> Kernel:
        return sparse_quads_one_token_tile()


FORMAT = SparseQuads


@generated
def sparse_quads_tile(code: Code) -> None:
    task, values = IntegerTask(code), code.integers(np.int32, "values")
    groups = Groups(code, task, GROUP, PANEL)
    deal_slice(code, task)
    for vectors in widths(code, task.lanes, PANEL // code.lanes):
        for group in groups.each():
            with code.loop(0, GROUP) as member:
                head, ahead = group.rows[member], group.stop + member * (CACHE_LINE // QUAD)
                (values + ahead).prefetch()
                (groups.columns + ahead * QUAD).prefetch()
                row = group.chunk_start + head // ROW_SCALE
                registers = IntegerRegisters(code, task, [row], 0, vectors)
                stop = group.stop - head % ROW_SCALE * GROUP
                with code.loop(group.start + member, stop, GROUP) as entry:
                    columns = groups.columns + entry * QUAD
                    rows = [task.quads + columns[n] * ROW_QUADS for n in range(QUAD)]
                    registers.add(0, values[entry], quads_of(code, rows, vectors))
                registers.store()


@generated
def sparse_quads_one_token_tile(code: Code) -> None:
    task, values, lanes = IntegerTask(code), code.integers(np.int32, "values"), code.lanes
    groups = Groups(code, task, GROUP, sums_pitch=1)
    finished = code.local(GROUP // 2).as_integers(np.int32)
    for group in groups.each():
        totals = {lane: code.variable(code.integer_vector(0)) for lane in range(0, GROUP, lanes)}
        with code.loop(group.start, group.stop, GROUP) as entry:
            (values + entry + _PREFETCH_QUADS).prefetch()
            (groups.columns + (entry + _PREFETCH_QUADS) * QUAD).prefetch()
            found = _loaded(code, task.slice.as_integers(np.uint8), groups.columns + entry * QUAD)
            for (lane, total), features in zip(totals.items(), found, strict=True):
                total.set(dot(total.get(), features, (values + entry + lane).load(lanes)))
        for lane, total in totals.items():
            (finished + lane).store(total.get())
        scalars = finished.in_register()  # Loads are quicker than taking a register apart.
        for member in range(GROUP):
            task.totals[group.chunk_start + group.rows[member] // ROW_SCALE] += scalars[member]


def _loaded(code: Code, slice_: Pointer[Int], columns: Pointer[Int]) -> list[Int]:
    """The features of a quad for each row of a group."""
    found = code.local(GROUP // 2).as_integers(np.int32)
    with code.loop(0, GROUP) as member:
        a, b, c, d = (slice_[columns[member * QUAD + n]] << 8 * n for n in range(QUAD))
        found[member] = a | b | c | d
    return [(found + lane).load(code.lanes) for lane in range(0, GROUP, code.lanes)]


def _pieces(
    code: Code, index_type: np.dtype[Any], transposed: bool, dtype: np.dtype[Any]
) -> Iterator[tuple[Int, Int, Int, Int]]:
    """Each byte that the weights take: its value, its kind, its row's place, and its feature."""
    source = code.integers(dtype, "source")
    for entry, place, feature in placed_entries(code, index_type, transposed):
        rest = code.variable(source[entry])
        with code.repeat() as leave:
            leave(rest.get().equals(0))
            piece, kind = rest.get().at_least(-128).at_most(127), code.constant(1)
            if Dot.current().limits_pairs:
                is_small = (piece >= -PAIR_LIMIT // 2) & (piece <= PAIR_LIMIT // 2)
                kind = kind.where(is_small, 0) + code.constant(2).where(piece < 0, 0)
            yield piece, kind, place, feature
            rest.set(rest.get() - piece)


@generated
def _count_pieces(
    code: Code, index_type: np.dtype[Any], transposed: bool, dtype: np.dtype[Any]
) -> None:
    counts = code.integers(np.uint16, "counts")
    for _, kind, place, _ in _pieces(code, index_type, transposed, dtype):
        counts[place * _KINDS + kind] += 1


@generated
def _place_pieces(
    code: Code, index_type: np.dtype[Any], transposed: bool, dtype: np.dtype[Any]
) -> None:
    """Each sign has one side of the pairs. What is left over takes the other, from the last on."""
    ranks, quads = code.integers(np.uint16, "ranks"), code.integers(np.uint16, "quads")
    cursors, column_of = code.integers(name="cursors"), code.integers(name="column_of")
    values, columns = code.integers(np.int8, "values"), code.integers(np.uint8, "columns")
    for piece, kind, place, feature in _pieces(code, index_type, transposed, dtype):
        rank, pairs = ranks[place * _KINDS + kind], quads[place] * 2
        ranks[place * _KINDS + kind] = rank + 1
        side, fits = kind >> 1, rank < pairs
        pair, side = rank.where(fits, pairs * 2 - 1 - rank), side.where(fits, 1 - side)
        at = (cursors[place] + (pair >> 1) * GROUP) * QUAD + (pair & 1) * 2 + side
        values[at], columns[at] = piece, column_of[feature]
