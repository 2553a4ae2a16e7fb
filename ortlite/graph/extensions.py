"""What inference knows of the operators that onnx has no schema for."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress

from ortlite.graph.facts import Facts, Operands, Sizes, Symbol, Unknown, require, resolve_axis
from ortlite.graph.ir import ValueType

INTERNAL = "ortlite.internal"  # the domain of nodes that only passes make
_MICROSOFT = "com.microsoft"


def extension_facts(x: Operands) -> list[Facts]:
    """Of the first outputs. There are none for an operator without a rule."""
    with suppress(Unknown):
        if rule := _RULES.get((x.node.domain, x.node.op_type)):
            return rule(x)
    return []


def _typed_like(x: Operands, position: int, shape: Callable[[Operands], Sizes] | None) -> Facts:
    require((model := x.facts(position).type).is_tensor)
    with suppress(Unknown):
        if shape is not None:
            return Facts(ValueType("tensor", model.dtype), shape(x))
    return Facts(ValueType("tensor", model.dtype))


def _integer(x: Operands, name: str, default: int | None = None) -> int:
    if not isinstance(value := x.attribute(name, default), int):
        raise Unknown
    return value


def _product(x: Operands) -> Sizes:
    require(x.shape() and _integer(x, "N") > 0)
    return *x.shape()[:-1], _integer(x, "N")


def _rows(x: Operands) -> Sizes:
    table, dtype = list(x.shape()), x.facts(0).type.dtype
    axis, bits = resolve_axis(_integer(x, "gather_axis", 0), len(table)), _integer(x, "bits", 4)
    require(dtype is not None and bits in (2, 4, 8))
    if dtype == "uint8":
        table[-1] = table[-1] * (8 // bits) if isinstance(table[-1], int) else Symbol()
    return *table[:axis], *x.shape(1), *table[axis + 1 :]


def _appended(x: Operands) -> Sizes:
    require(len(new := x.shape(1)) == 4)
    return *new[:2], Symbol(), new[3]


def _attended(x: Operands) -> Sizes:
    require(len(query := x.shape()) == 3)
    return query if x.has(1) else (*query[:2], Symbol())


def _skip_normalization(x: Operands) -> list[Facts]:
    same, statistic = _typed_like(x, 0, Operands.shape), Facts(ValueType())
    return [same, statistic, statistic, same]


_RULES: dict[tuple[str, str], Callable[[Operands], list[Facts]]] = {
    ("", "SimplifiedLayerNormalization"): lambda x: [_typed_like(x, 1, Operands.shape)],
    (INTERNAL, "AppendToCache"): lambda x: [_typed_like(x, 1, _appended)],
    (INTERNAL, "DynamicScale"): lambda x: [_typed_like(x, 0, lambda _: (2,))],
    (_MICROSOFT, "GatherBlockQuantized"): lambda x: [_typed_like(x, 2, _rows)],
    (_MICROSOFT, "GroupQueryAttention"): lambda x: [
        _typed_like(x, 0, shape) for shape in (_attended, None, None)
    ],
    (_MICROSOFT, "MatMulNBits"): lambda x: [_typed_like(x, 0, _product)],
    (_MICROSOFT, "RotaryEmbedding"): lambda x: [_typed_like(x, 0, Operands.shape)],
    (_MICROSOFT, "SkipSimplifiedLayerNormalization"): _skip_normalization,
}
