"""What the tiles for 8-bit weights are made of.

Their matrices have the zero point taken off, so a pruned weight is 0. They are int8, or int16 with
values of up to ±255, which take several bytes. A slice has a row of PANEL bytes for each feature,
of the format's `feature_type`, and a tile may rearrange it. Sums are int32.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ortlite.codegen.builder import Code
from ortlite.codegen.memory import Pointer
from ortlite.codegen.quads import QUAD, dealt, interleaved, joint_dot, sorted_dot
from ortlite.codegen.values import Int
from ortlite.framework.arrays import Array, Shape
from ortlite.kernels.cpu.products.tiles import TileTask
from ortlite.kernels.cpu.tiling import PANEL

BYTE_BLOCK = 768  # the most features in a slice
CACHED_BLOCK = 384  # as many as stay in the first cache level: 24 KiB
SPARE_BYTES = 52 << 10  # of scratch, at the argument `spare`, for a tile's own use
ROW_QUADS = PANEL // QUAD  # in a row of a slice


class IntegerTask(TileTask):
    """Its slice is read as `quads`. For one token, PANEL zeros follow a block's last feature."""

    def __init__(self, code: Code) -> None:
        super().__init__(code)
        self.quads, self.totals = self.slice.as_integers(np.int32), self.sums.as_integers(np.int32)


class IntegerRegisters:
    """Running sums for some of a task's `rows`, each `vectors` wide from `lane` on.

    In the first block they begin at the argument `origins`, which has a value for each row.
    """

    def __init__(
        self, code: Code, task: IntegerTask, rows: Sequence[Int], lane: Int | int, vectors: int
    ) -> None:
        self._code, zeros = code, code.integer_vector(0)
        self._totals = [[code.variable(zeros) for _ in range(vectors)] for _ in rows]
        self._places = [task.totals + row * PANEL + lane for row in rows]
        with code.when(task.block_number > 0):
            for place, totals in zip(self._places, self._totals, strict=True):
                for n, total in enumerate(totals):
                    total.set((place + n * code.lanes).load(code.lanes))
        with code.when(task.block_number.equals(0)):
            origins = code.integers(np.int32, "origins")
            for row, totals in zip(rows, self._totals, strict=True):
                for total in totals:
                    total.set(code.integer_vector(origins[row]))

    def add(self, row: int, weights: Sequence[Int], features: Sequence[Sequence[Int]]) -> None:
        """`weights` are the quads of a `joint_dot`, and each has its vectors of `features`."""
        repeated = [self._code.integer_vector(quad) for quad in weights]
        for total, *vectors in zip(self._totals[row], *features, strict=True):
            total.set(joint_dot(total.get(), vectors, repeated))

    def add_sorted(self, row: int, parts: Sequence[Int], features: Sequence[Int]) -> None:
        """`parts` are the `sorted_parts` of one quad."""
        repeated = [self._code.integer_vector(part) for part in parts]
        for total, vector in zip(self._totals[row], features, strict=True):
            total.set(sorted_dot(total.get(), vector, repeated))

    def store(self) -> None:
        for place, totals in zip(self._places, self._totals, strict=True):
            for n, total in enumerate(totals):
                (place + n * self._code.lanes).store(total.get())


def deal_slice(code: Code, task: IntegerTask) -> None:
    """Prepare its rows for `quads_of`."""
    if code.lanes > QUAD:
        with code.loop(0, task.features * ROW_QUADS, code.lanes) as at:
            (task.quads + at).store(dealt((task.quads + at).load(code.lanes)))


def quads_of(code: Code, rows: Sequence[Pointer[Int]], vectors: int) -> list[Int]:
    """For the first tokens of four dealt rows of a slice, a quad each."""
    parts = range(0, vectors * code.lanes // QUAD, code.lanes)
    loaded = ([(row + part).load(code.lanes) for row in rows] for part in parts)
    return [vector for part in loaded for vector in interleaved(part)][:vectors]


def scattered(shape: Shape, dtype: np.dtype[Any], positions: Array, values: Array) -> Array:
    """The matrix with the sums of these bytes at these flat positions. Zeros may lie outside."""
    matrix, used = np.zeros(shape, dtype), values != 0
    if dtype == np.int8:  # Each weight is one byte, and this is quicker.
        matrix.reshape(-1)[positions[used]] = values[used]
    else:
        np.add.at(matrix.reshape(-1), positions[used], values[used].astype(dtype))
    return matrix
