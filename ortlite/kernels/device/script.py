"""Writes kernel calls on views whose memory is chosen afterwards. Sizes may be variables."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from ortlite.allocators import get_allocator
from ortlite.devices.discovery import get_driver
from ortlite.devices.driver import GROUP_SIZE, WARP, Pointer
from ortlite.framework.arrays import Array, Shape
from ortlite.framework.device import Device
from ortlite.framework.element_types import DType
from ortlite.framework.rounding import divide_up
from ortlite.framework.status import not_implemented
from ortlite.framework.tensor import Tensor
from ortlite.kernels.device.calls import Address, Call, Calls
from ortlite.kernels.device.programs import Source, kernel
from ortlite.plan.buffers import Buffer, place_buffers
from ortlite.plan.pending import array_of
from ortlite.plan.sizes import Size
from ortlite.plan.views import FLOAT32, View, contiguous_strides

WARPS = GROUP_SIZE // WARP
MAX_RANK = 8
MAX_ELEMENTS = 2**31 - 2**16  # kernels count in ints, and their last group overshoots

# None is a buffer that the kernel will not read.
Operand: TypeAlias = View | Tensor | int | np.generic | Array | None


class Script:
    """Each slot is a buffer that the script works in, or a tensor that it keeps alive."""

    def __init__(self, device: Device) -> None:
        self.device, self.driver = device, get_driver(device)
        self.calls = Calls(device, [], {})
        self._buffers: dict[int, Buffer] = {}

    def __len__(self) -> int:
        return len(self.calls.listed)

    def allocate(
        self, shape: Shape, dtype: DType = FLOAT32, order: Sequence[int] | None = None
    ) -> View:
        """`order` lists the axes from the outermost in memory."""
        check_size(math.prod(filter(None, shape)))
        slot = len(self._buffers) + len(self.calls.held)
        self._buffers[slot] = Buffer(math.prod(shape) * dtype.itemsize)
        if order is None:
            return View(slot, 0, shape, contiguous_strides(shape), dtype)
        steps = dict(zip(order, contiguous_strides(tuple(shape[n] for n in order)), strict=True))
        return View(slot, 0, shape, tuple(steps[axis] for axis in range(len(shape))), dtype)

    def hold(self, tensor: Tensor) -> View:
        check_size(tensor.size)
        shape = tensor.shape
        return View(self.slot_for(tensor), 0, shape, contiguous_strides(shape), tensor.dtype)

    def slot_for(self, tensor: Tensor) -> int:
        """The tensor may be pending."""
        slot = len(self._buffers) + len(self.calls.held)
        self.calls.held[slot] = tensor
        return slot

    def launch(self, source: Source, name: str, groups: int, *arguments: Operand) -> None:
        if groups:
            self.call(kernel(self.driver, source, name), groups, *arguments)

    def call(self, routine: Any, groups: int, *arguments: Operand) -> None:
        """`routine` is anything that the driver can launch."""
        self.calls.listed.append(Call(routine, groups, list(map(self._argument, arguments))))

    def _argument(self, value: Operand) -> Any:
        if isinstance(value, Tensor):
            value = self.hold(value)
        if isinstance(value, View):
            return Address(value.slot, value.offset)
        if isinstance(value, int | Size):
            _check_integer(value)
        return value

    def place(self, inputs: Sequence[View], outputs: Sequence[View]) -> tuple[dict[int, int], int]:
        """Each buffer's offset in one workspace, and its size. Inputs are filled before the first
        call, and outputs read after the last."""
        listed = self.calls.listed
        stages = [[a.slot for a in call.arguments if isinstance(a, Address)] for call in listed]
        stages = [[view.slot for view in inputs], *stages, [view.slot for view in outputs]]
        buffers = {slot: buffer for slot, buffer in self._buffers.items() if buffer.nbytes}
        return place_buffers(buffers, stages, get_allocator(self.device).alignment)

    def run(self, *results: View) -> list[Tensor]:
        """Queue the calls now, with each buffer on its own. The results must be contiguous."""
        arena = get_allocator(self.device)
        memory = {slot: arena.allocate(buffer.nbytes) for slot, buffer in self._buffers.items()}
        starts = {slot: Pointer.to(buffer) for slot, buffer in memory.items()}
        for launch in self.calls.launches(starts):
            self.driver.launch(*launch)
        tensors, unclaimed = [], dict(memory)
        for view in results:
            own = unclaimed.pop(view.slot, None)
            if own is not None and own.nbytes == view.nbytes:
                tensors.append(Tensor.from_buffer(own, view.dtype, view.shape))
            else:
                tensors.append(self.calls.copy_out(view, starts))
        return tensors


def check_size(count: int) -> None:
    if count > MAX_ELEMENTS:
        raise not_implemented(
            f"device kernels count up to {MAX_ELEMENTS:,} elements, and this has {count:,}; "
            "use a smaller batch, or the CPU"
        )


def axes(values: Sequence[int], unused: int = 0) -> list[int]:
    """The integers of the kernels' `Axes`, from sizes or strides in NumPy's order."""
    if len(values) > MAX_RANK:
        raise not_implemented(f"device kernels take {MAX_RANK} axes, not {len(values)}")
    return [*reversed(values), *[unused] * (MAX_RANK - len(values))]


def struct(*fields: Sequence[int]) -> Array:
    """A C structure of ints, to pass by value."""
    integers = [value for field in fields for value in field]
    for value in integers:
        _check_integer(value)
    array: Array = array_of(integers, np.int32)
    return array


def _check_integer(value: int) -> None:
    check_size(value)
    check_size(-value)


def groups_for(items: int) -> int:
    return divide_up(items, GROUP_SIZE)


def lanes_for(items: int) -> int:
    """The least power of two that gives each a thread, up to a warp."""
    lanes = 1
    while lanes < WARP and lanes < items:
        lanes *= 2
    return lanes
