"""Every 8-bit weight, as [block][row][input within the block].

The excess, which `dot` cannot take, is in a list by block and row.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import numpy as np

from ortlite.codegen.builder import Code
from ortlite.codegen.jit import Kernel, generated
from ortlite.codegen.memory import Pointer
from ortlite.codegen.quads import QUAD, Dot, dealt, dot, interleaved
from ortlite.codegen.target import CACHE_LINE, current_target
from ortlite.codegen.values import Int
from ortlite.framework.arrays import Array
from ortlite.framework.rounding import divide_up
from ortlite.graph.ir import Constant
from ortlite.kernels.cpu.products.excess import take_excess
from ortlite.kernels.cpu.products.format import INTEGERS, Packing, Traits, streaming_cost
from ortlite.kernels.cpu.products.integer_tiles import (
    CACHED_BLOCK,
    ROW_QUADS,
    IntegerRegisters,
    IntegerTask,
)
from ortlite.kernels.cpu.products.tiles import lane_totals, widths
from ortlite.kernels.cpu.tiling import PANEL, even_piece

_CHUNK = 24  # a multiple of every tile's rows
_DOT_ROWS = 4
_UNROLLED = 4  # quads; a block has a multiple, and is padded with zeros
_SPARE_BYTES = 16 * CACHED_BLOCK  # Tiles read whole vectors, and whole sets of rows.
_PREFETCH_BYTES = 4096


class DenseQuads(Packing):
    name = "dense"
    kind = "dense"

    @classmethod
    def takes(cls, traits: Traits, *, one_token: bool) -> bool:
        return traits.dtype in INTEGERS

    @classmethod
    def cost(cls, traits: Traits, *, one_token: bool) -> float:
        return streaming_cost(1, 1 / (QUAD * current_target().lanes)) if one_token else 1.0

    @classmethod
    def cut(cls, traits: Traits) -> tuple[int, int]:
        return even_piece(traits.depth, CACHED_BLOCK, _UNROLLED * QUAD), traits.chunk or _CHUNK

    def pack(self, matrix: Constant, transposed: bool) -> None:
        rows, _, dtype, *_ = self.traits
        memory = self.allocate((self.block_count * rows * self.block + _SPARE_BYTES,), np.int8)
        memory[-_SPARE_BYTES:] = 0
        self.arrays = {"values": memory}
        values = self._blocks()
        blocks = values if dtype == np.int8 else np.empty_like(values, dtype)
        self.fill_blocks(blocks, matrix, transposed)
        places, weights, joint = take_excess(blocks, values)

        chunk_count, quads = divide_up(rows, self.chunk), self.block // QUAD
        firsts = np.add.outer(np.arange(self.block_count) * rows, np.arange(0, rows, self.chunk))
        starts = np.append(np.searchsorted(places, firsts.ravel() * quads), len(places))
        entries = np.column_stack([*np.divmod(places % (rows * quads), quads), weights])
        self.arrays |= {"excess_starts": starts, "excess": entries.astype(np.int32)}
        self.numbers = {"all_rows": rows, "block": self.block, "joint": joint}
        self.numbers |= {"chunk": self.chunk, "chunk_count": chunk_count}

    def unpack(self) -> Array:
        rows, depth, dtype, *_ = self.traits
        blocks, excess = self._blocks().astype(dtype), self.arrays["excess"]
        counts = np.diff(self.arrays["excess_starts"][:: self.numbers["chunk_count"]])
        places = np.repeat(np.arange(self.block_count), counts), excess[:, 0], excess[:, 1]
        weights = excess[:, 2:].copy().view(np.int8)
        np.add.at(blocks.reshape(self.block_count, rows, -1, QUAD), places, weights)
        return blocks.transpose(1, 0, 2).reshape(rows, -1)[:, :depth]

    def _blocks(self) -> Array:
        return self.arrays["values"][:-_SPARE_BYTES].reshape(self.block_count, -1, self.block)

    def tile(self) -> Kernel:
        return dense_quads_tile(self.numbers["joint"])

    def one_token_tile(self) -> Kernel:
        return dense_quads_one_token_tile(divide_up(self.block, QUAD * current_target().lanes))


FORMAT = DenseQuads


def _rows_of(code: Code, task: IntegerTask) -> tuple[Pointer[Int], Int]:
    """The task's first row of quads, and the distance to the next."""
    pitch, all_rows = code.integer("block") // QUAD, code.integer("all_rows")
    first = task.block_number * all_rows + task.first_row
    return code.integers(np.int32, "values") + first * pitch, pitch


def _excess(code: Code, task: IntegerTask) -> Iterator[tuple[Int, Int, Int]]:
    """The row within the task, the number of the quad within the block, and the weights."""
    chunk, entries = code.integer("chunk"), code.integers(np.int32, "excess")
    starts = code.integers(name="excess_starts") + task.block_number * code.integer("chunk_count")
    first, last = task.first_row // chunk, (task.first_row + task.rows - 1) // chunk
    with code.loop(starts[first] * 3, starts[last + 1] * 3, 3) as entry:
        yield entries[entry] - task.first_row, entries[entry + 1], entries[entry + 2]


@generated
def dense_quads_tile(code: Code, joint: int) -> None:
    """It first turns each four rows of the slice into one row with a quad for each token."""
    task, lanes, widest = IntegerTask(code), code.lanes, code.target.dense_vectors
    weights, pitch = _rows_of(code, task)
    quads = (task.features + (QUAD - 1)) // QUAD
    with code.loop(0, quads) as quad:
        start = task.quads + quad * PANEL
        loaded = [_vectors(code, start + n * ROW_QUADS, ROW_QUADS // lanes) for n in range(QUAD)]
        parts = (interleaved(list(map(dealt, part))) for part in zip(*loaded, strict=True))
        for n, vector in enumerate(itertools.chain(*parts)):
            (start + n * lanes).store(vector)

    is_one_instruction = Dot.current() in (Dot.VNNI, Dot.NEON)
    together = code.target.dense_rows if is_one_instruction else 4  # The others need registers.
    with code.loop(0, task.rows, together) as first:
        rows = [(weights + (first + n) * pitch).in_register() for n in range(together)]
        later_rows = rows[0] + pitch * (2 * together)
        with code.loop(0, task.lanes, widest * lanes) as lane:
            for vectors in widths(code, task.lanes - lane, widest):
                numbers = [first + n for n in range(together)]
                registers = IntegerRegisters(code, task, numbers, lane, vectors)
                with code.loop(0, quads, _UNROLLED) as quad:
                    for at in range(0, _UNROLLED * together, CACHE_LINE // QUAD):
                        (later_rows + quad * together + at).prefetch()
                    start = task.quads + quad * PANEL + lane
                    for steps in np.arange(_UNROLLED).reshape(-1, joint).tolist():
                        features = [_vectors(code, start + step * PANEL, vectors) for step in steps]
                        for n, row in enumerate(rows):
                            registers.add(n, [(row + quad)[step] for step in steps], features)
                registers.store()

    for vectors in widths(code, task.lanes, PANEL // lanes):
        for number, quad, extra in _excess(code, task):
            sums, source = task.totals + number * PANEL, task.quads + quad * PANEL
            repeated = code.integer_vector(extra)
            for at in range(0, vectors * lanes, lanes):
                (sums + at).store(dot((sums + at).load(lanes), (source + at).load(lanes), repeated))


def _vectors(code: Code, start: Pointer[Int], count: int) -> list[Int]:
    return [(start + n * code.lanes).load(code.lanes) for n in range(count)]


@generated
def dense_quads_one_token_tile(code: Code, vectors: int) -> None:
    """A dot product for each row. Its last vector reaches into the next row, and meets zeros."""
    task, lanes = IntegerTask(code), code.lanes
    weights, pitch = _rows_of(code, task)
    features = {at: (task.quads + at).load(lanes) for at in range(0, vectors * lanes, lanes)}
    with code.loop(0, task.rows, _DOT_ROWS) as first:
        totals = []
        for n in range(_DOT_ROWS):
            row, total = (weights + (first + n) * pitch).in_register(), code.integer_vector(0)
            for at, vector in features.items():
                if at * QUAD % CACHE_LINE == 0:
                    (row + at + _PREFETCH_BYTES // QUAD).prefetch(level=2)
                total = dot(total, vector, (row + at).load(lanes))
            totals.append(total)
        sums = task.totals + first
        sums.store(sums.load(_DOT_ROWS) + lane_totals(totals))

    for number, quad, extra in _excess(code, task):
        operands = [
            code.integer_vector(each) for each in (code.constant(0), task.quads[quad], extra)
        ]
        sums = task.totals + number
        sums.store(sums.load(1) + dot(*operands).lane(0).broadcast(1))
