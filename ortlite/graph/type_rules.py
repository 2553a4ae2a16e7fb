"""The type of each output, without its shape, and the check of each input's type."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from onnx import TensorProto

from ortlite.framework.element_types import STRING, code_of, dtype_of
from ortlite.framework.status import invalid_graph
from ortlite.graph.fields import read_dtype
from ortlite.graph.ir import Node, ValueType
from ortlite.graph.schemas import Parameter, Schema

UNKNOWN = ValueType()
_FLOAT32, _INT64 = (ValueType("tensor", np.dtype(name)) for name in ("float32", "int64"))
_NOTATION = {"sequence": "seq(", "map": "map(", "optional": "optional("}


def describe(value_type: ValueType) -> str:
    if value_type.is_tensor:
        return "string" if value_type.dtype == STRING else str(value_type.dtype)
    article = "an" if value_type.kind == "optional" else "a"
    return f"{article} {value_type.kind} of {describe(value_type.element or UNKNOWN)}"


def conflict(a: ValueType, b: ValueType) -> bool:
    """Whether no value can have both types, shapes aside."""
    if a.is_tensor and b.is_tensor:
        return a.dtype is not None and b.dtype is not None and a.dtype != b.dtype
    if UNKNOWN in (a, b) or "optional" in (a.kind, b.kind):
        return False
    return a.kind != b.kind or conflict(a.element or UNKNOWN, b.element or UNKNOWN)


def bind_inputs(node: Node, schema: Schema, inputs: list[ValueType]) -> dict[str | None, ValueType]:
    """The type that each of the schema's variables stands for in this node."""
    bound: dict[str | None, ValueType] = {}
    for position, actual in enumerate(inputs):
        if actual.dtype is None and actual.is_tensor:
            continue
        formal = schema.inputs.at(position)
        if not _accepts(formal.types, actual.kind, actual.dtype):
            raise invalid_graph(
                f"{node}: input {node.inputs[position]!r} is {describe(actual)}, "
                f"but must be one of {_choices(formal.types)}"
            )
        earlier = actual if formal.variable is None else bound.setdefault(formal.variable, actual)
        if earlier is not actual and conflict(earlier, actual):
            raise invalid_graph(
                f"{node}: input {node.inputs[position]!r} is {describe(actual)}, but must have "
                f"the type of an earlier input, which is {describe(earlier)}"
            )
    return bound


def _choices(types: frozenset[str]) -> str:
    elements = [name[7:-1] for name in types if name.startswith("tensor(")]
    return ", ".join(sorted(elements or types))


@functools.lru_cache(maxsize=4096)
def _accepts(types: frozenset[str], kind: str, dtype: np.dtype[Any] | None) -> bool:
    if kind in _NOTATION or dtype is None:
        return any(allowed.startswith(_NOTATION[kind]) for allowed in types)
    return f"tensor({TensorProto.DataType.Name(code_of(dtype)).lower()})" in types


def output_types(node: Node, schema: Schema, inputs: list[ValueType]) -> list[ValueType]:
    bound = bind_inputs(node, schema, inputs)
    formals = map(schema.outputs.at, range(len(node.outputs)))
    types = [bound.get(formal.variable) or _only_type(formal) for formal in formals]
    if (first := _first_output(node, inputs)) is not None:
        types[:1] = [first]
    return types


@functools.lru_cache(maxsize=4096)
def _only_type(formal: Parameter) -> ValueType:
    [name, *others] = formal.types
    if others or not name.startswith("tensor("):
        return UNKNOWN
    return ValueType("tensor", dtype_of(TensorProto.DataType.Value(name[7:-1].upper())))


def _first_output(node: Node, inputs: list[ValueType]) -> ValueType | None:
    """The first output's type, for operators whose schema does not tie it to an input's."""

    def chosen(attribute: str, default: ValueType) -> ValueType:
        if not isinstance(code := node.attributes.get(attribute), int):
            return default
        if code == 0 and attribute != "to":
            return default
        return ValueType("tensor", read_dtype(code, f"{node}, attribute {attribute!r}"))

    match node.op_type:
        case "Cast" | "BitCast":
            return chosen("to", UNKNOWN)
        case "ConstantOfShape":
            fill = node.attributes.get("value")
            return _FLOAT32 if fill is None else ValueType("tensor", fill.dtype)
        case "RandomNormal" | "RandomUniform":
            return chosen("dtype", _FLOAT32)
        case "RandomNormalLike" | "RandomUniformLike" | "EyeLike" | "Bernoulli":
            return chosen("dtype", inputs[0])
        case "Multinomial":
            return chosen("dtype", ValueType("tensor", np.dtype(np.int32)))
        case "BlackmanWindow" | "HammingWindow" | "HannWindow" | "MelWeightMatrix":
            return chosen("output_datatype", _FLOAT32)
        case "QuantizeLinear" if not any(node.inputs[2:]):
            return chosen("output_dtype", ValueType("tensor", np.dtype(np.uint8)))
        case "DequantizeLinear":
            return chosen("output_dtype", inputs[1])
        case "SequenceEmpty":
            return ValueType("sequence", element=chosen("dtype", _FLOAT32))
        case "SequenceConstruct" | "SplitToSequence":
            return ValueType("sequence", element=inputs[0])
        case "Optional":
            return ValueType("optional", element=inputs[0] if any(node.inputs) else UNKNOWN)
        case "OptionalGetElement" if inputs[0].kind != "optional":
            return inputs[0]
        case "SequenceAt" | "ConcatFromSequence" | "OptionalGetElement":
            return without_shapes(inputs[0].element or UNKNOWN)
        case "LinearClassifier" if not node.attributes.get("classlabels_strings"):
            return _INT64
    return None


def extension_type(node: Node, inputs: list[ValueType]) -> ValueType:
    """The first output's type, for an operator that onnx has no schema for.

    The products among them give their operands' type. What a file declares of the rest is not
    trusted, so their results stay unknown.
    """
    is_product = node.op_type.startswith(("sparse_dense", "sparse_conv2d", "SparseToDenseMatMul"))
    is_product |= node.op_type in ("Attention", "MultiHeadAttention")
    if is_product and inputs and inputs[0].is_tensor:
        return ValueType("tensor", inputs[0].dtype)
    return UNKNOWN


def without_shapes(value_type: ValueType) -> ValueType:
    if value_type.is_tensor:
        return ValueType("tensor", value_type.dtype)
    element = value_type.element and without_shapes(value_type.element)
    return ValueType(value_type.kind, value_type.dtype, element=element)
