"""Merges equal small constants, and nodes that compute the same thing from the same values."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import numpy as np

from ortlite.graph.ir import Graph, Node
from ortlite.optimizer.renaming import copy_of, redirect

_SMALL = 64  # elements: enough for the scalars and shapes that exporters repeat


def merge_duplicates(graph: Graph) -> None:
    """A duplicate node leaves an Identity behind, since its result may be an output."""
    first_constants: dict[Hashable, str] = {}
    originals = {
        name: first_constants.setdefault(_fingerprint(value), name)
        for name, value in graph.constants.items()
    }
    first_nodes: dict[Hashable, Node] = {}
    nodes = []
    for node in graph.nodes:
        redirect(node, originals)
        first = node if node.is_random else first_nodes.setdefault(_computation(node), node)
        if first is node:
            nodes.append(node)
            continue
        for original, duplicate in zip(first.outputs, node.outputs, strict=True):
            if duplicate:
                originals[duplicate] = original
                nodes.append(copy_of(original, duplicate, graph.fresh_name(node.name)))
    graph.nodes = nodes


def _computation(node: Node) -> Hashable:
    attributes = frozenset((name, _fingerprint(value)) for name, value in node.attributes.items())
    outputs = tuple(map(bool, node.outputs))
    operator = type(node).__name__, node.domain, node.op_type, node.version, node.written_as
    return operator, tuple(node.inputs), outputs, attributes


def _fingerprint(value: Any) -> Hashable:
    """Equal for values that can stand in for each other, which 0.0 and -0.0 cannot."""
    if isinstance(value, int | float | str):
        return repr(value)
    if isinstance(value, list) and len(value) <= _SMALL:
        return tuple(map(_fingerprint, value))
    # Matrices are left apart, so that explain() can name each weight.
    if isinstance(value, np.ndarray) and value.size <= (_SMALL if value.ndim < 2 else 1):
        return (
            value.dtype,
            value.shape,
            (*value.flat,) if value.dtype == object else value.tobytes(),
        )
    return id(value)
