"""Takes the operators of a QDQ model past the DequantizeLinear of their weights.

A product of two dequantised operands becomes an integer product that is scaled afterwards, and an
embedding dequantises only the rows that it takes. So the weights stay 8 bits.
"""

from __future__ import annotations

import math

import numpy as np
from onnx import TensorProto

from ortlite.graph.ir import Graph, Node
from ortlite.kernels.dispatch import prepare
from ortlite.optimizer.emitter import Emitter
from ortlite.optimizer.expand.integer_operands import is_bytes, suits_integers
from ortlite.optimizer.rewriting import is_float32
from ortlite.optimizer.simplify.cleanup import clean_up

_MOST_DEPTH = 2**31 // 255**2  # No sum of so many products leaves int32.


def multiply_codes(graph: Graph) -> None:
    sources = {node.outputs[0]: node for node in graph.nodes if _dequantizes_bytes(node, graph)}
    if not sources:
        return
    # PyTorch writes a linear layer's weight so after quantisation-aware training.
    flipped = {n.outputs[0]: sources.get(n.inputs[0]) for n in graph.nodes if _flips_matrix(n)}
    emit = Emitter(graph)
    for node in graph.nodes:
        emit.stem, result = node.name, None
        operands = [sources.get(name) for name in node.inputs[:2]]
        match node.domain or node.op_type, operands:
            case "Gather", [Node() as table, _]:
                result = _rows(emit, node, table)
            case "MatMul" | "Gemm" | "Conv", [Node() as x, Node() as weight]:
                result = _product(emit, node, x, weight, bool(node.attributes.get("transB")))
            case "MatMul" | "Gemm", [Node() as x, None] if source := flipped.get(node.inputs[1]):
                result = _product(emit, node, x, source, not node.attributes.get("transB"))
        if result is None:
            emit.add(node)
        else:
            emit.copy(result, node.outputs[0])
    if graph.nodes != emit.nodes:
        graph.nodes = emit.nodes
        clean_up(graph)


def _dequantizes_bytes(node: Node, graph: Graph) -> bool:
    if node.op_type != "DequantizeLinear" or node.domain or node.attributes.get("block_size"):
        return False
    return is_bytes(node.inputs[0], graph) and is_float32([node.inputs[1], *node.outputs], graph)


def _flips_matrix(node: Node) -> bool:
    is_transpose = node.op_type == "Transpose" and not node.domain
    return is_transpose and list(node.attributes.get("perm", [1, 0])) == [1, 0]


def _has_one_scale(node: Node, graph: Graph) -> bool:
    return all(graph.type_of(name).shape in ((), (1,)) for name in node.inputs[1:] if name)


def _has_a_scale_along(node: Node, axis: int, graph: Graph) -> bool:
    shape = graph.constants[node.inputs[0]].shape
    fits = all(graph.type_of(name).shape == (shape[axis],) for name in node.inputs[1:] if name)
    return fits and node.attributes.get("axis", 1) in (axis, axis - len(shape))


def _rows(emit: Emitter, gather: Node, table: Node) -> str | None:
    codes, *parameters = table.inputs
    if codes not in emit.graph.constants or not _has_one_scale(table, emit.graph):
        return None
    prepare(gather)
    rows = emit("Gather", codes, gather.inputs[1], **gather.attributes)
    return emit("DequantizeLinear", rows, *parameters)


def _product(emit: Emitter, node: Node, x: Node, weight: Node, transposed: bool) -> str | None:
    graph, get = emit.graph, node.attributes.get
    (codes, scale, zero), (name, scales, zeros) = ((*each.inputs, "")[:3] for each in (x, weight))
    stored, is_conv, bias = graph.constants.get(name), node.op_type == "Conv", (*node.inputs, "")[2]
    prepare(node)
    if stored is None or stored.ndim < 2 or not _has_one_scale(x, graph):
        return None
    axis = 0 if is_conv or transposed else 1  # of the weight's outputs
    kind, attributes = ("ConvInteger", node.attributes) if is_conv else ("MatMulInteger", {})
    if (
        not suits_integers(kind, [codes, name, zero], attributes, graph)
        or not (_has_one_scale(weight, graph) or _has_a_scale_along(weight, axis, graph))
        or (zeros and zeros not in graph.constants)
        or math.prod(stored.shape) > _MOST_DEPTH * stored.shape[axis]
        or (is_conv and bias and graph.type_of(bias).shape != stored.shape[:1])
        or (node.op_type == "Gemm" and len(graph.type_of(codes).shape or ()) != 2)
    ):
        return None

    def by_channel(vector: str) -> str:
        shape = np.array([-1, *[1] * (stored.ndim - 2)], np.int64)
        return emit("Reshape", vector, shape) if is_conv else vector

    codes = emit("Transpose", codes) if get("transA") else codes
    name = emit("Transpose", name) if transposed else name
    sums = emit("Cast", emit(kind, codes, name, zero, zeros, **attributes), to=TensorProto.FLOAT)
    factors = emit("Mul", scale, scales)
    alpha, beta = get("alpha", 1), get("beta", 1)
    factors = factors if alpha == 1 else emit("Mul", factors, alpha)
    result = emit("Mul", sums, by_channel(factors))
    if not bias or beta == 0:
        return result
    bias = bias if beta == 1 else emit("Mul", bias, beta)
    return emit.biased(result, by_channel(bias))
