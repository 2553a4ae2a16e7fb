"""Builds a Graph from protobuf: resolves names, inlines functions, and checks every node."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import onnx
from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto

from ortlite.framework.sparse_tensor import SparseTensor
from ortlite.framework.status import invalid_graph, not_implemented
from ortlite.graph.attributes import read_attribute, read_constant
from ortlite.graph.fields import read_domain, read_remark, read_text, read_type
from ortlite.graph.functions import Functions, check_expansion
from ortlite.graph.ir import Constant, Graph, Node
from ortlite.graph.order import sort_nodes
from ortlite.graph.payloads import Payloads
from ortlite.graph.schemas import check_node, newest_opsets
from ortlite.graph.tensors import read_sparse_tensor, read_tensor

# Before this, every initializer had to be listed as an input, and none was meant as a default.
IR_WITH_DEFAULTS = 4
_MAX_OPSET = 2**31 - 1


@dataclass(frozen=True)
class _Scope:
    """What the names in one graph or function body mean."""

    opsets: dict[str, int]
    values: ChainMap[str, str] = field(default_factory=ChainMap)  # from the file's names to ours
    arguments: _Attributes = field(default_factory=dict)  # of the enclosing function's call
    prefix: str = ""
    depth: int = 0

    def resolve(self, name: str, reader: object) -> str:
        try:
            return name and self.values[name]
        except KeyError:
            raise invalid_graph(
                f"{reader} reads {name!r}, which is undefined: no input, initializer or node "
                "has that name"
            ) from None


# Each attribute goes with the scope that it was written in, where a graph finds its captures.
_Attributes = dict[str, tuple[AttributeProto, _Scope]]


def read_opsets(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {read_domain(entry.domain): entry.version for entry in imports}


def build_graph(model: ModelProto, payloads: Payloads) -> Graph:
    return _Builder(model, payloads).build()


class _Builder:
    def __init__(self, model: ModelProto, payloads: Payloads) -> None:
        self._model = model
        self._payloads = payloads
        self._functions = Functions(model)
        self._value_names: set[str] = set()
        self._node_names: set[str] = set()

    def build(self) -> Graph:
        graph = self._graph(self._model.graph, _Scope(read_opsets(self._model.opset_import)))
        graph.used_names |= self._node_names
        return graph

    def _graph(self, proto: GraphProto, outer: _Scope) -> Graph:
        inputs = [info.name for info in proto.input]
        weights = [tensor.name for tensor in proto.initializer]
        weights += [tensor.values.name for tensor in proto.sparse_initializer]
        _check_distinct(inputs, "input")
        _check_distinct(weights, "initializer")
        names = list(dict.fromkeys(inputs + weights)) + _node_outputs(proto.node)
        scope = replace(outer, values=outer.values.new_child(self._define(names, outer.prefix)))

        graph = Graph([], [], [], name=read_remark(proto.name), used_names=self._value_names)
        graph.constants = {scope.values[name]: value for name, value in self._weights(proto)}
        for info in proto.input:
            self._add_input(graph, scope.values[info.name], info)
        self._add_nodes(graph, proto.node, scope)
        for info in proto.output:
            if not info.name:
                raise invalid_graph(f"an output of graph {graph.name!r} has an empty name")
            graph.outputs.append(scope.resolve(info.name, f"the output of graph {graph.name!r}"))
            graph.output_types.append(read_type(info.type, f"output {info.name!r}"))
        sort_nodes(graph)
        return graph

    def _define(self, names: list[str], prefix: str) -> dict[str, str]:
        _check_distinct(names, "value")
        return {name: _claim(prefix + name, self._value_names) for name in names}

    def _weights(self, proto: GraphProto) -> Iterator[tuple[str, Constant]]:
        for dense in proto.initializer:
            yield dense.name, read_tensor(dense, self._payloads, f"initializer {dense.name!r}")
        for sparse in proto.sparse_initializer:
            name = sparse.values.name
            yield name, read_sparse_tensor(sparse, self._payloads, f"sparse initializer {name!r}")

    def _add_input(self, graph: Graph, name: str, info: onnx.ValueInfoProto) -> None:
        if (default := graph.constants.get(name)) is not None:
            is_old = 0 < self._model.ir_version < IR_WITH_DEFAULTS
            if is_old and not isinstance(default, SparseTensor):
                return
            graph.defaults[name] = graph.constants.pop(name)
        graph.inputs.append(name)
        graph.types[name] = read_type(info.type, f"input {name!r}")

    def _add_nodes(self, graph: Graph, protos: Sequence[NodeProto], scope: _Scope) -> None:
        check_expansion(len(self._node_names) + len(protos), scope.depth)
        for proto in protos:
            op_type = read_text(proto.op_type, "an operator's name")
            name = read_remark(proto.name) or f"{op_type}_{len(self._node_names)}"
            node = Node(op_type, [], [], domain=read_domain(proto.domain))
            node.name = _claim(scope.prefix + name, self._node_names)
            node.inputs = [scope.resolve(value, node) for value in proto.input]
            node.outputs = [scope.resolve(value, node) for value in proto.output]
            attributes = _bind_attributes(node, proto.attribute, scope)
            if (function := self._functions.called_by(proto)) is not None:
                self._inline(graph, node, function, attributes, scope)
            elif op_type == "Constant" and not node.domain:
                self._add_constant(graph, node, attributes)
            else:
                self._add_operator(graph, node, attributes, scope)

    def _add_constant(self, graph: Graph, node: Node, attributes: _Attributes) -> None:
        if node.inputs or len(node.outputs) != 1 or not node.outputs[0]:
            raise invalid_graph(f"{node} must have no input and one output")
        protos = {name: proto for name, (proto, _) in attributes.items()}
        what = f"constant {node.outputs[0]!r}"
        graph.constants[node.outputs[0]] = read_constant(protos, self._payloads, what)

    def _add_operator(
        self, graph: Graph, node: Node, attributes: _Attributes, scope: _Scope
    ) -> None:
        node.version = _opset_of(node, scope.opsets)
        check_node(node, {name: proto.type for name, (proto, _) in attributes.items()})
        for name, (proto, home) in attributes.items():
            if proto.type == AttributeProto.GRAPH:
                node.attributes[name] = self._graph(proto.g, replace(home, depth=scope.depth + 1))
            else:
                what = f"{node}, attribute {name!r}"
                node.attributes[name] = read_attribute(proto, self._payloads, what)
        graph.nodes.append(node)

    def _inline(
        self, graph: Graph, call: Node, function: FunctionProto, given: _Attributes, outer: _Scope
    ) -> None:
        inputs, outputs = list(function.input), list(function.output)
        if len(call.inputs) > len(inputs) or len(call.outputs) > len(outputs):
            raise invalid_graph(
                f"{call} has {len(call.inputs)} inputs and {len(call.outputs)} outputs, "
                f"but its function has {len(inputs)} and {len(outputs)}"
            )
        prefix = f"{call.name}/"
        values = self._define(inputs + _node_outputs(function.node), prefix)
        values |= dict.fromkeys(inputs, "") | dict(zip(inputs, call.inputs, strict=False))
        opsets = outer.opsets | read_opsets(function.opset_import)
        scope = _Scope(opsets, ChainMap(values), {}, prefix, outer.depth + 1)
        scope.arguments.update({proto.name: (proto, scope) for proto in function.attribute_proto})
        scope.arguments.update(given)

        # The node that makes a result writes to the caller's name; any other result is copied.
        renamable = set(values).difference(inputs)
        for formal, actual in zip(outputs, call.outputs, strict=False):
            if not actual:
                continue
            if formal in renamable:
                renamable.remove(formal)
                values[formal] = actual
                continue
            name = _claim(f"{prefix}Identity", self._node_names)
            copy = Node("Identity", [scope.resolve(formal, call)], [actual], name=name)
            self._add_operator(graph, copy, {}, _Scope(newest_opsets()))
        self._add_nodes(graph, function.node, scope)


def _node_outputs(nodes: Iterable[NodeProto]) -> list[str]:
    return [name for node in nodes for name in node.output if name]


def _check_distinct(names: list[str], role: str) -> None:
    seen: set[str] = set()
    for name in names:
        if not read_text(name, f"the name of a model's {role}"):
            raise invalid_graph(f"{role} {len(seen)} has an empty name")
        if name in seen:
            raise invalid_graph(f"{role} {name!r} is defined twice")
        seen.add(name)


def _claim(stem: str, taken: set[str]) -> str:
    name, number = stem, len(taken)
    while name in taken:
        name, number = f"{stem}_{number}", number + 1
    taken.add(name)
    return name


def _bind_attributes(node: Node, protos: Iterable[AttributeProto], scope: _Scope) -> _Attributes:
    """The node's attributes, with the call's values for those that refer to a function's."""
    bound: _Attributes = {}
    for proto in protos:
        name = read_text(proto.name, "an attribute's name")
        if name in bound:
            raise invalid_graph(f"{node}: attribute {name!r} is given twice")
        if name.startswith("__"):  # ONNX leaves these names to tools, for notes of their own
            continue
        if not proto.ref_attr_name:
            bound[name] = proto, scope
        elif proto.ref_attr_name in scope.arguments:
            bound[name] = scope.arguments[proto.ref_attr_name]
    return bound


def _opset_of(node: Node, opsets: dict[str, int]) -> int:
    domain = node.domain or "ai.onnx"
    if (version := opsets.get(node.domain)) is None:
        raise invalid_graph(f"{node} is in the domain {domain!r}, for which no opset is imported")
    if not 1 <= version <= _MAX_OPSET:
        raise invalid_graph(f"the domain {domain!r} is imported at the invalid opset {version}")
    if version > (newest := newest_opsets().get(node.domain, version)):
        raise not_implemented(
            f"the model uses opset {version} of {domain!r}, but the installed onnx knows only "
            f"those up to {newest}; upgrade onnx, or export the model at an older opset"
        )
    return version
