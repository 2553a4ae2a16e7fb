"""Strides, and the copies that give a contiguous device tensor another layout."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ortlite.devices.driver import WARP
from ortlite.framework.arrays import Array, Shape
from ortlite.framework.device import Device
from ortlite.framework.element_types import DType
from ortlite.framework.rounding import divide_up
from ortlite.framework.status import invalid_argument
from ortlite.framework.tensor import Tensor
from ortlite.kernels.device.launch import INT32, Source, axes, empty, groups_for, launch


def strides_of(shape: Shape) -> Shape:
    """Row-major strides, in elements."""
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def broadcast_shape(first: Shape, second: Shape) -> Shape:
    try:
        return np.broadcast_shapes(first, second)
    except ValueError:
        raise invalid_argument(f"shapes {first} and {second} do not broadcast") from None


def broadcast_strides(shape: Shape, target: Shape, unit: int = 1) -> Shape:
    """The strides with which a row-major `shape`, of items of `unit` elements, fills `target`."""
    if broadcast_shape(shape, target) != target:
        raise invalid_argument(f"shape {shape} does not broadcast to {target}")
    pairs = zip(shape, strides_of(shape), strict=True)
    own = tuple(0 if size == 1 else stride * unit for size, stride in pairs)
    return (0,) * (len(target) - len(shape)) + own


def merge_axes(shape: Shape, *strides: Shape) -> list[Shape]:
    """The same walk over each strided operand in the fewest axes: the shape, then the strides."""
    merged: list[Shape] = []
    for axis in zip(shape, *strides, strict=True):
        size, *steps = axis
        if size == 1:
            continue
        if merged and list(merged[-1][1:]) == [step * size for step in steps]:
            size *= merged.pop()[0]
        merged.append((size, *steps))
    return [tuple(axis[part] for axis in merged) for part in range(1 + len(strides))]


def walk(shape: Shape, *strides: Shape) -> list[Array]:
    """The `sizes` and each `strides` that the kernels' `locate` takes."""
    sizes, *steps = merge_axes(shape, *strides)
    return [axes(sizes, unused=1), *map(axes, steps)]


def permute(x: Tensor, order: Sequence[int]) -> Tensor:
    """As `np.transpose`. The result is a view if no element moves."""
    shape, strides = _permuted(x.shape, order)
    sizes, steps = merge_axes(shape, strides)
    if len(sizes) <= 1 or x.size == 0:
        return x.reshape(shape)
    if steps[-2:] == (1, sizes[-2]) and len(sizes) <= 3:
        batches = x.reshape((math.prod(sizes[:-2]), sizes[-1], sizes[-2]))
        return transpose(batches, sizes[-1]).reshape(shape)
    return _rearrange(x, sizes, steps, (), sizes).reshape(shape)


def pad(x: Tensor, order: Sequence[int], before: Shape, padded: Shape) -> Tensor:
    """`x` permuted, with zeros around it: `before` of them ahead of each axis."""
    shape, strides = _permuted(x.shape, order)
    return permute(x, order) if shape == padded else _rearrange(x, shape, strides, before, padded)


def expand(x: Tensor, shape: Shape) -> Tensor:
    """As `np.broadcast_to`, but a copy."""
    sizes, steps = merge_axes(shape, broadcast_strides(x.shape, shape))
    return _rearrange(x, sizes, steps, (), sizes).reshape(shape)


def transpose(x: Tensor, length: int) -> Tensor:
    """[batch, rows, columns] to [batch, columns, length], with zeros past `rows`."""
    batch, rows, columns = x.shape
    y = empty((batch, columns, length), x.dtype, x.device)
    groups = batch * divide_up(columns, WARP) * divide_up(length, WARP)
    launch(x.device, Source("layout.c", x.dtype), "transpose", groups, x, y, rows, columns, length)
    return y


def zeros(shape: Shape, dtype: DType, device: Device) -> Tensor:
    return pad(empty((0,), dtype, device), (0,), (0,), (math.prod(shape),)).reshape(shape)


def tabulate_offsets(shape: Shape, strides: Shape, device: Device) -> Tensor:
    """The offset of each element of a strided view, in row-major order."""
    table = empty(shape, INT32, device)
    groups, geometry = groups_for(table.size), walk(shape, strides)
    launch(device, Source("layout.c"), "tabulate_offsets", groups, table, table.size, *geometry)
    return table


def _permuted(shape: Shape, order: Sequence[int]) -> tuple[Shape, Shape]:
    strides = strides_of(shape)
    return tuple(shape[axis] for axis in order), tuple(strides[axis] for axis in order)


def _rearrange(x: Tensor, sizes: Shape, strides: Shape, before: Shape, shape: Shape) -> Tensor:
    y = empty(shape, x.dtype, x.device)
    geometry = axes(sizes, unused=1), axes(strides), axes(before), axes(shape, unused=1)
    source = Source("layout.c", x.dtype)
    launch(x.device, source, "rearrange", groups_for(y.size), x, y, y.size, *geometry)
    return y
