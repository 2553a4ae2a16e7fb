"""Gather, GatherElements and GatherND."""

import numpy as np

from ortlite.framework.arrays import Array
from ortlite.kernels.numpy.common import MANY, along, check_indices, normalize_axis
from ortlite.kernels.numpy.subscripts import (
    Subscript,
    as_rows,
    element_subscript,
    tuple_subscript,
)
from ortlite.kernels.registry import kernel


@kernel("Gather")
def gather(x: Array, indices: Array, *, axis: int = 0) -> Array:
    axis = normalize_axis(axis, x.ndim)
    if x.flags.c_contiguous and x.size:
        return x.take(indices, axis)
    check_indices(indices, axis, x.shape[axis])  # NumPy checks none for an empty result
    return np.asarray(x[along(axis, indices)], x.dtype)  # `take` would first copy all of x


@kernel("GatherElements")
def gather_elements(x: Array, indices: Array, *, axis: int = 0) -> Array:
    subscript = element_subscript(x, indices, axis)
    return x[subscript] if indices.size < MANY else _gather_many(x, subscript)


@kernel("GatherND")
def gather_nd(x: Array, indices: Array, *, batch_dims: int = 0) -> Array:
    subscript = tuple_subscript(x, indices, batch_dims)
    if not subscript:
        return np.broadcast_to(x, indices.shape[:-1] + x.shape)
    return x[subscript] if indices.size < MANY else _gather_many(x, subscript)


def _gather_many(x: Array, subscript: Subscript) -> Array:
    if not x.flags.c_contiguous:  # a matrix of its rows would be a copy
        return x[subscript]
    matrix, rows = as_rows(x, subscript)
    return matrix.take(rows, 0).reshape(rows.shape + x.shape[len(subscript) :])
