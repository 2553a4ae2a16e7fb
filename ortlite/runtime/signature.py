"""A model's inputs, outputs and metadata, as a session reports them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from ortlite.framework.element_types import code_of
from ortlite.graph.ir import Dimension, ValueType


@dataclass(frozen=True)
class NodeArg:
    """An input or an output of a model.

    Attributes:
        name: Its name in the model.
        type: In ONNX's notation, such as "tensor(float)" or "seq(map(int64,tensor(float)))".
        shape: A size, a symbolic name or None for each axis. Empty if the rank is unknown.
    """

    name: str
    type: str
    shape: list[Dimension]


def node_arg(name: str, declared: ValueType) -> NodeArg:
    shaped = declared.element if declared.kind == "optional" and declared.element else declared
    return NodeArg(name, type_name(declared), list(shaped.shape or ()))


def output_type(declared: ValueType, inferred: ValueType) -> ValueType:
    """What ONNX Runtime reports: all that the two shapes say, or if they clash, what they share."""
    if declared.shape is None or inferred.shape is None:
        return declared
    if len(declared.shape) != len(inferred.shape):
        return declared._replace(shape=None)
    shape = list(declared.shape)
    for axis, size in enumerate(inferred.shape):
        if shape[axis] is None or (isinstance(size, int) and isinstance(shape[axis], str)):
            shape[axis] = size
        elif isinstance(size, int) and size != shape[axis]:
            shape = [a if a == b else None for a, b in zip(shape, inferred.shape, strict=True)]
            break
    return declared._replace(shape=tuple(shape))


def type_name(declared: ValueType) -> str:
    if declared.kind in ("tensor", "sparse_tensor"):
        return f"{declared.kind}({_element_name(declared.dtype)})"
    element = type_name(declared.element or ValueType())
    if declared.kind == "map":
        return f"map({_element_name(declared.dtype)},{element})"
    return f"seq({element})" if declared.kind == "sequence" else f"optional({element})"


def _element_name(dtype: np.dtype[Any] | None) -> str:
    return onnx.TensorProto.DataType.Name(0 if dtype is None else code_of(dtype)).lower()
