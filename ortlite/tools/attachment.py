"""A sparse weight for a model whose exporter cannot write one."""

from typing import Any

import numpy as np
from onnx import ModelProto

from ortlite.framework.arrays import Array, Shape
from ortlite.framework.element_types import DType
from ortlite.framework.sparse_tensor import SparseTensor
from ortlite.framework.status import invalid_argument
from ortlite.graph.fields import read_type
from ortlite.graph.file import Source
from ortlite.graph.ir import ValueType
from ortlite.sparse.everyday import to_device, to_sparse
from ortlite.sparse.host import linear_entries
from ortlite.tools.model_file import allow_sparse_initializers, editing
from ortlite.tools.stored import encode_sparse, stored_weights


def attach(model: Source, name: str, matrix: Any) -> ModelProto:
    """A copy of `model` in which the input or weight `name` is `matrix`, as a sparse initializer.

    An input stops being one, so that the matrix is a constant that a session can pack.

    Args:
        model: The path of an ONNX file, its bytes, or a ModelProto.
        name: An input, an initializer or a Constant's output.
        matrix: A scipy sparse array, a SparseTensor or an ndarray of that value's shape.
            Its elements are converted to that value's type.
    """
    tensor: SparseTensor = to_device(to_sparse(matrix, "coo"), "cpu")
    with editing(model) as proto:
        graph = proto.graph
        weights = [w for w in stored_weights(proto) if w.name == name and w.graph is not None]
        inputs = [info for info in graph.input if info.name == name]
        if inputs:
            declared = read_type(inputs[0].type, f"input {name!r}")
        elif weights:
            old = weights[0].read()
            declared = ValueType("tensor", old.dtype, old.shape)
        else:
            known = ", ".join(repr(info.name) for info in graph.input[:8]) or "none"
            raise invalid_argument(
                f"the model has no input or initializer {name!r}; its inputs are {known}"
            )
        _check_shape(name, tensor.shape, declared)
        positions, values = linear_entries(tensor)
        new = encode_sparse(positions, cast_values(values, declared.dtype, name), tensor.shape)
        if inputs:
            graph.input.remove(inputs[0])
        allow_sparse_initializers(proto)
        if weights:
            weights[0].replace(new)
        else:
            new.values.name = name
            graph.sparse_initializer.add().CopyFrom(new)
    return proto


def cast_values(values: Array, dtype: DType | None, name: str) -> Array:
    """`values` as `dtype`. Rounding to a narrower float is allowed, but no other loss."""
    if dtype is None or values.dtype == dtype:
        return values
    if dtype.hasobject or (values.dtype.kind in "Oc" and dtype.kind != values.dtype.kind):
        raise invalid_argument(f"{name!r} holds {dtype}, which {values.dtype} cannot become")
    with np.errstate(all="ignore"):
        converted = values.astype(dtype)
    rounds = "float" in dtype.name or dtype.kind == "c"
    lost = np.isfinite(converted) != np.isfinite(values) if rounds else converted != values
    if lost.any():
        raise invalid_argument(f"{name!r} holds {dtype}, which {values[lost][0]} does not fit")
    return converted


def _check_shape(name: str, shape: Shape, declared: ValueType) -> None:
    if not declared.is_tensor:
        raise invalid_argument(f"{name!r} is a {declared.kind}, not a tensor")
    if declared.shape is None:
        return
    fixed = [(axis, size) for axis, size in enumerate(declared.shape) if isinstance(size, int)]
    if len(declared.shape) != len(shape) or any(shape[axis] != size for axis, size in fixed):
        hint = "; pass its transpose" if shape[::-1] == declared.shape else ""
        raise invalid_argument(f"{name!r} has shape {declared.shape}, but the matrix {shape}{hint}")
