"""Has a product write a 16-bit output itself, which saves a pass and a float32 copy of it."""

from __future__ import annotations

import numpy as np

from ortlite.graph.fused import Work
from ortlite.graph.ir import Graph, Node
from ortlite.kernels.cpu.operation import KernelNode
from ortlite.kernels.cpu.products.matmul import WeightProduct
from ortlite.optimizer.rewriting import is_half, private_producers, replace


def narrow_in_products(graph: Graph) -> None:
    producers, merged = private_producers(graph), dict[Node, list[Node]]()
    for cast in graph.nodes:
        if not isinstance(cast, KernelNode) or cast.work is not Work.CONVERSION:
            continue
        (result,), node = cast.outputs, producers.get(cast.inputs[0])
        if result not in graph.outputs or not is_half(result, graph):
            continue
        if isinstance(node, KernelNode) and isinstance(node.operation, WeightProduct):
            node.operation.result_type = np.dtype(graph.type_of(result).dtype)
            node.outputs, node.origin = [result], [*node.origin, *cast.origin]
            merged[cast] = []
    replace(graph, merged)
