"""Turns a node's attributes into plain values."""

from __future__ import annotations

from typing import Any

import numpy as np
from onnx import AttributeProto

from ortlite.framework.arrays import Array
from ortlite.framework.status import invalid_graph, not_implemented
from ortlite.graph.fields import read_text, read_type
from ortlite.graph.ir import Constant
from ortlite.graph.payloads import Payloads
from ortlite.graph.tensors import read_sparse_tensor, read_tensor

# By name, the type of each attribute that can hold a Constant node's value as numbers or text.
_LITERALS: dict[str, tuple[int, type]] = {
    "value_float": (AttributeProto.FLOAT, np.float32),
    "value_floats": (AttributeProto.FLOATS, np.float32),
    "value_int": (AttributeProto.INT, np.int64),
    "value_ints": (AttributeProto.INTS, np.int64),
    "value_string": (AttributeProto.STRING, object),
    "value_strings": (AttributeProto.STRINGS, object),
}


def read_attribute(proto: AttributeProto, payloads: Payloads, what: str) -> Any:
    """The value of any attribute but a graph, which needs the scope around it."""
    match proto.type:
        case AttributeProto.INT:
            return proto.i
        case AttributeProto.INTS:
            return list(proto.ints)
        case AttributeProto.FLOAT:
            return proto.f
        case AttributeProto.FLOATS:
            return list(proto.floats)
        case AttributeProto.STRING:
            return read_text(proto.s, what)
        case AttributeProto.STRINGS:
            return [read_text(item, what) for item in proto.strings]
        case AttributeProto.TENSOR:
            return read_tensor(proto.t, payloads, what)
        case AttributeProto.TENSORS:
            return [read_tensor(item, payloads, what) for item in proto.tensors]
        case AttributeProto.SPARSE_TENSOR:
            return read_sparse_tensor(proto.sparse_tensor, payloads, what)
        case AttributeProto.TYPE_PROTO:
            return read_type(proto.tp, what)
        case AttributeProto.UNDEFINED:
            raise invalid_graph(f"{what} has no type")
    kind = AttributeProto.AttributeType.Name(proto.type)
    raise not_implemented(f"{what} is of type {kind}, which no supported operator takes")


def read_constant(attributes: dict[str, AttributeProto], payloads: Payloads, what: str) -> Constant:
    """The value of a Constant node."""
    if len(attributes) != 1:
        raise invalid_graph(f"{what} needs one attribute for its value, but has {len(attributes)}")
    [(name, proto)] = attributes.items()
    # ONNX Runtime also writes a sparse tensor under the name "value".
    if name in ("value", "sparse_value"):
        if proto.type == AttributeProto.SPARSE_TENSOR:
            return read_sparse_tensor(proto.sparse_tensor, payloads, what)
        if proto.type == AttributeProto.TENSOR:
            return read_tensor(proto.t, payloads, what)
    if name not in _LITERALS or proto.type != _LITERALS[name][0]:
        kind = AttributeProto.AttributeType.Name(proto.type)
        raise invalid_graph(f"{what} cannot take its value from attribute {name!r} of type {kind}")
    array: Array = np.array(read_attribute(proto, payloads, what), _LITERALS[name][1])
    array.flags.writeable = False
    return array
