"""Operators that make a tensor from a few numbers."""

import math

import numpy as np

from ortlite.framework.arrays import Array
from ortlite.framework.element_types import dtype_of
from ortlite.kernels.numpy.common import filled, integers, result_shape, scalar
from ortlite.kernels.registry import kernel

_ZERO = np.zeros((), np.float32)


@kernel("ConstantOfShape")
def constant_of_shape(shape: Array, *, value: Array = _ZERO) -> Array:
    return filled(integers(shape), value.reshape(()), value.dtype)


@kernel("Range")
def arange(start: Array, limit: Array, delta: Array, *, stash_type: int = 1) -> Array:
    first, last, step = scalar(start, "start"), scalar(limit, "limit"), scalar(delta, "delta")
    if step == 0:
        raise ValueError("delta is 0")
    exact = start.dtype.kind == "i"
    count = max(-((first - last) // step) if exact else math.ceil((last - first) / step), 0)
    result_shape([count], start.dtype)
    if exact:
        return np.arange(first, first + count * step, step, dtype=start.dtype)
    return np.asarray(
        (first + step * np.arange(count, dtype=np.float64)).astype(start.dtype, copy=False)
    )


@kernel("EyeLike")
def eye_like(x: Array, *, dtype: int | None = None, k: int = 0) -> Array:
    if x.ndim != 2:
        raise ValueError("the input must be a matrix")
    return np.eye(x.shape[0], x.shape[1], k, x.dtype if dtype is None else dtype_of(dtype))


@kernel("OneHot")
def one_hot(indices: Array, depth: Array, values: Array, *, axis: int = -1) -> Array:
    classes = int(scalar(depth, "depth"))
    if classes < 1 or values.size != 2:
        raise ValueError("depth must be positive, and values must hold an off and an on value")
    off, on = values.flat
    result = filled((indices.size, classes), off, values.dtype)
    chosen = indices.astype(np.int64).ravel()
    (rows,) = np.nonzero((chosen >= -classes) & (chosen < classes))  # others leave a row off
    result[rows, chosen[rows]] = on
    return np.moveaxis(result.reshape(*indices.shape, classes), -1, axis)
