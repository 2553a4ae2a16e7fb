"""Weights of 16 bits, which float32 nodes read through a Cast. A kernel reads them as stored."""

from __future__ import annotations

from ortlite.graph.ir import Graph, Node
from ortlite.kernels.dispatch import prepare
from ortlite.optimizer.rewriting import is_widening


def weight_casts(graph: Graph) -> dict[str, Node]:
    """The Casts of 16-bit constants to float32, by their results."""
    return {node.outputs[0]: node for node in graph.nodes if _is_weight_cast(node, graph)}


def stays_narrow(node: Node, graph: Graph, consumers: dict[str, list[Node]]) -> bool:
    """Whether it is such a Cast, and only gives products and convolutions their weight."""
    if not _is_weight_cast(node, graph) or (name := node.outputs[0]) in graph.outputs:
        return False
    is_matrix = graph.constants[node.inputs[0]].ndim == 2
    places = {"Conv": [1], "ConvTranspose": [1], "MatMul": [0, 1] * is_matrix, "Gemm": [0, 1]}
    return all(
        not reader.domain and position in places.get(reader.op_type, ())
        for reader in consumers[name]
        for position, read in enumerate(reader.inputs)
        if read == name
    ) and not any(any(reader.subgraphs()) for reader in consumers[name])


def widen_weights(graph: Graph) -> None:
    """Do at load the Casts that no kernel has taken over. Each original is freed if it can be."""
    readers, kept = graph.read_counts(), []
    for node in graph.nodes:
        if not _is_weight_cast(node, graph):
            kept.append(node)
            continue
        name, result = node.inputs[0], node.outputs[0]
        if readers[result] and result not in graph.constants:
            (graph.constants[result],) = prepare(node)(graph.constants[name])
        readers[name] -= 1
        if not readers[name]:
            del graph.constants[name]
    graph.nodes = kept


def _is_weight_cast(node: Node, graph: Graph) -> bool:
    return is_widening(node, graph) and node.inputs[0] in graph.constants
