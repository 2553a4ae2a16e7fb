"""The unit of execution, and what one run shares among its steps."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from ortlite.framework.status import Error, StatusCode
from ortlite.runtime.explain import ExplainRow
from ortlite.runtime.options import RunOptions
from ortlite.runtime.profiler import Profiler

# An ndarray, a SparseTensor, a Tensor on a device, a list, a dict or None, by name.
Values: TypeAlias = dict[str, Any]


@dataclass(frozen=True)
class RunContext:
    profiler: Profiler | None = None
    options: RunOptions | None = None
    device_outputs: frozenset[str] = frozenset()  # those that need not come to the host

    def check_stop(self) -> None:
        if self.options is not None and self.options.terminate:
            raise Error(StatusCode.CANCELLED, "the run was stopped: RunOptions.terminate is set")


Runner: TypeAlias = Callable[[Values, RunContext], None]


class Step(ABC):
    """Computes some named values from others. Many threads may run one step at once.

    A step never changes its inputs. An array that it returns and also keeps must be read-only:
    that is how the session knows to give the caller a copy.
    """

    inputs: Sequence[str]  # every value read, constants too; no empty names
    outputs: Sequence[str]

    @abstractmethod
    def run(self, values: Values, context: RunContext) -> None:
        """Read the inputs from `values`, and put the outputs there."""

    @abstractmethod
    def explain(self) -> list[ExplainRow]: ...

    def profile(self, values: Values, context: RunContext, profiler: Profiler) -> None:
        """Run, and record the time. A step that has several kernels records each."""
        start = time.perf_counter_ns()
        self.run(values, context)
        end = time.perf_counter_ns()
        profiler.record_step(self.explain()[0], start, end)

    def runner(self, unwanted: frozenset[str]) -> Runner:
        """`run`, for when nothing will read these outputs. It may leave them out."""
        return self.run

    def release_memory(self) -> None:  # noqa: B027 (most steps keep nothing)
        """Free what was kept only to speed up later runs. Runs may be in progress."""
