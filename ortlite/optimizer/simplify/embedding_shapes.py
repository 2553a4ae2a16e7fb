"""Takes an embedding's shape from its indices.

A decoder's mask is made from that shape, on NumPy kernels. The embedding would have to run before
those, apart from the layers.
"""

from __future__ import annotations

import numpy as np

from ortlite.graph.ir import Graph, Node, ValueType
from ortlite.optimizer.rewriting import replace

_KEEPS_SHAPE = ("Cast", "DequantizeLinear")
_INT64 = np.dtype(np.int64)


def measure_indices(graph: Graph) -> None:
    plain = [node for node in graph.nodes if not node.domain and node.inputs]
    embeddings: dict[str, tuple[str, tuple[int, ...]]] = {}  # the indices, and the shape of a row
    replacements: dict[Node, list[Node]] = {}
    for node in plain:
        source = node.inputs[0]
        if node.op_type == "Gather" and not node.attributes.get("axis"):
            if source in graph.constants and graph.constants[source].ndim > 1:
                embeddings[node.outputs[0]] = node.inputs[1], graph.constants[source].shape[1:]
        elif source in embeddings and node.op_type in _KEEPS_SHAPE:
            embeddings[node.outputs[0]] = embeddings[source]
        elif source in embeddings and node.op_type == "Shape" and not node.attributes:
            replacements[node] = _joined(node, *embeddings[source], graph)
    replace(graph, replacements)


def _joined(node: Node, indices: str, row: tuple[int, ...], graph: Graph) -> list[Node]:
    outer, inner = graph.fresh_name(f"{indices}/shape"), graph.fresh_name(f"{indices}/row")
    graph.constants[inner], shape = np.array(row, _INT64), graph.type_of(indices).shape
    graph.types[outer] = ValueType("tensor", _INT64, (None if shape is None else len(shape),))
    return [
        Node("Shape", [indices], [outer], version=node.version, name=outer),
        Node("Concat", [outer, inner], node.outputs, {"axis": 0}, version=13, name=node.name),
    ]
