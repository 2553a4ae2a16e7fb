"""Relay's sparse operators on a device. The caller has checked shapes and element types.

Operands may be anywhere: those that are not on `device` are copied there.
"""

from __future__ import annotations

import numpy as np

from ortlite.framework.arrays import Array, Shape
from ortlite.framework.device import CPU, Device
from ortlite.framework.sparse_tensor import SparseTensor
from ortlite.framework.tensor import Tensor
from ortlite.kernels.convolution_problem import ConvolutionProblem
from ortlite.kernels.device import convolution
from ortlite.kernels.device.columns import tabulate_taps
from ortlite.kernels.device.layout import contiguous, copied
from ortlite.kernels.device.products import Factor, matmul
from ortlite.kernels.device.script import Script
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
    script = Script(device)
    x = script.hold(to_device(dense, device))
    pads = padded and matrix.format == "csr" and matrix.device == CPU
    rows = pad_for_warps(matrix, device) if pads else _upload(matrix, device)
    y = matmul(script, rows, x.matrix_transpose()) if sparse_lhs else matmul(script, x, rows)
    return script.run(y)[0]


def sparse_add(dense: Array | Tensor, matrix: SparseTensor, device: Device) -> Tensor:
    script = Script(device)
    y = copied(script, script.hold(to_device(dense, device)))
    return script.run(add_into(script, y, _upload(matrix, device)))[0]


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
    script, order = Script(device), problem.b.order
    filters: Factor
    stored = None  # the filter's axes as they lie in a row, if that is not CYX
    if not isinstance(weight, SparseTensor):
        filters = script.hold(to_device(weight, device)).transpose(order)
    elif weight.ndim == 2:
        filters, stored = _upload(weight, device), tuple(np.argsort(order[1:]))
    else:
        filters = SparseMatrix.of(as_rows(to_device(weight, CPU), order), device)
    dilations = tuple(axis.dilation for axis in counts.axes)
    taps = to_device(tabulate_taps(counts.weight_shape[1:], dilations, stored), device)
    planes = script.hold(to_device(x, device)).transpose(problem.a.order)
    y = convolution.convolve(script, counts, planes, filters, taps)
    return script.run(contiguous(script, y.transpose(np.argsort(problem.d.order).tolist())))[0]


def _upload(matrix: SparseTensor, device: Device) -> SparseMatrix:
    compressed = as_csr(to_device(matrix, CPU)) if matrix.format == "coo" else matrix
    return SparseMatrix.of(compressed, device)
