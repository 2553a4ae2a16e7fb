"""From the graph's types back to protobuf."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, helper, numpy_helper

from ortlite.framework.element_types import code_of
from ortlite.framework.sparse_tensor import SparseTensor
from ortlite.graph.ir import Graph, Node, ValueType
from ortlite.graph.schemas import find_schema
from ortlite.sparse.host import linear_entries


def node_to_proto(node: Node) -> onnx.NodeProto:
    proto = helper.make_node(node.op_type, node.inputs, node.outputs, node.name, None, node.domain)
    schema = find_schema(node.domain, node.op_type, node.version)
    for name, value in node.attributes.items():
        kind: Any = None
        if isinstance(value, list) and not value:  # only the schema knows an empty list's type
            kind = (schema.attributes if schema else {}).get(name, AttributeProto.INTS)
        proto.attribute.append(helper.make_attribute(name, _to_proto(value), attr_type=kind))
    return proto


def graph_to_proto(graph: Graph) -> onnx.GraphProto:
    def describe(name: str, value_type: ValueType) -> onnx.ValueInfoProto:
        return helper.make_value_info(name, type_to_proto(value_type))

    output_types = graph.output_types or [graph.type_of(name) for name in graph.outputs]
    proto = helper.make_graph(
        [node_to_proto(node) for node in graph.nodes],
        graph.name or "graph",
        [describe(name, graph.type_of(name)) for name in graph.inputs],
        [describe(*pair) for pair in zip(graph.outputs, output_types, strict=True)],
    )
    for name, value in (graph.constants | graph.defaults).items():
        if isinstance(value, SparseTensor):
            proto.sparse_initializer.append(sparse_to_proto(value, name))
        else:
            proto.initializer.append(numpy_helper.from_array(value, name))
    return proto


def sparse_to_proto(tensor: SparseTensor, name: str = "") -> onnx.SparseTensorProto:
    """With sorted, linear int64 indices: the form that every reader accepts."""
    positions, values = linear_entries(tensor)
    return helper.make_sparse_tensor(
        numpy_helper.from_array(values, name), numpy_helper.from_array(positions), tensor.shape
    )


def type_to_proto(value_type: ValueType) -> onnx.TypeProto:
    code = onnx.TensorProto.UNDEFINED if value_type.dtype is None else code_of(value_type.dtype)
    if value_type.kind == "tensor":
        return helper.make_tensor_type_proto(code, value_type.shape)
    if value_type.kind == "sparse_tensor":
        return helper.make_sparse_tensor_type_proto(code, value_type.shape)
    element = type_to_proto(value_type.element or ValueType())
    if value_type.kind == "sequence":
        return helper.make_sequence_type_proto(element)
    if value_type.kind == "optional":
        return helper.make_optional_type_proto(element)
    return helper.make_map_type_proto(code, element)


def _to_proto(value: Any) -> Any:
    match value:
        case np.ndarray():
            return numpy_helper.from_array(value)
        case SparseTensor():
            return sparse_to_proto(value)
        case Graph():
            return graph_to_proto(value)
        case ValueType():
            return type_to_proto(value)
        case list():
            return [_to_proto(item) for item in value]
    return value
