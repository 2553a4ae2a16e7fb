"""Finds the nodes whose results follow from shapes and constants alone."""

from __future__ import annotations

import numpy as np

from ortlite.graph.fused import FusedNode
from ortlite.graph.ir import Graph, Node
from ortlite.kernels.registry import find_kernel

SHAPE_READERS = ("Shape", "Size")

# What is computed from a larger constant is model data, too big to keep for every shape.
_SMALL = 4096
# The exception is a table of positions, which these cut or stretch to the input's size.
_FITTING = ("Slice", "Resize")


def shape_arithmetic(graph: Graph) -> set[Node]:
    """The nodes that need to run only once for each set of input shapes."""
    known: set[str] = set()
    nodes = set()
    for node in graph.nodes:
        if node.domain or node.device != "cpu" or isinstance(node, FusedNode):
            continue
        if node.op_type not in SHAPE_READERS and not _has_operands(node, known, graph):
            continue
        if node.is_random or find_kernel(node) is None:
            continue
        if all(_is_numeric(name, graph) for name in node.outputs if name):
            nodes.add(node)
            known.update(node.outputs)
    return nodes


def _is_numeric(name: str, graph: Graph) -> bool:
    described = graph.type_of(name)
    return described.kind == "tensor" and described.dtype is not None and described.dtype != object


def _has_operands(node: Node, known: set[str], graph: Graph) -> bool:
    for name in node.inputs:
        if not name or name in known:
            continue
        constant = graph.constants.get(name)
        if not isinstance(constant, np.ndarray):
            return False
        if constant.size > _SMALL and node.op_type not in _FITTING:
            return False
    return True
