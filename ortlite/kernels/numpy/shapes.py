"""Operators that read a shape, or rearrange elements without looking at them."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from ortlite.framework.arrays import Array
from ortlite.framework.rounding import divide_up
from ortlite.kernels.numpy.common import along, integers, normalize_axis, result_shape
from ortlite.kernels.registry import kernel


@kernel("Identity")
def identity(x: Any) -> Any:
    return x


@kernel("Shape")
def shape_of(x: Array, *, start: int = 0, end: int | None = None) -> Array:
    return np.array(x.shape[start:end], np.int64)


@kernel("Size")
def size_of(x: Array) -> Array:
    return np.array(x.size, np.int64)


@kernel("Reshape", since=5)
def reshape(x: Array, shape: Array, *, allowzero: int = 0) -> Array:
    target = integers(shape)
    if 0 in target and not allowzero:
        if 0 in target[x.ndim :]:
            raise ValueError(f"a 0 in the shape {target} copies a dimension that the data lacks")
        target = [size or x.shape[axis] for axis, size in enumerate(target)]
    if target and min(target) < -1:
        raise ValueError(f"the shape {target} has a dimension below -1")
    return x.reshape(target)


@kernel("Flatten")
def flatten(x: Array, *, axis: int = 1) -> Array:
    if not -x.ndim <= axis <= x.ndim:
        raise ValueError(f"axis {axis} is out of range for rank {x.ndim}")
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@kernel("Squeeze", since=13)
def squeeze(x: Array, axes: Array | Sequence[int] | None = None) -> Array:
    if axes is None or not (listed := integers(axes)):
        return x.squeeze()
    return x.squeeze(tuple({normalize_axis(axis, x.ndim) for axis in listed}))


@kernel("Squeeze")
def squeeze_1(x: Array, *, axes: Sequence[int] | None = None) -> Array:
    return squeeze(x, axes)


@kernel("Unsqueeze", since=13)
def unsqueeze(x: Array, axes: Array | Sequence[int]) -> Array:
    listed = integers(axes)
    if len(listed) == 1:
        return np.asarray(x[along(normalize_axis(listed[0], x.ndim + 1), None)])
    return np.expand_dims(x, listed)


@kernel("Unsqueeze")
def unsqueeze_1(x: Array, *, axes: Sequence[int]) -> Array:
    return unsqueeze(x, axes)


@kernel("Transpose")
def transpose(x: Array, *, perm: Sequence[int] | None = None) -> Array:
    return x.transpose(perm)


@kernel("Concat", since=4)
def concat(*parts: Array, axis: int) -> Array:
    return np.concatenate(parts, axis)


def split_by_sizes(x: Array, sizes: Sequence[int], axis: int) -> tuple[Array, ...]:
    axis = normalize_axis(axis, x.ndim)
    if sum(sizes) != x.shape[axis] or min(sizes, default=0) < 0:
        raise ValueError(f"parts of sizes {sizes} do not make up axis {axis} of {x.shape[axis]}")
    edges = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return tuple(x[along(axis, slice(start, stop))] for start, stop in edges)


@kernel("Split", since=13)
def split_into(
    x: Array,
    split: Array | Sequence[int] | None = None,
    *,
    axis: int = 0,
    num_outputs: int | None = None,
    output_count: int,
) -> tuple[Array, ...]:
    sizes = [] if split is None else integers(split)
    if not sizes:
        length, count = x.shape[normalize_axis(axis, x.ndim)], num_outputs or output_count
        if count != output_count or (num_outputs is None and length % count):
            raise ValueError(f"cannot cut {length} into {count} parts for {output_count} outputs")
        most = divide_up(length, count)
        sizes = [min(most, max(length - part * most, 0)) for part in range(count)]
    if len(sizes) != output_count:
        raise ValueError(f"split lists {len(sizes)} parts for {output_count} outputs")
    return split_by_sizes(x, sizes, axis)


@kernel("Split", since=2)
def split_2(
    x: Array, *, axis: int = 0, split: Sequence[int] | None = None, output_count: int
) -> tuple[Array, ...]:
    return split_into(x, split, axis=axis, output_count=output_count)


@kernel("Slice", since=10)
def slice_of(
    x: Array,
    starts: Array | Sequence[int],
    ends: Array | Sequence[int],
    axes: Array | Sequence[int] | None = None,
    steps: Array | None = None,
) -> Array:
    firsts, lasts = integers(starts), integers(ends)
    listed = range(len(firsts)) if axes is None else integers(axes)
    strides = [1] * len(firsts) if steps is None else integers(steps)
    if not len(firsts) == len(lasts) == len(listed) == len(strides):
        raise ValueError("starts, ends, axes and steps differ in length")
    subscript = [slice(None)] * x.ndim
    for axis, start, end, step in zip(listed, firsts, lasts, strides, strict=False):
        axis = normalize_axis(axis, x.ndim)
        if subscript[axis].step is not None:
            raise ValueError(f"axis {axis} is listed twice")
        # Going backward, Python takes nothing from a start before the front; ONNX clamps it.
        subscript[axis] = slice(max(start, -x.shape[axis]), end, step)
    return x[tuple(subscript)]


@kernel("Slice")
def slice_1(
    x: Array, *, starts: Sequence[int], ends: Sequence[int], axes: Sequence[int] | None = None
) -> Array:
    return slice_of(x, starts, ends, axes)


@kernel("Expand")
def expand(x: Array, shape: Array) -> Array:
    wanted = integers(shape)
    pairs = itertools.zip_longest(reversed(x.shape), reversed(wanted), fillvalue=1)
    target = tuple(have if want == 1 else want for have, want in pairs)[::-1]
    if target == x.shape:
        return x
    try:
        return np.broadcast_to(x, result_shape(target, x.dtype))
    except ValueError:
        raise ValueError(f"the shape {x.shape} does not broadcast to {tuple(wanted)}") from None


@kernel("Tile", since=6)
def tile(x: Array, repeats: Array) -> Array:
    counts = integers(repeats)
    if len(counts) != x.ndim or min(counts, default=0) < 0:
        raise ValueError(f"repeats {counts} must hold one count of 0 or more for each axis")
    shape = result_shape(map(int.__mul__, x.shape, counts), x.dtype)
    return np.empty(shape, x.dtype) if 0 in shape else np.tile(x, counts)


def _check_blocks(x: Array, blocksize: int, sizes: Sequence[int], divisor: int) -> None:
    if x.ndim != 4 or blocksize < 1 or any(size % divisor for size in sizes):
        raise ValueError(f"the input must be NCHW, and divide into blocks of size {blocksize}")


@kernel("DepthToSpace")
def depth_to_space(x: Array, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Array:
    _check_blocks(x, blocksize, x.shape[1:2], blocksize**2)
    batch, channels, height, width = x.shape
    depth = channels // blocksize**2
    if mode == "DCR":
        x = x.reshape(batch, blocksize, blocksize, depth, height, width).transpose(0, 3, 4, 1, 5, 2)
    else:
        x = x.reshape(batch, depth, blocksize, blocksize, height, width).transpose(0, 1, 4, 2, 5, 3)
    return x.reshape(batch, depth, height * blocksize, width * blocksize)


@kernel("SpaceToDepth")
def space_to_depth(x: Array, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Array:
    _check_blocks(x, blocksize, x.shape[2:], blocksize)
    batch, channels = x.shape[:2]
    height, width = (size // blocksize for size in x.shape[2:])
    x = x.reshape(batch, channels, height, blocksize, width, blocksize)
    x = x.transpose((0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4))
    return x.reshape(batch, channels * blocksize**2, height, width)
