"""A planned graph: its steps in order, and the constants that they read."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

from ortlite.graph.ir import Constant
from ortlite.kernels.sparse.weights import as_weight
from ortlite.runtime.explain import ExplainRow
from ortlite.runtime.steps.step import RunContext, Runner, Step, Values
from ortlite.sparse.host import read_only

# Each step, with how to run it and the values that nothing needs after it.
Schedule: TypeAlias = list[tuple[Step, Runner, list[str]]]

_MAX_SCHEDULES = 64


class Program:
    """Keeps only the constants that a step reads or that are outputs."""

    def __init__(
        self, steps: Iterable[Step], constants: Mapping[str, Constant], outputs: Sequence[str]
    ) -> None:
        self.steps = list(steps)
        self.outputs = tuple(outputs)
        read = {name for step in self.steps for name in step.inputs}.union(outputs)
        self._constants = {
            name: as_weight(read_only(constant))
            for name, constant in constants.items()
            if name in read
        }
        self._schedules: dict[tuple[str, ...], Schedule] = {}

    def run(self, values: Values, outputs: tuple[str, ...], context: RunContext) -> None:
        """Add `outputs` to `values`, which holds the inputs, running only the steps they need."""
        schedule = self._schedules.get(outputs)
        if schedule is None:
            if len(self._schedules) >= _MAX_SCHEDULES:
                self._schedules.clear()
            schedule = self._schedules[outputs] = self._schedule(outputs)
        values.update(self._constants)
        profiler, stoppable = context.profiler, context.options is not None
        for step, run, finished in schedule:
            if stoppable:
                context.check_stop()
            if profiler is None:
                run(values, context)
            else:
                step.profile(values, context, profiler)
            for name in finished:
                values.pop(name, None)

    def explain(self) -> list[ExplainRow]:
        return [row for step in self.steps for row in step.explain()]

    def release_memory(self) -> None:
        for step in self.steps:
            step.release_memory()

    def _schedule(self, outputs: tuple[str, ...]) -> Schedule:
        needed = set(outputs)
        schedule: Schedule = []
        for step in reversed(self.steps):
            if needed.isdisjoint(step.outputs):
                continue
            finished = {*step.inputs, *step.outputs} - needed
            run = step.runner(frozenset(step.outputs) - needed)
            schedule.append((step, run, [name for name in finished if name not in self._constants]))
            needed.update(step.inputs)
        return schedule[::-1]
