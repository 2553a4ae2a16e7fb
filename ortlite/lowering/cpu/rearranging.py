"""Operators that only rearrange elements. Most give a view of the same memory, and cost nothing.

Their NumPy kernels check the parameters: each is run on a stand-in whose elements have no bytes.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ortlite.framework.arrays import Array, Shape
from ortlite.framework.status import Error
from ortlite.graph.ir import Node
from ortlite.kernels.cpu.binder import Binder
from ortlite.kernels.cpu.layout.gathering import gather_elements
from ortlite.kernels.cpu.operation import InputAxes, Pattern
from ortlite.kernels.dispatch import PreparedNode
from ortlite.kernels.numpy.decoders import check_cache
from ortlite.kernels.numpy.padding import pad_margins
from ortlite.lowering.cpu.grouped_heads import with_repeats
from ortlite.lowering.view_rules import reshaped, selected
from ortlite.optimizer.fuse.rearrangements import RESHAPES
from ortlite.plan.pending import items_of, now
from ortlite.plan.views import EMPTY, UnbindableError, View, check_room

_NO_BYTES = np.dtype([])
_ZERO = np.zeros((), np.float32)


def rearranging_pattern(node: Node) -> Pattern | None:
    """None for Concat, which may move its inputs, and for those that fill from a constant."""
    form = (node.op_type, node.version, len(node.outputs), repr(node.attributes))
    return None if node.op_type in ("AppendToCache", "Concat", "Pad") else Pattern(form)


def rearrange(
    prepared: PreparedNode, binder: Binder, inputs: Sequence[Any], *, may_repeat: bool
) -> list[View]:
    """The node's outputs, given views for its `rearranged_inputs` and arrays for the others."""
    node, (view, *parameters) = prepared.node, inputs
    if node.op_type == "Concat":
        return [_concatenate(binder, inputs, node.attributes.get("axis", 1))]
    if node.op_type == "AppendToCache":
        return [_append(binder, *inputs)]
    if node.op_type == "Pad":
        return [_pad(binder, view, *_padding(node, view.ndim, parameters))]
    if node.op_type == "Gather":
        return [_pick(view, items_of(parameters[0])[0], node.attributes.get("axis", 0))]
    if node.op_type == "GatherElements":
        return [gather_elements(binder, view, parameters[0], node.attributes.get("axis", 0))]
    if node.op_type == "Tile":
        return [_tile(binder, view, parameters[0])]
    try:
        prepared(np.empty(now(view.shape), _NO_BYTES), *now(parameters))
    except Error as error:  # It will fail again, and describe its real operands.
        raise UnbindableError(str(error)) from None
    if node.op_type in RESHAPES:
        shape = reshaped(node, view.shape, parameters)
        return [(may_repeat and with_repeats(view, shape)) or binder.reshape(view, shape)]
    if node.op_type == "Transpose":
        return [view.transpose(_permutation(node, view.ndim))._replace(repeats=view.repeats)]
    return selected(node, view, parameters)


def grow_in_place(node: Node, binder: Binder, inputs: Sequence[Any]) -> View:
    """The result of a Concat or an AppendToCache whose first input has room behind it."""

    past: View = inputs[0]
    new, *parameters = inputs[1:]
    axis = _joining_axis([past, new], growing_axis(node))
    start, count = past.shape[axis], new.shape[axis]
    if parameters:
        places, lengths = map(items_of, parameters)
        if (places, lengths) != ([start] * past.shape[0], [start + count]):
            raise UnbindableError("the new rows do not all go at the cache's end")
    if not past.size or not new.size:
        raise UnbindableError(EMPTY)
    binder.copy(new, past.narrow(axis, start, count))
    return past.narrow(axis, 0, start + count)


def growing_axis(node: Node) -> int:
    return int(node.attributes.get("axis", 1)) if node.op_type == "Concat" else 2


def rearranged_axes(node: Node, inputs: Sequence[Any], result: View, axis: int) -> InputAxes:
    """As `Operation.input_axes`, for the `rearranged_inputs` of a node that has been bound."""
    source, *parameters = inputs
    rank, stated = source.ndim, node.attributes.get("axis", 0)
    found, is_untouched = axis, True
    match node.op_type:
        case "Expand":
            pass
        case "Transpose":
            found = _permutation(node, rank)[axis] % rank - rank
        case "Gather":
            found = axis - 1 if axis + rank - 1 < stated % rank else axis
        case "Concat":
            is_untouched = axis % rank != node.attributes.get("axis", 1) % rank
        case "Pad":
            is_untouched = _padding(node, rank, parameters)[0][axis] == (0, 0)
        case "Tile":
            is_untouched = source.shape[axis] == result.shape[axis]
        case "Slice" | "Split":  # The stride tells a reversal.
            is_view = isinstance(source, View) and source.strides[axis] == result.strides[axis]
            is_untouched = is_view and source.shape[axis] == result.shape[axis]
        case operator if operator in RESHAPES:
            outside = math.prod(result.shape[:axis])
            found = max(n for n in range(-rank, 0) if math.prod(source.shape[:n]) <= outside)
            is_untouched = math.prod(source.shape[:found]) == outside
        case _:
            is_untouched = False
    if not is_untouched:
        raise UnbindableError("it moves elements along that axis")
    return [found] * (len(inputs) if node.op_type == "Concat" else 1)


def states_its_shape(node: Node) -> bool:
    """Whether a parameter may hold the length of an axis that the node leaves as it is."""
    return node.op_type in (*RESHAPES, "Expand")


def rearrange_to(node: Node, binder: Binder, view: View, shape: Shape) -> View:
    """The result of a node that `states_its_shape`, if that were `shape`."""
    return view.broadcast_to(shape) if node.op_type == "Expand" else binder.reshape(view, shape)


def _permutation(node: Node, rank: int) -> Sequence[int]:
    return node.attributes.get("perm") or range(rank)[::-1]


def _pick(view: View, index: int, axis: int) -> View:
    if not -view.ndim <= axis < view.ndim or not -view.shape[axis] <= index < view.shape[axis]:
        raise UnbindableError("the axis or the index is out of range")
    others = [other for other in range(view.ndim) if other != axis % view.ndim]
    return view.narrow(axis, index + view.shape[axis] if index < 0 else index, 1).transpose(others)


def _tile(binder: Binder, view: View, repeats: Array) -> View:
    """Each axis gains an outer one that repeats it, and then the two merge."""
    counts = items_of(repeats) if type(now(repeats)) is np.ndarray and repeats.ndim == 1 else [0]
    if len(counts) != view.ndim or any(count < 1 for count in counts):
        raise UnbindableError("the repeats are not a positive count for each axis")
    pairs = list(zip(counts, view.shape, strict=True))
    shape = tuple([count * length for count, length in pairs])
    check_room(shape, "a tiled value")
    strides = tuple([step for stride in view.strides for step in (0, stride)])
    return binder.reshape(view._replace(shape=sum(pairs, ()), strides=strides), shape)


def _joining_axis(parts: Sequence[View], axis: int) -> int:
    if not -parts[0].ndim <= axis < parts[0].ndim:
        raise UnbindableError("the axis is out of range")
    axis %= parts[0].ndim
    outlines = [(part.ndim, part.shape[:axis], part.shape[axis + 1 :]) for part in parts]
    if any(outline != outlines[0] for outline in outlines):
        raise UnbindableError("the parts differ along another axis")
    return axis


def _concatenate(binder: Binder, parts: Sequence[View], axis: int) -> View:
    axis, model = _joining_axis(parts, axis), max(parts, key=lambda part: part.size)
    if not (parts := [part for part in parts if part.size]):
        raise UnbindableError(EMPTY)
    length = sum(part.shape[axis] for part in parts)
    result = binder.allocate_like(model, (*model.shape[:axis], length, *model.shape[axis + 1 :]))
    is_outermost = all(result.shape[other] == 1 for other in _outside(result, axis))
    place, start = binder.move if is_outermost else binder.copy, 0
    for part in _rejoined(parts, axis):
        place(part, result.narrow(axis, start, part.shape[axis]))
        start += part.shape[axis]
    return result


def _append(binder: Binder, past: View, new: View, starts: Array, length: Array) -> View:
    places, (count, *_) = items_of(starts), items_of(length)
    try:
        check_cache(past.shape, new.shape, places, count)
    except ValueError as error:
        raise UnbindableError(str(error)) from None
    check_room(shape := (*new.shape[:2], count, new.shape[3]), "a cache")
    result = binder.allocate(shape)
    together = len(places) if all(place == places[0] for place in places) else 1
    for first in range(0, len(places), together):
        start, end = places[first], places[first] + new.shape[2]
        old, added, rows = (view.narrow(0, first, together) for view in (past, new, result))
        if start:
            binder.copy(old.narrow(2, 0, start), rows.narrow(2, 0, start))
        binder.copy(added, rows.narrow(2, start, new.shape[2]))
        if end < count:
            rest = rows.narrow(2, end, count - end)
            binder.copy(binder.constant(_ZERO).broadcast_to(rest.shape), rest)
    return result


def _outside(view: View, axis: int) -> list[int]:
    order = view.memory_order()
    return order[: order.index(axis)]


def _rejoined(parts: Sequence[View], axis: int) -> list[View]:
    """Neighbours that a Split took apart become one again."""
    joined = [parts[0]]
    for part in parts[1:]:
        length, more = joined[-1].shape[axis], part.shape[axis]
        if joined[-1].narrow(axis, length, more) == part:
            joined[-1] = joined[-1].narrow(axis, 0, length + more)
        else:
            joined.append(part)
    return joined


def _padding(
    node: Node, rank: int, parameters: Sequence[Any]
) -> tuple[list[tuple[int, int]], Array]:
    """The margins and their value. Before opset 11, they were attributes."""
    get = node.attributes.get
    stated = [np.array(get("pads")), np.array(get("value", 0), np.float32)]
    given: list[Any] = [*(parameters or stated), None, None]
    pads, value, axes = given[:3]
    try:
        listed = None if axes is None else np.array([int(axis) for axis in items_of(axes)])
        margins = pad_margins(items_of(pads), listed, rank)
    except ValueError as error:
        raise UnbindableError(str(error)) from None
    return margins, np.zeros((), np.float32) if value is None else value


def _pad(binder: Binder, view: View, margins: list[tuple[int, int]], fill: Array) -> View:
    if not any(map(any, margins)):
        return view
    for axis, (before, after) in enumerate(margins):  # Negative margins crop.
        view = view.narrow(axis, max(-before, 0), view.shape[axis] + min(before, 0) + min(after, 0))
    margins = [(max(before, 0), max(after, 0)) for before, after in margins]
    if not view.ndim or any(length < 1 for length in view.shape):
        raise UnbindableError("nothing is left of the input")
    shape = tuple([size + sum(margin) for size, margin in zip(view.shape, margins, strict=True)])
    check_room(shape, "a padded value")
    inside = result = binder.allocate_like(view, shape)
    if (filler := binder.constant(fill)).size != 1:
        raise UnbindableError("the fill is not one value")
    for axis, (before, after) in enumerate(margins):
        for start, length in (0, before), (shape[axis] - after, after):
            if length:
                border = inside.narrow(axis, start, length)
                binder.copy(filler.transpose([]).broadcast_to(border.shape), border)
        inside = inside.narrow(axis, before, view.shape[axis])
    binder.copy(view, inside)
    return result
