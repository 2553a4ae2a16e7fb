"""Operators that only rearrange elements. Most give a view of the same memory, and cost nothing.

Their NumPy kernels say what they mean: each is run on a stand-in whose elements have no bytes.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ortlite.codegen.jit import address_of
from ortlite.framework.allocator import check_allocation
from ortlite.framework.arrays import Array
from ortlite.graph.ir import Graph, Node
from ortlite.kernels.cpu.binder import Binder
from ortlite.kernels.cpu.views import ITEM, UnbindableError, View
from ortlite.kernels.dispatch import PreparedNode

_RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")
_SELECTIONS = ("Transpose", "Slice", "Split", "Expand")
_NO_BYTES = np.dtype([])


def rearranged_inputs(node: Node, graph: Graph) -> list[str]:
    """The inputs whose elements the node rearranges; none if it does something else."""
    if node.domain or not node.inputs or graph.type_of(node.inputs[0]).dtype != np.float32:
        return []
    if node.op_type == "Concat":
        return node.inputs
    picks_one = node.op_type == "Gather" and graph.type_of(node.inputs[1]).shape == ()
    return node.inputs[:1] if picks_one or node.op_type in _RESHAPES + _SELECTIONS else []


def stand_in(value: Any) -> Array:
    """An array with the shape of a view or of any tensor."""
    return np.empty(value.shape, _NO_BYTES)


def rearrange(prepared: PreparedNode, binder: Binder, inputs: Sequence[Any]) -> list[View]:
    """The node's outputs, given views for its `rearranged_inputs` and arrays for the others."""
    node, (view, *parameters) = prepared.node, inputs
    if node.op_type == "Concat":
        return [_concatenate(binder, inputs, node.attributes.get("axis", 1))]
    if node.op_type == "Gather":
        return [_pick(view, int(parameters[0]), node.attributes.get("axis", 0))]
    if node.op_type in _RESHAPES:
        return [binder.reshape(view, prepared(stand_in(view), *parameters)[0].shape)]
    if node.op_type == "Transpose":
        prepared(stand_in(view))  # for its checks
        return [view.transpose(node.attributes.get("perm") or range(view.ndim)[::-1])]
    whole = as_strided(stand_in(view), view.shape, view.strides)
    return [_selected(view, whole, part) for part in prepared(whole, *parameters)]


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


def _concatenate(binder: Binder, parts: Sequence[View], axis: int) -> View:
    model = max(parts, key=lambda part: part.size)
    if not -model.ndim <= axis < model.ndim:
        raise UnbindableError
    axis %= model.ndim
    if len({(part.ndim, part.shape[:axis], part.shape[axis + 1 :]) for part in parts}) > 1:
        raise UnbindableError
    length = sum(part.shape[axis] for part in parts)
    result = binder.allocate_like(model, (*model.shape[:axis], length, *model.shape[axis + 1 :]))
    start = 0
    for part in parts:
        binder.copy(part, result.narrow(axis, start, part.shape[axis]))
        start += part.shape[axis]
    return result
