"""Gives float32 constants the forms that generated kernels take."""

from __future__ import annotations

import math

from ortlite.framework.sparse_tensor import SparseTensor
from ortlite.graph.ir import Graph, Node
from ortlite.optimizer.emitter import Emitter
from ortlite.optimizer.rewriting import is_float32
from ortlite.sparse.host import densify, reshaped

_TAKE_VECTORS = ("Add", "Sub", "LayerNormalization", "RMSNormalization")
_LONGEST_VECTOR = 1 << 16


def make_weights_plain(graph: Graph) -> None:
    emit = Emitter(graph)
    for node in graph.nodes:
        if node.domain or node.op_type not in ("MatMul", *_TAKE_VECTORS):
            continue
        if not is_float32(node.inputs, graph):
            continue
        if node.op_type == "MatMul":
            _drop_idle_axes(node, emit)
        else:
            _densify_vectors(node, emit)


def _drop_idle_axes(node: Node, emit: Emitter) -> None:
    """A weight of shape [1, K, N] is a matrix, unless it is what gives the product its rank."""
    for position, name in enumerate(node.inputs):
        weight, other = emit.graph.constants.get(name), node.inputs[1 - position]
        rank = len(emit.graph.type_of(other).shape or ())
        if weight is None or not 2 < weight.ndim <= rank or set(weight.shape[:-2]) != {1}:
            continue
        if other in emit.graph.constants:
            continue
        node.inputs[position] = emit.weight(name, reshaped(weight, weight.shape[-2:]))


def _densify_vectors(node: Node, emit: Emitter) -> None:
    """A bias or a gain that is stored sparse would keep the node, and its layer, off the kernels.

    Only one that is broadcast counts: the sum of two sparse operands of one shape stays sparse.
    """
    rank = len(emit.graph.type_of(node.outputs[0]).shape or ())
    for position, name in enumerate(node.inputs):
        stored = emit.graph.constants.get(name)
        if not isinstance(stored, SparseTensor) or stored.ndim >= rank:
            continue
        if math.prod(stored.shape) == max(stored.shape, default=1) <= _LONGEST_VECTOR:
            node.inputs[position] = emit.weight(name, densify(stored))
