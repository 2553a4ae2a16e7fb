"""Times of steps, written as a Chrome trace."""

from __future__ import annotations

import itertools
import json
import os
import threading
import time
import warnings
from typing import TextIO

from ortlite.framework.status import Error, StatusCode
from ortlite.runtime.explain import ExplainRow

MAX_EVENTS = 1_000_000


class Profiler:
    """Collects events from any thread. Times are those of `time.perf_counter_ns`."""

    def __init__(self) -> None:
        self._origin = time.perf_counter_ns()
        self._events: list[tuple[ExplainRow | str, int, int, int]] = []

    def record_step(self, row: ExplainRow, start: int, end: int) -> None:
        self._record(row, start, end)

    def record_phase(self, name: str, start: int) -> None:
        """Record loading, or a whole run, as ending now."""
        self._record(name, start, time.perf_counter_ns())

    def write(self, prefix: str) -> str:
        """Write the trace to a new file, and return its path."""
        if len(self._events) >= MAX_EVENTS:
            warnings.warn(f"the profile holds only the first {MAX_EVENTS:,} events", stacklevel=3)
        events = ",\n".join(json.dumps(self._describe(*event)) for event in self._events.copy())
        try:
            with _create(f"{prefix}_{time.strftime('%Y-%m-%d_%H-%M-%S')}") as file:
                file.write(f"[\n{events}\n]\n")
        except OSError as error:
            raise Error(
                StatusCode.FAIL,
                f"cannot write the profile at prefix {prefix!r}: {error.strerror}",
            ) from error
        return file.name

    def _record(self, what: ExplainRow | str, start: int, end: int) -> None:
        if len(self._events) < MAX_EVENTS:
            self._events.append((what, start, end, threading.get_native_id()))

    def _describe(
        self, what: ExplainRow | str, start: int, end: int, thread: int
    ) -> dict[str, object]:
        timing = {
            "ph": "X",
            "ts": (start - self._origin) / 1000,
            "dur": (end - start) / 1000,
            "pid": os.getpid(),
            "tid": thread,
        }
        if isinstance(what, str):
            return {"cat": "Session", "name": what, **timing, "args": {}}
        details = {"op_name": what.op_type, "kind": what.kind, "device": what.device}
        return {"cat": "Node", "name": what.name, **timing, "args": details}


def _create(stem: str) -> TextIO:
    """Open a file that did not exist: several sessions may end within one second."""
    numbers = itertools.count(2)
    path = f"{stem}.json"
    while True:
        try:
            return open(path, "x", encoding="ascii")
        except FileExistsError:
            path = f"{stem}_{next(numbers)}.json"
