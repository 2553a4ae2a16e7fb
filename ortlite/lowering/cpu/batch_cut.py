"""Proves, for one set of shapes, that a region can work on pieces of its batch apart.

No name or convention says which axis is the batch. An axis of the outputs is followed back to the
inputs, through nodes that each vouch that its positions do not mix.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ortlite.framework.arrays import Shape
from ortlite.graph.ir import Node
from ortlite.kernels.cpu.operation import InputAxes, KernelNode
from ortlite.lowering.cpu.rearranging import rearranged_axes
from ortlite.plan.views import UnbindableError


class BatchCut(NamedTuple):
    """The batch is `items` equal parts of each value's axis. An item may take several positions."""

    items: int
    axes: dict[str, int | None]  # Counted from the end. None: every item needs the whole value.
    nodes: list[Node]  # those that the outputs need, without shape arithmetic

    def shape_of(self, name: str, whole: Shape, items: int) -> Shape:
        shape = list(whole)
        if (axis := self.axes[name]) is not None:
            shape[axis] = shape[axis] // self.items * items
        return tuple(shape)


def find_cut(
    data_inputs: Mapping[Node, list[str]], values: Mapping[str, Any], outputs: Sequence[str]
) -> BatchCut | None:
    """Along the outermost axis that allows it. `values` are those of the bound, whole batch."""
    choices = [_long_axes(values[name].shape) for name in outputs]
    for axes in zip(*choices, strict=False):
        with contextlib.suppress(UnbindableError):
            return _follow(data_inputs, values, dict(zip(outputs, axes, strict=True)))
    return None


def _long_axes(shape: Shape) -> list[int]:
    return [axis for axis in range(-len(shape), 0) if shape[axis] > 1]


def _follow(
    data_inputs: Mapping[Node, list[str]], values: Mapping[str, Any], axes: dict[str, int | None]
) -> BatchCut:
    nodes = []
    for node, inputs in reversed([*data_inputs.items()]):
        needed = [name for name in node.outputs if name in axes]
        if not inputs or not needed:
            continue
        nodes.append(node)
        for result in needed:
            found = _input_axes(node, len(inputs), values, result, axes[result])
            for name, axis in zip(inputs, found, strict=True):
                spanned = axis if axis in _long_axes(values[name].shape) else None
                if axes.setdefault(name, spanned) != spanned:
                    raise UnbindableError("a value would be cut along two axes")
    lengths = [values[name].shape[axis] for name, axis in axes.items() if axis is not None]
    items = min(lengths)
    if any(length % items for length in lengths) and (items := math.gcd(*lengths)) == 1:
        raise UnbindableError("the lengths along the axis have no common part")
    return BatchCut(items, axes, nodes[::-1])


def _input_axes(
    node: Node, count: int, values: Mapping[str, Any], result: str, axis: int | None
) -> InputAxes:
    if axis is None:
        return [None] * count
    operands = [values[name] if name else None for name in node.inputs]
    if isinstance(node, KernelNode):
        return node.operation.input_axes([values[name].ndim for name in node.inputs], axis)
    return rearranged_axes(node, operands, values[result], axis)
