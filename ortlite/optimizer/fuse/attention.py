"""Joins a product, a normalization of its rows, and a product with those rows."""

from __future__ import annotations

from typing import TypeGuard

from ortlite.graph.fused import FusedNode, Work
from ortlite.graph.ir import Graph, Node
from ortlite.optimizer.fuse.fusion import fused, weight_position
from ortlite.optimizer.rewriting import private_producers, replace


def fuse_attention(graph: Graph) -> None:
    producers = private_producers(graph)
    replacements: dict[Node, list[Node]] = {}
    for last in graph.nodes:
        if not _is_plain_product(last, graph) or last.epilogue or last.inputs[0] == last.inputs[1]:
            continue
        middle = producers.get(last.inputs[0])
        if not isinstance(middle, FusedNode) or middle.work is not Work.ELEMENTWISE:
            continue
        if middle.expression is None or middle.expression.axis != -1 or len(middle.inputs) != 1:
            continue
        first = producers.get(middle.inputs[0])
        if first in replacements or not _is_plain_product(first, graph):
            continue
        nodes, inputs = [first, middle, last], [*first.inputs, last.inputs[1]]
        node = fused(Work.ATTENTION, first.head, nodes, inputs, graph)
        node.epilogue, node.expression = first.epilogue, middle.expression
        node.op_type, node.name = "Attention", middle.name
        replacements.update({first: [], middle: [], last: [node]})
    replace(graph, replacements)


def _is_plain_product(node: Node | None, graph: Graph) -> TypeGuard[FusedNode]:
    """A MatMul with no weight."""
    return (
        isinstance(node, FusedNode)
        and node.op_type == "MatMul"
        and weight_position(node.inputs, graph) is None
    )
