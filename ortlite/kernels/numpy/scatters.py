"""The Scatter family. Updates to one place apply in order: with no reduction, the last wins."""

import contextlib
from typing import Literal

import numpy as np

from ortlite.framework.arrays import Array
from ortlite.kernels.numpy.common import MANY, WORTH_COMPILING, normalize_axis, sum_type, widen
from ortlite.kernels.numpy.subscripts import (
    Subscript,
    as_rows,
    element_subscript,
    tuple_subscript,
)
from ortlite.kernels.registry import kernel

Reduction = Literal["none", "add", "mul", "max", "min", "mean"]

_COMBINERS: dict[str, np.ufunc] = {
    "add": np.add,
    "mean": np.add,
    "mul": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
}
_PIECE = 1 << 16  # updates whose positions are worked out at a time, to stay in cache


@kernel("Scatter")
@kernel("ScatterElements")
def scatter_elements(
    x: Array, indices: Array, updates: Array, *, axis: int = 0, reduction: Reduction = "none"
) -> Array:
    if updates.shape != indices.shape:
        raise ValueError("the updates must have the shape of the indices")
    return _scatter(x, element_subscript(x, indices, axis), updates, reduction)


@kernel("ScatterND")
def scatter_nd(x: Array, indices: Array, updates: Array, *, reduction: Reduction = "none") -> Array:
    subscript = tuple_subscript(x, indices)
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


def _scatter(x: Array, subscript: Subscript, updates: Array, reduction: Reduction) -> Array:
    if reduction == "none" and updates.size < MANY:
        result = x.copy()
        result[subscript] = updates
        return result
    matrix, rows = as_rows(x, subscript)
    updates = updates.reshape(rows.size, matrix.shape[1])
    if reduction == "none":
        return _replace_rows(matrix, rows.ravel(), updates).reshape(x.shape)
    return _reduce_rows(matrix, rows.ravel(), updates, reduction).reshape(x.shape)


def _replace_rows(x: Array, rows: Array, updates: Array) -> Array:
    result = x.copy()
    if x.dtype.hasobject or x.shape[1] >= MANY:
        result[rows] = updates
    else:  # as one element, a short row is copied in one call
        row = np.dtype((np.void, x.shape[1] * x.itemsize))
        result.view(row).put(rows, np.ascontiguousarray(updates, x.dtype).view(row))
    return result


def _reduce_rows(x: Array, rows: Array, updates: Array, reduction: Reduction) -> Array:
    width = x.shape[1]
    if x.dtype == updates.dtype == np.float32 and width > 2 and updates.size >= WORTH_COMPILING:
        from ortlite.codegen.jit import ExecutionForbiddenError
        from ortlite.kernels.cpu.layout.scattering import reduce_rows

        with contextlib.suppress(ExecutionForbiddenError):
            return reduce_rows(x, rows, updates, reduction)

    widest = sum_type(x) if reduction in ("add", "mean") else None
    if reduction == "mean" and x.dtype.kind in "iu" and x.itemsize < 8:
        widest = np.dtype(np.int64)  # Their sum may not fit their type.
    result = np.array(widen(x), widest, order="C")
    # `at` has a fast loop only for vectors of one type.
    count = max(_PIECE // max(width, 1), 1)
    for start in range(0, len(rows), count):
        piece = slice(start, start + count)
        positions = rows[piece] if width == 1 else rows[piece, None] * width + np.arange(width)
        values = updates[piece].astype(result.dtype, copy=False)
        _COMBINERS[reduction].at(result.ravel(), positions.ravel(), values.ravel())
    if reduction == "mean":
        counts = (1 + np.bincount(rows, minlength=len(x)))[:, None].astype(result.dtype)
        result = result // counts if x.dtype.kind in "iu" else result / counts
    return result.astype(x.dtype, copy=False)
