"""Follows sizes through a model's shape arithmetic: Shape, Gather, Concat and the like.

A rule is asked only when its result is a short integer vector or scalar.
"""

from __future__ import annotations

import operator
from collections.abc import Callable

from ortlite.graph.facts import Items, Operands, Size, Symbol, Unknown, require, resolve_axis
from ortlite.graph.shape_rules import slice_length

_ARITHMETIC: dict[str, Callable[[int, int], int]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Equal": operator.eq,
}


def infer_items(x: Operands, count: int) -> Items:
    """The `count` elements of the node's first output."""

    def spread(position: int) -> Items:
        items = x.items(position)
        require(len(items) in (1, count))
        return items if len(items) == count else items * count

    match x.node.op_type:
        case "Shape":
            return x.shape()[x.attribute("start") : x.attribute("end")]
        case "Identity" | "Reshape" | "Squeeze" | "Unsqueeze" | "Cast":
            return x.items()
        case "Concat":
            return tuple(item for position in range(len(x.inputs)) for item in x.items(position))
        case "Gather":
            items = x.items()
            return tuple(items[resolve_axis(index, len(items))] for index in x.integers(1) or [])
        case "Slice":
            return _slice(x)
        case "ConstantOfShape" if (fill := x.attribute("value")) is not None and fill.size == 1:
            return (int(fill.item()),) * count
        case "Where":
            choices = zip(spread(0), spread(1), spread(2), strict=True)
            return tuple((a if test else b) if test in (0, 1) else None for test, a, b in choices)
        case "Add" | "Sub" | "Mul" | "Div" | "Equal" as op_type:
            return tuple(_combine(op_type, a, b) for a, b in zip(spread(0), spread(1), strict=True))
    raise Unknown


def _slice(x: Operands) -> Items:
    items = x.items()
    bounds = [*(x.integers(1, "starts") or []), *(x.integers(2, "ends") or [])]
    bounds += x.integers(4) or [1]
    require(len(bounds) == 3 and slice_length(len(items), *bounds) is not None)
    return items[slice(*bounds)]


def _combine(op_type: str, a: Size | None, b: Size | None) -> Size | None:
    if isinstance(a, int) and isinstance(b, int):
        if op_type == "Div":
            return a // b if a >= 0 and b > 0 else None
        return int(_ARITHMETIC[op_type](a, b))
    if op_type == "Equal":
        if isinstance(a, Symbol) and isinstance(b, int) and b < 0:
            return 0
        return 1 if a is not None and a == b else None
    return a if b == (0 if op_type in ("Add", "Sub") else 1) else None
