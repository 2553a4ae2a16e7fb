"""Weights in the order that the tiles read them."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Sequence
from typing import Literal

import numpy as np

from ortlite.codegen.builder import Code
from ortlite.codegen.jit import Kernel, generated
from ortlite.codegen.script import ABSOLUTE, Argument, Linear
from ortlite.codegen.target import current_target
from ortlite.codegen.team import current_team
from ortlite.codegen.values import Int
from ortlite.framework.allocator import HOST
from ortlite.framework.arrays import Array, Shape, address_of
from ortlite.framework.rounding import divide_up, round_up
from ortlite.framework.sparse_tensor import SparseTensor
from ortlite.graph.ir import Constant
from ortlite.kernels.cpu.layout.copying import copy_stage
from ortlite.kernels.cpu.products.non_finite import Zeros, give_up, multiply_pruned
from ortlite.kernels.cpu.products.tiles import BLOCK, GROUP, ROW_SCALE, dense_tile, sparse_tile
from ortlite.kernels.cpu.products.vector_tiles import dense_vector_tile, sparse_vector_tile
from ortlite.kernels.cpu.tiling import ITEM, even_piece
from ortlite.plan.views import View
from ortlite.sparse.host import as_csr, count_nonzeros, densify, with_values

# A chunk's output rows are sorted together, and it is the least that a task takes.
_SMALL_CHUNK, _LARGE_CHUNK = 128, 768

# The sparse tile is the quicker one up to this share of non-zeros.
BREAK_EVEN_DENSITY = 0.55


class PackedWeight(ABC):
    """A matrix of `rows` outputs by `depth` inputs, cut into blocks of inputs.

    Tasks take whole chunks of rows.
    """

    kind: Literal["sparse", "dense"]
    nbytes: int
    addresses: list[int]  # of its arrays

    def __init__(self, rows: int, depth: int, chunk: int, density: float) -> None:
        self.rows, self.depth, self.chunk, self.density = rows, depth, chunk, density
        self.block = even_piece(depth, BLOCK)
        self.block_count = divide_up(depth, self.block)
        self.reason, self.zeros = "", Zeros.PRUNED

    @abstractmethod
    def tile(
        self, first_row: Linear, slots: Sequence[int], *, one_token: bool = False
    ) -> tuple[Kernel, list[Argument]]:
        """The tile, and its own arguments for a task that starts at `first_row`.

        There is one of `slots` for each address.
        """

    def remedy(self, *, one_token: bool = False) -> Kernel | None:
        """What must follow the tile on a slice that holds inf or NaN."""
        if self.zeros is Zeros.MIXED:
            return give_up()
        skips_pruned = self.kind == "sparse" and self.zeros is Zeros.PRUNED
        return multiply_pruned(one_token) if skips_pruned else None

    def form(self) -> Hashable:
        """Weights of one form take the same tile and tasks, whatever lies at their addresses."""
        return self.kind, self.rows, self.depth, self.chunk, self.zeros

    @abstractmethod
    def unpack(self) -> Constant:
        """The matrix again, rows by depth."""


def pack(
    matrix: Constant,
    *,
    transposed: bool,
    sparse: bool = True,
    zeros: Zeros = Zeros.PRUNED,
    chunk: int = 0,
) -> PackedWeight:
    """Pack a float matrix that is rows by depth, or depth by rows if `transposed`.

    It is packed sparse if `sparse` allows that, and it pays or its zeros must not be multiplied.
    `chunk` is at most 768.
    """
    if (
        isinstance(matrix, np.ndarray)
        and not matrix.flags.c_contiguous
        and matrix.T.flags.c_contiguous
    ):
        matrix, transposed = matrix.T, not transposed
    if isinstance(matrix, SparseTensor):
        matrix = with_values(matrix, matrix.values.numpy().astype(np.float32, copy=False))
    else:
        matrix = matrix.astype(np.float32, copy=False)
    density = count_nonzeros(matrix) / math.prod(matrix.shape)
    share, needed = f"{1 - density:.0%} zeros", f"{1 - BREAK_EVEN_DENSITY:.0%}"
    weight: PackedWeight
    has_absent = zeros is Zeros.ABSENT and density < 1
    if sparse and (density <= BREAK_EVEN_DENSITY or has_absent):
        weight = SparseWeight(as_csr(matrix), transposed, chunk, density)
        weight.reason = f"{share}, which the sparse kernel skips"
    else:
        array = densify(matrix) if isinstance(matrix, SparseTensor) else matrix
        weight = DenseWeight(array.T if transposed else array, chunk, density)
        weight.reason = f"{share}; the sparse kernel is quicker from {needed}"
    if not sparse:
        weight.reason = "sparse_kernels is 'off'"
    weight.zeros = zeros
    return weight


def suits_blocks(matrix: Constant) -> bool:
    """False for a huge, nearly empty matrix, where the blocks would outweigh the entries."""
    visits = math.prod(matrix.shape) // BLOCK
    return not isinstance(matrix, SparseTensor) or visits <= max(8 * matrix.nnz, 1 << 18)


class DenseWeight(PackedWeight):
    """Stored as [block][row][input within the block], so that a task reads one stream."""

    kind = "dense"

    def __init__(self, matrix: Array, chunk: int, density: float) -> None:
        rows, depth = matrix.shape
        super().__init__(rows, depth, chunk or 4 * current_target().dense_rows, density)
        self._values = _empty((self.block_count, rows, self.block), np.float32)
        self.addresses, self.nbytes = [address_of(self._values)], self._values.nbytes
        matrix = np.require(matrix, requirements="A")
        stages = []
        for first, block in zip(range(0, depth, self.block), self._values, strict=True):
            source = matrix[:, first : first + self.block]
            stages.append(copy_stage(_view(source), _view(block[:, : source.shape[1]])))
        current_team().run_stages(*stages)

    def tile(
        self, first_row: Linear, slots: Sequence[int], *, one_token: bool = False
    ) -> tuple[Kernel, list[Argument]]:
        row_bytes = ITEM * self.block
        strides = [row_bytes * stride for stride in first_row.strides]
        start = Linear(row_bytes * first_row.start, strides, slots[0])
        kernel = dense_vector_tile() if one_token else dense_tile(packed=True)
        return kernel, [start, self.rows * self.block, self.block, 1]

    def unpack(self) -> Array:
        return self._values.transpose(1, 0, 2).reshape(self.rows, -1)[:, : self.depth]


class SparseWeight(PackedWeight):
    """In each block and chunk, rows are sorted by their count of entries, most first.

    That way the exit of the tile's inner loop is predicted, and neighbours, which advance together
    as a group, need little padding. A group has a head of 16-bit words: its count, and its rows
    within the chunk, times ROW_SCALE. Its entries alternate between the rows. Each is a value and a
    one-byte column within the block. Padding has the column after the block's last, which is a row
    of zeros in the slice.
    """

    kind = "sparse"

    def __init__(self, matrix: SparseTensor, transposed: bool, chunk: int, density: float) -> None:
        rows, depth = matrix.shape[::-1] if transposed else matrix.shape
        super().__init__(rows, depth, chunk or _sparse_chunk(rows), density)
        self._chunk_count = divide_up(rows, self.chunk)
        places = round_up(self.chunk, GROUP)  # in a chunk, with empty rows to fill its groups
        row_chunks, row_places = np.divmod(np.arange(rows), self.chunk)
        blocks, columns = np.divmod(np.arange(depth), self.block)
        entries = (
            matrix.shape[0],
            matrix.indptr.numpy(),
            matrix.indices.numpy(),
            row_chunks * places + row_places,
            blocks * self._chunk_count * places,
        )
        variant = (matrix.indices.dtype, transposed)
        counts = np.zeros((self.block_count * self._chunk_count, places), np.uint8)
        _count_entries(*variant)(*entries, counts)

        cursors, size = self._form_groups(counts)
        self._values = _empty((size,), np.float32)
        self._columns = _empty((size + 4 * GROUP,), np.uint8)  # Tiles read past the last entry.
        self._values.fill(0)
        self._columns.fill(self.block)
        values = matrix.values.numpy()
        _place_entries(*variant)(*entries, cursors, columns, values, self._columns, self._values)

        words = self._columns.view(np.uint32)
        self._same_columns = bool(np.all(words == (words & 0xFF) * 0x01010101))
        arrays = (self._heads, self._starts, self._values, self._columns)
        self.addresses = [address_of(array) for array in arrays]
        self.nbytes = sum(array.nbytes for array in arrays)

    def _form_groups(self, counts: Array) -> tuple[Array, int]:
        """From each chunk's counts by row: where each row's entries start, and the total."""
        order = np.argsort(~counts, axis=1, kind="stable")
        longest = np.take_along_axis(counts, order[:, ::GROUP], axis=1)
        rows = order.reshape(-1, GROUP) * ROW_SCALE
        self._heads = np.column_stack([longest.ravel(), rows]).astype(np.uint16)
        sizes = longest.astype(np.int64) * GROUP
        group_starts = np.cumsum(sizes).reshape(sizes.shape) - sizes
        self._starts = group_starts[:, 0].copy()
        cursors = np.empty(counts.shape, np.int64)
        in_order = group_starts[..., None] + np.arange(GROUP)
        np.put_along_axis(cursors, order, in_order.reshape(counts.shape), axis=1)
        return cursors, int(sizes.sum())

    def tile(
        self, first_row: Linear, slots: Sequence[int], *, one_token: bool = False
    ) -> tuple[Kernel, list[Argument]]:
        kernel = sparse_vector_tile() if one_token else sparse_tile(self._same_columns)
        arrays = [Linear(0, slot=slot) for slot in slots]
        return kernel, [first_row, self.chunk, self._chunk_count, *arrays]

    def form(self) -> Hashable:
        return super().form(), self._same_columns

    def unpack(self) -> SparseTensor:
        groups = np.repeat(np.arange(len(self._heads)), self._heads[:, 0])
        groups_per_chunk = len(self._heads) // len(self._starts)
        block, chunk = np.divmod(groups // groups_per_chunk, self._chunk_count)
        columns = self._columns[: self._values.size].reshape(-1, GROUP)
        rows = (chunk * self.chunk)[:, None] + self._heads[groups, 1:] // ROW_SCALE
        positions = rows * self.depth + (block * self.block)[:, None] + columns
        real = columns != self.block
        shape = (self.rows, self.depth)
        return SparseTensor.from_coo(self._values[real.ravel()], positions[real], shape)


def _sparse_chunk(rows: int) -> int:
    """Large chunks have longer runs of equal counts, but each thread needs one for itself."""
    shares = min(current_team().size, max(rows // _SMALL_CHUNK, 1))
    return even_piece(divide_up(rows, shares), _LARGE_CHUNK, GROUP)


class _Entries:
    """The arguments that describe a CSR matrix, and a loop over it."""

    def __init__(self, code: Code, index_type: np.dtype[np.integer], transposed: bool) -> None:
        self._code, self._transposed = code, transposed
        self._count, self._indptr = code.integer(), code.integers(index_type)
        self._indices = code.integers(index_type)
        self._row_places, self._block_places = code.integers(), code.integers()

    def __iter__(self) -> Iterator[tuple[Int, Int, Int]]:
        """Each entry's number, its input feature, and the place of its row in a table of blocks."""
        with self._code.loop(0, self._count) as line:
            with self._code.loop(self._indptr[line], self._indptr[line + 1]) as entry:
                index = self._indices[entry]
                row, feature = (index, line) if self._transposed else (line, index)
                yield entry, feature, self._block_places[feature] + self._row_places[row]


@generated
def _count_entries(code: Code, index_type: np.dtype[np.integer], transposed: bool) -> None:
    entries, counts = _Entries(code, index_type, transposed), code.integers(np.uint8)
    for _, _, place in entries:
        counts[place] += 1


@generated
def _place_entries(code: Code, index_type: np.dtype[np.integer], transposed: bool) -> None:
    entries, cursors = _Entries(code, index_type, transposed), code.integers()
    columns, values = code.integers(), code.floats()
    packed_columns, packed_values = code.integers(np.uint8), code.floats()
    for entry, feature, place in entries:
        cursor = cursors[place]
        packed_columns[cursor], packed_values[cursor] = columns[feature], values[entry]
        cursors[place] = cursor + GROUP


def _empty(shape: Shape, dtype: type[np.generic]) -> Array:
    return HOST.allocate(math.prod(shape) * np.dtype(dtype).itemsize).as_array(dtype, shape)


def _view(array: Array) -> View:
    return View.of(array, ABSOLUTE, address_of(array))
