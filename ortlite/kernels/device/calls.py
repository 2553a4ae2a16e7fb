"""Kernel calls as data, and their launches once their buffers have memory."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ortlite.allocators import get_allocator
from ortlite.devices.discovery import get_driver
from ortlite.devices.driver import Argument, Launch, Pointer
from ortlite.framework.arrays import Array
from ortlite.framework.device import Device
from ortlite.framework.element_types import DType
from ortlite.framework.tensor import Tensor
from ortlite.plan.views import View


class Address(NamedTuple):
    slot: int
    offset: int


class Call(NamedTuple):
    """A vector of int32 among the arguments is a C structure, and None is a null pointer."""

    kernel: Any
    groups: int
    arguments: list[Address | int | np.generic | Array | None]


class Calls(NamedTuple):
    """`starts` has the memory of each slot that is neither `held` nor empty."""

    device: Device
    listed: list[Call]
    held: dict[int, Tensor]

    def pointer(self, place: Address | View, starts: Mapping[int, Pointer]) -> Pointer:
        held = self.held.get(place.slot)
        start = starts.get(place.slot, Pointer(None)) if held is None else Pointer.to(held.buffer)
        return start if start.block is None else Pointer(start.block, start.offset + place.offset)

    def launches(self, starts: Mapping[int, Pointer]) -> list[Launch]:
        def resolved(value: Address | int | np.generic | Array | None) -> Argument:
            if isinstance(value, Address):
                return self.pointer(value, starts)
            if isinstance(value, np.ndarray):
                return value.view(_structure(len(value)))
            if isinstance(value, int):
                return np.int32(value)
            return Pointer(None) if value is None else value

        return [Launch(*call[:2], list(map(resolved, call.arguments))) for call in self.listed]

    def copy_out(self, view: View, starts: Mapping[int, Pointer]) -> Tensor:
        """A new tensor with the elements of a contiguous view."""
        tensor = Tensor.empty(view.shape, view.dtype, get_allocator(self.device))
        if view.size:
            source = self.pointer(view, starts)
            get_driver(self.device).copy(Pointer.to(tensor.buffer), source, view.nbytes)
        return tensor


@functools.cache
def _structure(count: int) -> DType:
    return np.dtype([("at", np.int32, (count,))])
