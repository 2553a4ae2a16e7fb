"""Operators that move a sparse tensor's entries, or look only at its shape."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ortlite.framework.allocator import check_allocation
from ortlite.framework.arrays import Array
from ortlite.framework.sparse_tensor import SparseTensor
from ortlite.kernels.numpy.common import normalize_axis
from ortlite.kernels.numpy.relay_unary import DOMAIN as RELAY
from ortlite.kernels.registry import Function, extends, sparse_kernel
from ortlite.kernels.sparse.entries import Operand, dense
from ortlite.sparse.host import (
    from_linear_entries,
    from_unsorted,
    linear_entries,
    outline,
    reshaped,
    transposed,
)


@sparse_kernel("Identity")
def identity(x: SparseTensor) -> SparseTensor:
    return x


@extends("Shape", "Size")
def measure(function: Function, x: SparseTensor, **attributes: Any) -> Any:
    return function(outline(x), **attributes)


@extends("Flatten", "Reshape", "Squeeze", "Unsqueeze")
@extends("expand_dims", "reshape", "squeeze", domain=RELAY)
def reshape(function: Function, x: Operand, *arguments: Any, **attributes: Any) -> Any:
    if not isinstance(x, SparseTensor):
        return NotImplemented
    return reshaped(x, function(outline(x), *map(dense, arguments), **attributes).shape)


@sparse_kernel("Transpose")
def transpose(x: SparseTensor, *, perm: Sequence[int] | None = None) -> SparseTensor:
    return transposed(x, perm)


@extends("Slice", "Split")
def cut(function: Function, x: Operand, *arguments: Any, **attributes: Any) -> Any:
    """Cutting views that hold each element's index along an axis shows where the entries go."""
    if not isinstance(x, SparseTensor) or x.ndim == 0:
        return NotImplemented
    check_allocation((max(x.shape),), np.dtype(np.int64), "the indices along an axis")
    arguments = tuple(map(dense, arguments))
    by_axis = [
        function(np.broadcast_to(indices, x.shape), *arguments, **attributes)
        for indices in np.indices(x.shape, np.int64, sparse=True)
    ]
    if isinstance(by_axis[0], tuple):
        return tuple(_select(x, views) for views in zip(*by_axis, strict=True))
    return _select(x, by_axis)


def _select(x: SparseTensor, views: Sequence[Array]) -> SparseTensor:
    shape = views[0].shape
    positions, values = linear_entries(x)
    if 0 in shape:
        return from_linear_entries(positions[:0], values[:0], shape)
    moved, kept = np.zeros_like(positions), np.ones(positions.size, bool)
    for axis, coordinates in enumerate(np.unravel_index(positions, x.shape)):
        taken = np.moveaxis(views[axis], axis, -1)[(0,) * (x.ndim - 1)]
        places = np.full(x.shape[axis], -1)
        places[taken] = np.arange(taken.size)
        kept &= places[coordinates] >= 0
        moved = moved * shape[axis] + places[coordinates]
    return from_unsorted(moved[kept], values[kept], shape)


@extends("Concat")
def concat(function: Function, *parts: Operand, axis: int = 1) -> Operand:
    axis = normalize_axis(axis, parts[0].ndim)
    # Parts that are empty along the axis give the dense kernel's checks at no cost.
    blanks = (np.empty((*x.shape[:axis], 0, *x.shape[axis + 1 :]), x.dtype) for x in parts)
    sizes = list(function(*blanks, axis=axis).shape)
    sizes[axis] = sum(part.shape[axis] for part in parts)
    inner, start, pieces = math.prod(sizes[axis + 1 :]), 0, []
    for part in parts:
        positions, values = linear_entries(part)
        outer, offsets = np.divmod(positions, max(part.shape[axis] * inner, 1))
        pieces.append(((outer * sizes[axis] + start) * inner + offsets, values))
        start += part.shape[axis]
    positions, values = map(np.concatenate, zip(*pieces, strict=True))
    return from_unsorted(positions, values, tuple(sizes))
