"""A whole ModelProto in memory, and back to a file. What is not a weight is never interpreted."""

import contextlib
import copy
import itertools
import math
import os
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

from onnx import GraphProto, ModelProto, NodeProto, SparseTensorProto, TensorProto, numpy_helper

from ortlite.framework.element_types import DTYPES
from ortlite.framework.status import Error
from ortlite.graph.builder import IR_WITH_DEFAULTS
from ortlite.graph.file import Source, read_proto
from ortlite.graph.tensors import read_sparse_tensor, read_tensor
from ortlite.tools.atomic import atomic_write

# Protobuf's limit is 2 GiB, of which the graph needs some.
MAX_INLINE_BYTES = 2**31 - 2**26
_SMALLEST_EXTERNAL_BYTES = 1024
_EXTERNAL_ALIGNMENT = 64
_IR_WITH_SPARSE_INITIALIZERS = 6


@contextlib.contextmanager
def editing(source: Source) -> Iterator[ModelProto]:
    """A private copy of the model, external data included. Errors in the block name its file."""
    model, payloads = read_proto(source)
    if model is source:
        model = copy.deepcopy(model)
    try:
        for tensor in _tensors(model):
            if tensor.data_location == TensorProto.EXTERNAL:
                array = read_tensor(tensor, payloads, f"tensor {tensor.name!r}")
                tensor.raw_data = numpy_helper.from_array(array).raw_data
                tensor.ClearField("data_location")
                tensor.ClearField("external_data")
        for name, sparse in _sparse_tensors(model):  # also those that an edit would pass on unread
            read_sparse_tensor(sparse, payloads, f"sparse weight {name!r}")
        yield model
    except Error as error:
        if payloads.model_path is None:
            raise
        raise Error(error.status.code, f"{payloads.model_path}: {error}") from None


def write_model(model: ModelProto, path: Path, *, external_data: bool) -> None:
    """Write atomically. With external data, `model` is left pointing at the data file."""
    if not external_data and sum(map(payload_bytes, _tensors(model))) > MAX_INLINE_BYTES:
        warnings.warn(f"{path} would pass 2 GiB, so its weights are external data", stacklevel=3)
        external_data = True
    if external_data:
        _write_external_data(model, path)
    with atomic_write(path) as stream:
        stream.write(model.SerializeToString())


def allow_sparse_initializers(model: ModelProto) -> None:
    """Raise the model's IR version to the first that has them, and keep its meaning."""
    if 0 < model.ir_version < IR_WITH_DEFAULTS:
        # Its initializers had to be inputs too, which would now make them overridable.
        for graph in graphs(model):
            weights = {tensor.name for tensor in graph.initializer}
            for index in reversed(range(len(graph.input))):
                if graph.input[index].name in weights:
                    del graph.input[index]
    model.ir_version = max(model.ir_version, _IR_WITH_SPARSE_INITIALIZERS)


def graphs(model: ModelProto) -> list[GraphProto]:
    """The main graph and every nested one."""
    return [model.graph, *(graph for node in nodes(model) for graph in subgraphs(node))]


def nodes(model: ModelProto) -> Iterator[NodeProto]:
    """The nodes of every graph and function."""

    def walk(level: Iterable[NodeProto]) -> Iterator[NodeProto]:
        for node in level:
            yield node
            for graph in subgraphs(node):
                yield from walk(graph.node)

    return walk(itertools.chain(model.graph.node, *(each.node for each in model.functions)))


def subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    for attribute in node.attribute:
        yield from [attribute.g] if attribute.HasField("g") else attribute.graphs


def payload_bytes(tensor: TensorProto) -> int:
    """The size of the tensor's elements, counting a byte for those that are narrower."""
    itemsize = DTYPES[tensor.data_type].itemsize if tensor.data_type in DTYPES else 0
    return math.prod(tensor.dims) * itemsize


def _tensors(model: ModelProto) -> Iterator[TensorProto]:
    for graph in graphs(model):
        yield from graph.initializer
    for node in nodes(model):
        for attribute in node.attribute:
            yield from [attribute.t] if attribute.HasField("t") else attribute.tensors
    for _, tensor in _sparse_tensors(model):
        yield from (tensor.values, tensor.indices)


def _sparse_tensors(model: ModelProto) -> Iterator[tuple[str, SparseTensorProto]]:
    for graph in graphs(model):
        yield from ((tensor.values.name, tensor) for tensor in graph.sparse_initializer)
    for node in nodes(model):
        for attribute in node.attribute:
            is_one = attribute.HasField("sparse_tensor")
            for tensor in [attribute.sparse_tensor] if is_one else attribute.sparse_tensors:
                yield next(iter(node.output), node.name), tensor


def _write_external_data(model: ModelProto, path: Path) -> None:
    large = [
        tensor
        for tensor in _tensors(model)
        if tensor.HasField("raw_data") and payload_bytes(tensor) >= _SMALLEST_EXTERNAL_BYTES
    ]
    if not large:
        return
    data = _unused_data_path(path)
    with atomic_write(data) as stream:
        for tensor in large:
            stream.write(bytes(-stream.tell() % _EXTERNAL_ALIGNMENT))
            place = {"offset": stream.tell(), "length": stream.write(tensor.raw_data)}
            tensor.ClearField("raw_data")
            tensor.data_location = TensorProto.EXTERNAL
            for key, value in {"location": data.name, **place}.items():
                tensor.external_data.add(key=key, value=str(value))


def _unused_data_path(path: Path) -> Path:
    """Two files cannot be replaced at once, and the input or an older output may need the data."""
    data = usual = path.with_name(f"{path.name}.data")
    numbers = itertools.count(2)
    while os.path.lexists(data):
        data = path.with_name(f"{path.name}.{next(numbers)}.data")
    if data != usual:
        warnings.warn(f"{usual} exists and is kept; the weights go to {data.name}", stacklevel=5)
    return data
