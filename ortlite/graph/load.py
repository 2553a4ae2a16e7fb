"""From a file, bytes or a ModelProto to a validated Model."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from onnx import ModelProto

from ortlite.framework.status import Error, invalid_graph
from ortlite.graph.builder import build_graph, read_opsets
from ortlite.graph.fields import read_remark
from ortlite.graph.file import Source, read_proto
from ortlite.graph.inference import infer_types
from ortlite.graph.ir import Graph, Model, ValueType
from ortlite.graph.payloads import Payloads


def load_model(
    source: Source, dimensions: Mapping[str, int] | None = None, data_folder: Path | None = None
) -> Model:
    """Loads and validates a model. `dimensions` fixes the sizes of named dimensions.

    External data is read from `data_folder`, or else from the folder of the model's file.

    Constant nodes have become constants, functions are inlined, and nodes are sorted. Names are
    unique across nested graphs. Nothing in the result refers to `source`, which is not changed.
    """
    proto, payloads = read_proto(source, detach=True)
    try:
        return _read_model(proto, replace(payloads, chosen_folder=data_folder), dimensions or {})
    except Error as error:
        if payloads.model_path is None:
            raise
        raise Error(error.status.code, f"{payloads.model_path}: {error}") from None


def _read_model(proto: ModelProto, payloads: Payloads, dimensions: Mapping[str, int]) -> Model:
    graph = build_graph(proto, payloads)
    graph.types = {name: _fix(declared, dimensions) for name, declared in graph.types.items()}
    graph.output_types = [_fix(declared, dimensions) for declared in graph.output_types]
    _check_defaults(graph)
    for name in graph.inputs:
        if not _is_complete(graph.types[name]):
            raise invalid_graph(f"input {name!r} has no element type")
    infer_types(graph)
    return Model(
        graph,
        read_opsets(proto.opset_import),
        name=str(payloads.model_path or "<bytes>"),
        producer_name=read_remark(proto.producer_name),
        domain=read_remark(proto.domain),
        description=read_remark(proto.doc_string),
        graph_description=read_remark(proto.graph.doc_string),
        version=proto.model_version,
        metadata={read_remark(item.key): read_remark(item.value) for item in proto.metadata_props},
        data_folder=payloads.folder and payloads.folder.absolute(),
        stamps=payloads.stamps,
    )


def _fix(declared: ValueType, dimensions: Mapping[str, int]) -> ValueType:
    if declared.shape is None:
        return declared
    shape = (dimensions.get(dim, dim) if isinstance(dim, str) else dim for dim in declared.shape)
    return declared._replace(shape=tuple(shape))


def _is_complete(declared: ValueType) -> bool:
    return _is_complete(declared.element) if declared.element else declared.dtype is not None


def _check_defaults(graph: Graph) -> None:
    """A default stands in for a feed, so it must fit its input as a feed must."""
    for name, default in graph.defaults.items():
        declared = graph.types[name]
        dtype = default.dtype if declared.dtype is None else declared.dtype
        fits = declared.shape is None or (
            len(declared.shape) == default.ndim
            and all(
                size == dim or not isinstance(dim, int)
                for size, dim in zip(default.shape, declared.shape, strict=True)
            )
        )
        if declared.kind in ("sequence", "map") or dtype != default.dtype or not fits:
            raise invalid_graph(
                f"initializer {name!r} is {default.dtype} of shape {default.shape}, but the input "
                f"of that name is a {declared.kind} of {dtype} and shape {declared.shape}"
            )
        if declared.is_tensor:
            graph.types[name] = declared._replace(dtype=dtype)
