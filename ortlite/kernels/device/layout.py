"""Walks over strided views, and the copies that give a view another layout or element type."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ortlite.devices.driver import WARP
from ortlite.framework.arrays import Shape
from ortlite.framework.element_types import HALF_FLOATS, DType
from ortlite.framework.rounding import divide_up
from ortlite.framework.status import invalid_argument
from ortlite.kernels.device.programs import C_TYPES, Source
from ortlite.kernels.device.script import Operand, Script, axes, groups_for, struct
from ortlite.plan.views import FLOAT32, View, contiguous_strides

_STORED_AS = C_TYPES | dict.fromkeys(HALF_FLOATS, "unsigned short")
_STORED_AS[np.dtype(np.bool_)] = "unsigned char"
_FEWEST_TRANSPOSED = 8  # along both sides of a tile

# Each as the C of an element x, by its type and the result's.
CONVERSIONS: dict[tuple[DType, DType], str] = {
    (np.dtype(np.bool_), FLOAT32): "(float)((x) != 0)",
    **{(np.dtype(each), FLOAT32): "(float)(x)" for each in (np.int32, np.int64)},
    **{(half, FLOAT32): f"from_{half.name}(x)" for half in HALF_FLOATS},
    **{(FLOAT32, half): f"to_{half.name}(x)" for half in HALF_FLOATS},
}


def layout_source(source: DType = FLOAT32, result: DType = FLOAT32) -> Source:
    convert = {"CONVERT(x)": CONVERSIONS.get((source, result), "(x)")}
    if source == result:
        return Source.of("layout.c", dtype=source, generated="", SOURCE="ELEMENT", **convert)
    types = {"ELEMENT": _STORED_AS[result], "SOURCE": _STORED_AS[source]}
    return Source.of("layout.c", dtype=FLOAT32, generated="", **types, **convert)


def broadcast_shape(first: Shape, *others: Shape) -> Shape:
    for other in others:
        added = len(other) - len(first)
        pairs = list(zip((1,) * added + first, (1,) * -added + other, strict=True))
        if any(a != b and 1 not in (a, b) for a, b in pairs):
            raise invalid_argument(f"shapes {first} and {other} do not broadcast")
        first = tuple(b if a == 1 else a for a, b in pairs)
    return first


def merged(shape: Shape, *strides: Shape) -> list[Shape]:
    """The same walk over each strided operand in the fewest axes: the shape, then the strides."""
    kept: list[Shape] = []
    for axis in zip(shape, *strides, strict=True):
        size, *steps = axis
        if size == 1:
            continue
        if kept and list(kept[-1][1:]) == [step * size for step in steps]:
            size *= kept.pop()[0]
        kept.append((size, *steps))
    return [tuple(axis[part] for axis in kept) for part in range(1 + len(strides))]


def walk(shape: Shape, *strides: Shape) -> list[list[int]]:
    """The `sizes` and each `strides` that the kernels' `locate` takes."""
    sizes, *steps = merged(shape, *strides)
    return [axes(sizes, unused=1), *map(axes, steps)]


def without(values: Shape, *dropped: int) -> Shape:
    gone = {axis % len(values) for axis in dropped}
    return tuple(value for axis, value in enumerate(values) if axis not in gone)


def copy(script: Script, x: View, y: View) -> None:
    """The two have one shape, and the same type or those of a conversion."""
    if not y.size:
        return
    source = layout_source(x.dtype, y.dtype)
    shape, x_steps, y_steps = merged(y.shape, x.strides, y.strides)
    if 1 in x_steps and 1 in y_steps:
        row, column = y_steps.index(1), x_steps.index(1)
        if row != column and min(shape[row], shape[column]) >= _FEWEST_TRANSPOSED:
            batch = [without(each, row, column) for each in (shape, x_steps, y_steps)]
            tiles = divide_up(shape[row], WARP) * divide_up(shape[column], WARP)
            sizes = shape[row], shape[column], x_steps[row], y_steps[column]
            groups = math.prod(batch[0]) * tiles
            script.launch(source, "transpose", groups, x, y, *sizes, *map(struct, walk(*batch)))
            return
    geometry = map(struct, walk(shape, x_steps, y_steps))
    script.launch(source, "copy", groups_for(y.size), x, y, y.size, *geometry)


def copied(script: Script, x: View, dtype: DType | None = None) -> View:
    y = script.allocate(x.shape, x.dtype if dtype is None else dtype)
    copy(script, x, y)
    return y


def contiguous(script: Script, x: View) -> View:
    return x if x.is_contiguous() else copied(script, x)


def reshape(script: Script, x: View, shape: Shape) -> View:
    """A view, unless the strides forbid one."""
    view = x.reshape(shape) if x.size else None
    if view is None:
        view = contiguous(script, x)._replace(shape=shape, strides=contiguous_strides(shape))
    return view


def zeros(script: Script, shape: Shape, dtype: DType) -> View:
    y = script.allocate(shape, dtype)
    script.launch(layout_source(dtype, dtype), "clear", groups_for(y.size), y, y.size)
    return y


def concatenate(script: Script, parts: Sequence[View], axis: int) -> View:
    first = parts[0]
    if not -first.ndim <= axis < first.ndim:
        raise invalid_argument(f"axis {axis} is out of range for rank {first.ndim}")
    outline = without(first.shape, axis)
    if any(part.ndim != first.ndim or without(part.shape, axis) != outline for part in parts):
        raise invalid_argument("the parts differ along another axis")
    shape, start = list(first.shape), 0
    shape[axis] = sum(part.shape[axis] for part in parts)
    y = script.allocate(tuple(shape))
    for part in parts:
        copy(script, part, y.narrow(axis, start, part.shape[axis]))
        start += part.shape[axis]
    return y


def look_up(script: Script, table: View, indices: View) -> View:
    """The rows of a contiguous matrix, at indices that are known to be in range."""
    y = script.allocate((*indices.shape, table.shape[1]))
    geometry = map(struct, walk(indices.shape, indices.strides))
    arguments: list[Operand] = [table, *table.shape, indices, *geometry, y, y.size]
    source = Source.of("lookup.c", dtype=indices.dtype)
    script.launch(source, "look_up", groups_for(y.size), *arguments)
    return y
