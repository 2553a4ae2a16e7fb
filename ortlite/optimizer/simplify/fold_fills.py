"""Does elementwise work on a ConstantOfShape's one value, and not on each of its elements."""

from __future__ import annotations

import dataclasses

import numpy as np

from ortlite.framework.status import Error
from ortlite.graph.ir import Graph, Node
from ortlite.kernels.dispatch import prepare
from ortlite.kernels.sparse.elementwise import BINARY, UNARY
from ortlite.plan.expression import FUNCTIONS

_ELEMENTWISE = frozenset([*UNARY, *BINARY, *FUNCTIONS, "Acos", "Acosh", "Cos", "Cosh"])


def fold_fills(graph: Graph) -> None:
    """A ConstantOfShape that is left without readers goes with the dead code."""
    fills: dict[str, Node] = {}
    for position, node in enumerate(graph.nodes):
        if node.domain:
            continue
        if node.op_type in _ELEMENTWISE and not fills.keys().isdisjoint(node.inputs):
            node = graph.nodes[position] = _as_fill(node, fills, graph) or node
        if node.op_type == "ConstantOfShape":
            fills[node.outputs[0]] = node


def _as_fill(node: Node, fills: dict[str, Node], graph: Graph) -> Node | None:
    """If it reads one fill, and otherwise only constant scalars."""
    source, *others = {name for name in node.inputs if name not in graph.constants}
    if others or type(node) is not Node:  # A bias has a rule on shapes, which must stay.
        return None
    fill = fills[source]
    value = fill.attributes.get("value", np.zeros(1, np.float32))
    if not isinstance(value, np.ndarray) or value.size != 1:
        return None
    operands = [graph.constants.get(name, value.reshape(())) for name in node.inputs]
    if not all(isinstance(operand, np.ndarray) and not operand.ndim for operand in operands):
        return None
    try:
        (result,) = prepare(node)(*operands)
    except Error:
        return None  # Its step says why.
    if result.dtype == object:
        return None
    return dataclasses.replace(
        fill,
        inputs=list(fill.inputs),
        outputs=node.outputs,
        attributes={"value": result.reshape(1)},
        name=node.name,
    )
