"""CSR and BSR on a device: operands that are sparse by type, and weights with very few entries."""

from __future__ import annotations

import math
from dataclasses import dataclass

from ortlite.framework.arrays import Array, Shape
from ortlite.framework.device import Device
from ortlite.framework.rounding import divide_up
from ortlite.framework.sparse_tensor import SparseTensor, parts_of
from ortlite.framework.tensor import Tensor
from ortlite.kernels.device.elementwise import NO_EPILOGUE, Epilogue
from ortlite.kernels.device.layout import zeros
from ortlite.kernels.device.programs import INT32, Source
from ortlite.kernels.device.script import WARPS, Script, check_size, groups_for
from ortlite.plan.views import View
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

    def source(self, epilogue: Epilogue = NO_EPILOGUE, *, windows: bool = False) -> Source:
        names = "BLOCK_ROWS", "BLOCK_COLUMNS", "ROWS", "PADDED", "WINDOWS"
        values = *self.block_shape, self.rows_per_thread, int(self.padded), int(windows)
        defines = dict(zip(names, values, strict=True))
        return epilogue.source("columns.h", "sparse.c", dtype=self.values.dtype, **defines)

    def to_dense(self, script: Script) -> View:
        return add_into(script, zeros(script, self.shape, self.values.dtype), self)

    def __str__(self) -> str:
        return "BSR" if self.values.ndim == 3 else "CSR"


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


def add_into(script: Script, dense: View, matrix: SparseMatrix) -> View:
    """Add `matrix` to `dense`, which is contiguous and of the same shape, in place."""
    rows, columns = matrix.shape[0], math.prod(matrix.shape[1:])
    arguments = *matrix.parts, dense, rows, columns
    script.launch(matrix.source(), "sparse_add", divide_up(rows, WARPS), *arguments)
    return dense


def transpose_csr(matrix: SparseMatrix) -> SparseMatrix:
    """The transpose of plain CSR, with sorted rows."""
    (rows, columns), (values, indices, _) = matrix.shape, matrix.parts
    script, entries, groups = Script(values.device), values.size, groups_for(values.size)
    source = Source.of("sparse_transpose.c", dtype=values.dtype)
    starts = zeros(script, (columns + 1,), INT32)
    slots, listed, new_indices = (script.allocate((entries,), INT32) for _ in range(3))
    new_values = script.allocate((entries,), values.dtype)
    script.launch(source, "count_columns", groups, indices, starts, slots, entries)
    script.launch(source, "accumulate", 1, starts, starts.size)
    script.launch(source, "list_entries", groups, indices, slots, starts, listed, entries)
    arguments = *matrix.parts, starts, listed, new_values, new_indices, rows, entries
    script.launch(source, "place_entries", groups, *arguments)
    values, indices, indptr = script.run(new_values, new_indices, starts)
    return SparseMatrix((columns, rows), values, indices, indptr)
