"""Binding: turning operations on views into a script and a memory plan."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from ortlite.codegen.script import ABSOLUTE, FIRST_FREE_SLOT, SCRATCH, Home, Script, Stage
from ortlite.codegen.target import CACHE_LINE, current_target
from ortlite.framework.arrays import Array, Shape, address_of
from ortlite.framework.rounding import divide_up
from ortlite.kernels.cpu.layout.copying import copy_stage
from ortlite.kernels.cpu.tiling import HALF_PANEL, LINE, PANEL, Tile, Tiling
from ortlite.plan.buffers import Buffer, place_buffers
from ortlite.plan.pending import Pending, address, array_of, derive, measure, now
from ortlite.plan.sizes import signature
from ortlite.plan.views import (
    EMPTY,
    FLOAT32,
    UnbindableError,
    View,
    contiguous_strides,
    reshaped_together,
)


class Binding(NamedTuple):
    """What is run for one set of sizes. It is never changed, so runs can share it."""

    script: Script
    offsets: Array  # of each slot in the workspace
    workspace_bytes: int
    input_slots: list[int]
    outputs: list[View]  # contiguous, each with a slot of its own
    constants: list[object]  # whose addresses the script holds
    tables: list[Array]  # likewise, but made for this binding


class Binder:
    """Collects the buffers and stages that operations ask for."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self.stages: list[Stage] = []
        self.buffers: dict[int, Buffer] = {}  # by slot
        self.copies: dict[Hashable, View] = {}
        self.copied_slots: list[int] = []  # the source and the copy, for each call of `rearranged`
        self.slot_count = FIRST_FREE_SLOT
        self._input_slots: list[int] = []
        self._constants: list[object] = []
        self._tables: dict[int, Array] = {}  # by identity
        self._address_slots: dict[Hashable, int] = {}
        self._homes: dict[int, Home] = {}  # of those slots
        self._moves: dict[int, Home] = {}  # buffers that became part of another

    def input(self, array: Array, dtype: npt.DTypeLike = np.float32) -> View:
        """An array whose address each run supplies, with this one's shape and strides."""
        return self.given(checked_view(layout_of(array), array.dtype, dtype))

    def given(self, model: View) -> View:
        """The same for memory that is laid out like `model`."""
        self._input_slots.append(slot := self.new_slot())
        return model._replace(slot=slot, offset=0)

    def constant(self, array: Array | Pending, dtype: npt.DTypeLike = np.float32) -> View:
        """An array that is the same in every run at these sizes."""
        if type(now(array)) is not np.ndarray:
            raise UnbindableError("generated kernels take no sparse operand")
        if isinstance(array, Pending):
            array = derive(_aligned, array)
            start = self.table(array)
        else:
            self._constants.append(array := _aligned(array))
            start = address_of(array)
        view = checked_view(measure(array, layout_of), array.dtype, dtype)
        return view._replace(slot=self.slot_at(start))

    def slot_at(self, start: int) -> int:
        """A slot for memory that outlives the binding, so that a repeat can replace it."""
        if (slot := self._address_slots.get(key := signature([start]))) is None:
            slot = self._address_slots[key] = self.new_slot()
            self._homes[slot] = Home(ABSOLUTE, start)
        return slot

    def table(self, array: Any) -> int:
        """The address of an array, maybe pending, that was made for this binding."""
        self._tables[id(array)] = array
        return address(array)

    def hold(self, inner: Binding) -> None:
        """Keep alive a binding that this one's stages run."""
        self._constants += (inner.script.kernels, inner.constants)
        for array in (inner.script.words, inner.offsets, *inner.tables):
            self._tables[id(array)] = array

    def allocate(
        self,
        shape: Shape,
        order: Sequence[int] | None = None,
        lane_axes: int = 0,
        dtype: np.dtype[Any] = FLOAT32,
    ) -> View:
        """A buffer with its axes in `order`, outermost first, that lives while stages use it.

        The last `lane_axes` of them together form a row, which is padded. A cache line follows a
        buffer of bytes, since few processors can mask a load of them.
        """
        slot, strides, size, padded_lanes = self.new_slot(), [0] * len(shape), 1, 0
        for depth, axis in enumerate(reversed(range(len(shape)) if order is None else order)):
            if depth == lane_axes and size > 1:
                padded_lanes, size = size, pitch(size, dtype)
            strides[axis] = size
            size *= shape[axis]
        spare = CACHE_LINE if dtype.itemsize == 1 else 0
        self.buffers[slot] = Buffer(dtype.itemsize * size + spare, padded_lanes)
        return View(slot, 0, shape, tuple(strides), dtype)

    def allocate_like(
        self, model: View, shape: Shape | None = None, dtype: np.dtype[Any] = FLOAT32
    ) -> View:
        """A buffer with the order and padding of `model`, and by default its shape."""
        order = model.memory_order()
        lane_axes, lanes = 0, 1
        for axis in reversed(order):
            if model.strides[axis] != lanes:
                padded = model.strides[axis] == pitch(lanes, model.dtype) and model.shape[axis] > 1
                return self.allocate(shape or model.shape, order, lane_axes if padded else 0, dtype)
            lane_axes, lanes = lane_axes + 1, lanes * model.shape[axis]
        return self.allocate(shape or model.shape, order, dtype=dtype)

    def is_padded(self, tile: Tile, tiling: Tiling) -> bool:
        """Whether a task may write whole vectors to `tile`, past its last lane."""
        if tile.address.slot == SCRATCH:
            return tile.row_stride in (PANEL, HALF_PANEL)
        whole_rows = self.buffers[tile.address.slot].padded_lanes == tiling.lane_count
        on_vectors = tiling.width % current_target().lanes == 0 or tiling.width >= tiling.lane_count
        return whole_rows and on_vectors and tile.lane_stride == 1

    def may_overwrite(self, sources: Sequence[View], result: View) -> None:
        """Say that each task reads only its own part of `sources`, before it writes `result`.

        The result then takes the place of one that is no longer needed, whose lines are cached.
        """
        alike = tuple([view.slot for view in sources if view[1:] == result[1:]])
        nbytes, padded_lanes, replaces = self.buffers[result.slot]
        self.buffers[result.slot] = Buffer(nbytes, padded_lanes, replaces + alike)

    def copy(self, source: View, result: View) -> None:
        self.stages.append(copy_stage(source, result))

    def move(self, source: View, result: View) -> None:
        """Copy; or, if `source` is a whole buffer that fits, have it written there to begin with.

        Nothing else may lie between the first and the last element of `result`.
        """
        axes = zip(source.shape, source.strides, result.strides, strict=True)
        steps = [(n, a, b) for n, a, b in axes if n > 1]
        extent = source.dtype.itemsize * max([n * step for n, _, step in steps], default=1)
        whole = source.offset == 0 and self._is_whole(source, extent)
        if whole and all(a == b for _, a, b in steps):
            self._moves[source.slot] = Home(result.slot, result.offset)
            del self.buffers[source.slot]
        else:
            self.copy(source, result)

    def rearranged(
        self, view: View, order: Sequence[int], lane_axes: int = 0, dtype: np.dtype[Any] = FLOAT32
    ) -> View:
        """A copy of `view`, laid out as by `allocate`. Each such copy is made once."""
        key = (view.slot, view.layout(), tuple(order), lane_axes, dtype)
        if (result := self.copies.get(key)) is None:
            result = self.copies[key] = self.allocate(view.shape, order, lane_axes, dtype)
            self.copy(view, result)
        self.copied_slots += (view.slot, result.slot)
        return result

    def reshape(self, view: View, shape: Shape) -> View:
        """`view` in another shape. If that takes a copy, the axes keep their order if they can."""
        if (result := view.reshape(shape)) is not None:
            return result
        blocks = reshaped_together(view.shape, shape)
        places = view.memory_order()
        ordered = sorted(blocks, key=lambda block: places.index(block[-1]))
        order = [axis for block in ordered for axis in block]
        lane_axes = 0 if ordered[-1] == blocks[-1] else len(ordered[-1])
        idle = [axis for axis, length in enumerate(view.shape) if length == 1]
        return self.reshape(self.rearranged(view, idle + order, lane_axes), shape)

    def along(self, view: View, axis: int) -> View:
        """`view`, or a copy, whose elements along `axis` are adjacent or all the same one."""
        if view.shape[axis] == 1 or view.strides[axis] in (0, 1):
            return view
        axis %= view.ndim
        order = [*(other for other in view.memory_order() if other != axis), axis]
        return self.rearranged(view.unbroadcast(), order, 1).broadcast_to(view.shape)

    def finish(self, outputs: Sequence[View]) -> Binding:
        results = [self._detached(view) for view in outputs]
        stages = self.stages
        if self._moves:
            owners = {slot: self._owner(slot) for slot in self._moves}
            stages = [stage.with_slots(owners) for stage in stages]
        placed, workspace_bytes = place_buffers(
            self.buffers, [stage.slots for stage in stages], CACHE_LINE
        )
        offsets = array_of([placed.get(slot, 0) for slot in range(self.slot_count)])
        script = Script.of(self.stages, self._homes | self._moves)
        kept = self._constants, list(self._tables.values())
        return Binding(script, offsets, workspace_bytes, self._input_slots, results, *kept)

    def new_slot(self) -> int:
        self.slot_count += 1
        return self.slot_count - 1

    def _owner(self, slot: int) -> int:
        while slot in self._moves:
            slot = self._moves[slot].slot
        return slot

    def _is_whole(self, view: View, nbytes: int) -> bool:
        return view.slot in self.buffers and self.buffers[view.slot].nbytes == nbytes

    def _detached(self, view: View) -> View:
        """`view` as a whole buffer outside the workspace, which the caller will own."""
        if not self._is_whole(view, view.nbytes) or not view.is_contiguous():
            source, view = view, self.allocate(view.shape, dtype=view.dtype)
            self.copy(source, view)
        del self.buffers[view.slot]
        return view


def pitch(lanes: int, dtype: np.dtype[Any] = FLOAT32) -> int:
    """The distance between rows: an odd count of cache lines, so that they use every cache set."""
    line = CACHE_LINE if dtype.itemsize == 1 else LINE
    return lanes if lanes == 1 else (divide_up(lanes, line) // 2 * 2 + 1) * line


def layout_of(array: Array) -> list[int]:
    """Whether it is contiguous, its shape, and its strides in elements."""
    strides = [stride // array.itemsize for stride in array.strides]
    return [int(array.flags.c_contiguous), *array.shape, *strides]


def checked_view(
    layout: Sequence[int],
    dtype: np.dtype[Any],
    wanted: npt.DTypeLike,
    *,
    may_be_empty: bool = False,
) -> View:
    """A view with no slot yet, from a `layout_of`."""
    is_contiguous, *sizes = layout
    shape, strides = tuple(sizes[: len(sizes) // 2]), tuple(sizes[len(sizes) // 2 :])
    if dtype != wanted:
        raise UnbindableError(f"an operand is {dtype}, where the kernel takes {np.dtype(wanted)}")
    if not may_be_empty and 0 in shape:
        raise UnbindableError(EMPTY)
    return View(ABSOLUTE, 0, shape, contiguous_strides(shape) if is_contiguous else strides, dtype)


def _aligned(array: Array) -> Array:
    return array if array.flags.aligned else array.copy()
