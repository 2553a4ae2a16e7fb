"""Matrix products in which either side, or both, may be sparse."""

import contextlib
import math
from typing import Any

import numpy as np

from ortlite.framework.allocator import check_allocation
from ortlite.framework.arrays import Array, Shape
from ortlite.framework.element_types import working_type
from ortlite.framework.sparse_tensor import SparseTensor
from ortlite.framework.status import invalid_argument
from ortlite.kernels.registry import dense_or_sparse, sparse_kernel
from ortlite.kernels.sparse.entries import (
    ELEMENTS_PER_ENTRY,
    Operand,
    combine,
    dense,
    is_better_dense,
)
from ortlite.kernels.sparse.weights import (
    StoredWeight,
    as_weight,
    is_finite,
    unread_rows,
    with_pruned_terms,
)
from ortlite.sparse.host import (
    as_csr,
    from_linear_entries,
    linear_entries,
    reshaped,
    transposed,
    with_values,
)

# From this width of the dense side, transposing the sparse one pays for the faster kernel.
_WORTH_TRANSPOSING = 256


def product(
    a: Operand, b: Operand, transpose_a: bool = False, transpose_b: bool = False
) -> Operand:
    """`op(a) @ op(b)` of two matrices. Only two sparse ones may give a sparse result.

    Absent entries are skipped, except that those of a StoredWeight count as the zeros they are.
    """
    if a.ndim != 2 or b.ndim != 2:
        raise invalid_argument(f"the operands must be matrices, not {a.shape} and {b.shape}")
    if a.dtype != b.dtype or a.dtype.kind in "Ob":
        raise invalid_argument(f"the operands need one numeric type, not {a.dtype} and {b.dtype}")
    rows, inner = a.shape[::-1] if transpose_a else a.shape
    depth, columns = b.shape[::-1] if transpose_b else b.shape
    if inner != depth:
        raise invalid_argument(
            f"the inner dimensions differ: a {rows}×{inner} matrix cannot multiply"
            f" a {depth}×{columns} one"
        )
    if isinstance(a, SparseTensor) and isinstance(b, SparseTensor):
        # The zeros of a dense copy would make NaN of an infinity.
        if not _fills_the_result(a, b, rows, inner, columns) or not is_finite(a):
            result = _sparse_times_sparse(a, transpose_a, b, transpose_b)
            if isinstance(a, StoredWeight):
                result = with_pruned_terms(result, b, a, (transpose_b, transpose_a), on_left=True)
            if isinstance(b, StoredWeight):
                result = with_pruned_terms(result, a, b, (transpose_a, transpose_b), on_left=False)
            return result
        b = dense(b)
    check_allocation((rows, columns), a.dtype, "the product")
    if isinstance(a, SparseTensor):
        return _sparse_times_dense(a, transpose_a, dense(b).T if transpose_b else dense(b))
    if isinstance(b, SparseTensor):
        return _sparse_times_dense(b, not transpose_b, a if transpose_a else a.T).T
    return np.asarray((a.T if transpose_a else a) @ (b.T if transpose_b else b))


def _reshaped(x: Operand, shape: Shape) -> Operand:
    return _like(x, reshaped(x, shape))


def _like(original: Operand, part: Operand) -> Operand:
    """What is cut or folded from a weight is a weight too."""
    return as_weight(part) if isinstance(original, StoredWeight) else part


def _fills_the_result(
    a: SparseTensor, b: SparseTensor, rows: int, inner: int, columns: int
) -> bool:
    """Whether `a` is a large batch that meets most rows of a well-filled `b` many times over.

    Keeping track of the result's entries then takes more time and memory than a copy of `b`.
    """
    is_filled = b.size <= ELEMENTS_PER_ENTRY * b.nnz and a.nnz * b.nnz >= rows * columns * inner
    return is_filled and rows > inner


def _widened_csr(x: SparseTensor) -> SparseTensor:
    csr, dtype = as_csr(x), working_type(x.dtype)
    return csr if dtype == x.dtype else with_values(csr, csr.values.numpy().astype(dtype))


def _to_scipy(x: SparseTensor, transpose: bool) -> Any:
    matrix = _widened_csr(x).to_scipy()
    return matrix.T if transpose else matrix


def _sparse_times_dense(a: SparseTensor, transpose: bool, b: Array) -> Array:
    wide = b.astype(working_type(b.dtype), copy=False)
    result, suspect = _skipping_product(a, transpose, wide)
    # A finite result vouches for the rows that the entries read, and spares a pass over them.
    if isinstance(a, StoredWeight) and (suspect or not is_finite(unread_rows(a, transpose, wide))):
        result = dense(with_pruned_terms(result, wide, a, (False, transpose), on_left=True))
    return result.astype(b.dtype, copy=False)


def _skipping_product(a: SparseTensor, transpose: bool, b: Array) -> tuple[Array, bool]:
    """`op(a) @ b` over the entries alone, and whether it may hold inf or NaN."""
    if b.dtype == np.float32 and (not transpose or b.shape[1] >= _WORTH_TRANSPOSING):
        from ortlite.codegen.jit import ExecutionForbiddenError
        from ortlite.kernels.cpu.products.csr import csr_times_dense

        with contextlib.suppress(ExecutionForbiddenError):
            return csr_times_dense(_widened_csr(transposed(a) if transpose else a), b)
    return _to_scipy(a, transpose) @ b, True


def _sparse_times_sparse(
    a: SparseTensor, transpose_a: bool, b: SparseTensor, transpose_b: bool
) -> Operand:
    matrix = _to_scipy(a, transpose_a) @ _to_scipy(b, transpose_b)
    if is_better_dense(matrix.shape, matrix.nnz):
        check_allocation(matrix.shape, matrix.dtype, "the product")
        return np.ascontiguousarray(matrix.toarray(), a.dtype)
    result = SparseTensor.from_scipy(matrix)
    return with_values(result, result.values.numpy().astype(a.dtype, copy=False))


@sparse_kernel("MatMul")
def matmul(a: Operand, b: Operand) -> Operand:
    if a.ndim == 0 or b.ndim == 0:
        raise invalid_argument("a scalar cannot be an operand of a matrix product")
    rows = a.shape[-2:-1]
    columns = b.shape[-1:] if b.ndim > 1 else ()
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    if b.ndim == 1:
        b = _reshaped(b, (*b.shape, 1))
    if b.ndim == 2:
        result = product(_reshaped(a, (math.prod(a.shape[:-1]), a.shape[-1])), b)
    else:
        result = _batched_product(_reshaped(a, (1, *a.shape)) if a.ndim == 1 else a, b, batch)
    return reshaped(result, (*batch, *rows, *columns))


def _batched_product(a: Operand, b: Operand, batch: Shape) -> Array:
    shape = (*batch, a.shape[-2], b.shape[-1])
    check_allocation(shape, a.dtype, "the product")
    result = np.empty(shape, a.dtype)
    lefts, rights = (np.broadcast_to(_matrices(x), batch) for x in (a, b))
    for index in np.ndindex(batch):
        result[index] = dense(product(lefts[index], rights[index]))
    return result


def _matrices(x: Operand) -> Array:
    """The matrices of a stack, as objects in an array of the stack's shape."""
    matrices = np.empty(x.shape[:-2], object)
    if not isinstance(x, SparseTensor):
        for index in np.ndindex(matrices.shape):
            matrices[index] = x[index]
        return matrices
    positions, values = linear_entries(x)
    size = math.prod(x.shape[-2:])
    for number, index in enumerate(np.ndindex(matrices.shape)):
        part = slice(*positions.searchsorted([number * size, (number + 1) * size]))
        matrix = from_linear_entries(positions[part] - number * size, values[part], x.shape[-2:])
        matrices[index] = _like(x, as_csr(matrix))
    return matrices


def _scaled(x: Operand, factor: float) -> Operand:
    if factor == 1:
        return x
    # A whole factor keeps 64-bit integers exact.
    scalar = np.asarray(int(factor) if x.dtype.kind in "iu" and factor % 1 == 0 else factor)
    if x.dtype.kind not in "iu" or scalar.dtype.kind == "i":
        scalar = scalar.astype(working_type(x.dtype))
    return combine(lambda values, by: (values * by).astype(x.dtype, copy=False), x, scalar)


@sparse_kernel("Gemm", since=7)
def gemm(
    a: Operand,
    b: Operand,
    c: Operand | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Operand:
    result = _scaled(product(a, b, bool(transA), bool(transB)), alpha)
    if c is None or beta == 0:
        return result
    if np.broadcast_shapes(result.shape, c.shape) != result.shape:
        raise invalid_argument(f"C is {c.shape}, which does not broadcast to {result.shape}")
    return combine(np.add, result, _scaled(c, beta))


@dense_or_sparse("SparseToDenseMatMul", domain="com.microsoft")
def sparse_to_dense_matmul(
    a: Operand, b: Operand, *, alpha: float = 1.0, transA: int = 0, transB: int = 0
) -> Array:
    return dense(gemm(a, b, alpha=alpha, transA=transA, transB=transB))
