"""Finds the non-zeros of a dense array, with scratch memory that follows their count."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator

import numpy as np

from ortlite.codegen.jit import ExecutionForbiddenError
from ortlite.framework.arrays import Array, Shape
from ortlite.framework.element_types import DTYPES, nonzero_mask
from ortlite.framework.sparse_indices import block_grid, compress_rows, to_coordinates
from ortlite.sparse import scan_kernels

_PIECE = 1 << 17  # elements; a piece and its mask stay in the cache
_GENERATED_FROM = 1 << 16  # elements; below this, compiling would not pay
_WIDEST_ROW = 1 << 18  # the kernel wants room for one full row beyond what it has found
_SAMPLE = 2048
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2

# The types in which zero is all bits clear, but for a float's sign.
_SIGNIFICANT_BITS = {
    dtype: (1 << (8 * dtype.itemsize - (dtype.kind not in "biu"))) - 1
    for dtype in DTYPES.values()
    if dtype.kind in "biu" or dtype.name in ("bfloat16", "float16", "float32", "float64")
}


def scan_flat(array: Array) -> tuple[Array, Array]:
    """The values and the row-major flat positions of the non-zeros."""
    values, positions = [np.empty(0, array.dtype)], [np.empty(0, np.int64)]
    start = 0
    for piece in _pieces(array):
        found = np.flatnonzero(nonzero_mask(piece))
        values.append(piece[found])
        positions.append(found + start)
        start += len(piece)
    return np.concatenate(values), np.concatenate(positions)


def scan_rows(matrix: Array) -> tuple[Array, Array, Array]:
    """The values, the column indices and the row pointer of the non-zeros."""
    if matrix.size >= _GENERATED_FROM and matrix.dtype in _SIGNIFICANT_BITS:
        with contextlib.suppress(ExecutionForbiddenError):
            if _suits_kernel(matrix):
                return _compress(matrix)
            if _suits_kernel(matrix.T):
                return _transpose(*_compress(matrix.T), columns=len(matrix))
    values, positions = scan_flat(matrix)
    return values, *compress_rows(positions, matrix.shape)


def scan_blocks(matrix: Array, block_shape: Shape) -> tuple[Array, Array, Array]:
    """As `scan_rows`, for the blocks that have a non-zero."""
    height, width = block_shape
    rows, columns = grid = block_grid(matrix.shape, block_shape)
    tiles = matrix.reshape(rows, height, columns, width)
    step = max(_PIECE // max(height * matrix.shape[1], 1), 1)
    found = [np.empty(0, np.int64)]
    for start in range(0, rows if columns else 0, step):
        # One axis at a time is far quicker than both at once.
        occupied = np.any(nonzero_mask(tiles[start : start + step]).any(axis=1), axis=2)
        found.append(np.flatnonzero(occupied) + start * columns)
    places = np.concatenate(found)
    block_rows, block_columns = to_coordinates(places, grid).T
    return tiles[block_rows, :, block_columns], *compress_rows(places, grid)


def _suits_kernel(matrix: Array) -> bool:
    rows, columns = matrix.shape
    return matrix.flags.c_contiguous and rows < 2**31 and columns <= _WIDEST_ROW


def _compress(matrix: Array) -> tuple[Array, Array, Array]:
    """Reads the matrix once: the time goes on memory, so counting first would double it."""
    rows, columns = matrix.shape
    kernel = scan_kernels.compress(matrix.itemsize, _SIGNIFICANT_BITS[matrix.dtype])
    capacity = _generous_count(matrix) + columns + scan_kernels.BURST
    values, indices = np.empty(capacity, matrix.dtype), np.empty(capacity, np.int32)
    indptr, progress = np.zeros(rows + 1, np.int64), np.zeros(1, np.int64)
    while progress[0] < rows:
        kernel(matrix, rows, columns, values, indices, indptr, len(values), progress)
        size = indptr[-1] if progress[0] == rows else 2 * len(values)
        values.resize(size, refcheck=False)
        indices.resize(size, refcheck=False)
    return values, indices, indptr


def _generous_count(matrix: Array) -> int:
    """A count of non-zeros that is seldom too low, from an irregular sample."""
    fractions = np.arange(_SAMPLE) * _GOLDEN_RATIO
    places = ((fractions - np.floor(fractions)) * matrix.size).astype(np.int64)
    found = np.count_nonzero(nonzero_mask(matrix.reshape(-1)[places]))
    return int((found + 3 * math.sqrt(found)) / _SAMPLE * matrix.size)


def _transpose(
    values: Array, indices: Array, indptr: Array, columns: int
) -> tuple[Array, Array, Array]:
    new_values, new_indices = np.empty_like(values), np.empty_like(indices)
    new_indptr = np.zeros(columns + 2, np.int64)
    kernel = scan_kernels.transpose(values.itemsize)
    kernel(values, indices, indptr, len(indptr) - 1, columns, new_values, new_indices, new_indptr)
    return new_values, new_indices, new_indptr[:-1]


def _pieces(array: Array) -> Iterator[Array]:
    """The elements in row-major order, in short runs, so that no strided array is copied whole."""
    if array.size <= _PIECE:
        yield array.reshape(-1)
    elif (step := _PIECE // (array.size // len(array))) > 0:
        for start in range(0, len(array), step):
            yield array[start : start + step].reshape(-1)
    else:
        for inner in array:
            yield from _pieces(inner)
