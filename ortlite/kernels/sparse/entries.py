"""A dense function of a sparse tensor: apply it to the entries, and once to the zero between."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from ortlite.framework.allocator import check_allocation
from ortlite.framework.arrays import Array, Shape
from ortlite.framework.element_types import nonzero_mask, zeros
from ortlite.framework.sparse_tensor import SparseTensor
from ortlite.sparse.host import densify, from_linear_entries, linear_entries, reshaped, with_values

Operand: TypeAlias = Array | SparseTensor

# A result is better dense if it is this small, or has an entry in this many elements.
_SMALL_RESULT = 1 << 20
ELEMENTS_PER_ENTRY = 32


def dense(x: Operand) -> Array:
    return densify(x) if isinstance(x, SparseTensor) else x


def is_better_dense(shape: Shape, entries: int) -> bool:
    return math.prod(shape) <= max(_SMALL_RESULT, ELEMENTS_PER_ENTRY * entries)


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
