"""Dense products."""

import functools
from typing import Any

import numpy as np

from ortlite.framework.arrays import Array
from ortlite.kernels.broadcasting import check_broadcast
from ortlite.kernels.numpy.common import sum_type, widened
from ortlite.kernels.registry import kernel


@kernel("MatMul")
@widened
def matmul(a: Array, b: Array) -> Array:
    if a.ndim == 0 or b.ndim == 0:
        raise ValueError("an operand is a scalar")
    inner = b.shape[-2 if b.ndim > 1 else 0]
    if a.shape[-1] != inner:
        raise ValueError(f"the inner dimensions {a.shape[-1]} and {inner} differ")
    if a.ndim > 2 and b.ndim == 2 and a.size:  # one large product, not one for each batch
        return (a.reshape(-1, inner) @ b).reshape(*a.shape[:-1], b.shape[1])
    return a @ b


@kernel("Gemm", since=29)
@widened
def gemm(
    a: Array,
    b: Array,
    c: Array | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Array:
    if b.ndim != 2:
        raise ValueError("B must be a matrix")
    y = matmul(a.swapaxes(-1, -2) if transA and a.ndim > 1 else a, b.T if transB else b)
    if alpha != 1:
        y = alpha * y
    if c is not None:
        check_broadcast("the bias", c.shape, y.shape)
        if beta != 0:
            y = y + (c if beta == 1 else beta * c)
    return y.astype(a.dtype, copy=False)


@kernel("Gemm")
@functools.wraps(gemm)
def gemm_1(a: Array, *others: Any, **attributes: Any) -> Array:
    if a.ndim != 2:
        raise ValueError("A must be a matrix")
    return gemm(a, *others, **attributes)


@kernel("Einsum")
@widened
def einsum(*operands: Array, equation: str) -> Array:
    dtype = sum_type(operands[0]) if len(operands) == 1 else None  # NumPy adds one by one
    result = np.einsum(
        equation.replace(" ", ""), *operands, dtype=dtype, optimize=len(operands) > 1
    )
    return np.asarray(result, operands[0].dtype)


@kernel("Det")
@widened
def determinant(x: Array) -> Array:
    result: Array = np.linalg.det(x)
    return result
