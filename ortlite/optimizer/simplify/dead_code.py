"""Removes the nodes and constants that no output depends on."""

from __future__ import annotations

from ortlite.graph.ir import Graph


def remove_dead_code(graph: Graph) -> None:
    needed = set(graph.outputs)
    kept = []
    for node in reversed(graph.nodes):
        if not needed.isdisjoint(node.outputs):
            kept.append(node)
            needed.update(node.reads())
    graph.nodes = kept[::-1]
    for name in graph.constants.keys() - needed:
        del graph.constants[name]
