"""CSR and BSR on a device: operands that are sparse by type, and weights with very few entries."""

from __future__ import annotations

import math
from dataclasses import dataclass

from ortlite.framework.arrays import Array, Shape
from ortlite.framework.device import Device
from ortlite.framework.element_types import DType
from ortlite.framework.rounding import divide_up
from ortlite.framework.sparse_tensor import SparseTensor, parts_of
from ortlite.framework.tensor import Tensor
from ortlite.kernels.device.launch import (
    INT32,
    WARPS,
    Source,
    check_size,
    empty,
    groups_for,
    launch,
)
from ortlite.kernels.device.layout import zeros
from ortlite.sparse.everyday import to_device
from ortlite.sparse.host import as_csr, reshaped, transposed
from ortlite.sparse.padding import pad_rows


@dataclass(frozen=True)
class SparseMatrix:
    """CSR or BSR in device memory, with int32 indices that are known to be in range."""

    shape: Shape  # a convolution's weight keeps its axes; all but the first make the columns
    values: Tensor
    indices: Tensor
    indptr: Tensor
    padded: bool = False  # CSR whose rows are filled to a multiple of WARP with 0 at column 0
    is_weight: bool = False  # Its absent entries are zeros, which inf or NaN turns into NaN.
    is_finite: bool = True

    @staticmethod
    def of(tensor: SparseTensor, device: Device) -> SparseMatrix:
        """A CSR or BSR tensor in its own format, and in its own memory if that is on `device`."""
        check_size(max(*tensor.shape, tensor.nnz))
        values, indices, indptr = parts_of(to_device(tensor, device))
        return SparseMatrix(tensor.shape, values, indices, indptr)

    @property
    def parts(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.values, self.indices, self.indptr

    @property
    def block_shape(self) -> Shape:
        return self.values.shape[1:] or (1, 1)

    @property
    def rows_per_thread(self) -> int:
        return math.gcd(self.block_shape[0], 16 // self.values.dtype.itemsize)

    @property
    def source(self) -> Source:
        return sparse_source(self.values.dtype, self.block_shape, self.rows_per_thread, self.padded)

    def to_dense(self) -> Tensor:
        return add_into(zeros(self.shape, self.values.dtype, self.values.device), self)

    def __str__(self) -> str:
        return "BSR" if self.values.ndim == 3 else "CSR"


def sparse_source(dtype: DType, block_shape: Shape, rows_per_thread: int, padded: bool) -> Source:
    names = "BLOCK_ROWS", "BLOCK_COLUMNS", "ROWS", "PADDED"
    values = *block_shape, rows_per_thread, int(padded)
    return Source("sparse.c", dtype, tuple(zip(names, values, strict=True)))


def as_rows(weight: Array | SparseTensor, order: Shape) -> SparseTensor:
    """Host CSR of the weight with its axes in this order: the first makes the rows."""
    if order != tuple(sorted(order)):
        weight = transposed(weight, order)
    return as_csr(reshaped(weight, (weight.shape[0], math.prod(weight.shape[1:]))))


def pad_for_warps(csr: SparseTensor, device: Device) -> SparseMatrix:
    """Upload a matrix with each row padded to a multiple of WARP entries."""
    parts = pad_rows(csr)
    check_size(max(*csr.shape, len(parts[0])))
    values, indices, indptr = (to_device(part, device) for part in parts)
    return SparseMatrix(csr.shape, values, indices, indptr, padded=True)


def add_into(dense: Tensor, matrix: SparseMatrix) -> Tensor:
    """Add `matrix` to `dense`, of the same shape, in place."""
    rows, columns = matrix.shape
    arguments = *matrix.parts, dense, rows, columns
    launch(dense.device, matrix.source, "sparse_add", divide_up(rows, WARPS), *arguments)
    return dense


def transpose_csr(matrix: SparseMatrix) -> SparseMatrix:
    """The transpose of plain CSR, with sorted rows."""
    (rows, columns), (values, indices, _) = matrix.shape, matrix.parts
    device, entries, groups = values.device, values.size, groups_for(values.size)
    source = Source("sparse_transpose.c", values.dtype)
    starts = zeros((columns + 1,), INT32, device)
    slots, listed, new_indices = (empty((entries,), INT32, device) for _ in range(3))
    new_values = empty((entries,), values.dtype, device)
    launch(device, source, "count_columns", groups, indices, starts, slots, entries)
    launch(device, source, "accumulate", 1, starts, starts.size)
    launch(device, source, "list_entries", groups, indices, slots, starts, listed, entries)
    arguments = *matrix.parts, starts, listed, new_values, new_indices, rows, entries
    launch(device, source, "place_entries", groups, *arguments)
    return SparseMatrix((columns, rows), new_values, new_indices, starts)
