"""Sparse 8-bit rows, as quads: four weights, and their four one-byte columns.

The layout is that of SortedRows, with a quad for an entry. For many tokens a tile takes row after
row, and interleaves the four features of each quad. For one, a group's rows lie across the lanes.
A weight that does not fit a byte is several entries in one column, and padding has the weight 0.
A row's weights are in the order that `sorted_parts` asks for.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from ortlite.codegen.builder import Code
from ortlite.codegen.jit import Kernel, generated
from ortlite.codegen.memory import Pointer
from ortlite.codegen.quads import QUAD, Dot, sorted_dot, sorted_parts, widened_bytes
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
from ortlite.kernels.cpu.products.sorted_rows import (
    ROW_SCALE,
    Group,
    Groups,
    SortedRows,
    placed_entries,
)
from ortlite.kernels.cpu.products.tiles import widths
from ortlite.kernels.cpu.tiling import PANEL, even_piece
from ortlite.sparse.host import as_csr

GROUP = 16
_BLOCK = 256  # what a one-byte column reaches
_STEP = 4 * GROUP  # the quads that `_spread` makes of one from each row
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
    def feature_type(cls) -> np.dtype[Any]:
        return Dot.current().sorted_feature_type

    @classmethod
    def group(cls) -> int:
        return GROUP

    @classmethod
    def cut(cls, traits: Traits) -> tuple[int, int]:
        return even_piece(traits.depth, _BLOCK), traits.chunk or cls.chunk_for(traits.rows)

    def pack(self, matrix: Constant, transposed: bool) -> None:
        matrix = as_csr(matrix)
        given, shape = self.locate(matrix)
        variant = matrix.indices.dtype, transposed, self.traits.dtype
        counts = np.zeros((*shape, 2), np.uint16)
        _count_pieces(*variant).by_name(**given, counts=counts)
        pairs = (counts + 1) // 2
        quads = (pairs[..., 0] + pairs[..., 1] + 1) // 2
        cursors, size = self.form_groups(quads)
        heads = self.arrays["heads"].reshape(len(quads), -1, GROUP + 1)
        in_order = np.sort(quads, axis=1)[:, ::-1].reshape(len(quads), -1, GROUP)
        heads[..., 1:] += np.minimum(heads[..., :1] - in_order, ROW_SCALE - 1)
        for name, dtype in (("values", np.int8), ("columns", np.uint8)):
            self.arrays[name] = self.allocate((size + 1, QUAD), dtype)
            self.arrays[name].fill(0)
        counts.fill(0)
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
    task, steps = IntegerTask(code), code.integers(np.int32, "spare")
    groups = Groups(code, task, GROUP, PANEL)
    widest = min(PANEL // code.lanes, code.target.registers * 3 // 8)  # More would be spilled.
    width = task.lanes.where(task.lanes <= widest * code.lanes, PANEL // 2)
    deal_slice(code, task)
    for group in groups.each():
        end = _spread(code, group, groups.columns, steps)
        with code.loop(0, task.lanes, width) as lane:
            for vectors in widths(code, width.at_most(task.lanes - lane), widest):
                _multiply_group(code, task, group, steps, end, lane, vectors)


def _multiply_group(
    code: Code,
    task: IntegerTask,
    group: Group,
    steps: Pointer[Int],
    end: Int,
    lane: Int,
    vectors: int,
) -> None:
    """Narrow rows go together, or the work between their loops would outweigh that inside."""
    together = next(n for n in (4, 2, 1) if n * vectors <= code.target.registers // 2)
    slice_ = (task.quads + lane // QUAD).in_register()
    part_starts = range(2 * GROUP, (3 + Dot.current().limits_pairs) * GROUP, GROUP)
    with code.loop(0, GROUP, together) as first:
        heads = [group.rows[first + n] for n in range(together)]
        rows = [group.chunk_start + head // ROW_SCALE for head in heads]
        registers = IntegerRegisters(code, task, rows, lane, vectors)
        places, weights = (steps + first * 2).in_register(), (steps + first).in_register()
        with code.loop(0, end - heads[0] % ROW_SCALE * _STEP, _STEP) as step:
            for n in range(together):
                offsets = (places + step).as_integers(np.uint16) + n * QUAD
                features = quads_of(code, [slice_ + offsets[k] for k in range(QUAD)], vectors)
                registers.add_sorted(n, [weights[step + (at + n)] for at in part_starts], features)
        registers.store()


def _spread(code: Code, group: Group, columns: Pointer[Int], steps: Pointer[Int]) -> Int:
    """Write a group's entries so that loads are all that each needs; a vector does many at once.

    A step has, for each of the rows, four 16-bit offsets in the slice; and then each of the
    `sorted_parts`. Returns where the steps end.
    """
    values, lanes = code.integers(np.int32, "values"), code.lanes
    end = code.variable(code.constant(0))
    with code.loop(group.start, group.stop, GROUP) as entry:
        step = steps + end.get()
        quads = (columns + entry * QUAD).as_integers(np.int32)
        (quads + _PREFETCH_QUADS).prefetch()
        (values + entry + _PREFETCH_QUADS).prefetch()
        for at in range(0, GROUP, lanes // 2):
            (step + 2 * at).store(widened_bytes((quads + at).load(lanes // 2), ROW_QUADS))
        for at in range(0, GROUP, lanes):
            for number, part in enumerate(sorted_parts((values + entry + at).load(lanes))):
                (step + ((2 + number) * GROUP + at)).store(part)
        end.set(end.get() + _STEP)
    return end.get()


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
                parts = sorted_parts((values + entry + lane).load(lanes))
                total.set(sorted_dot(total.get(), features, parts))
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
    """Each byte that the weights take: its value, its side, its row's place, and its feature.

    Where pairs must have one sign, the negative ones are on side 1, which fills a row from its end.
    """
    source = code.integers(dtype, "source")
    for entry, place, feature in placed_entries(code, index_type, transposed):
        rest = code.variable(source[entry])
        with code.repeat() as leave:
            leave(rest.get().equals(0))
            piece = rest.get().at_least(-128).at_most(127)
            side = code.constant(int(Dot.current().limits_pairs)).where(piece < 0, 0)
            yield piece, side, place, feature
            rest.set(rest.get() - piece)


@generated
def _count_pieces(
    code: Code, index_type: np.dtype[Any], transposed: bool, dtype: np.dtype[Any]
) -> None:
    counts = code.integers(np.uint16, "counts")
    for _, side, place, _ in _pieces(code, index_type, transposed, dtype):
        counts[place * 2 + side] += 1


@generated
def _place_pieces(
    code: Code, index_type: np.dtype[Any], transposed: bool, dtype: np.dtype[Any]
) -> None:
    ranks, quads = code.integers(np.uint16, "ranks"), code.integers(np.uint16, "quads")
    cursors, column_of = code.integers(name="cursors"), code.integers(name="column_of")
    values, columns = code.integers(np.int8, "values"), code.integers(np.uint8, "columns")
    for piece, side, place, feature in _pieces(code, index_type, transposed, dtype):
        rank = ranks[place * 2 + side]
        ranks[place * 2 + side] = rank + 1
        position = rank.where(side.equals(0), quads[place] * QUAD - 1 - rank)
        at = (cursors[place] + position // QUAD * GROUP) * QUAD + position % QUAD
        values[at], columns[at] = piece, column_of[feature]
