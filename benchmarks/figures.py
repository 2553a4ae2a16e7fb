"""What a case reports, and the measurements that most cases share."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.cache import UnavailableError
from ortlite.tools.bench.agreement import relative_error
from ortlite.tools.bench.comparison import compare
from ortlite.tools.bench.engines import EngineProcess, Feeds, Memory
from ortlite.tools.bench.timing import time_functions


@dataclass(frozen=True)
class Figure:
    """A measured value and its target. A figure whose results disagree misses any target."""

    value: float
    unit: str
    at_least: float | None = None
    at_most: float | None = None
    note: str = ""
    error: float | None = None  # relative L2, against the peer's results
    tolerance: float = 1e-4

    @property
    def agrees(self) -> bool:
        return self.error is None or self.error <= self.tolerance

    @property
    def met(self) -> bool:
        upper = math.inf if self.at_most is None else self.at_most
        return self.agrees and (self.at_least or -math.inf) <= self.value <= upper


def beside_ort(
    model: Path,
    feeds: Feeds | Sequence[Feeds],
    *,
    threads: int = 1,
    at_least: float | None = None,
    tolerance: float = 1e-4,
) -> Figure:
    """ortlite's speed as a multiple of ONNX Runtime's. Several feeds are run one after another."""
    ours, theirs = compare(
        model, feeds if isinstance(feeds, Sequence) else [feeds], threads=threads, seconds=6.0
    )
    note = _times(ours.seconds, theirs.seconds)
    return Figure(ours.speedup, "× ORT", at_least, note=note, error=ours.error, tolerance=tolerance)


def beside_function(
    ours: Callable[[], object],
    theirs: Callable[[], object],
    peer: str,
    *,
    at_least: float | None = None,
    arrays: Callable[[object], object] = lambda result: result,
) -> Figure:
    """The speed of one single-threaded function as a multiple of another's.

    `arrays` turns the result of either into an array or a list of them, for comparison.
    """
    error = relative_error(arrays(ours()), arrays(theirs()))
    timing, peer_timing = time_functions(ours, theirs)
    note = _times(timing.seconds, peer_timing.seconds)
    return Figure(timing.speedup, f"× {peer}", at_least, note=note, error=error)


def memory_of(process: EngineProcess) -> Memory:
    if (memory := process.memory()) is None:
        raise UnavailableError("a process's memory is measured on Linux only")
    return memory


def _times(ours: float, theirs: float) -> str:
    return f"{ours * 1e3:.4g} ms against {theirs * 1e3:.4g} ms"
