"""Stores the sparse weights that no product has packed as CSR, with a row for each output.

That is the form that their kernels read, so no run has to convert or transpose one.
"""

from __future__ import annotations

from ortlite.framework.sparse_tensor import SparseTensor
from ortlite.graph.ir import Graph, Node
from ortlite.optimizer.emitter import OPSET, Emitter
from ortlite.optimizer.rewriting import candidates
from ortlite.sparse.host import as_csr, transposed

_ROWS_PER_ENTRY = 8  # Beyond this, the row pointer would outweigh the entries.


def store_weights_by_rows(graph: Graph) -> None:
    emit = Emitter(graph)
    stored: dict[tuple[str, bool], str] = {}  # a graph network's layers share their adjacency
    for node in candidates(graph, ("MatMul", "Gemm")):
        for position, flag in enumerate(("transA", "transB")):
            weight = graph.constants.get(name := node.inputs[position])
            if not isinstance(weight, SparseTensor) or weight.ndim != 2:
                continue
            if max(weight.shape) > _ROWS_PER_ENTRY * weight.nnz:
                continue
            is_transposed = bool(node.attributes.get(flag))
            flips = is_transposed != (position == 1) and _can_be_gemm(node, graph)
            if flips:
                node.written_as = node.written_as or node.op_type
                node.op_type, node.version = "Gemm", max(node.version, OPSET)
                node.attributes[flag] = int(not is_transposed)
            if (name, flips) not in stored:
                rows = as_csr(transposed(weight) if flips else weight)
                if flips:
                    stored[name, flips] = emit.weight(name, rows)
                else:  # the same matrix, which suits its other readers as well
                    stored[name, flips], graph.constants[name] = name, rows
            node.inputs[position] = stored[name, flips]


def _can_be_gemm(node: Node, graph: Graph) -> bool:
    if node.op_type == "Gemm":
        return "broadcast" not in node.attributes
    return all(len(graph.type_of(name).shape or ()) == 2 for name in node.inputs)
