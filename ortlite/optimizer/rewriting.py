"""What passes ask of a graph, and how they change it."""

from __future__ import annotations

from collections.abc import Container, Iterable

import numpy as np

from ortlite.framework.element_types import HALF_FLOATS, code_of
from ortlite.framework.sparse_tensor import SparseTensor
from ortlite.graph.fused import FusedNode
from ortlite.graph.ir import Graph, Node
from ortlite.optimizer.shape_arithmetic import shape_arithmetic


def candidates(graph: Graph, op_types: Container[str] | None = None) -> list[Node]:
    """The standard nodes that run on the CPU in every run, and are not fused yet."""
    nodes = [
        node
        for node in graph.nodes
        if op_types is None or node.op_type in op_types
        if not (node.domain or node.device != "cpu" or isinstance(node, FusedNode))
    ]
    once = shape_arithmetic(graph) if nodes else ()
    return [node for node in nodes if node not in once]


def is_dense(name: str, graph: Graph) -> bool:
    """False for a value that is known to be sparse. A feed may still turn out to be."""
    stored = graph.constants.get(name, graph.defaults.get(name))
    return not isinstance(stored, SparseTensor) and graph.type_of(name).kind == "tensor"


def is_float32(names: Iterable[str], graph: Graph) -> bool:
    return all(graph.type_of(name).dtype == np.float32 for name in names if name)


def is_half(name: str, graph: Graph) -> bool:
    """Whether it is a tensor of float16 or bfloat16."""
    described = graph.type_of(name)
    return described.is_tensor and described.dtype is not None and described.dtype in HALF_FLOATS


def cast(source: str, result: str, graph: Graph) -> Node:
    """A Cast to the type that the graph has for `result`."""
    dtype = graph.type_of(result).dtype
    assert dtype is not None
    return Node("Cast", [source], [result], {"to": code_of(dtype)}, version=13, name=result)


def is_widening(node: Node, graph: Graph) -> bool:
    """Whether it casts 16-bit floats to float32."""
    is_cast = node.op_type == "Cast" and not node.domain
    return is_cast and is_half(node.inputs[0], graph) and is_float32(node.outputs, graph)


def replace(graph: Graph, replacements: dict[Node, list[Node]]) -> None:
    graph.nodes = [new for old in graph.nodes for new in replacements.get(old, [old])]


def private_producers(graph: Graph) -> dict[str, Node]:
    """The producer of each value that one node reads, and that is not an output."""
    consumers = graph.consumers()
    return {
        name: node
        for name, node in graph.producers().items()
        if len(consumers[name]) == 1 and name not in graph.outputs
    }
