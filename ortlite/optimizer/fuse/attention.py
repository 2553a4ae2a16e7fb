"""Joins a product, a normalization of its rows, and a product with those rows."""

from __future__ import annotations

from ortlite.graph.ir import Graph, Node
from ortlite.kernels.cpu.elementwise.operation import Elementwise
from ortlite.kernels.cpu.operation import KernelNode
from ortlite.kernels.cpu.products.attention import Attention
from ortlite.kernels.cpu.products.matmul import DynamicProduct
from ortlite.optimizer.fuse.fusion import fused, private_producers, replace


def fuse_attention(graph: Graph) -> None:
    producers = private_producers(graph)
    replacements: dict[Node, list[Node]] = {}
    for last in graph.nodes:
        weighting = _plain_product(last)
        if weighting is None or weighting.epilogue or last.inputs[0] == last.inputs[1]:
            continue
        middle = producers.get(last.inputs[0])
        if not isinstance(middle, KernelNode) or not isinstance(middle.operation, Elementwise):
            continue
        if middle.operation.expression.axis != -1 or len(middle.inputs) != 1:
            continue
        first = producers.get(middle.inputs[0])
        if first is None or first in replacements or (scores := _plain_product(first)) is None:
            continue
        inputs, operation = [*first.inputs, last.inputs[1]], Attention(scores, middle.operation)
        node = fused(middle, [first, middle, last], inputs, operation, graph)
        node.op_type = "Attention"
        replacements.update({first: [], middle: [], last: [node]})
    replace(graph, replacements)


def _plain_product(node: Node) -> DynamicProduct | None:
    if isinstance(node, KernelNode) and isinstance(node.operation, DynamicProduct):
        return node.operation if node.operation.gemm is None else None
    return None
