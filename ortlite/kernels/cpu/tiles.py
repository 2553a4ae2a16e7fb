"""The inner loops of every product: weights times one slice of activations.

A slice is a block of input features, each a row of PANEL lanes, small enough to stay in the first
cache level. Each weight is one broadcast, multiplied with a whole row and added to a row of sums.
Lanes are computed in whole vectors, so slices and sums are scratch memory, never a tensor's.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from ortlite.codegen.builder import Code, Variable
from ortlite.codegen.jit import generated
from ortlite.codegen.memory import Pointer
from ortlite.codegen.values import Float, Int
from ortlite.kernels.cpu.tiling import PANEL

SPARE_ROWS = 8  # A tile may write this many rows of sums past the last.
_LINE = 16  # floats in a cache line
_PREFETCH_ENTRIES = 512


class _Task:
    """The arguments that both tiles begin with."""

    def __init__(self, code: Code) -> None:
        self.block, self.depth = code.integer(), code.integer()  # the slice's number and rows
        self.slice, self.sums, self.lanes = code.floats(), code.floats(), code.integer()
        self.rows = code.integer()


class _Registers:
    """Running sums for some rows, each `vectors` wide."""

    def __init__(self, code: Code, rows: int, vectors: int) -> None:
        self._code, self._vectors = code, vectors
        self._totals: list[list[Variable[Float]]] = [
            [code.variable(code.vector(0.0)) for _ in range(vectors)] for _ in range(rows)
        ]

    def load(self, row: Pointer[Float]) -> list[Float]:
        lanes = self._code.lanes
        return [(row + lanes * n).load(lanes) for n in range(self._vectors)]

    def add(self, row: int, weight: Float, features: Sequence[Float]) -> None:
        weights = self._code.vector(weight)
        for total, vector in zip(self._totals[row], features, strict=True):
            total.set(total.get() + weights * vector)

    def store(self, rows: Sequence[Pointer[Float]], block: Int) -> None:
        """Add to what earlier blocks left. Doing so last gives those loads time to arrive."""
        code = self._code
        with code.when(block > 0):
            for row, totals in zip(rows, self._totals, strict=True):
                for total, earlier in zip(totals, self.load(row), strict=True):
                    total.set(total.get() + earlier)
        for row, totals in zip(rows, self._totals, strict=True):
            for n, total in enumerate(totals):
                (row + code.lanes * n).store(total.get())


def lane_step(lanes: int) -> int:
    """Tiles come in every width that is a multiple of this, for vectors of `lanes`."""
    return max(lanes, 8)


def widths(code: Code, lanes: Int, most: int) -> Iterator[int]:
    """Write a loop's body for each width up to `most` vectors; the one that covers `lanes` runs."""
    step = lane_step(code.lanes)
    steps = ((lanes + (step - 1)) // step).at_most(most * code.lanes // step)
    for count in code.cases(steps, range(1, most * code.lanes // step + 1)):
        yield count * step // code.lanes


@generated
def sparse_tile(code: Code) -> None:
    """Reads the arrays of a SparseWeight, from chunk `first_chunk` on."""
    task, together = _Task(code), code.target.sparse_rows
    first_row, chunk_rows, chunk_count = code.integer(), code.integer(), code.integer()
    heads, starts = code.integers(np.uint8), code.integers()
    all_values, all_columns = code.floats(), code.integers(np.uint8)

    head_bytes = (chunk_rows + (together - 1)) // together * (together + 1)
    first_chunk = task.block * chunk_count + first_row // chunk_rows
    for vectors in widths(code, task.lanes, PANEL // code.lanes):
        chunk = code.variable(first_chunk)
        with code.loop(0, task.rows, chunk_rows) as row:
            sums, first_head = task.sums + row * PANEL, heads + chunk.get() * head_bytes
            values = code.variable(all_values + starts[chunk.get()])
            columns = code.variable(all_columns + starts[chunk.get()])
            with code.loop(0, head_bytes, together + 1) as offset:
                head = first_head + offset
                with code.when((head[0] > 0) | task.block.equals(0)):
                    registers = _Registers(code, together, vectors)
                    _add_entries(code, registers, task.slice, head[0], values, columns)
                    registers.store(
                        [sums + head[1 + n] * PANEL for n in range(together)], task.block
                    )
            chunk.set(chunk.get() + 1)


def _add_entries(
    code: Code,
    registers: _Registers,
    features: Pointer[Float],
    count: Int,
    values: Variable[Pointer[Float]],
    columns: Variable[Pointer[Int]],
) -> None:
    """Take `count` entries for each of the rows that advance together."""
    together = code.target.sparse_rows
    for line in range(max(together - 1, 1)):
        (values.get() + (_PREFETCH_ENTRIES + line * _LINE)).prefetch()
    (columns.get() + _PREFETCH_ENTRIES).prefetch()
    with code.loop(0, count):
        # Loads are what limits this loop, so the rows' columns come in one.
        word = columns.get().as_integers(f"u{together}")[0]
        for row in range(together):
            feature = features + ((word >> (8 * row)) & 0xFF) * PANEL
            registers.add(row, values.get()[row], registers.load(feature.in_register()))
        values.set(values.get() + together)
        columns.set(columns.get() + together)


@generated
def dense_tile(code: Code) -> None:
    """Reads weights of any strides: from block to block, from row to row, and within a row."""
    task, together, widest = _Task(code), code.target.dense_rows, code.target.dense_vectors
    weights, block_stride = code.floats(), code.integer()
    row_stride, depth_stride = code.integer(), code.integer()

    weights += task.block * block_stride
    with code.loop(0, task.rows, together) as first:
        # Rows past the last repeat it, and go to the spare rows of the sums.
        rows = [weights + (first + n).at_most(task.rows - 1) * row_stride for n in range(together)]
        upcoming = weights + (first + 2 * together) * row_stride
        with code.loop(0, task.lanes, widest * code.lanes) as lane:
            for vectors in widths(code, task.lanes - lane, widest):
                registers = _Registers(code, together, vectors)
                with code.loop(0, task.depth) as step:
                    (upcoming + step * together).prefetch()
                    features = registers.load(task.slice + lane + step * PANEL)
                    for n, row in enumerate(rows):
                        registers.add(n, row[step * depth_stride], features)
                sums = task.sums + first * PANEL + lane
                registers.store([sums + n * PANEL for n in range(together)], task.block)
