"""The memory that bound regions run in."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence

import numpy as np

from ortlite.allocators import get_allocator
from ortlite.codegen.jit import address_of
from ortlite.codegen.target import CACHE_LINE
from ortlite.codegen.team import current_team
from ortlite.framework.allocator import aligned_empty
from ortlite.framework.arrays import Array
from ortlite.kernels.cpu.binder import Binding


class _Workspace:
    """One block of the arena: a table of slots, each thread's scratch, and the buffers."""

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes
        self.words = get_allocator("cpu").allocate(nbytes).as_array(np.int64)
        self.address = address_of(self.words)


class Workspaces:
    """Shared by a program's regions. There are as many as runs have been in progress at once."""

    def __init__(self) -> None:
        self._idle: list[_Workspace] = []

    def run(
        self,
        binding: Binding,
        inputs: Sequence[Array],
        timed: Sequence[tuple[range, Callable[[int, int], None]]] = (),
    ) -> list[Array]:
        """The binding's outputs. `timed` cuts the stages into parts that report their times."""
        team, script = current_team(), binding.script
        table_bytes = -(-binding.offsets.nbytes // CACHE_LINE) * CACHE_LINE
        buffers_start = table_bytes + team.size * script.scratch_bytes
        workspace = self._take(buffers_start + binding.workspace_bytes)
        slots, scratch = workspace.words[: len(binding.offsets)], workspace.address + table_bytes
        np.add(binding.offsets, workspace.address + buffers_start, out=slots)
        slots[0] = 0  # ABSOLUTE
        for slot, array in zip(binding.input_slots, inputs, strict=True):
            slots[slot] = address_of(array)
        outputs = [aligned_empty(view.shape, np.float32) for view in binding.outputs]
        for view, array in zip(binding.outputs, outputs, strict=True):
            slots[view.slot] = address_of(array)

        if not timed:
            team.run(script, workspace.address, scratch)
        for stages, report in timed:
            start = time.perf_counter_ns()
            team.run(script, workspace.address, scratch, stages)
            report(start, time.perf_counter_ns())
        self._idle.append(workspace)
        return outputs

    def release(self) -> None:
        self._idle.clear()

    def _take(self, nbytes: int) -> _Workspace:
        try:
            workspace = self._idle.pop()
        except IndexError:
            return _Workspace(nbytes)
        if workspace.nbytes >= nbytes:
            return workspace
        del workspace  # Its block may be part of the larger one.
        return _Workspace(nbytes)
