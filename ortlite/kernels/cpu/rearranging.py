"""Operators that only rearrange elements. Most give a view of the same memory, and cost nothing.

Their NumPy kernels say what they mean: each is run on a stand-in whose elements have no bytes.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ortlite.framework.allocator import check_allocation
from ortlite.framework.arrays import Array, address_of
from ortlite.framework.status import Error
from ortlite.graph.ir import Graph, Node
from ortlite.kernels.cpu.binder import Binder
from ortlite.kernels.cpu.gathering import gather_elements
from ortlite.kernels.cpu.operation import Pattern
from ortlite.kernels.cpu.views import ITEM, UnbindableError, View
from ortlite.kernels.dispatch import PreparedNode
from ortlite.kernels.numpy.common import integers
from ortlite.kernels.numpy.padding import pad_margins

_RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")
_SELECTIONS = ("Transpose", "Slice", "Split", "Expand")
_COPIES = ("GatherElements", "Tile")
_NO_BYTES = np.dtype([])


def rearranged_inputs(node: Node, graph: Graph) -> list[str]:
    """The inputs whose elements the node rearranges; none if it does something else."""
    if node.domain or not node.inputs or graph.type_of(node.inputs[0]).dtype != np.float32:
        return []
    if node.op_type == "Concat":
        return node.inputs
    picks_one = node.op_type == "Gather" and graph.type_of(node.inputs[1]).shape == ()
    fills = node.op_type == "Pad" and node.attributes.get("mode", "constant") == "constant"
    always = node.op_type in _RESHAPES + _SELECTIONS + _COPIES
    return node.inputs[:1] if picks_one or fills or always else []


def rearranging_pattern(node: Node) -> Pattern | None:
    """None for Concat, which may move its inputs, and for Pad, which reads a parameter's memory."""
    form = (node.op_type, node.version, len(node.outputs), repr(node.attributes))
    return None if node.op_type in ("Concat", "Pad") else Pattern(form)


def stand_in(value: Any) -> Array:
    """An array with the shape of a view or of any tensor."""
    return np.empty(value.shape, _NO_BYTES)


def rearrange(prepared: PreparedNode, binder: Binder, inputs: Sequence[Any]) -> list[View]:
    """The node's outputs, given views for its `rearranged_inputs` and arrays for the others."""
    node, (view, *parameters) = prepared.node, inputs
    if node.op_type == "Concat":
        return [_concatenate(binder, inputs, node.attributes.get("axis", 1))]
    if node.op_type == "Pad":  # Before opset 11, its parameters were attributes.
        stated = (
            np.array(node.attributes.get("pads")),
            np.array(node.attributes.get("value", 0), np.float32),
        )
        return [_pad(binder, view, *(parameters or stated))]
    if node.op_type == "Gather":
        return [_pick(view, int(parameters[0]), node.attributes.get("axis", 0))]
    if node.op_type == "GatherElements":
        return [gather_elements(binder, view, parameters[0], node.attributes.get("axis", 0))]
    if node.op_type == "Tile":
        return [_tile(binder, view, parameters[0])]
    if node.op_type in _RESHAPES:
        return [binder.reshape(view, _rehearse(prepared, stand_in(view), *parameters)[0].shape)]
    if node.op_type == "Transpose":
        _rehearse(prepared, stand_in(view))  # for its checks
        return [view.transpose(node.attributes.get("perm") or range(view.ndim)[::-1])]
    whole = as_strided(stand_in(view), view.shape, view.strides)
    return [_selected(view, whole, part) for part in _rehearse(prepared, whole, *parameters)]


def _rehearse(prepared: PreparedNode, *inputs: Any) -> tuple[Array, ...]:
    try:
        return prepared(*inputs)
    except Error:
        raise UnbindableError from None  # It will fail again, and describe its real operands.


def _selected(view: View, whole: Array, part: Array) -> View:
    if not part.size:
        raise UnbindableError
    check_allocation(part.shape, np.float32, "a broadcast value")
    offset = view.offset + ITEM * (address_of(part) - address_of(whole))
    return View(view.slot, offset, part.shape, part.strides)


def _pick(view: View, index: int, axis: int) -> View:
    if not -view.ndim <= axis < view.ndim or not -view.shape[axis] <= index < view.shape[axis]:
        raise UnbindableError
    others = [other for other in range(view.ndim) if other != axis % view.ndim]
    return view.narrow(axis, index % view.shape[axis], 1).transpose(others)


def _tile(binder: Binder, view: View, repeats: Array) -> View:
    """Each axis gains an outer one that repeats it, and then the two merge."""
    if type(repeats) is not np.ndarray or repeats.shape != (view.ndim,) or any(repeats < 1):
        raise UnbindableError
    pairs = list(zip(repeats.tolist(), view.shape, strict=True))
    shape = tuple([count * length for count, length in pairs])
    check_allocation(shape, np.float32, "a tiled value")
    strides = tuple([step for stride in view.strides for step in (0, stride)])
    return binder.reshape(view._replace(shape=sum(pairs, ()), strides=strides), shape)


def _concatenate(binder: Binder, parts: Sequence[View], axis: int) -> View:
    model = max(parts, key=lambda part: part.size)
    if not -model.ndim <= axis < model.ndim:
        raise UnbindableError
    axis %= model.ndim
    if len({(part.ndim, part.shape[:axis], part.shape[axis + 1 :]) for part in parts}) > 1:
        raise UnbindableError
    length = sum(part.shape[axis] for part in parts)
    result = binder.allocate_like(model, (*model.shape[:axis], length, *model.shape[axis + 1 :]))
    is_outermost = all(result.shape[other] == 1 for other in _outside(result, axis))
    place, start = binder.move if is_outermost else binder.copy, 0
    for part in _rejoined(parts, axis):
        place(part, result.narrow(axis, start, part.shape[axis]))
        start += part.shape[axis]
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


def _pad(
    binder: Binder, view: View, pads: Array, value: Array | None = None, axes: Array | None = None
) -> View:
    try:
        margins = pad_margins(integers(pads), axes, view.ndim)
        fill = np.zeros((), np.float32) if value is None else value.reshape(())
    except ValueError:
        raise UnbindableError from None
    if not any(map(any, margins)):
        return view
    for axis, (before, after) in enumerate(margins):  # Negative margins crop.
        view = view.narrow(axis, max(-before, 0), view.shape[axis] + min(before, 0) + min(after, 0))
    margins = [(max(before, 0), max(after, 0)) for before, after in margins]
    if not view.ndim or min(view.shape) < 1:
        raise UnbindableError
    shape = tuple([size + sum(margin) for size, margin in zip(view.shape, margins, strict=True)])
    check_allocation(shape, np.float32, "a padded value")
    inside = result = binder.allocate_like(view, shape)
    filler = binder.constant(fill)
    for axis, (before, after) in enumerate(margins):
        for start, length in (0, before), (shape[axis] - after, after):
            if length:
                border = inside.narrow(axis, start, length)
                binder.copy(filler.broadcast_to(border.shape), border)
        inside = inside.narrow(axis, before, view.shape[axis])
    binder.copy(view, inside)
    return result
