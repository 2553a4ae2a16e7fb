"""Operators that only rearrange elements, and give a view of the same memory.

Their NumPy kernels check the parameters, on a stand-in whose elements have no bytes.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ortlite.framework.arrays import Array, address_of
from ortlite.framework.status import invalid_argument
from ortlite.kernels.device.layout import reshape
from ortlite.kernels.device.script import Script
from ortlite.kernels.dispatch import PreparedNode
from ortlite.kernels.numpy.common import normalize_axis
from ortlite.lowering.view_rules import reshaped, selected
from ortlite.optimizer.fuse.rearrangements import RESHAPES
from ortlite.plan.pending import Pending, items_of, now
from ortlite.plan.sizes import Size
from ortlite.plan.views import EMPTY, UnbindableError, View

# Those that keep every element, and those that may drop some. A Gather must have a single index.
WHOLE_VIEWS = (*RESHAPES, "Identity", "Transpose", "Expand")
PARTIAL_VIEWS = ("Slice", "Split", "Gather")

_NO_BYTES = np.dtype([])


def views_of(prepared: PreparedNode, script: Script, x: View, given: Sequence[Any]) -> list[View]:
    """The node's results. `given` holds its inputs after the first."""
    node = prepared.node
    if node.op_type == "Gather":
        return [_pick(x, items_of(given[0])[0], node.attributes.get("axis", 0))]
    stand_in = np.empty(now(x.shape), _NO_BYTES)
    if node.op_type not in RESHAPES:
        stand_in = as_strided(stand_in, strides=now(x.strides))
    checked = prepared(stand_in, *now(given))
    if not x.size or not all(each.size for each in checked):
        return _with_empty(x, given, stand_in, checked)
    if node.op_type in RESHAPES:
        return [reshape(script, x, reshaped(node, x.shape, given))]
    if node.op_type == "Transpose":
        return [x.transpose(node.attributes.get("perm") or range(x.ndim)[::-1])]
    return [x] if node.op_type == "Identity" else selected(node, x, given)


def _with_empty(
    x: View, given: Sequence[Any], stand_in: Array, results: Sequence[Array]
) -> list[View]:
    """The rules for variable sizes take nothing empty, so these views are the kernel's own."""
    if any(isinstance(each, Size | Pending) for each in (*x.shape, *x.strides, *given)):
        raise UnbindableError(EMPTY)
    views = []
    for result in results:
        moved = address_of(result) - address_of(stand_in) if result.size else 0
        offset = x.offset + moved * x.dtype.itemsize
        views.append(View(x.slot, offset, result.shape, result.strides, x.dtype))
    return views


def _pick(x: View, index: int, axis: int) -> View:
    length = x.shape[axis := normalize_axis(axis, x.ndim)]
    if not -length <= index < length:
        raise invalid_argument(f"index {index} is out of range for a length of {length}")
    return x.narrow(axis, index % length, 1).transpose([n for n in range(x.ndim) if n != axis])
