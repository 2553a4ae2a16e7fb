"""What inference knows of a value, and how a rule asks for it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ortlite.graph.ir import Constant, Node, ValueType
from ortlite.graph.limits import MAX_RANK


@dataclass(frozen=True)
class Symbol:
    """A size that only a run will tell. Equal symbols are equal sizes in every run.

    Two dimensions with one name in the file are two symbols, since feeds need not honour names.
    A symbol with several `roots` is the size that those broadcast to.
    """

    label: str | None = field(default=None, compare=False)
    roots: frozenset[object] = field(default_factory=lambda: frozenset([object()]))


Size: TypeAlias = int | Symbol
Sizes: TypeAlias = tuple[Size, ...]
Items: TypeAlias = tuple[Size | None, ...]

# The element types in which models compute shapes.
ITEM_TYPES = (np.dtype(np.int64), np.dtype(np.int32), np.dtype(np.bool_))


class Facts(NamedTuple):
    """`items` are the elements of a short integer vector or scalar, None where one is unknown."""

    type: ValueType  # without a shape
    shape: Sizes | None = None
    items: Items | None = None

    @staticmethod
    def of_type(value_type: ValueType) -> Facts:
        if not value_type.is_tensor:
            return Facts(value_type)
        dims = value_type.shape
        shape = (
            None if dims is None else tuple(d if isinstance(d, int) else Symbol(d) for d in dims)
        )
        return Facts(ValueType("tensor", value_type.dtype), shape)

    @staticmethod
    def of_constant(value: Constant) -> Facts:
        items = None
        is_short = value.ndim <= 1 and sum(value.shape) <= 2 * MAX_RANK
        if is_short and isinstance(value, np.ndarray) and value.dtype in ITEM_TYPES:
            items = tuple(map(int, value.reshape(-1).tolist()))
        return Facts(ValueType("tensor", value.dtype), value.shape, items)

    def to_type(self) -> ValueType:
        if self.shape is None:
            return self.type
        shape = tuple([size if isinstance(size, int) else size.label for size in self.shape])
        return ValueType("tensor", self.type.dtype, shape)


class Unknown(Exception):
    """A rule lacks a fact, or the node is wrong in a way that its kernel will report."""


def require(condition: object) -> None:
    if not condition:
        raise Unknown


def unknown_sizes(rank: int) -> Sizes:
    require(0 <= rank <= MAX_RANK)
    return tuple(Symbol() for _ in range(rank))


def resolve_axis(axis: int, rank: int) -> int:
    require(-rank <= axis < rank)
    return axis % rank


def resolve_axes(axes: Iterable[int], rank: int) -> list[int]:
    resolved = [resolve_axis(axis, rank) for axis in axes]
    require(len(set(resolved)) == len(resolved))
    return resolved


class Operands(NamedTuple):
    """A node and the facts of its inputs. Each question raises Unknown if it has no answer."""

    node: Node
    inputs: Sequence[Facts | None]

    def has(self, position: int) -> bool:
        return position < len(self.inputs) and self.inputs[position] is not None

    def facts(self, position: int) -> Facts:
        if position >= len(self.inputs) or (facts := self.inputs[position]) is None:
            raise Unknown
        return facts

    def shape(self, position: int = 0) -> Sizes:
        if (shape := self.facts(position).shape) is None:
            raise Unknown
        return shape

    def items(self, position: int = 0) -> Items:
        """The elements of a vector or scalar whose length, at least, is known."""
        if (items := self.facts(position).items) is not None:
            return items
        shape = self.shape(position)
        length = shape[0] if shape else 1
        if len(shape) > 1 or not isinstance(length, int) or length > 2 * MAX_RANK:
            raise Unknown
        return (None,) * length

    def integers(self, position: int, attribute: str = "") -> list[int] | None:
        """An argument that older opsets pass as an attribute. None if it is left out."""
        if attribute in self.node.attributes:
            return list(self.node.attributes[attribute])
        if not self.has(position):
            return None
        items = self.items(position)
        integers = [item for item in items if isinstance(item, int)]
        require(len(integers) == len(items))
        return integers

    def attribute(self, name: str, default: Any = None) -> Any:
        return self.node.attributes.get(name, default)
