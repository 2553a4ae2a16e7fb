"""Lets a present that comes back as the next past grow in place, while arrays stay values.

Kernels append to a store, which the caller never sees. The caller gets a snapshot of it. Only the
latest snapshot of a store can make it grow, only once, and only if it is whole and unedited. Any
other past is copied, like any input of a Concat.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ortlite.codegen.target import CACHE_LINE
from ortlite.framework.allocator import allocation_limit
from ortlite.framework.arrays import Array, Shape, address_of, owner_of
from ortlite.framework.rounding import round_up
from ortlite.lowering.cpu.region_binding import Growth
from ortlite.plan.views import FLOAT32, contiguous_strides
from ortlite.runtime.snapshots import Original, Snapshot, snapshots_work
from ortlite.runtime.steps.step import Values

LEAST_BYTES = 8 << 20  # A smaller cache is about as quick to copy.
_SPARE_LENGTH = 64  # and half the length so far
_MOST_STORES = 64  # Each holds a file descriptor.

_stores: weakref.WeakSet[Store] = weakref.WeakSet()


class _Place(NamedTuple):
    """Of one array in a store."""

    offset: int
    outer: Shape  # the lengths before the axis that grows
    capacity: int
    inner: Shape
    strides: Shape  # in bytes

    def shape(self, length: int) -> Shape:
        return (*self.outer, length, *self.inner)

    def view(self, memory: Array, length: int) -> Array:
        return np.ndarray(self.shape(length), FLOAT32, memory, self.offset, self.strides)


class Store:
    """The caches of one sequence of runs, with room to grow. One run at a time has it."""

    def __init__(self, growths: Sequence[Growth], values: Values) -> None:
        """Has the shapes of the pasts among `values`, but not yet their elements."""
        self._growths, self._is_filled, nbytes = growths, False, 0
        self._places: list[_Place] = []
        self._lengths: list[int] = []
        for name, _, stated_axis in growths:
            shape = values[name].shape
            axis = stated_axis % len(shape)
            capacity = shape[axis] + shape[axis] // 2 + _SPARE_LENGTH
            outer, inner = shape[:axis], shape[axis + 1 :]
            whole = (*outer, capacity, *inner)
            strides = tuple([FLOAT32.itemsize * step for step in contiguous_strides(whole)])
            self._places.append(_Place(nbytes, outer, capacity, inner, strides))
            self._lengths.append(shape[axis])
            nbytes += round_up(FLOAT32.itemsize * math.prod(whole), CACHE_LINE)
        if nbytes > allocation_limit() or len(_stores) >= _MOST_STORES:
            raise OSError("there is no room for another store")
        self._original = Original(nbytes)
        _stores.add(self)

    def pasts(self) -> Values:
        names = [growth.past for growth in self._growths]
        return dict(zip(names, self._views(self._original.memory), strict=True))

    def make_ready(self, values: Values, lengths: list[int]) -> bool:
        """Whether there is room for presents of these lengths. If so, they are this store's."""
        if any(n > place.capacity for n, place in zip(lengths, self._places, strict=True)):
            return False
        if not self._is_filled:
            for name, past in self.pasts().items():
                past[...] = values[name]
        self._is_filled, self._lengths = True, lengths
        return True

    def presents(self) -> tuple[Snapshot | None, list[Array]]:
        """Views of a new snapshot; or copies, if the system has none to give."""
        try:
            snapshot = self._original.snapshot()
        except OSError:
            return None, [view.copy() for view in self._views(self._original.memory)]
        views = self._views(np.asarray(snapshot))
        for view in views:
            snapshot.offer(view)
        return snapshot, views

    def holds(self, values: Values, snapshot: Snapshot) -> bool:
        """Whether the pasts are exactly the presents that `snapshot`, the latest, was made for."""
        for growth, place, length in zip(self._growths, self._places, self._lengths, strict=True):
            past, start = values[growth.past], snapshot.address + place.offset
            if address_of(past) != start or past.shape != place.shape(length):
                return False
            if past.strides != place.strides and not _step_alike(past, place.strides):
                return False
        return self._original.is_ours and snapshot.is_intact()

    def _views(self, memory: Array) -> list[Array]:
        return [place.view(memory, n) for place, n in zip(self._places, self._lengths, strict=True)]


class GrowingCaches:
    """Knows a region's presents by their first address, for as long as the caller holds them.

    Taking an entry out of a dict is atomic, so of threads that feed one past, one gets its store.
    """

    def __init__(self, growths: Sequence[Growth]) -> None:
        self.are_of_use = True
        self._growths = growths
        # The owner of a copied present, or a snapshot.
        self._expected: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._stores: weakref.WeakKeyDictionary[Snapshot, Store] = weakref.WeakKeyDictionary()

    def claim(self, values: Values) -> Store | None:
        """The store in which the pasts among `values` can grow, for the caller alone."""
        first = values[self._growths[0].past]
        if type(first) is not np.ndarray:
            return None
        if (source := self._expected.pop(address_of(first), None)) is None:
            return None
        store = self._stores.pop(source, None) if type(source) is Snapshot else None
        if not all(_can_grow(values[name], axis) for name, _, axis in self._growths):
            return None
        if type(source) is Snapshot:
            return store if store is not None and store.holds(values, source) else None
        try:
            return Store(self._growths, values)
        except OSError:
            return None

    def presents(self, store: Store) -> Values:
        snapshot, arrays = store.presents()
        if snapshot is not None:
            self._stores[snapshot] = store
            self._expected[address_of(arrays[0])] = snapshot
        return {growth.present: array for growth, array in zip(self._growths, arrays, strict=True)}

    def expect_back(self, values: Values) -> None:
        """The presents were copied. If they are large and come back, they will get a store."""
        presents = [values[growth.present] for growth in self._growths]
        is_large = sum([present.nbytes for present in presents]) >= LEAST_BYTES
        if is_large and self.are_of_use and snapshots_work():
            self._expected[address_of(presents[0])] = owner_of(presents[0])


def _can_grow(past: Any, axis: int) -> bool:
    is_floats = type(past) is np.ndarray and past.dtype == FLOAT32
    return is_floats and past.size > 0 and -past.ndim <= axis < past.ndim


def _step_alike(array: Array, strides: Shape) -> bool:
    """Other libraries may change the stride of an axis of length 1."""
    return all(
        n == 1 or a == b for n, a, b in zip(array.shape, array.strides, strides, strict=True)
    )
