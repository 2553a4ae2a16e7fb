"""A graph's shape arithmetic, on sizes that may be variables.

Short vectors of integers become expressions in them. Anything else, such as a Range, is left to
its NumPy kernel, which then runs once for each set of sizes.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ortlite.framework.arrays import Array, Shape
from ortlite.graph.facts import ITEM_TYPES
from ortlite.graph.ir import Node
from ortlite.kernels.dispatch import PreparedNode
from ortlite.optimizer.fuse.rearrangements import RESHAPES
from ortlite.plan.pending import Pending, SizeArray, array_of, derive, items_of, now
from ortlite.plan.trace import LARGEST

SHORT_VECTOR = 128

_MOVES = (*RESHAPES, "Concat", "Expand", "Gather", "Identity", "Slice", "Split", "Transpose")
_FORMULAS: dict[str, Callable[..., int]] = {
    "Abs": abs,
    "Add": operator.add,
    "Cast": lambda a: a,
    "Div": lambda a, b: a // b if (a < 0) == (b < 0) else -(-a // b),
    "Equal": operator.eq,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Max": lambda *items: max(items),
    "Min": lambda *items: min(items),
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Sub": operator.sub,
    "Where": lambda condition, a, b: a if condition else b,
}


def read_shape(node: Node, shape: Shape) -> Any:
    """The result of a Shape or a Size."""
    if node.op_type == "Size":
        return array_of([math.prod(shape)], shape=())
    return array_of(shape[node.attributes.get("start") : node.attributes.get("end")])


def work_out(prepared: PreparedNode, operands: Sequence[Any]) -> Sequence[Any]:
    """The node's results, which are pending if they depend on a variable."""
    if not any(isinstance(operand, Pending) for operand in operands):
        return prepared(*operands)
    if all(operand is None or _is_short(operand) for operand in operands):
        results = prepared(*now(operands))
        if all(map(_is_short, results)) and (found := _by_rule(prepared, operands, results[0])):
            return found
    positions = range(len(prepared.node.outputs))
    return [derive(_Output(prepared, position), *operands) for position in positions]


class _Output:
    """One result of a node. It equals that of a like node, so that a plan makes it once."""

    def __init__(self, prepared: PreparedNode, position: int) -> None:
        node, self._prepared, self._position = prepared.node, prepared, position
        attributes = [
            (name, value.dtype, value.shape, value.tobytes())
            if type(value) is np.ndarray
            else (name, repr(value))
            for name, value in node.attributes.items()
        ]
        self._form = (node.op_type, node.version, len(node.outputs), position, *attributes)

    def __call__(self, *operands: Any) -> Any:
        return self._prepared(*operands)[self._position]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Output) and self._form == other._form

    def __hash__(self) -> int:
        return hash(self._form)


def _is_short(value: Any) -> bool:
    is_plain = type(value) in (np.ndarray, SizeArray)
    return is_plain and value.dtype in ITEM_TYPES and value.size <= SHORT_VECTOR


def _by_rule(prepared: PreparedNode, operands: Sequence[Any], like: Array) -> list[Any] | None:
    """`like` is the first result at the current sizes."""
    op_type = prepared.node.op_type
    if op_type in _MOVES:
        count = len(operands) if op_type == "Concat" else 1
        is_fixed = not any(isinstance(parameter, Pending) for parameter in operands[count:])
        return _moved(prepared, operands[:count], operands[count:]) if is_fixed else None
    if op_type not in _FORMULAS or prepared.node.attributes.get("broadcast"):
        return None
    columns = [_spread(operand, like.shape) for operand in operands]
    if op_type == "Div" and 0 in columns[1]:
        return None
    items = list(map(_FORMULAS[op_type], *columns))
    if like.dtype == np.bool_:
        return [np.array(list(map(bool, items)), np.bool_).reshape(like.shape)]
    most = min(np.iinfo(like.dtype).max, LARGEST)
    if all(-most <= item <= most for item in items):  # Beyond that, the kernel wraps around.
        return [array_of(items, like.dtype, like.shape)]
    return None


def _moved(prepared: PreparedNode, data: Sequence[Any], parameters: Sequence[Any]) -> list[Any]:
    """The kernel says where each element goes, when it is given their numbers."""
    items: list[int] = []
    numbers = []
    for operand in data:
        numbers.append(np.arange(operand.size).reshape(operand.shape) + len(items))
        items += items_of(operand)
    return [
        array_of([items[n] for n in result.ravel().tolist()], data[0].dtype, result.shape)
        for result in prepared(*map(np.asarray, numbers), *parameters)
    ]


def _spread(operand: Any, shape: Shape) -> list[int]:
    items = items_of(operand)
    numbers = np.broadcast_to(np.arange(len(items)).reshape(operand.shape), shape)
    return [items[n] for n in numbers.ravel().tolist()]
