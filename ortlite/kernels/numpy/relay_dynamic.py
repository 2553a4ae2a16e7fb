"""TVM Relay's dynamic operators, whose shape arguments are tensors."""

import math
from typing import Literal

import numpy as np

from ortlite.framework import element_types
from ortlite.framework.allocator import MAX_RANK
from ortlite.framework.arrays import Array
from ortlite.framework.element_types import STRING, DType, dtype_of
from ortlite.kernels.numpy import shapes
from ortlite.kernels.numpy.common import filled, integers, normalize_axis, result_shape, scalar
from ortlite.kernels.numpy.relay_unary import DOMAIN
from ortlite.kernels.registry import kernel

_COPY, _INFER, _MERGE = 0, -1, -3


@kernel("reshape", domain=DOMAIN)
def reshape(x: Array, newshape: Array) -> Array:
    shape: list[int] = []
    cursor = 0
    for position, entry in enumerate(_integers(newshape, "newshape")):
        span = 2 if entry == _MERGE else 1
        if entry in (_COPY, _MERGE):
            if cursor + span > x.ndim:
                raise ValueError(
                    f"newshape[{position}] is {entry}, but x has no dimension {cursor + span - 1}"
                )
            entry = math.prod(x.shape[cursor : cursor + span])
        elif entry < _INFER:
            raise ValueError(f"newshape[{position}] is {entry}; only -1 and -3 may be negative")
        shape.append(entry)
        cursor += span
    if shape.count(_INFER) > 1:
        raise ValueError("newshape may infer only one dimension with -1")
    known = math.prod(size for size in shape if size != _INFER)
    if (known == 0 or x.size % known) if _INFER in shape else known != x.size:
        raise ValueError(f"x has {x.size} elements, which do not fill the shape {tuple(shape)}")
    return x.reshape(shape)


@kernel("tile", domain=DOMAIN)
def tile(x: Array, reps: Array) -> Array:
    counts = _integers(reps, "reps")
    if min(counts, default=0) < 0:
        raise ValueError(f"reps {counts} has a negative count")
    x = x.reshape((1,) * (len(counts) - x.ndim) + x.shape)
    return shapes.tile(x, np.array([1] * (x.ndim - len(counts)) + counts, np.int64))


@kernel("broadcast_to", domain=DOMAIN)
def broadcast_to(x: Array, shape: Array) -> Array:
    sizes = result_shape(_integers(shape, "shape"), x.dtype)
    if x.ndim > len(sizes) or any(
        have not in (1, want) for have, want in zip(x.shape[::-1], sizes[::-1], strict=False)
    ):
        raise ValueError(f"the shape {x.shape} does not broadcast to {sizes}")
    return np.broadcast_to(x, sizes)


@kernel("zeros", domain=DOMAIN)
def zeros(shape: Array, *, dtype: int) -> Array:
    return full(element_types.zeros((), dtype_of(dtype)), shape)


@kernel("ones", domain=DOMAIN)
def ones(shape: Array, *, dtype: int) -> Array:
    return full(np.array(1), shape, dtype=dtype)


@kernel("full", domain=DOMAIN)
def full(value: Array, shape: Array, *, dtype: int | None = None) -> Array:
    element = dtype_of(dtype) if dtype else value.dtype
    return filled(_integers(shape, "shape"), _single(value, "value", element), element)


@kernel("one_hot", domain=DOMAIN)
def one_hot(
    indices: Array, on: Array, off: Array, depth: Array, *, axis: int = -1, dtype: int | None = None
) -> Array:
    _require_integers(indices, "indices")
    size, axis = _integer(depth, "depth"), normalize_axis(axis, indices.ndim + 1)
    shape = (*indices.shape[:axis], size, *indices.shape[axis:])
    element = dtype_of(dtype) if dtype else on.dtype
    result = filled(shape, _single(off, "off", element, exact=not dtype), element)
    inside = (indices >= 0) & (indices < size)
    coordinates = list(np.argwhere(inside).T)
    coordinates.insert(axis, indices[inside])
    result[tuple(coordinates)] = _single(on, "on", element)
    return result


@kernel("strided_slice", domain=DOMAIN)
def strided_slice(
    x: Array,
    begin: Array,
    end: Array,
    strides: Array | None = None,
    *,
    slice_mode: Literal["end", "size"] = "end",
) -> Array:
    starts, stops = _integers(begin, "begin"), _integers(end, "end")
    is_strided = slice_mode == "end" and strides is not None
    steps = _integers(np.asarray(strides), "strides") if is_strided else [1] * len(starts)
    if not len(starts) == len(stops) == len(steps) <= x.ndim:
        raise ValueError(f"begin, end and strides must have one length, of at most {x.ndim}")
    if 0 in steps:
        raise ValueError(f"strides[{steps.index(0)}] is 0")
    if slice_mode == "size":
        starts = [
            max(at + size, 0) if at < 0 else at for at, size in zip(starts, x.shape, strict=False)
        ]
        stops = [
            size if length < 0 else at + length
            for at, length, size in zip(starts, stops, x.shape, strict=False)
        ]
    return np.asarray(x[tuple(map(slice, starts, stops, steps))], x.dtype)


@kernel("sparse_to_dense", domain=DOMAIN)
def sparse_to_dense(indices: Array, values: Array, default: Array, shape: Array) -> Array:
    _require_integers(indices, "indices")
    background = _single(default, "default", values.dtype, exact=True)
    result = filled(_integers(shape, "shape"), background, values.dtype)
    points = indices.reshape(-1, 1) if indices.ndim < 2 else indices
    if indices.shape == (0,):
        points = indices.reshape(0, result.ndim)
    if points.shape[1:] != (result.ndim,):
        raise ValueError(
            f"a result of shape {result.shape} needs indices of shape [n, {result.ndim}]"
        )
    if values.shape not in ((), (len(points),)):
        raise ValueError(f"values must be a scalar, or one for each of the {len(points)} indices")
    outside = np.flatnonzero(((points < 0) | (points >= result.shape)).any(axis=1))
    if outside.size:
        point = points[outside[0]].tolist()
        raise ValueError(f"index {outside[0]} is {point}, out of range for shape {result.shape}")
    steps = np.array([math.prod(result.shape[axis + 1 :]) for axis in range(result.ndim)], np.int64)
    result.put(points.astype(np.int64) @ steps, values)  # in order, so the last duplicate wins
    return result


@kernel("expand_dims", domain=DOMAIN)
def expand_dims(x: Array, axis: Array, *, num_newaxis: int = 1) -> Array:
    if not 0 <= num_newaxis <= MAX_RANK - x.ndim:
        raise ValueError(f"num_newaxis is {num_newaxis}; use 0 to {MAX_RANK - x.ndim}")
    at = normalize_axis(_integer(axis, "axis"), x.ndim + 1)
    return x.reshape(x.shape[:at] + (1,) * num_newaxis + x.shape[at:])


@kernel("squeeze", domain=DOMAIN)
def squeeze(x: Array, axes: Array | None = None) -> Array:
    if axes is None:
        return x.squeeze()
    chosen = tuple(normalize_axis(axis, x.ndim) for axis in _integers(axes, "axes"))
    for axis in chosen:
        if x.shape[axis] != 1:
            raise ValueError(f"axis {axis} has size {x.shape[axis]}, so it cannot be squeezed")
    return x.squeeze(chosen)


def _require_integers(values: Array, name: str) -> None:
    if values.dtype.kind not in "iu":
        raise ValueError(f"{name} must hold integers, not {values.dtype}")


def _integers(values: Array, name: str) -> list[int]:
    _require_integers(values, name)
    if values.ndim > 1:
        raise ValueError(f"{name} must be a vector, but has shape {values.shape}")
    return integers(values)


def _integer(value: Array, name: str) -> int:
    _require_integers(value, name)
    return int(scalar(value, name))


def _single(value: Array, name: str, dtype: DType, *, exact: bool = False) -> Array:
    """A scalar in the result's type. If `exact`, an integer type must hold it as it is."""
    if value.size != 1:
        raise ValueError(f"{name} must be a scalar, but has shape {value.shape}")
    if (value.dtype == STRING) != (dtype == STRING):
        raise ValueError(f"{name} and the result must both be strings, or both numbers")
    converted = value.reshape(()).astype(dtype)
    if exact and dtype.kind in "biu" and converted.item() != value.item():
        raise ValueError(
            f"{name} is {value.item()}, which a result of {dtype} cannot hold; "
            "give the other values a wider type"
        )
    return converted
