"""Makes nodes read one value in place of another."""

from __future__ import annotations

from collections.abc import Mapping

from ortlite.graph.ir import Node


def redirect(node: Node, renamed: Mapping[str, str]) -> None:
    """Renames what the node reads, in its subgraphs too."""
    node.inputs = [*map(renamed.get, node.inputs, node.inputs)]
    for subgraph in node.subgraphs() if node.attributes else ():
        for name in subgraph.captures():
            if name in renamed:
                subgraph.types[renamed[name]] = subgraph.type_of(name)
        subgraph.outputs = [renamed.get(name, name) for name in subgraph.outputs]
        for inner in subgraph.nodes:
            redirect(inner, renamed)


def copy_of(source: str, target: str, name: str) -> Node:
    """An Identity node, of the first opset in which it takes every kind of value."""
    return Node("Identity", [source], [target], version=16, name=name)
