"""Finds the nodes whose results follow from shapes and constants alone."""

from __future__ import annotations

import math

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
        operands = (name for name in node.inputs if name and name not in known)
        reads_shape = node.op_type in SHAPE_READERS
        if not reads_shape and not all(_is_at_hand(name, node, graph) for name in operands):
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


def _is_at_hand(name: str, reader: Node, graph: Graph) -> bool:
    constant = graph.constants.get(name)
    if not isinstance(constant, np.ndarray):
        return False
    return reader.op_type in _FITTING or math.prod(constant.shape) <= _SMALL
