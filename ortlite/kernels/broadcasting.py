"""The operators whose other operands may broadcast to the first one's shape, and no further."""

from __future__ import annotations

from ortlite.framework.arrays import Shape
from ortlite.graph.ir import Node

_ONE_WAY = {
    ("", "LayerNormalization"),
    ("", "RMSNormalization"),
    ("", "SimplifiedLayerNormalization"),
    ("com.microsoft", "BiasGelu"),
    ("com.microsoft", "FastGelu"),
    ("com.microsoft", "SkipLayerNormalization"),
    ("com.microsoft", "SkipSimplifiedLayerNormalization"),
}


class BiasNode(Node):
    """An Add or a Mul that was part of such an operator, and keeps its rule."""


def broadcasts_one_way(node: Node) -> bool:
    return isinstance(node, BiasNode) or (node.domain, node.op_type) in _ONE_WAY


def broadcasts_to(shape: Shape, target: Shape) -> bool:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(length in (1, wanted) for length, wanted in pairs)


def check_broadcast(what: str, shape: Shape, target: Shape) -> None:
    if not broadcasts_to(shape, target):
        raise ValueError(f"{what} does not broadcast to {target}")
