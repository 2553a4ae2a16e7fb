"""The memory that bound regions run in."""

from __future__ import annotations

import time
import weakref
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from ortlite.allocators import get_allocator
from ortlite.allocators.arena import shrink_from_finalizer
from ortlite.codegen.script import ABSOLUTE, FAULT
from ortlite.codegen.target import CACHE_LINE
from ortlite.codegen.team import current_team
from ortlite.framework.allocator import aligned_empty
from ortlite.framework.arrays import Array, address_of
from ortlite.framework.rounding import round_up
from ortlite.kernels.cpu.binder import Binding
from ortlite.plan.views import UnbindableError

TimedParts: TypeAlias = Sequence[tuple[range, Callable[[int, int], None]]]


class _Workspace:
    """One block of the arena: a table of slots, each thread's scratch, and the buffers."""

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes
        self._words = get_allocator("cpu").allocate(nbytes).as_array(np.int64)
        self.slots = self._words.data  # quicker to index than the array
        self.address = self.scratch = address_of(self._words)
        self.fault = np.zeros(1, np.int64).data
        self._fault_address = address_of(np.asarray(self.fault))
        self.binding: Binding | None = None  # that the table is filled for

    def lay_out(self, binding: Binding, scratch: int, buffers: int) -> None:
        self._words[: len(binding.offsets)] = binding.offsets + (self.address + buffers)
        self.slots[ABSOLUTE], self.slots[FAULT] = 0, self._fault_address
        self.scratch, self.binding = self.address + scratch, binding


class Workspaces:
    """Shared by a program's regions. There are as many as runs have been in progress at once."""

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._idle: list[_Workspace] = []
        weakref.finalize(self, _give_back, self._idle).atexit = False

    def run(
        self,
        binding: Binding,
        inputs: Sequence[Array],
        timed: TimedParts = (),
    ) -> list[Array]:
        """The binding's outputs. `timed` cuts the stages into parts that report their times.

        Raises UnbindableError if a kernel met a value that it cannot take.
        """
        workspace = self._take(binding)
        for slot, array in zip(binding.input_slots, inputs, strict=True):
            workspace.slots[slot] = address_of(array)
        outputs = []
        for view in binding.outputs:
            outputs.append(array := aligned_empty(view.shape, view.dtype))
            workspace.slots[view.slot] = address_of(array)

        team = current_team()
        if not timed:
            team.run(binding.script, workspace.address, workspace.scratch)
        for stages, report in timed:
            start = time.perf_counter_ns()
            team.run(binding.script, workspace.address, workspace.scratch, stages)
            report(start, time.perf_counter_ns())
        if workspace.fault[0]:
            raise UnbindableError("a kernel met an index out of range, or inf or NaN by a zero")
        self._idle.append(workspace)
        return outputs

    def release(self) -> None:
        self._idle.clear()

    def _take(self, binding: Binding) -> _Workspace:
        try:
            workspace: _Workspace | None = self._idle.pop()
        except IndexError:
            workspace = None
        if workspace is None or workspace.binding is not binding:
            scratch = round_up(binding.offsets.nbytes, CACHE_LINE)
            buffers = scratch + self._threads * binding.script.scratch_bytes
            if workspace is None or workspace.nbytes < buffers + binding.workspace_bytes:
                workspace = None  # Its block may become part of the larger one.
                workspace = _Workspace(buffers + binding.workspace_bytes)
            workspace.lay_out(binding, scratch, buffers)
        return workspace


def _give_back(idle: list[_Workspace]) -> None:
    """Otherwise the shared arena would keep the memory of a session that is gone."""
    if idle:
        idle.clear()
        shrink_from_finalizer(get_allocator("cpu"))
