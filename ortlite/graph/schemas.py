"""What ONNX's operator schemas demand of a node."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from onnx import AttributeProto, defs

from ortlite.framework.status import invalid_graph
from ortlite.graph.ir import Node

_Formal: TypeAlias = defs.OpSchema.FormalParameter
_Option = defs.OpSchema.FormalParameterOption

# Operators that onnx has dropped, by their attributes. Each maps one float tensor to another.
_EXPERIMENTAL: dict[str, dict[str, int]] = {
    "Affine": {"alpha": AttributeProto.FLOAT, "beta": AttributeProto.FLOAT},
    "Crop": {"border": AttributeProto.INTS, "scale": AttributeProto.INTS},
    "ImageScaler": {"bias": AttributeProto.FLOATS, "scale": AttributeProto.FLOAT},
    "ParametricSoftplus": {"alpha": AttributeProto.FLOAT, "beta": AttributeProto.FLOAT},
    "Scale": {"scale": AttributeProto.FLOAT},
    "ScaledTanh": {"alpha": AttributeProto.FLOAT, "beta": AttributeProto.FLOAT},
}


@dataclass(frozen=True, eq=False)  # It is a key for every node, and its identity is quick to hash.
class Parameter:
    """An input or output. Parameters with one `variable` have one type."""

    name: str
    variable: str | None
    types: frozenset[str]  # in ONNX's notation: "tensor(float)"
    required: bool


@dataclass(frozen=True)
class Parameters:
    """An operator's inputs, or its outputs. If there are more than listed, the last repeats."""

    listed: tuple[Parameter, ...]
    fewest: int
    most: int

    def at(self, position: int) -> Parameter:
        return self.listed[position if position < len(self.listed) else -1]


@dataclass(frozen=True)
class Schema:
    inputs: Parameters
    outputs: Parameters
    attributes: dict[str, int]  # the AttributeProto type of each
    required_attributes: tuple[str, ...]


@functools.cache
def newest_opsets() -> dict[str, int]:
    return {domain: newest for domain, (_, newest) in defs.C.schema_version_map().items()}


@functools.lru_cache(maxsize=4096)
def find_schema(domain: str, op_type: str, version: int) -> Schema | None:
    if domain not in newest_opsets():
        return None
    if op_type == "LayerNormalization":  # which runtimes took for years before it was defined
        version = max(version, 17)
    if not domain and op_type in _EXPERIMENTAL and (unary := find_schema("", "Tanh", version)):
        return replace(unary, attributes=_EXPERIMENTAL[op_type])
    try:
        schema = defs.get_schema(op_type, version, domain)
    except defs.SchemaError:
        return None
    # An element type that a later opset added means the same in an earlier one.
    newest = defs.get_schema(op_type, domain)
    attributes = schema.attributes.items()
    return Schema(
        Parameters(_parameters(schema.inputs, newest.inputs), schema.min_input, schema.max_input),
        Parameters(_parameters(schema.outputs, []), schema.min_output, schema.max_output),
        {name: each.type.value for name, each in attributes},  # type: ignore[attr-defined]
        tuple(name for name, each in attributes if each.required),
    )


def _parameters(formals: Sequence[_Formal], newest: Sequence[_Formal]) -> tuple[Parameter, ...]:
    added = {formal.name: formal.types for formal in newest}
    return tuple(
        Parameter(
            formal.name,
            formal.type_str if formal.is_homogeneous else None,
            frozenset(formal.types).union(added.get(formal.name, ())),
            formal.option == _Option.Single
            or (formal.option == _Option.Variadic and formal.is_homogeneous),
        )
        for formal in formals
    )


def check_node(node: Node, attribute_types: dict[str, int]) -> None:
    """Refuses a node that breaks its schema. One without a schema is left to its kernel."""
    if (schema := find_schema(node.domain, node.op_type, node.version)) is None:
        return
    _check_parameters(node, "input", node.inputs, schema.inputs)
    _check_parameters(node, "output", node.outputs, schema.outputs)
    for name, found in attribute_types.items():
        if (expected := schema.attributes.get(name)) is None:
            known = ", ".join(sorted(schema.attributes)) or "none"
            raise invalid_graph(
                f"{node}: {name!r} is not an attribute at opset {node.version}; it takes {known}"
            )
        if found != expected:
            name_of = AttributeProto.AttributeType.Name
            raise invalid_graph(
                f"{node}: attribute {name!r} is {name_of(found)}, but must be {name_of(expected)}"
            )
    for name in schema.required_attributes:
        if name not in attribute_types:
            raise invalid_graph(f"{node}: the required attribute {name!r} is missing")


def _check_parameters(node: Node, role: str, names: list[str], formals: Parameters) -> None:
    if not formals.fewest <= len(names) <= formals.most:
        few = len(names) < formals.fewest
        bound = f"at least {formals.fewest}" if few else f"at most {formals.most}"
        raise invalid_graph(
            f"{node} has {len(names)} {role}s, but takes {bound} at opset {node.version}"
        )
    for position, name in enumerate(names):
        if not name and (formal := formals.at(position)).required:
            raise invalid_graph(f"{node}: its required {role} {formal.name!r} is left out")
