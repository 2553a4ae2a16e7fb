"""The passes, in the order in which they run."""

from __future__ import annotations

from ortlite.graph.ir import Graph
from ortlite.optimizer.cleanup import clean_up
from ortlite.optimizer.densify import densify_constants
from ortlite.optimizer.settings import Settings


def optimize(graph: Graph, settings: Settings) -> None:
    """Rewrite one level of a graph in place. A subgraph has its turn when it is planned."""
    if not settings.sparse_kernels:
        densify_constants(graph)
    if not settings.optimize:
        return
    clean_up(graph)
