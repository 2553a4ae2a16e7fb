"""Compressed rows padded for the warps of a GPU."""

from __future__ import annotations

from typing import Any

import numpy as np

from ortlite.devices.driver import WARP
from ortlite.framework.allocator import check_allocation
from ortlite.framework.arrays import Array
from ortlite.framework.element_types import zeros
from ortlite.framework.sparse_indices import (
    as_indices,
    check_count,
    check_row_pointer,
    compressed_index_type,
)
from ortlite.framework.sparse_tensor import parts_of
from ortlite.framework.status import invalid_argument
from ortlite.framework.tensor import Tensor
from ortlite.sparse.everyday import to_device
from ortlite.sparse.host import as_csr


def pad_rows(data: Any, indices: Any = None, indptr: Any = None) -> tuple[Array, Array, Array]:
    """Pad each row to a multiple of 32 entries, with the value 0 at index 0.

    Takes the three arrays of CSR or BSR, or one matrix, dense or sparse. Returns the three arrays
    for `ops.sparse_dense_padded`; they repeat index 0, and so do not make a SparseTensor.
    """
    values, columns, pointer = _rows(data, indices, indptr)
    counts = np.diff(pointer).astype(np.int64)
    padded_pointer = np.concatenate([[0], np.cumsum(counts + -counts % WARP)])
    total = int(padded_pointer[-1])
    shape = (total, *values.shape[1:])
    check_allocation(shape, values.dtype, "the padded rows")
    index_type = compressed_index_type((int(columns.max(initial=0)),), total)

    shifts = padded_pointer[:-1] - pointer[:-1].astype(np.int64)
    places = np.arange(len(values)) + np.repeat(shifts, counts)
    padded_values, padded_columns = zeros(shape, values.dtype), np.zeros(total, index_type)
    padded_values[places], padded_columns[places] = values, columns
    return padded_values, padded_columns, padded_pointer.astype(index_type)


def _rows(data: Any, indices: Any, indptr: Any) -> tuple[Array, ...]:
    first = to_device(data, "cpu")
    if indices is None and indptr is None:
        if isinstance(first, Tensor):
            first = as_csr(first.numpy())
        elif first.format == "coo":
            first = as_csr(first)
        return tuple(part.numpy() for part in parts_of(first))
    if indices is None or indptr is None or not isinstance(first, Tensor):
        raise invalid_argument("pad_rows takes one matrix, or data, indices and indptr")
    columns = as_indices(to_device(indices, "cpu"), "the indices")
    pointer = as_indices(to_device(indptr, "cpu"), "the row pointer")
    if first.ndim not in (1, 2, 3) or columns.ndim != 1:
        raise invalid_argument(
            f"data of shape {first.shape} and indices of shape {columns.shape} are not CSR or BSR"
        )
    check_count(first.numpy(), columns)
    check_row_pointer(pointer, max(pointer.size - 1, 0), len(columns))
    if columns.size and columns.min() < 0:
        raise invalid_argument(f"entry {columns.argmin()} has the negative index {columns.min()}")
    return first.numpy(), columns, pointer
