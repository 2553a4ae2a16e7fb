"""The products of a model file that can be spelled in integers."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from onnx import GraphProto, ModelProto, NodeProto, helper

from ortlite.compress.layers import Layer
from ortlite.compress.network import Network
from ortlite.graph.builder import read_opsets
from ortlite.graph.fields import read_domain
from ortlite.graph.file import Source, read_proto
from ortlite.tools.model_file import subgraphs
from ortlite.tools.stored import stored_weights

_FIRST_OPSET = 11  # that has Round
_MOVES = ("Cast", "Identity", "Transpose")


@dataclass(frozen=True, eq=False)
class Product:
    """A MatMul or Gemm whose right operand is a stored matrix, by way of `moves`."""

    graph: GraphProto
    node: NodeProto
    stored: str
    moves: tuple[NodeProto, ...]


def find_products(model: ModelProto) -> list[Product]:
    """Those of the main graph, and of the branches of its If nodes."""
    matrices = {
        weight.name
        for weight in stored_weights(model)
        if weight.graph is model.graph and len(weight.tensor.dims) == 2
    }
    branches = [g for node in model.graph.node if node.op_type == "If" for g in subgraphs(node)]
    outer = _moves(model.graph)
    return [
        product
        for graph in (model.graph, *branches)
        for product in _products(graph, outer | _moves(graph), matrices)
    ]


def integer_layers(source: Source, network: Network) -> tuple[list[Layer], dict[str, str]]:
    """The layers that can be int8, in running order, and why the other weights cannot."""
    model, _ = read_proto(source, detach=True)
    counts = defaultdict[str, Counter[int]](Counter)
    for product in find_products(model):
        counts[product.stored][id(product.graph)] += 1
    layers, left = [], {}
    for layer in network.layers + network.tied:
        stored = layer.view.stored
        if layer.uses[0].node.op_type == "Conv":
            left[stored] = "it is a convolution's"
        elif opset_of(model) < _FIRST_OPSET:
            left[stored] = f"the model's opset is {opset_of(model)}, and int8 needs {_FIRST_OPSET}"
        elif layer.axis != -1 or set(counts[stored].values()) != {len(layer.uses)}:
            left[stored] = "it is not simply the right operand of a MatMul or Gemm"
        else:
            layers.append(layer)
    order = {node: index for index, node in enumerate(network.graph.nodes)}
    return sorted(layers, key=lambda layer: order[layer.uses[0].node]), left


def opset_of(model: ModelProto) -> int:
    return read_opsets(model.opset_import).get("", 0)


def attributes_of(node: NodeProto) -> dict[str, Any]:
    return {each.name: helper.get_attribute_value(each) for each in node.attribute}


def _moves(graph: GraphProto) -> dict[str, NodeProto]:
    return {node.output[0]: node for node in graph.node if _is(node, _MOVES)}


def _products(
    graph: GraphProto, moves: dict[str, NodeProto], matrices: set[str]
) -> Iterator[Product]:
    for node in graph.node:
        if _is(node, ("MatMul", "Gemm")):
            name, path = node.input[1], []
            while name in moves:
                path.append(moves[name])
                name = moves[name].input[0]
            if name in matrices:
                yield Product(graph, node, name, tuple(path))


def _is(node: NodeProto, operators: tuple[str, ...]) -> bool:
    return node.op_type in operators and not read_domain(node.domain)
