"""Dense copies of sparse constants, for a session that must multiply every zero."""

from __future__ import annotations

from ortlite.framework.sparse_tensor import SparseTensor
from ortlite.graph.ir import Graph
from ortlite.sparse.host import densify


def densify_constants(graph: Graph) -> None:
    for constants in (graph.constants, graph.defaults):
        for name, constant in constants.items():
            if isinstance(constant, SparseTensor):
                constants[name] = densify(constant, f"with sparse_kernels 'off', {name!r}")
