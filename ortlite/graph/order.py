"""Puts nodes in an order that can run."""

from __future__ import annotations

from ortlite.framework.status import invalid_graph
from ortlite.graph.ir import Graph, Node


def sort_nodes(graph: Graph) -> None:
    """Moves each node ahead of its first reader. An order that can run is left as it is."""
    producers = graph.producers()
    placed: dict[Node, None] = {}
    for start in graph.nodes:
        path = {} if start in placed else {start: iter(start.reads())}
        while path:
            node = next(reversed(path))
            for name in path[node]:
                producer = producers.get(name)
                if producer is None or producer in placed:
                    continue
                if producer in path:
                    raise invalid_graph(
                        f"the graph has a cycle: {node} reads {name!r}, which depends on that node"
                    )
                path[producer] = iter(producer.reads())
                break
            else:
                path.popitem()
                placed[node] = None
    graph.nodes = list(placed)
