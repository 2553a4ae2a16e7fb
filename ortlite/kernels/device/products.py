"""MatMul and Gemm, dense or with one sparse operand on either side."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import TypeAlias

from ortlite.devices.cuda import CUDADriver
from ortlite.devices.discovery import get_driver
from ortlite.devices.driver import GROUP_SIZE, WARP, Matrices, Pointer
from ortlite.framework.arrays import Shape
from ortlite.framework.rounding import divide_up
from ortlite.framework.status import invalid_argument
from ortlite.framework.tensor import Tensor
from ortlite.kernels.device.launch import FLOAT32, WARPS, Source, check_size, empty, launch
from ortlite.kernels.device.layout import (
    broadcast_shape,
    broadcast_strides,
    expand,
    merge_axes,
    pad,
    permute,
    transpose,
    walk,
)
from ortlite.kernels.device.sliced_matrix import Columns, SlicedMatrix, multiply_into
from ortlite.kernels.device.sparse_matrix import SparseMatrix

DENSE_TILE = 64
_MOST_VECTOR_COLUMNS = 4  # so few cannot fill a warp with columns, so its lanes take entries

# A sparse operand has a row for each of the result's rows (on the left) or columns (on the right).
Sparse: TypeAlias = SparseMatrix | SlicedMatrix
Factor: TypeAlias = Tensor | Sparse


@dataclass(frozen=True)
class Scaling:
    """The rest of `alpha * product + beta * c`. `c` broadcasts to a matrix of the result."""

    alpha: float = 1
    beta: float = 0
    c: Tensor | None = None

    def strides(self, rows: int, columns: int) -> Shape:
        return (0, 0) if self.c is None else broadcast_strides(self.c.shape, (rows, columns))


_UNSCALED = Scaling()


def matmul(a: Factor, b: Factor) -> Tensor:
    """As `np.matmul`."""
    if not a.shape or not b.shape:
        raise invalid_argument("MatMul takes no scalars")
    if len(b.shape) == 2:
        return gemm(a, b, False, False, _UNSCALED)
    if isinstance(a, Tensor) and a.ndim == 1:
        y = matmul(a.reshape((1, a.size)), b)
        return y.reshape(y.shape[:-2] + y.shape[-1:] if len(b.shape) > 1 else ())
    if isinstance(b, Tensor) and b.ndim == 1:
        y = multiply(a, b.reshape((b.size, 1)))
        return y.reshape(y.shape[:-1])
    return multiply(a, b)


def gemm(a: Factor, b: Factor, transpose_a: bool, transpose_b: bool, scaling: Scaling) -> Tensor:
    """`b` is a matrix. `a` has any rank from 1, and the result keeps its leading axes."""
    if isinstance(a, Sparse) or a.ndim == 2:
        return multiply(a, b, transpose_a, transpose_b, scaling)
    if transpose_a and a.ndim > 1:
        a = permute(a, (*range(a.ndim - 2), a.ndim - 1, a.ndim - 2))
    columns = b.shape[0 if transpose_b or isinstance(b, Sparse) else 1]
    rows, shape = math.prod(a.shape[:-1]), (*a.shape[:-1], columns)
    if scaling.c is not None and scaling.c.ndim > 1:
        scaling = replace(scaling, c=expand(scaling.c, shape).reshape((rows, columns)))
    return multiply(a.reshape((rows, a.shape[-1])), b, False, transpose_b, scaling).reshape(shape)


def multiply(
    a: Factor,
    b: Factor,
    transpose_a: bool = False,
    transpose_b: bool = False,
    scaling: Scaling = _UNSCALED,
) -> Tensor:
    """The product of matrices, or batches of them. Only a dense operand can be transposed."""
    if isinstance(b, Sparse):
        if isinstance(a, Tensor):
            return _sparse_product(b, a, not transpose_a, True, scaling)
        if _harm_of_densifying(a, b) < _harm_of_densifying(b, a):
            return multiply(a.to_dense(), b, scaling=scaling)
        return multiply(a, b.to_dense(), transpose_b=True, scaling=scaling)
    if isinstance(a, Sparse):
        return _sparse_product(a, b, transpose_b, False, scaling)
    return _dense_product(a, b, transpose_a, transpose_b, scaling)


def _harm_of_densifying(matrix: Sparse, other: Sparse) -> tuple[bool, int]:
    """It must not turn absent entries into zeros that meet an inf or NaN. After that, size."""
    skips_absent = isinstance(matrix, SparseMatrix) and not matrix.is_weight
    return skips_absent and not other.is_finite, math.prod(matrix.shape)


def _matrix(shape: Shape, transposed: bool) -> tuple[Shape, Shape]:
    """The rows and columns of the last two axes as they are multiplied, and their strides."""
    sizes, strides = shape[-2:], (shape[-1], 1)
    return (sizes[::-1], strides[::-1]) if transposed else (sizes, strides)


def _check_depth(left: int, right: int) -> None:
    if left != right:
        raise invalid_argument(f"the inner dimensions differ: {left} and {right}")


def _dense_product(
    a: Tensor, b: Tensor, transpose_a: bool, transpose_b: bool, scaling: Scaling
) -> Tensor:
    (rows, depth), a_strides = _matrix(a.shape, transpose_a)
    (b_depth, columns), b_strides = _matrix(b.shape, transpose_b)
    _check_depth(depth, b_depth)
    batch = broadcast_shape(a.shape[:-2], b.shape[:-2])
    shape = (*batch, rows, columns)
    a_steps = broadcast_strides(a.shape[:-2], batch, rows * depth)
    b_steps = broadcast_strides(b.shape[:-2], batch, depth * columns)
    driver, (count, a_step, b_step) = get_driver(a.device), merge_axes(batch, a_steps, b_steps)
    # cuBLAS takes one batch stride, and would skip an inf or NaN that is multiplied by 0.
    suits_cublas = a.dtype == FLOAT32 and len(count) <= 1 and a.size and b.size and scaling.alpha
    if isinstance(driver, CUDADriver) and suits_cublas:
        check_size(max(a.size, b.size, math.prod(shape)))
        y = empty(shape, FLOAT32, a.device) if scaling.c is None else expand(scaling.c, shape)
        left = Matrices(Pointer.to(a.buffer), transpose_a, sum(a_step))
        right = Matrices(Pointer.to(b.buffer), transpose_b, sum(b_step))
        sizes = math.prod(batch), rows, columns, depth
        driver.multiply(left, right, Pointer.to(y.buffer), sizes, scaling.alpha, scaling.beta)
        return y
    y = empty(shape, a.dtype, a.device)
    batches = walk(batch, a_steps, b_steps)
    strides = *a_strides, *b_strides, *scaling.strides(rows, columns)
    factors = map(a.dtype.type, (scaling.alpha, scaling.beta))
    groups = math.prod(batch) * divide_up(rows, DENSE_TILE) * divide_up(columns, DENSE_TILE)
    arguments = a, b, scaling.c, y, rows, columns, depth, *batches, *strides, *factors
    launch(a.device, Source("dense.c", a.dtype), "dense_product", groups, *arguments)
    return y


def _sparse_product(
    matrix: Sparse, x: Tensor, transpose_x: bool, transpose_y: bool, scaling: Scaling
) -> Tensor:
    """y = matrix @ x, where either dense side may be stored as its transpose."""
    rows = matrix.shape[0]
    (depth, columns), x_strides = _matrix(x.shape, transpose_x)
    _check_depth(*((depth, matrix.shape[1]) if transpose_y else (matrix.shape[1], depth)))
    stored = (columns, rows) if transpose_y else (rows, columns)
    y = empty((*x.shape[:-2], *stored), x.dtype, x.device)
    y_strides = _matrix(stored, transpose_y)[1]
    c_strides = scaling.strides(*stored)[:: -1 if transpose_y else 1]
    batch = math.prod(x.shape[:-2])

    if isinstance(matrix, SlicedMatrix):
        x_steps, y_steps = (depth * columns, x_strides[1]), (rows * columns, y_strides[1])
        where = Columns((batch, columns), x_steps, y_steps, x_strides[0], y_strides[0])
        multiply_into(y, matrix, x, where, scaling.c, c_strides, (scaling.alpha, scaling.beta))
        return y
    if columns <= _MOST_VECTOR_COLUMNS:
        name, lines, layout = "sparse_vector_product", x, x_strides
        groups = batch * columns * divide_up(rows, WARPS)
    else:
        quads = divide_up(columns, 4)
        x = x.reshape((batch, *x.shape[-2:]))
        padded = (batch, depth, 4 * quads)
        lines = transpose(x, 4 * quads) if transpose_x else pad(x, (0, 1, 2), (0, 0, 0), padded)
        lanes = min(WARP, 1 << (quads - 1).bit_length())
        name, layout = "sparse_product", (quads, lanes)
        height = GROUP_SIZE // lanes * matrix.rows_per_thread
        groups = batch * divide_up(rows, height) * divide_up(quads, lanes)
    factors = map(x.dtype.type, (scaling.alpha, scaling.beta))
    geometry = rows, columns, depth, *layout, *y_strides, *c_strides
    arguments = *matrix.parts, lines, scaling.c, y, *geometry, *factors
    launch(x.device, matrix.source, name, groups, *arguments)
    if matrix.is_weight:
        sizes = rows, columns, depth, *x_strides, *y_strides
        groups = batch * columns
        launch(x.device, matrix.source, "spoil_pruned", groups, *matrix.parts, x, y, *sizes)
    return y
