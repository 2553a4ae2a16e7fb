"""Sequences, which are lists, and optionals, which are a value or None."""

from typing import Any

import numpy as np

from ortlite.framework.arrays import Array
from ortlite.graph.ir import ValueType
from ortlite.kernels.numpy.common import integers, normalize_axis, scalar
from ortlite.kernels.numpy.shapes import split_by_sizes
from ortlite.kernels.registry import kernel


def _position(position: Array | None, length: int, last: int) -> int:
    index = last if position is None else int(scalar(position, "position"))
    if not -length <= index <= last or last < 0:
        raise IndexError(f"position {index} is out of range for a sequence of {length}")
    return index + length if index < 0 else index


@kernel("SequenceEmpty")
def sequence_empty(*, dtype: int = 1) -> list[Array]:
    return []


@kernel("SequenceConstruct")
def sequence_construct(*items: Array) -> list[Array]:
    return list(items)


@kernel("SequenceLength")
def sequence_length(items: list[Array]) -> Array:
    return np.array(len(items), np.int64)


@kernel("SequenceAt")
def sequence_at(items: list[Array], position: Array) -> Array:
    return items[_position(position, len(items), len(items) - 1)]


@kernel("SequenceInsert")
def sequence_insert(items: list[Array], item: Array, position: Array | None = None) -> list[Array]:
    index = _position(position, len(items), len(items))
    return [*items[:index], item, *items[index:]]


@kernel("SequenceErase")
def sequence_erase(items: list[Array], position: Array | None = None) -> list[Array]:
    index = _position(position, len(items), len(items) - 1)
    return items[:index] + items[index + 1 :]


@kernel("ConcatFromSequence")
def concat_from_sequence(items: list[Array], *, axis: int, new_axis: int = 0) -> Array:
    return np.stack(items, axis) if new_axis else np.concatenate(items, axis)


@kernel("SplitToSequence")
def split_to_sequence(
    x: Array, split: Array | None = None, *, axis: int = 0, keepdims: int = 1
) -> list[Array]:
    if split is not None and split.ndim:
        return list(split_by_sizes(x, integers(split), axis))
    length, size = x.shape[normalize_axis(axis, x.ndim)], 1 if split is None else split.item()
    if size < 1:
        raise ValueError(f"split is {size}, but must be positive")
    parts = split_by_sizes(x, [min(size, length - at) for at in range(0, length, size)], axis)
    return [part.squeeze(axis) if split is None and not keepdims else part for part in parts]


@kernel("Optional")
def optional(value: Any = None, *, type: ValueType | None = None) -> Any:
    return value


@kernel("OptionalHasElement")
def optional_has_element(value: Any = None) -> Array:
    return np.array(value is not None)


@kernel("OptionalGetElement")
def optional_get_element(value: Any) -> Any:
    if value is None:
        raise ValueError("the optional is empty")
    return value
