"""Makes each float32 MatMul and Gemm the start of a fused node."""

from __future__ import annotations

from ortlite.graph.fused import Work
from ortlite.graph.ir import Graph, Node
from ortlite.optimizer.fuse.fusion import fused, weight_position
from ortlite.optimizer.rewriting import candidates, is_dense, is_float32, replace


def fuse_products(graph: Graph) -> None:
    replacements: dict[Node, list[Node]] = {}
    for node in candidates(graph):
        if node.op_type not in ("MatMul", "Gemm") or not is_float32(node.inputs, graph):
            continue
        weight = weight_position(node.inputs, graph)
        if all(is_dense(name, graph) for at, name in enumerate(node.inputs) if at != weight):
            replacements[node] = [fused(Work.PRODUCT, node, [node], node.inputs, graph)]
        else:
            node.refusal = "generated kernels take a sparse operand only as a constant matrix"
    replace(graph, replacements)
