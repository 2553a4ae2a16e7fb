"""Shortens shape arithmetic by what inference is certain of.

A size that is fixed becomes a constant. One that varies is computed once, where it first appears,
however many layers ask for it again.
"""

from __future__ import annotations

from collections.abc import Hashable

import numpy as np

from ortlite.framework.element_types import code_of
from ortlite.graph.facts import Facts
from ortlite.graph.inference import infer_types
from ortlite.graph.ir import Graph, Node
from ortlite.optimizer.renaming import copy_of

_SAME_SHAPE_IS_SAME_VALUE = ("Expand", "Flatten", "Reshape")


def fold_shapes(graph: Graph) -> None:
    """A node that is not needed leaves an Identity behind, since its result may be an output."""
    facts = infer_types(graph)
    first_computed: dict[Hashable, str] = {}
    nodes = []
    for node in graph.nodes:
        if node.domain or len(node.outputs) != 1 or not (output := node.outputs[0]):
            nodes.append(node)
            continue
        result = facts[output]
        if result.items is None or None in result.items:
            nodes.append(_simplify(node, result, facts))
        elif all(isinstance(item, int) for item in result.items):
            value = np.array(result.items if result.shape else result.items[0], result.type.dtype)
            value.flags.writeable = False
            graph.constants[output] = value
        elif (first := first_computed.setdefault(result, output)) != output:
            nodes.append(copy_of(first, output, node.name))
        else:
            nodes.append(node)
    graph.nodes = nodes


def _simplify(node: Node, result: Facts, facts: dict[str, Facts]) -> Node:
    keeps_shape = node.op_type in _SAME_SHAPE_IS_SAME_VALUE and result.shape is not None
    if keeps_shape and result.shape == facts[node.inputs[0]].shape:
        return copy_of(node.inputs[0], node.outputs[0], node.name)
    if node.op_type == "CastLike" and result.type.dtype is not None:
        # Without its second input, the cast of a constant can be folded.
        node.op_type, node.inputs = "Cast", node.inputs[:1]
        node.attributes["to"] = code_of(result.type.dtype)
    return node
