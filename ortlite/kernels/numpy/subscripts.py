"""What the indices of a gather or a scatter mean, as NumPy subscripts and as row numbers."""

import functools
import math

import numpy as np

from ortlite.framework.arrays import Array, Shape
from ortlite.kernels.numpy.common import MANY, check_indices, normalize_axis, spread

# An array of coordinates for each leading axis of a tensor. They broadcast together.
Subscript = tuple[Array, ...]


def element_subscript(x: Array, indices: Array, axis: int) -> Subscript:
    """Each position of `indices`, with its coordinate on `axis` replaced by the value there.

    It leaves out the last axes where the indices only repeat, as a graph network's do along the
    features, and so picks whole rows.
    """
    axis = normalize_axis(axis, x.ndim)
    if indices.ndim != x.ndim:
        raise ValueError("the indices must have the rank of the data")
    if indices.size < MANY:
        grid = _small_grid(indices.shape) if indices.size else _grid(indices.shape)
    else:
        while indices.ndim > axis + 1 and _repeats(indices, x.shape[indices.ndim - 1]):
            indices = indices[..., 0]
        grid = _grid(indices.shape)
    return (*grid[:axis], indices, *grid[axis + 1 :])


def _repeats(indices: Array, length: int) -> bool:
    """Whether the last axis has this length, and one index all along it."""
    if indices.shape[-1] != length:
        return False
    first_row = indices[(0,) * (indices.ndim - 1)]
    return not indices.strides[-1] or all(
        (part == part[..., :1]).all() for part in (first_row, indices)
    )


def _grid(shape: Shape) -> Subscript:
    return tuple(spread(np.arange(size), axis, len(shape)) for axis, size in enumerate(shape))


_small_grid = functools.lru_cache(16)(_grid)  # making one takes longer than using it


def tuple_subscript(x: Array, indices: Array, batch_dims: int = 0) -> Subscript:
    """The last axis of `indices` holds coordinates in the axes of x that follow the batch."""
    if indices.ndim <= batch_dims or batch_dims + indices.shape[-1] > x.ndim:
        raise ValueError("the indices have more coordinates than the data has axes")
    coordinates = tuple([indices[..., axis] for axis in range(indices.shape[-1])])
    if not batch_dims:
        return coordinates
    if indices.shape[:batch_dims] != x.shape[:batch_dims]:
        raise ValueError(f"the data and the indices differ in their first {batch_dims} dimensions")
    return _grid(indices.shape[:-1])[:batch_dims] + coordinates


def as_rows(x: Array, subscript: Subscript) -> tuple[Array, Array]:
    """x as a matrix with a row for each place that `subscript` can name, and the rows it names.

    NumPy is several times faster with one array of indices than with several.
    """
    leading = x.shape[: len(subscript)]
    terms = []
    for axis, (indices, size) in enumerate(zip(subscript, leading, strict=True)):
        is_negative = check_indices(indices, axis, size) < 0
        term = indices.astype(np.int64, casting="same_kind", copy=False)
        if is_negative:
            term = term + size * (term < 0)
        stride = math.prod(leading[axis + 1 :])
        terms.append(term if stride == 1 else term * stride)
    rows = functools.reduce(np.add, sorted(terms, key=np.size))
    return x.reshape(math.prod(leading), math.prod(x.shape[len(subscript) :])), rows
