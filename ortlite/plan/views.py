"""Strided arrays whose memory does not exist yet."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ortlite.framework.allocator import MAX_RANK, allocation_limit, check_allocation
from ortlite.framework.arrays import Array, Shape
from ortlite.plan.sizes import signature

FLOAT32 = np.dtype(np.float32)
EMPTY = "generated kernels take no empty operand"


class UnbindableError(Exception):
    """Generated kernels cannot take these operands; the NumPy kernels will, or say what is wrong.

    The message is the reason that explain() shows.
    """


class View(NamedTuple):
    """Starts `offset` bytes after the address in `slot`. Strides count elements."""

    slot: int
    offset: int
    shape: Shape
    strides: Shape
    dtype: np.dtype[Any] = FLOAT32  # as it is stored
    repeats: int = 1  # Axis 1 takes a stride only every so many positions. For attention alone.

    @classmethod
    def of(cls, array: Array, slot: int, offset: int = 0) -> View:
        """Memory that is laid out like `array`, whose strides must be whole elements."""
        strides = tuple([stride // array.itemsize for stride in array.strides])
        return cls(slot, offset, array.shape, strides, array.dtype)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def layout(self) -> Hashable:
        """A key for all but the slot."""
        return signature((self.offset, self.repeats, *self.shape, *self.strides)), self.dtype

    def is_contiguous(self) -> bool:
        expected = contiguous_strides(self.shape)
        return all(
            n == 1 or a == b for n, a, b in zip(self.shape, self.strides, expected, strict=True)
        )

    def transpose(self, axes: Sequence[int]) -> View:
        """The listed axes, in that order; an axis that is left out is fixed at 0."""
        shape, strides = self.shape, self.strides
        picked = tuple([shape[axis] for axis in axes]), tuple([strides[axis] for axis in axes])
        return View(self.slot, self.offset, *picked, self.dtype)

    def matrix_transpose(self) -> View:
        return self.transpose([*range(self.ndim - 2), -1, -2])

    def narrow(self, axis: int, start: int, length: int) -> View:
        shape = list(self.shape)
        shape[axis] = length
        offset = self.offset + self.dtype.itemsize * start * self.strides[axis]
        return View(self.slot, offset, tuple(shape), self.strides, self.dtype)

    def broadcast_to(self, shape: Shape) -> View:
        """The caller has checked that the shapes fit."""
        if shape == self.shape:
            return self
        added = len(shape) - len(self.shape)
        kept = zip(self.shape, shape[added:], self.strides, strict=True)
        strides = (0,) * added + tuple([step if old == new else 0 for old, new, step in kept])
        return View(self.slot, self.offset, shape, strides, self.dtype)

    def unbroadcast(self) -> View:
        """Each element once: an axis that only repeats gets length 1."""
        shape = tuple([n if step else 1 for n, step in zip(self.shape, self.strides, strict=True)])
        return View(self.slot, self.offset, shape, self.strides, self.dtype)

    def reshape(self, shape: Shape) -> View | None:
        """The same elements in a shape of the same size, or None if that takes a copy."""
        runs = _runs(self.shape, self.strides)
        strides = []
        left, step = 1, 1
        for length in reversed(shape):
            if left == 1 and length > 1:
                left, step = runs.pop()
            if left % length:
                return None
            strides.append(step)
            left, step = left // length, step * length
        return View(self.slot, self.offset, shape, tuple(strides[::-1]), self.dtype)

    def memory_order(self) -> list[int]:
        """The axes from the outermost in memory to the innermost. Repeating ones come first."""
        steps = [
            abs(step) if step and length > 1 else math.inf
            for length, step in zip(self.shape, self.strides, strict=True)
        ]
        return sorted(range(len(steps)), key=steps.__getitem__, reverse=True)


def _runs(shape: Shape, strides: Shape) -> list[tuple[int, int]]:
    """The length and stride of each stretch of axes that can be walked as one."""
    runs: list[tuple[int, int]] = []
    for length, step in zip(shape, strides, strict=True):
        if length == 1:
            continue
        if runs and runs[-1][1] == length * step:
            length *= runs.pop()[0]
        runs.append((length, step))
    return runs


def reshaped_together(old: Shape, new: Shape) -> list[list[int]]:
    """The axes of `old`, in the shortest stretches that no axis of `new` reaches out of.

    Axes of length 1 are left out.
    """
    edges = list(itertools.accumulate(new, operator.mul))
    blocks: list[list[int]] = []
    size = 1
    for axis, length in enumerate(old):
        if length > 1:
            if size == 1 or size in edges:
                blocks.append([])
            blocks[-1].append(axis)
            size *= length
    return blocks


def contiguous_strides(shape: Shape) -> Shape:
    strides = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * shape[axis]
    return tuple(strides)


def check_room(shape: Shape, what: str) -> None:
    """`check_allocation` for float32, in a way that leaves the sizes free below the limit."""
    if len(shape) > MAX_RANK or math.prod(shape) * FLOAT32.itemsize > allocation_limit():
        check_allocation(shape, FLOAT32, what)


def broadcast_shapes(*shapes: Shape) -> Shape:
    result = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, length in enumerate(shape, len(result) - len(shape)):
            if result[axis] == 1:
                result[axis] = length
            elif length != 1 and length != result[axis]:
                raise UnbindableError("the operands' shapes do not broadcast")
    return tuple(result)


def merge_axes(views: Sequence[View], axes: Sequence[int], apart: int = -1) -> list[list[int]]:
    """Group `axes` into stretches that every view can walk as one. Axis `apart` stays alone.

    Other axes of length 1 are left out.
    """
    shape = views[0].shape
    groups: list[list[int]] = []
    for axis in axes:
        if shape[axis] == 1 and axis != apart:
            continue
        outer = groups[-1][-1] if groups else apart
        if apart not in (axis, outer) and all(
            view.strides[outer] == view.strides[axis] * shape[axis] for view in views
        ):
            groups[-1].append(axis)
        else:
            groups.append([axis])
    return groups


def regroup(view: View, groups: Sequence[Sequence[int]]) -> View:
    """One axis for each group from `merge_axes`. An empty group is a new axis of length 1."""
    shape = tuple([math.prod([view.shape[axis] for axis in group]) for group in groups])
    strides = tuple([view.strides[group[-1]] if group else 1 for group in groups])
    return View(view.slot, view.offset, shape, strides, view.dtype)


def as_matrices(views: Sequence[View], groups: list[list[int]]) -> list[View]:
    """Each view regrouped, with at least the two axes that a tile has."""
    groups = [[]] * (2 - len(groups)) + groups
    return [regroup(view, groups) for view in views]
