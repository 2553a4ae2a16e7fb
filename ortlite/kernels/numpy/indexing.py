"""Operators that choose elements by a condition, or by where they lie."""

from typing import Literal

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ortlite.framework.arrays import Array
from ortlite.framework.element_types import zeros
from ortlite.kernels.numpy.common import MANY, normalize_axis, scalar, widen
from ortlite.kernels.registry import kernel


@kernel("Compress")
def compress(x: Array, condition: Array, *, axis: int | None = None) -> Array:
    length = x.size if axis is None else x.shape[normalize_axis(axis, x.ndim)]
    return np.compress(condition[:length], x, axis)


@kernel("NonZero")
def non_zero(x: Array) -> Array:
    if x.size >= MANY and x.dtype.kind in "iuf":
        x = x != 0  # NumPy searches booleans several times faster
    return np.array((x if x.ndim else x[None]).nonzero(), np.int64)


@kernel("Trilu")
def triangle(x: Array, k: Array | None = None, *, upper: int = 1) -> Array:
    if x.ndim < 2:
        raise ValueError("the input must have rank 2 or more")
    rows, columns = x.shape[-2:]
    diagonals = np.arange(-rows, columns)
    edge = 0 if k is None else scalar(k, "k")
    kept = diagonals >= edge if upper else diagonals <= edge
    result = zeros(x.shape, x.dtype)
    np.copyto(result, x, where=sliding_window_view(kept, columns)[:0:-1])
    return result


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
