"""A weight as a model file holds it: in an initializer or a Constant node, dense or sparse."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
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
_BLIND_TO_VALUES = ("Shape", "Size")

# By value, the names of the products that take it as a weight, and None if anything else reads it.
_Readers = defaultdict[str, set[str | None]]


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
    products = {
        name: {reader for reader in readers if reader is not None}
        for name, readers in _readers(model).items()
    }
    return {name: readers for name, readers in products.items() if readers}


def otherwise_read(model: ModelProto) -> set[str]:
    """The values whose elements reach an output or a node that is no product, such as a Gather."""
    return {name for name, readers in _readers(model).items() if None in readers}


def _readers(model: ModelProto) -> _Readers:
    functions = {(each.domain, each.name, each.overload): each for each in model.functions}
    bodies: dict[object, _Readers] = {}

    def roles(node: NodeProto, index: int) -> set[str | None]:
        if function := functions.get(key := (node.domain, node.op_type, node.overload)):
            if key not in bodies:
                bodies[key] = _Readers(set)  # in case it calls itself
                bodies[key] = trace(function.node, function.output)
            inner = bodies[key][function.input[index]] if index < len(function.input) else ()
            return {None if reader is None else node.name for reader in inner}
        if node.op_type in _BLIND_TO_VALUES:
            return set()
        return {node.name if index in _WEIGHT_INPUTS.get(node.op_type, ()) else None}

    def trace(level: Iterable[NodeProto], outputs: Iterable[str]) -> _Readers:
        readers = _Readers(set, {name: {None} for name in outputs})
        made_from = defaultdict[str, set[str]](set)
        pending = list(level)
        for node in pending:
            for index, name in enumerate(node.input):
                if index == 0 and node.op_type in _TRANSPARENT and node.output:
                    made_from[node.output[0]].add(name)
                else:
                    readers[name] |= roles(node, index)
            for graph in subgraphs(node):
                pending += graph.node
                for info in graph.output:
                    readers[info.name].add(None)
        changed = list(readers)  # A file's nodes may be in any order.
        while changed:
            for source in made_from.get(name := changed.pop(), ()):
                if not readers[name] <= readers[source]:
                    readers[source] |= readers[name]
                    changed.append(source)
        return readers

    return trace(model.graph.node, [info.name for info in model.graph.output])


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
