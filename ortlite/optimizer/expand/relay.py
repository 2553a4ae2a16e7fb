"""Spells Relay's operators as their ONNX twins, which the generated and device kernels take.

A sparse operator with constant operands becomes MatMul, Gemm or Conv with a sparse weight.
"""

from __future__ import annotations

import numpy as np

from ortlite.framework.status import Error
from ortlite.graph.facts import Facts
from ortlite.graph.inference import infer_node, infer_types
from ortlite.graph.ir import Graph, Node
from ortlite.kernels.dispatch import prepare
from ortlite.kernels.numpy.relay_sparse import read_filters, read_matrix, without_padding
from ortlite.kernels.numpy.relay_unary import DOMAIN
from ortlite.kernels.sparse.entries import dense
from ortlite.kernels.sparse.weights import RELAY_PRODUCTS
from ortlite.optimizer.emitter import Emitter
from ortlite.sparse.host import from_linear_entries, linear_entries, transposed

_NAMESAKES = ("abs", "ceil", "cos", "erf", "exp", "floor", "log", "sigmoid", "sin", "sqrt", "tanh")
_TWINS = {name: name.capitalize() for name in _NAMESAKES} | {
    "fast_erf": "Erf",
    "fast_exp": "Exp",
    "fast_tanh": "Tanh",
    "negative": "Neg",
}


def lower_relay(graph: Graph) -> None:
    if not any(node.domain == DOMAIN for node in graph.nodes):
        return
    emit, facts = Emitter(graph), infer_types(graph)
    for node in graph.nodes:
        emit.stem, first = node.name, len(emit.nodes)
        if node.domain == DOMAIN and (result := _lowered(node, facts, emit)):
            emit.copy(result, node.outputs[0])
        else:
            emit.nodes.append(node)
        # A lowered node tells the next its operand's shape, which the three arrays do not give.
        for new in emit.nodes[first:]:
            if new is not node and new.op_type in ("MatMul", "Gemm", "Conv"):
                new.written_as = node.op_type  # which keeps its weight sparse by type
            for name in graph.constants.keys() & new.inputs:
                facts[name] = Facts.of_constant(graph.constants[name])
            facts.update(zip(new.outputs, infer_node(new, facts), strict=True))
    graph.nodes = emit.nodes
    infer_types(graph)


def _lowered(node: Node, facts: dict[str, Facts], emit: Emitter) -> str | None:
    prepare(node)  # refuses bad attributes
    x = facts.get(node.inputs[0])
    if x is None or x.type.dtype != np.float32 or len(node.outputs) != 1:
        return None
    if node.op_type in _TWINS:
        return emit(_TWINS[node.op_type], node.inputs[0])
    is_product = node.op_type in RELAY_PRODUCTS
    if not is_product or any(name not in emit.graph.constants for name in node.inputs[1:] if name):
        return None
    if not x.shape or emit.graph.type_of(node.inputs[1]).dtype != np.float32:
        return None
    try:
        return (_convolution if node.op_type == "sparse_conv2d" else _product)(node, x, emit)
    except (Error, ValueError):
        return None  # The node's own kernel reports it.


def _product(node: Node, x: Facts, emit: Emitter) -> str | None:
    shape, (source, weight, *structure) = x.shape or (), node.inputs
    indices, indptr = map(emit.graph.constants.get, (*structure, "", "")[:2])
    on_the_left = node.attributes.get("sparse_lhs")
    if not isinstance(shape[-1], int) or (on_the_left and len(shape) != 2):
        return None
    matrix = read_matrix(emit.graph.constants[weight], indices, indptr, shape[-1])
    if node.op_type == "sparse_dense_padded" and indptr is not None:
        matrix = without_padding(matrix, dense(indptr))
    if on_the_left:
        return emit("Gemm", emit.weight(weight, matrix), source, transB=1)
    return emit("MatMul", source, emit.weight(weight, transposed(matrix)))


def _convolution(node: Node, x: Facts, emit: Emitter) -> str | None:
    shape, (source, weight, *structure) = x.shape or (), node.inputs
    indices, indptr = map(emit.graph.constants.get, (*structure, "", "")[:2])
    layout, size = node.attributes.get("layout", "NHWC"), node.attributes.get("kernel_size", 1)
    if len(shape) != 4 or not isinstance(channels := shape[layout.index("C")], int):
        return None
    data = emit.graph.constants[weight]
    matrix, filter_shape = read_filters(data, indices, indptr, channels, layout, size)
    filters, pads = from_linear_entries(*linear_entries(matrix), filter_shape), [size // 2] * 4
    if layout == "NCHW":
        return emit("Conv", source, emit.weight(weight, filters), pads=pads)
    channels_first = [0, 3, 1, 2]
    weight = emit.weight(weight, transposed(filters, channels_first))
    result = emit("Conv", emit("Transpose", source, perm=channels_first), weight, pads=pads)
    return emit("Transpose", result, perm=[0, 2, 3, 1])
