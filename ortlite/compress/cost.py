"""What a model costs to run, in dense multiply-adds. No clock is read, so choices repeat."""

from __future__ import annotations

import dataclasses
import math

import numpy as np

from ortlite.compress.network import Network
from ortlite.compress.samples import Feeds
from ortlite.compress.stages import copied
from ortlite.framework.arrays import Array
from ortlite.graph.inference import infer_types
from ortlite.graph.ir import Graph, Node, ValueType
from ortlite.kernels.cpu.products.packing import BREAK_EVEN_DENSITY

# A sparse product's time, as a share of the dense one's: a fixed part, and one for the density.
_MANY_ROWS_COST, _ONE_ROW_COST = (0.05, 1.32), (0.27, 2.3)
_MANY_ROWS = 8  # Fewer take as long, since the weight must still be read.
_ELEMENT_COST = 2  # of any other operator, most of which are fused


def product_cost(sizes: Array, rows: Array, zeros: Array) -> Array:
    """Of weights with that many elements, times that many rows."""
    few = np.clip((_MANY_ROWS - rows) / (_MANY_ROWS - 1), 0, 1)
    fixed, slope = (
        many + few * (one - many) for many, one in zip(_MANY_ROWS_COST, _ONE_ROW_COST, strict=True)
    )
    relative = np.where(1 - zeros <= BREAK_EVEN_DENSITY, fixed + slope * (1 - zeros), 1)
    return np.asarray(sizes * np.maximum(rows, _MANY_ROWS) * relative)


def other_cost(network: Network, sample: Feeds) -> float:
    """Of all that pruning does not touch, as far as shapes can be inferred."""
    types = {name: ValueType("tensor", x.dtype, x.shape) for name, x in sample.items()}
    graph = dataclasses.replace(network.graph, types=network.graph.types | types, output_types=[])
    graph.nodes = [copied(node) for node in graph.nodes]
    products = {use.product for layer in network.layers for use in layer.uses}
    infer_types(graph)
    return sum(_node_cost(node, graph) for node in graph.nodes if node.outputs[0] not in products)


def _node_cost(node: Node, graph: Graph) -> float:
    def shape(name: str) -> list[int]:
        return [size if isinstance(size, int) else 1 for size in graph.type_of(name).shape or [1]]

    results = math.prod(shape(node.outputs[0]))
    match node.op_type:
        case "MatMul":
            return results * shape(node.inputs[0])[-1]
        case "Conv":
            return results * math.prod(shape(node.inputs[1])[1:])
        case "ConvTranspose":
            return math.prod(shape(node.inputs[0]) + shape(node.inputs[1])[1:])
        case "GRU" | "LSTM" | "RNN":
            weights = sum(math.prod(shape(name)) for name in node.inputs[1:3])
            return weights * math.prod(shape(node.inputs[0])[:2]) * _MANY_ROWS
    return results * _ELEMENT_COST
