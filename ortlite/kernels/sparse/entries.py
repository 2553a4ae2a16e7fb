"""A dense function of a sparse tensor: apply it to the entries, and once to the zero between."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from ortlite.framework.allocator import check_allocation
from ortlite.framework.arrays import Array, Shape
from ortlite.framework.element_types import nonzero_mask, zeros
from ortlite.framework.sparse_tensor import SparseTensor
from ortlite.kernels.registry import F, kernel, numpy_kernels, sparse_kernel
from ortlite.sparse.host import densify, from_linear_entries, linear_entries, with_values

Operand: TypeAlias = Array | SparseTensor
Function: TypeAlias = Callable[..., Any]

# A result is better dense if it is this small, or has an entry in this many elements.
SMALL_RESULT = 1 << 20
ELEMENTS_PER_ENTRY = 32


def extends(*op_types: str, domain: str = "") -> Callable[[Function], Function]:
    """Register `rule(dense_kernel, *inputs, **attributes)` as the operators' sparse kernel.

    The rule gets the NumPy kernel of the node's opset, so that no meaning is written twice.
    """

    def register(rule: Function) -> Function:
        for op_type in op_types:
            for dense in numpy_kernels(op_type, domain):
                bound = functools.wraps(dense.function)(functools.partial(rule, dense.function))
                sparse_kernel(op_type, since=dense.since, domain=domain)(bound)
        return rule

    return register


def dense_or_sparse(op_type: str, *, since: int = 1, domain: str = "") -> Callable[[F], F]:
    """Register one function as both the NumPy and the sparse kernel of an operator."""

    def register(function: F) -> F:
        kernel(op_type, since=since, domain=domain)(function)
        return sparse_kernel(op_type, since=since, domain=domain)(function)

    return register


def outline(x: Operand) -> Array:
    """An array of x's shape that takes no memory, for functions that look only at shapes."""
    return np.broadcast_to(np.False_, x.shape)


def reshaped(x: Operand, shape: Shape) -> Operand:
    if not isinstance(x, SparseTensor):
        return x.reshape(shape)
    return x if shape == x.shape else from_linear_entries(*linear_entries(x), shape)


def transposed(x: SparseTensor, perm: Sequence[int] | None = None) -> SparseTensor:
    shape = outline(x).transpose(perm).shape
    positions, values = linear_entries(x)
    if x.ndim < 2 or positions.size == 0:
        return from_linear_entries(positions, values, shape)
    coordinates = np.unravel_index(positions, x.shape)
    axes = reversed(range(x.ndim)) if perm is None else perm
    moved = np.ravel_multi_index([coordinates[axis] for axis in axes], shape)
    return from_unsorted(moved, values, shape)


def from_unsorted(positions: Array, values: Array, shape: Shape) -> SparseTensor:
    """COO from flat positions that are in range and unique."""
    order = np.argsort(positions)
    return from_linear_entries(positions[order], values[order], shape)


def dense(x: Operand) -> Array:
    return densify(x) if isinstance(x, SparseTensor) else x


def is_better_dense(shape: Shape, entries: int) -> bool:
    return math.prod(shape) <= max(SMALL_RESULT, ELEMENTS_PER_ENTRY * entries)


def map_entries(function: Callable[[Array], Array], x: Operand) -> Operand:
    """An elementwise function of x, which is sparse if x is and the function keeps zeros."""
    if not isinstance(x, SparseTensor):
        return function(x)
    background = np.asarray(function(_zero(x)))
    if not nonzero_mask(background).any():
        return with_values(x, function(x.values.numpy()))
    positions, values = linear_entries(x)
    return _overlay(background.reshape(()), positions, function(values), x.shape)


def combine(function: Callable[[Array, Array], Array], a: Operand, b: Operand) -> Operand:
    """A broadcasting elementwise function, which is sparse if it gives zero wherever an operand
    has no entry. A sparse operand is made dense only if it is broadcast to a larger size."""
    shape = np.broadcast_shapes(a.shape, b.shape)
    a, b = _stretch(a, shape), _stretch(b, shape)
    if isinstance(a, SparseTensor) and isinstance(b, SparseTensor):
        return _combine_sparse(function, a, b)
    if isinstance(a, SparseTensor) and not isinstance(b, SparseTensor):
        return _combine_mixed(function, a, b)
    if isinstance(b, SparseTensor) and not isinstance(a, SparseTensor):
        return _combine_mixed(lambda x, y: function(y, x), b, a)
    return function(dense(a), dense(b))


def _zero(x: SparseTensor) -> Array:
    return zeros((1,), x.dtype)


def _stretch(x: Operand, shape: Shape) -> Operand:
    if isinstance(x, SparseTensor):
        return reshaped(x, shape) if x.size == math.prod(shape) else densify(x)
    return x


def _combine_mixed(function: Callable[[Array, Array], Array], x: SparseTensor, y: Array) -> Operand:
    if y.size == 1:
        return map_entries(lambda values: function(values, y.reshape(())), x)
    positions, values = linear_entries(x)
    results = function(values, np.broadcast_to(y, x.shape)[np.unravel_index(positions, x.shape)])
    background = function(_zero(x), y)
    if nonzero_mask(background).any():
        return _overlay(background, positions, results, x.shape)
    return _nonzero_entries(positions, results, x.shape)


def _combine_sparse(
    function: Callable[[Array, Array], Array], a: SparseTensor, b: SparseTensor
) -> Operand:
    entries = linear_entries(a), linear_entries(b)
    union = np.union1d(entries[0][0], entries[1][0])
    spread = [np.repeat(_zero(x), union.size) for x in (a, b)]
    for target, (positions, values) in zip(spread, entries, strict=True):
        target[np.searchsorted(union, positions)] = values
    background = function(_zero(a), _zero(b))
    if nonzero_mask(background).any():
        return _overlay(background.reshape(()), union, function(*spread), a.shape)
    return _nonzero_entries(union, function(*spread), a.shape)


def _nonzero_entries(positions: Array, values: Array, shape: Shape) -> SparseTensor:
    kept = nonzero_mask(values)
    if not kept.all():
        positions, values = positions[kept], values[kept]
    return from_linear_entries(positions, values, shape)


def _overlay(background: Array, positions: Array, values: Array, shape: Shape) -> Array:
    """`background`, which the caller gives up, with `values` written over it."""
    flags = background.flags
    if not (background.shape == shape and flags.c_contiguous and flags.writeable):
        check_allocation(shape, background.dtype, "the dense result")
        background = np.broadcast_to(background, shape).copy()
    background.reshape(-1)[positions] = values
    return background
