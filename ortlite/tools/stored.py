"""A weight as a model file holds it: in an initializer or a Constant node, dense or sparse."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from onnx import (
    AttributeProto,
    GraphProto,
    ModelProto,
    NodeProto,
    SparseTensorProto,
    TensorProto,
    numpy_helper,
)

from ortlite.framework.arrays import Array
from ortlite.framework.sparse_tensor import SparseTensor
from ortlite.graph.fields import read_text
from ortlite.graph.payloads import Payloads
from ortlite.graph.tensors import read_sparse_tensor, read_tensor
from ortlite.tools.model_file import graphs, payload_bytes, subgraphs

Encoded = TensorProto | SparseTensorProto

# The inputs that may be weights, and the operators through which a weight stays one.
_WEIGHT_INPUTS = {"MatMul": (0, 1), "Gemm": (0, 1), "Conv": (1,), "ConvTranspose": (1,)}
_TRANSPARENT = ("Transpose", "Identity", "Cast", "Reshape")


@dataclass(frozen=True, eq=False)
class StoredWeight:
    """`graph` is None in a function's body, and `node` is None for an initializer."""

    name: str
    tensor: Encoded
    graph: GraphProto | None
    node: NodeProto | None = None

    @property
    def is_sparse(self) -> bool:
        return isinstance(self.tensor, SparseTensorProto)

    def read(self) -> Array | SparseTensor:
        if isinstance(self.tensor, SparseTensorProto):
            return read_sparse_tensor(self.tensor, Payloads(), f"sparse weight {self.name!r}")
        return read_tensor(self.tensor, Payloads(), f"weight {self.name!r}")

    def replace(self, new: Encoded) -> None:
        """Store `new` instead, with the old tensor's notes. A sparse one becomes an initializer."""
        old, fresh = values_of(self.tensor), values_of(new)
        fresh.name = self.name
        fresh.metadata_props.extend(old.metadata_props)
        if old.doc_string:
            fresh.doc_string = read_text(old.doc_string, f"the description of {self.name!r}")
        if self.node is not None and isinstance(new, TensorProto):
            attribute = AttributeProto(name="value", type=AttributeProto.TENSOR, t=new)
            self.node.attribute[0].CopyFrom(attribute)
            return
        assert self.graph is not None, "a function's body has no initializers"
        if self.node is not None:
            _remove(self.graph.node, self.node)
        elif type(new) is type(self.tensor):
            self.tensor.CopyFrom(new)  # type: ignore[arg-type]
            return
        else:
            _remove(_initializers(self.graph, self.tensor), self.tensor)
        _initializers(self.graph, new).add().CopyFrom(new)


def stored_weights(model: ModelProto) -> list[StoredWeight]:
    found = []
    for graph in graphs(model):
        tensors: list[Encoded] = [*graph.initializer, *graph.sparse_initializer]
        for tensor in tensors:
            name = read_text(values_of(tensor).name, "an initializer's name")
            found.append(StoredWeight(name, tensor, graph))
        found += _constants(graph.node, graph)
    for function in model.functions:
        found += _constants(function.node, None)
    return found


def product_weights(model: ModelProto) -> dict[str, set[str]]:
    """The values that reach a product as a weight would, and the names of those products."""
    functions = {(each.domain, each.name, each.overload): each for each in model.functions}
    bodies: dict[object, dict[str, set[str]]] = {}

    def trace(nodes: Sequence[NodeProto], readers: defaultdict[str, set[str]]) -> None:
        for node in reversed(nodes):
            inputs = dict(enumerate(node.input))
            if function := functions.get(key := (node.domain, node.op_type, node.overload)):
                if key not in bodies:
                    bodies[key] = inner = defaultdict[str, set[str]](set)
                    trace(function.node, inner)
                reached = [i for i, name in enumerate(function.input) if name in bodies[key]]
            else:
                reached = list(_WEIGHT_INPUTS.get(node.op_type, ()))
            for index in inputs.keys() & reached:
                readers[inputs[index]].add(node.name)
            if node.op_type in _TRANSPARENT and inputs:
                for name in readers.keys() & node.output:
                    readers[inputs[0]] |= readers[name]
            for graph in subgraphs(node):
                trace(graph.node, readers)

    trace(model.graph.node, found := defaultdict[str, set[str]](set))
    return dict(found)


def encode_sparse(positions: Array, values: Array, shape: Sequence[int]) -> SparseTensorProto:
    tensors = map(numpy_helper.from_array, (values, positions))
    return SparseTensorProto(values=next(tensors), indices=next(tensors), dims=shape)


def values_of(tensor: Encoded) -> TensorProto:
    return tensor.values if isinstance(tensor, SparseTensorProto) else tensor


def stored_bytes(tensor: Encoded) -> int:
    if isinstance(tensor, SparseTensorProto):
        return payload_bytes(tensor.values) + payload_bytes(tensor.indices)
    return payload_bytes(tensor)


def _constants(nodes: Sequence[NodeProto], graph: GraphProto | None) -> Iterator[StoredWeight]:
    for node in nodes:
        is_constant = node.op_type == "Constant" and node.domain in ("", "ai.onnx")
        if is_constant and len(node.attribute) == len(node.output) == 1:
            name, value = read_text(node.output[0], "a constant's name"), node.attribute[0]
            if value.HasField("sparse_tensor"):
                yield StoredWeight(name, value.sparse_tensor, graph, node)
            elif value.HasField("t"):
                yield StoredWeight(name, value.t, graph, node)


def _initializers(graph: GraphProto, like: Encoded) -> Any:
    return graph.sparse_initializer if isinstance(like, SparseTensorProto) else graph.initializer


def _remove(messages: Any, message: object) -> None:
    # By identity: `remove` would compare every weight's bytes.
    del messages[next(index for index, each in enumerate(messages) if each is message)]
