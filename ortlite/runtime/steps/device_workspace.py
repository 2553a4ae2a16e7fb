"""The device memory in which bindings run, and their launches at its addresses."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from ortlite.allocators import Buffer, get_allocator
from ortlite.devices.discovery import get_driver
from ortlite.devices.driver import Launch, Pointer
from ortlite.framework.device import Device
from ortlite.framework.tensor import Tensor
from ortlite.lowering.device.binding import Binding


@dataclass(eq=False)
class Job:
    """A binding. The workspace keeps its launches for as long as this lives."""

    binding: Binding


@dataclass
class _Placed:
    starts: dict[int, Pointer]
    launches: list[Launch]
    has_run: bool = False
    replay: Callable[[], None] | None = None


class Workspace:
    """One block for all runs. They queue their work in turn, and the device keeps that order.

    Inputs are copied in and results out, so every run of a binding has the same addresses, and can
    be replayed. It is recorded at its second run: many shapes come only once.
    """

    def __init__(self, device: Device) -> None:
        self._device = device
        self._lock = threading.Lock()
        self._block: Buffer | None = None
        self._placed: weakref.WeakKeyDictionary[Job, _Placed] = weakref.WeakKeyDictionary()

    def run(
        self,
        job: Job,
        inputs: Mapping[str, Tensor],
        queue: Callable[[Sequence[Launch]], None] | None = None,
    ) -> dict[str, Tensor]:
        """The binding's results, each in new memory. `queue` takes over the launches."""
        binding, calls, driver = job.binding, job.binding.calls, get_driver(self._device)
        with self._lock:
            placed = self._placed.get(job) or self._place(job)
            for name, view in binding.inputs.items():
                if view.size:
                    source = Pointer.to(inputs[name].buffer)
                    driver.copy(calls.pointer(view, placed.starts), source, view.nbytes)
            if queue is not None:
                queue(placed.launches)
            elif placed.has_run:
                placed.replay = placed.replay or driver.record(placed.launches)
                placed.replay()
            else:
                for launch in placed.launches:
                    driver.launch(*launch)
            placed.has_run = True
            return {n: calls.copy_out(view, placed.starts) for n, view in binding.results.items()}

    def release(self) -> None:
        with self._lock:
            self._forget()
        get_allocator(self._device).shrink()

    def _forget(self) -> None:
        self._placed.clear()
        self._block = None

    def _place(self, job: Job) -> _Placed:
        binding = job.binding
        if self._block is None or self._block.nbytes < binding.workspace_bytes:
            self._forget()
            self._block = get_allocator(self._device).allocate(binding.workspace_bytes)
        block, start = Pointer.to(self._block)
        starts = {slot: Pointer(block, start + at) for slot, at in binding.offsets.items()}
        placed = self._placed[job] = _Placed(starts, binding.calls.launches(starts))
        return placed
