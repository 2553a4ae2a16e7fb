"""The views that Reshape, Slice and their kin give, at sizes that may be variables.

The node's NumPy kernel has checked the parameters at the current sizes. So a rule checks only what
other sizes could break.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

from ortlite.framework.arrays import Shape
from ortlite.framework.rounding import divide_up
from ortlite.graph.ir import Node
from ortlite.plan.pending import items_of
from ortlite.plan.views import EMPTY, UnbindableError, View, broadcast_shapes, check_room


def reshaped(node: Node, shape: Shape, parameters: Sequence[Any]) -> Shape:
    """The result's shape, for one of RESHAPES."""
    if node.op_type == "Flatten":
        axis = node.attributes.get("axis", 1)
        return math.prod(shape[:axis]), math.prod(shape[axis:])
    if node.op_type == "Reshape":
        return _stated_shape(shape, items_of(parameters[0]), node.attributes.get("allowzero", 0))
    listed = _listed(node, parameters, 0, "axes")
    if node.op_type == "Unsqueeze":
        rank, lengths = len(shape) + len(listed), iter(shape)
        added = {int(axis) % rank for axis in listed}
        return tuple(1 if axis in added else next(lengths) for axis in range(rank))
    if not listed:
        return tuple(length for length in shape if length != 1)
    dropped = {int(axis) % len(shape) for axis in listed}
    if any(shape[axis] != 1 for axis in dropped):
        raise UnbindableError("an axis to squeeze is longer than 1")
    return tuple(length for axis, length in enumerate(shape) if axis not in dropped)


def selected(node: Node, view: View, parameters: Sequence[Any]) -> list[View]:
    """The results of a Slice, a Split or an Expand."""
    if node.op_type == "Slice":
        results = [_slice(node, view, parameters)]
    elif node.op_type == "Split":
        results = _split(node, view, _listed(node, parameters, 0, "split"))
    else:
        results = [view.broadcast_to(broadcast_shapes(view.shape, tuple(items_of(parameters[0]))))]
    if any(length < 1 for result in results for length in result.shape):
        raise UnbindableError(EMPTY)
    check_room(results[0].shape, "a broadcast value")
    return results


def _listed(node: Node, parameters: Sequence[Any], position: int, attribute: str) -> list[int]:
    """Integers that are an input in one opset, and an attribute in another."""
    if position < len(parameters) and parameters[position] is not None:
        return items_of(parameters[position])
    return list(node.attributes.get(attribute, ()))


def _stated_shape(old: Shape, stated: list[int], allows_zero: int) -> Shape:
    new = [length if allows_zero or length else old[axis] for axis, length in enumerate(stated)]
    if -1 in new:
        new[new.index(-1)] = math.prod(old) // -math.prod(new)
    if any(length < 1 for length in new) or math.prod(new) != math.prod(old):
        raise UnbindableError("the new shape has another number of elements")
    return tuple(new)


def _slice(node: Node, view: View, parameters: Sequence[Any]) -> View:
    names = enumerate(["starts", "ends", "axes", "steps"])
    starts, ends, axes, steps = (_listed(node, parameters, *each) for each in names)
    count = len(starts)
    for stated, start, end, step in zip(
        axes or range(count), starts, ends, map(int, steps or [1] * count), strict=True
    ):
        axis = int(stated) % view.ndim
        length = view.shape[axis]
        start, end = (at + length if at < 0 else at for at in (start, end))
        if step > 0:
            start, end = max(start, 0), min(end, length)
        else:
            start, end = min(max(start, 0), length - 1), max(end, -1)
        view = view.narrow(axis, start, divide_up(end - start, step))
        if step != 1 and view.shape[axis] > 1:  # A step that is never taken may be huge.
            strides = list(view.strides)
            strides[axis] *= step
            view = view._replace(strides=tuple(strides))
    return view


def _split(node: Node, view: View, lengths: list[int]) -> list[View]:
    axis, count = node.attributes.get("axis", 0) % view.ndim, len(node.outputs)
    total = view.shape[axis]
    if not lengths:
        most = divide_up(total, count)
        last = total - most * (count - 1) if "num_outputs" in node.attributes else most
        lengths = [*[most] * (count - 1), last]
    if sum(lengths) != total:
        raise UnbindableError("the parts do not make up the axis")
    starts = itertools.accumulate(lengths, initial=0)
    return [view.narrow(axis, *part) for part in zip(starts, lengths, strict=False)]
