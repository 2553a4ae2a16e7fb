"""What a model costs to run, in dense multiply-adds. No clock is read, so choices repeat."""

from __future__ import annotations

import dataclasses
import math
from typing import NamedTuple

import numpy as np

from ortlite.compress.network import Network
from ortlite.compress.samples import Feeds
from ortlite.compress.stages import copied
from ortlite.framework.arrays import Array
from ortlite.graph.inference import infer_types
from ortlite.graph.ir import Graph, Node, ValueType
from ortlite.kernels.cpu.products.packing import BREAK_EVEN_DENSITY

_MANY_ROWS = 8  # Fewer take as long, since the weight must still be read.
_ELEMENT_COST = 2  # of any other operator, most of which are fused


class _Kernels(NamedTuple):
    """Times as shares of a dense float32 product's. A sparse one's is a line in the density."""

    dense: float
    fixed: float
    slope: float


# For many rows, and for one.
_FLOAT32 = _Kernels(1, 0.05, 1.32), _Kernels(1, 0.1, 1.4)
_INT8 = _Kernels(0.25, 0.02, 0.55), _Kernels(0.25, 0.03, 0.55)


def product_cost(sizes: Array, rows: Array, zeros: Array, int8: Array) -> Array:
    """Of weights with that many elements, times that many rows."""
    few = np.clip((_MANY_ROWS - rows) / (_MANY_ROWS - 1), 0, 1)

    def relative(kernels: tuple[_Kernels, _Kernels]) -> tuple[Array, Array]:
        dense, fixed, slope = (
            many + few * (one - many) for many, one in zip(*kernels, strict=True)
        )
        return dense, fixed + slope * (1 - zeros)

    dense, sparse = relative(_FLOAT32)
    floats = np.where(1 - zeros <= BREAK_EVEN_DENSITY, sparse, dense)
    shares = np.where(int8, np.minimum(*relative(_INT8)), floats)
    return np.asarray(sizes * np.maximum(rows, _MANY_ROWS) * shares)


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
        case "MatMul" if node.inputs[1] in graph.constants:
            weight = shape(node.inputs[1])
            return max(results / max(weight[-1], 1), _MANY_ROWS) * math.prod(weight[-2:])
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
