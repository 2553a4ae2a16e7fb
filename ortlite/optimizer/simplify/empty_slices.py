"""Leaves out of each Concat the slices that are always empty.

A rotary embedding that turns whole heads is often spelled with an empty rest, as in Phi-3. No
generated kernel takes that, so the whole model would run node by node.
"""

from __future__ import annotations

from ortlite.graph.ir import Graph, Node


def drop_empty_slices(graph: Graph) -> None:
    slices = {name for node in graph.nodes if _is(node, "Slice") for name in node.outputs}
    for node in graph.nodes:
        if _is(node, "Concat") and not slices.isdisjoint(node.inputs):
            kept = [n for n in node.inputs if n not in slices or not _adds_nothing(n, node, graph)]
            node.inputs = kept or node.inputs


def _is(node: Node, op_type: str) -> bool:
    return node.op_type == op_type and not node.domain


def _adds_nothing(name: str, concat: Node, graph: Graph) -> bool:
    shape, axis = graph.type_of(name).shape or (), int(concat.attributes.get("axis", 1))
    return -len(shape) <= axis < len(shape) and shape[axis] == 0
