"""Relay's sparse operators on a device. The caller has checked shapes and element types.

Operands may be anywhere: those that are not on `device` are copied there.
"""

from __future__ import annotations

from ortlite.framework.arrays import Array, Shape
from ortlite.framework.device import CPU, Device
from ortlite.framework.sparse_tensor import SparseTensor
from ortlite.framework.tensor import Tensor
from ortlite.kernels.convolution_problem import ConvolutionProblem
from ortlite.kernels.device import convolution
from ortlite.kernels.device.launch import clone
from ortlite.kernels.device.layout import permute
from ortlite.kernels.device.products import matmul, multiply
from ortlite.kernels.device.sparse_matrix import (
    SparseMatrix,
    add_into,
    as_rows,
    pad_for_warps,
    transpose_csr,
)
from ortlite.sparse.everyday import to_device
from ortlite.sparse.host import as_csr


def sparse_dense(
    dense: Array | Tensor,
    matrix: SparseTensor,
    device: Device,
    *,
    sparse_lhs: bool = False,
    padded: bool = False,
) -> Tensor:
    """`dense @ matrix.T`, or with `sparse_lhs`, `matrix @ dense.T`."""
    x = to_device(dense, device)
    pads = padded and matrix.format == "csr" and matrix.device == CPU
    rows = pad_for_warps(matrix, device) if pads else _upload(matrix, device)
    return multiply(rows, x, transpose_b=True) if sparse_lhs else matmul(x, rows)


def sparse_add(dense: Array | Tensor, matrix: SparseTensor, device: Device) -> Tensor:
    x = to_device(dense, device)
    return add_into(clone(x) if x is dense else x, _upload(matrix, device))


def sparse_transpose(matrix: SparseTensor, device: Device) -> tuple[Tensor, Tensor, Tensor]:
    """The data, indices and indptr of the transpose, as CSR."""
    csr = matrix if matrix.format == "csr" else as_csr(to_device(matrix, CPU))
    return transpose_csr(SparseMatrix.of(csr, device)).parts


def convolve(
    problem: ConvolutionProblem,
    x: Array | Tensor,
    weight: Array | Tensor | SparseTensor,
    weight_shape: Shape,
    device: Device,
) -> Tensor:
    """A forward convolution. `weight_shape` is in the problem's format.

    A sparse weight has that shape or, if K is its first axis, may be a matrix with K rows.
    """
    counts = problem.loop_counts(x.shape, weight_shape)
    order = problem.b.order
    filters: Tensor | SparseMatrix
    if not isinstance(weight, SparseTensor):
        filters, order = permute(to_device(weight, device), order), tuple(sorted(order))
    elif weight.ndim == 2:
        filters = _upload(weight, device)
    else:
        rows = as_rows(to_device(weight, CPU), order)
        filters, order = SparseMatrix.of(rows, device), tuple(sorted(order))
    orders = problem.a.order, order, problem.d.order
    return convolution.convolve(counts, to_device(x, device), filters, None, orders)


def _upload(matrix: SparseTensor, device: Device) -> SparseMatrix:
    compressed = as_csr(to_device(matrix, CPU)) if matrix.format == "coo" else matrix
    return SparseMatrix.of(compressed, device)
