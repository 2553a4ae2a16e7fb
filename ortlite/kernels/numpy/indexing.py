"""The Gather and Scatter families, and other operators that choose elements."""

from typing import Literal

import numpy as np

from ortlite.framework.arrays import Array
from ortlite.framework.element_types import zeros
from ortlite.kernels.numpy.common import (
    along,
    check_indices,
    normalize_axis,
    scalar,
    sum_type,
    widen,
)
from ortlite.kernels.registry import kernel

Reduction = Literal["none", "add", "mul", "max", "min", "mean"]
Subscript = tuple[Array, ...]

_COMBINERS: dict[str, np.ufunc] = {
    "add": np.add,
    "mean": np.add,
    "mul": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
}


@kernel("Gather")
def gather(x: Array, indices: Array, *, axis: int = 0) -> Array:
    axis = normalize_axis(axis, x.ndim)
    if x.flags.c_contiguous and x.size:
        return x.take(indices, axis)
    check_indices(indices, axis, x.shape[axis])  # NumPy checks none for an empty result
    return np.asarray(x[along(axis, indices)], x.dtype)  # `take` would first copy all of x


def _element_subscript(x: Array, indices: Array, axis: int) -> Subscript:
    """Each position of `indices`, with its coordinate on `axis` replaced by the value there."""
    axis = normalize_axis(axis, x.ndim)
    if indices.ndim != x.ndim:
        raise ValueError("the indices must have the rank of the data")
    grid = np.indices(indices.shape, sparse=True)
    return (*grid[:axis], indices, *grid[axis + 1 :])


def _tuple_subscript(x: Array, indices: Array, batch_dims: int = 0) -> Subscript:
    """The last axis of `indices` holds coordinates in the axes of x that follow the batch."""
    if indices.ndim <= batch_dims or batch_dims + indices.shape[-1] > x.ndim:
        raise ValueError("the indices have more coordinates than the data has axes")
    if indices.shape[:batch_dims] != x.shape[:batch_dims]:
        raise ValueError(f"the data and the indices differ in their first {batch_dims} dimensions")
    batch = np.indices(indices.shape[:-1], sparse=True)[:batch_dims]
    return (*batch, *(indices[..., axis] for axis in range(indices.shape[-1])))


@kernel("GatherElements")
def gather_elements(x: Array, indices: Array, *, axis: int = 0) -> Array:
    return x[_element_subscript(x, indices, axis)]


@kernel("GatherND")
def gather_nd(x: Array, indices: Array, *, batch_dims: int = 0) -> Array:
    subscript = _tuple_subscript(x, indices, batch_dims)
    return x[subscript] if subscript else np.broadcast_to(x, indices.shape[:-1] + x.shape)


def _scatter(x: Array, subscript: Subscript, updates: Array, reduction: Reduction) -> Array:
    if reduction == "none":
        result = x.copy()
        result[subscript] = updates
        return result
    widest = sum_type(x) if reduction in ("add", "mean") else None
    if reduction == "mean" and x.dtype.kind in "iu" and x.itemsize < 8:
        widest = np.dtype(np.int64)  # Their sum may not fit their type.
    result = np.array(widen(x), widest)
    _COMBINERS[reduction].at(result, subscript, updates.astype(result.dtype, copy=False))
    if reduction == "mean":
        counts = np.ones_like(result)
        np.add.at(counts, subscript, counts.dtype.type(1))
        result = result // counts if x.dtype.kind in "iu" else result / counts
    return result.astype(x.dtype, copy=False)


@kernel("Scatter")
@kernel("ScatterElements")
def scatter_elements(
    x: Array, indices: Array, updates: Array, *, axis: int = 0, reduction: Reduction = "none"
) -> Array:
    if updates.shape != indices.shape:
        raise ValueError("the updates must have the shape of the indices")
    return _scatter(x, _element_subscript(x, indices, axis), updates, reduction)


@kernel("ScatterND")
def scatter_nd(x: Array, indices: Array, updates: Array, *, reduction: Reduction = "none") -> Array:
    subscript = _tuple_subscript(x, indices)
    if updates.shape != (expected := indices.shape[:-1] + x.shape[len(subscript) :]):
        raise ValueError(f"the updates must have shape {expected}")
    if not subscript:  # each empty tuple of coordinates stands for the whole tensor
        return _scatter(x[None], (np.zeros(indices.shape[:-1], int),), updates, reduction)[0, ...]
    return _scatter(x, subscript, updates, reduction)


@kernel("TensorScatter")
def tensor_scatter(
    cache: Array,
    update: Array,
    write_indices: Array | None = None,
    *,
    axis: int = -2,
    mode: Literal["linear", "circular"] = "linear",
) -> Array:
    axis = normalize_axis(axis, cache.ndim)
    if axis == 0:
        raise ValueError("axis 0 is the batch, not the sequence")
    if (
        update.shape[:axis] + update.shape[axis + 1 :]
        != cache.shape[:axis] + cache.shape[axis + 1 :]
    ):
        raise ValueError(f"the cache and the update may differ only on axis {axis}")
    positions = np.arange(update.shape[axis])
    if write_indices is not None:
        positions = positions + write_indices.reshape(len(cache), 1)
    if mode == "circular":
        positions %= cache.shape[axis]
    elif positions.min(initial=0) < 0:
        raise IndexError(f"the write index {positions.min()} is negative")
    result = cache.copy()
    samples = np.arange(len(cache))[:, None]
    np.moveaxis(result, axis, 1)[samples, positions] = np.moveaxis(update, axis, 1)
    return result


@kernel("Compress")
def compress(x: Array, condition: Array, *, axis: int | None = None) -> Array:
    length = x.size if axis is None else x.shape[normalize_axis(axis, x.ndim)]
    return np.compress(condition[:length], x, axis)


@kernel("NonZero")
def non_zero(x: Array) -> Array:
    return np.array(np.atleast_1d(x).nonzero(), np.int64)


@kernel("Trilu")
def triangle(x: Array, k: Array | None = None, *, upper: int = 1) -> Array:
    if x.ndim < 2:
        raise ValueError("the input must have rank 2 or more")
    diagonals = np.arange(x.shape[-1]) - np.arange(x.shape[-2])[:, None]
    edge = 0 if k is None else scalar(k, "k")
    return np.where(diagonals >= edge if upper else diagonals <= edge, x, zeros((), x.dtype))


def reversed_steps(lengths: Array, steps: int) -> Array:
    """For each step and sequence, the step that takes its place. Padding stays where it is."""
    if lengths.size and not 0 <= lengths.min() <= lengths.max() <= steps:
        raise ValueError(f"sequence lengths must be from 0 to {steps}")
    step = np.arange(steps)[:, None]
    return np.where(step < lengths, lengths - 1 - step, step)


@kernel("ReverseSequence")
def reverse_sequence(
    x: Array, lengths: Array, *, batch_axis: Literal[0, 1] = 1, time_axis: Literal[0, 1] = 0
) -> Array:
    if batch_axis == time_axis or lengths.shape != (x.shape[batch_axis],):
        raise ValueError("there must be one length for each sequence, on an axis apart from time")
    order = reversed_steps(lengths, x.shape[time_axis])
    return x.swapaxes(0, time_axis)[order, np.arange(len(lengths))].swapaxes(0, time_axis)


@kernel("TopK", since=10)
def top_k(
    x: Array, k: Array, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Array, Array]:
    axis, count = normalize_axis(axis, x.ndim), scalar(k, "k")
    if not 0 <= count <= x.shape[axis]:
        raise ValueError(f"k is {count}, but axis {axis} has {x.shape[axis]} elements")
    keys = widen(x).swapaxes(axis, -1)
    if largest:
        keys = -keys if keys.dtype.kind == "f" else ~keys  # negation overflows integers
    positions = _smallest_positions(keys, count).swapaxes(axis, -1).astype(np.int64, copy=False)
    return np.take_along_axis(x, positions, axis), positions


def _smallest_positions(keys: Array, count: int) -> Array:
    """Along the last axis, in order. Of equal keys, the first comes first."""
    if 0 < 8 * count < keys.shape[-1]:  # sort only the winners
        chosen = keys <= np.partition(keys, count - 1)[..., count - 1 : count]
        if (chosen.sum(-1) == count).all():  # else there is a tie, or a NaN, at the threshold
            winners = chosen.nonzero()[-1].reshape(*keys.shape[:-1], count)
            order = np.take_along_axis(keys, winners, -1).argsort(kind="stable")
            return np.take_along_axis(winners, order, -1)
    return keys.argsort(kind="stable")[..., :count]


@kernel("TopK")
def top_k_1(x: Array, *, k: int, axis: int = -1) -> tuple[Array, Array]:
    return top_k(x, np.array(k), axis=axis)


@kernel("Unique")
def unique(x: Array, *, axis: int | None = None, sorted: int = 1) -> tuple[Array, ...]:
    if axis is None:
        x, axis = x.ravel(), 0
    axis = normalize_axis(axis, x.ndim)
    keys = widen(x)
    if x.ndim > 1:  # NumPy compares slices only of numbers, so number the values first
        keys = np.unique(keys, return_inverse=True)[1].reshape(x.shape)
    _, first, inverse, counts = np.unique(keys, True, True, True, axis if x.ndim > 1 else None)
    if not sorted:
        order = first.argsort()
        first, inverse, counts = first[order], order.argsort()[inverse], counts[order]
    return x.take(first, axis), *(
        each.ravel().astype(np.int64) for each in (first, inverse, counts)
    )
