"""Finds the non-zeros of a dense array, with scratch memory that follows their count."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ortlite.framework.arrays import Array
from ortlite.framework.element_types import nonzero_mask
from ortlite.framework.sparse_indices import compress_rows

_PIECE = 1 << 17  # elements; a piece and its mask stay in the cache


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
    values, positions = scan_flat(matrix)
    return values, *compress_rows(positions, matrix.shape)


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
