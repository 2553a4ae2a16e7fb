"""Makes each float32 MatMul and Gemm the start of a fused node."""

from __future__ import annotations

from ortlite.graph.fused import Work
from ortlite.graph.ir import Graph, Node
from ortlite.optimizer.fuse.fusion import fused, past_cast, weight_position
from ortlite.optimizer.narrow_weights import weight_casts
from ortlite.optimizer.rewriting import candidates, is_dense, is_float32, replace


def fuse_products(graph: Graph) -> None:
    casts = weight_casts(graph)
    replacements: dict[Node, list[Node]] = {}
    for node in candidates(graph, ("MatMul", "Gemm")):
        if not is_float32(node.inputs, graph):
            continue
        stored = [casts[name].inputs[0] if name in casts else name for name in node.inputs]
        weight = weight_position(stored, graph)
        nodes, inputs = ([node], node.inputs) if weight is None else past_cast(node, weight, casts)
        if all(is_dense(name, graph) for at, name in enumerate(stored) if at != weight):
            replacements[node] = [fused(Work.PRODUCT, node, nodes, inputs, graph)]
        else:
            node.refusal = "generated kernels take a sparse operand only as a constant matrix"
    replace(graph, replacements)
