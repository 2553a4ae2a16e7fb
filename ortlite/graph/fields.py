"""Reads the small parts of a model: text, element types and value types."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx

from ortlite.framework.element_types import dtype_of
from ortlite.framework.status import Error, invalid_graph
from ortlite.graph.ir import Dimension, ValueType
from ortlite.graph.limits import MAX_NESTING, MAX_RANK


def read_text(text: str | bytes, what: str) -> str:
    """Protobuf gives bytes for a string field too, when it is not UTF-8."""
    try:
        return text if isinstance(text, str) else text.decode()
    except UnicodeDecodeError:
        raise invalid_graph(f"{what}: {text[:40]!r} is not UTF-8 text") from None


def read_remark(text: str | bytes) -> str:
    """Text that nothing depends on, and that is no reason to refuse a model."""
    return text if isinstance(text, str) else text.decode(errors="replace")


def read_domain(text: str | bytes) -> str:
    return "" if text == "ai.onnx" else read_text(text, "a domain")


def read_dtype(code: int, what: str) -> np.dtype[Any]:
    try:
        return dtype_of(code)
    except Error:
        raise invalid_graph(f"{what}: {code} is not an ONNX element type") from None


def read_type(proto: onnx.TypeProto, what: str, depth: int = 0) -> ValueType:
    if depth > MAX_NESTING:
        raise invalid_graph(f"{what}: its type is nested deeper than the limit of {MAX_NESTING}")
    match proto.WhichOneof("value"):
        case "tensor_type":
            return ValueType("tensor", *_read_tensor_type(proto.tensor_type, what))
        case "sparse_tensor_type":
            return ValueType("sparse_tensor", *_read_tensor_type(proto.sparse_tensor_type, what))
        case "sequence_type":
            element = read_type(proto.sequence_type.elem_type, what, depth + 1)
            return ValueType("sequence", element=element)
        case "optional_type":
            element = read_type(proto.optional_type.elem_type, what, depth + 1)
            return ValueType("optional", element=element)
        case "map_type":
            element = read_type(proto.map_type.value_type, what, depth + 1)
            return ValueType("map", read_dtype(proto.map_type.key_type, what), element=element)
    return ValueType()


def _read_tensor_type(
    proto: onnx.TypeProto.Tensor | onnx.TypeProto.SparseTensor, what: str
) -> tuple[np.dtype[Any] | None, tuple[Dimension, ...] | None]:
    dtype = read_dtype(proto.elem_type, what) if proto.elem_type else None
    if not proto.HasField("shape"):
        return dtype, None
    if (rank := len(proto.shape.dim)) > MAX_RANK:
        raise invalid_graph(f"{what}: its rank, {rank}, is over the limit of {MAX_RANK}")
    # Some exporters write -1 for a size that is not fixed.
    return dtype, tuple(
        dim.dim_value
        if dim.HasField("dim_value") and dim.dim_value >= 0
        else read_remark(dim.dim_param) or None
        for dim in proto.shape.dim
    )
