"""Constants that are a stored weight, or a part of one, in another order."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from ortlite.framework.arrays import Array, Shape
from ortlite.framework.sparse_tensor import SparseTensor
from ortlite.graph.ir import Graph, Node
from ortlite.kernels.dispatch import prepare
from ortlite.sparse.host import densify

_MOVES = ("Flatten", "Identity", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze")
_SIZE_ARITHMETIC = ("Add", "Cast", "Concat", "Div", "Gather", "Mul", "Sub", *_MOVES)
_FLOATS = ("float16", "bfloat16", "float32", "float64")
_LONGEST_SHAPE = 64
_LARGEST_SPARSE = 1 << 27  # elements; a larger one is not made dense, and so is left alone


@dataclass(frozen=True, eq=False)
class View:
    """The way from a stored weight to a constant: nodes, their other operands, and which result."""

    stored: str
    shape: Shape
    moves: tuple[tuple[Node, list[Array | None], int], ...] = ()

    def positions(self) -> Array:
        """For each element of the constant, its flat position in the stored weight."""
        size = math.prod(self.shape)
        positions = np.arange(size, dtype=np.min_scalar_type(size)).reshape(self.shape)
        for node, operands, result in self.moves:
            if node.op_type != "Cast":
                positions = prepare(node)(positions, *operands)[result]
        return positions


def fold_views(graph: Graph, stored: Collection[str]) -> dict[str, View]:
    """Turn the nodes that only move a stored weight's elements into constants, and say whence."""
    views = {}
    for name, value in graph.constants.items():
        if name in stored and value.dtype.name in _FLOATS:
            if isinstance(value, SparseTensor):
                if value.size > _LARGEST_SPARSE:
                    continue
                graph.constants[name] = densify(value)
            views[name] = View(name, value.shape)
    kept = []
    for node in graph.nodes:
        operands = _constant_operands(node, graph)
        moves = bool(operands) and node.inputs[0] in views and _moves(node, graph)
        if not operands or not (moves or _computes_sizes(node, operands)):
            kept.append(node)
            continue
        for index, result in enumerate(prepare(node)(*operands)):
            graph.constants[node.outputs[index]] = result
            if moves:
                view, move = views[node.inputs[0]], (node, operands[1:], index)
                views[node.outputs[index]] = View(view.stored, view.shape, (*view.moves, move))
    graph.nodes = kept
    return views


def _constant_operands(node: Node, graph: Graph) -> list[Array | None]:
    """Empty unless all are dense constants."""
    operands: list[Array | None] = []
    for name in node.inputs:
        value = graph.constants.get(name)
        if node.domain or isinstance(value, SparseTensor) or (name and value is None):
            return []
        operands.append(value)
    return operands if all(node.outputs) else []


def _moves(node: Node, graph: Graph) -> bool:
    widens = node.op_type == "Cast" and graph.type_of(node.outputs[0]).dtype == np.float32
    return widens or node.op_type in _MOVES


def _computes_sizes(node: Node, operands: list[Array | None]) -> bool:
    return node.op_type == "Shape" or (
        node.op_type in _SIZE_ARITHMETIC
        and all(x is None or (x.dtype.kind == "i" and x.size <= _LONGEST_SHAPE) for x in operands)
    )
