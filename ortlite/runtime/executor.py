"""A loaded model: checks feeds, runs the program on its threads, and hands over the results."""

from __future__ import annotations

import contextvars
import time
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from ortlite.allocators import get_allocator
from ortlite.codegen.team import Team
from ortlite.framework.device import Device
from ortlite.framework.status import Error, StatusCode, invalid_argument
from ortlite.graph.ir import Graph
from ortlite.kernels.sparse.weights import as_weight
from ortlite.optimizer.settings import Settings
from ortlite.runtime.feeds import Input, feed_reader
from ortlite.runtime.options import RunOptions
from ortlite.runtime.planner import plan
from ortlite.runtime.process import return_freed_memory, unmap_compiler
from ortlite.runtime.profiler import Profiler
from ortlite.runtime.results import placed, result
from ortlite.runtime.scalars import add_axes, extra_axes
from ortlite.runtime.signature import output_type
from ortlite.runtime.steps.device_steps import device_inputs
from ortlite.runtime.steps.step import RunContext, Values
from ortlite.sparse.host import read_only

_PLAIN_RUN = RunContext()
_MAX_NAMES_SHOWN = 12


class MissingInputError(Error, ValueError):
    """A run lacks one of the model's inputs."""


class Executor:
    """Rewrites the graph that it is given, and does not keep it."""

    def __init__(self, graph: Graph, settings: Settings, profiler: Profiler | None) -> None:
        self.profiler, self._has_run = profiler, False
        self.input_types = {name: graph.type_of(name) for name in graph.inputs}
        self.output_types = {
            name: output_type(declared, graph.type_of(name))
            for name, declared in zip(graph.outputs, graph.output_types, strict=True)
        }
        self._extra_axes = extra_axes(graph)
        self.output_names = tuple(graph.outputs)
        self.device = Device.parse(settings.device)
        self._team = Team(settings.threads)
        self._with_team = contextvars.Context().run(_context_with, self._team)
        with self._team.activate():
            self.program = plan(graph, settings)
        self.defaults = {
            name: as_weight(read_only(value)) for name, value in graph.defaults.items()
        }
        uploaded = device_inputs(self.program.steps).difference(self.output_names)
        self._readers = {
            name: feed_reader(Input(name, declared, settings.sparse_kernels, name in uploaded))
            for name, declared in self.input_types.items()
        }

    def run(
        self,
        names: Iterable[str] | None,
        feeds: Mapping[str, Any],
        options: RunOptions | None,
        output_device: str | Device | None,
    ) -> list[Any]:
        profiler = self.profiler
        start = time.perf_counter_ns() if profiler else 0
        outputs = self.output_names if names is None else self._requested(names)
        context = _PLAIN_RUN
        if profiler is not None or options is not None or output_device is not None:
            context = RunContext(profiler, _checked(options), _left_on(output_device, outputs))
            context.check_stop()
        try:
            values = self._read(feeds)
            self._with_team.copy().run(self.program.run, values, outputs, context)
            if self._extra_axes:
                add_axes(values, feeds, self._extra_axes)
            taken: set[int] = set()
            types = self.output_types
            results = [result(name, values[name], types[name], taken) for name in outputs]
            if output_device is not None:
                results = [placed(value, output_device) for value in results]
        except MemoryError as error:
            raise Error(StatusCode.OUT_OF_MEMORY, f"the run ran out of memory: {error}") from None
        if not self._has_run:  # Compiling and planning have left holes in the heap.
            self._has_run = True
            return_freed_memory()
            unmap_compiler()
        if profiler is not None:
            profiler.record_phase("model_run", start)
        return results

    def release_memory(self) -> None:
        self.program.release_memory()
        self._team.close()
        get_allocator("cpu").shrink()
        return_freed_memory()
        unmap_compiler()

    def _requested(self, names: Iterable[str]) -> tuple[str, ...]:
        if not isinstance(names, list) and (isinstance(names, str) or not np.iterable(names)):
            raise invalid_argument(f"output_names is {names!r}; pass a list of names, or None")
        requested = tuple(names)
        for name in requested:
            if not isinstance(name, str) or name not in self.output_types:
                raise invalid_argument(
                    f"the model has no output {name!r}; it has {listed(self.output_types)}"
                )
        return requested or self.output_names

    def _read(self, feeds: Mapping[str, Any]) -> Values:
        if type(feeds) is not dict and not isinstance(feeds, Mapping):
            raise invalid_argument(
                f"the feeds are a {type(feeds).__name__}; pass a dict from input names to values"
            )
        readers = self._readers
        if feeds.keys() == readers.keys():
            return {name: readers[name](feed) for name, feed in feeds.items()}
        self._check_names(feeds)
        return {
            name: read(feeds[name]) if name in feeds else self.defaults.get(name)
            for name, read in readers.items()
        }

    def _check_names(self, feeds: Mapping[str, Any]) -> None:
        missing = [
            name
            for name, declared in self.input_types.items()
            if name not in feeds and name not in self.defaults and declared.kind != "optional"
        ]
        if missing:
            raise MissingInputError(
                StatusCode.INVALID_ARGUMENT,
                f"the feeds lack the model's input {listed(missing)}; they have {listed(feeds)}",
            )
        if unknown := [name for name in feeds if name not in self.input_types]:
            raise invalid_argument(
                f"the model has no input {listed(unknown)}; it takes {listed(self.input_types)}"
            )


def _context_with(team: Team) -> contextvars.Context:
    """Entering a copy of this is quicker than `with`, and Ctrl-C cannot leave it half done."""
    with team.activate():
        return contextvars.copy_context()


def _checked(options: RunOptions | None) -> RunOptions | None:
    if options is not None and not isinstance(options, RunOptions):
        raise invalid_argument(
            f"run_options is a {type(options).__name__}; pass an ortlite.RunOptions"
        )
    return options


def _left_on(device: str | Device | None, outputs: tuple[str, ...]) -> frozenset[str]:
    """The outputs that can stay on the device. One that is wanted twice is copied on the host."""
    if device is None or Device.parse(device).is_host:
        return frozenset()
    return frozenset(name for name in outputs if outputs.count(name) == 1)


def listed(names: Iterable[object]) -> str:
    shown = [repr(name) for name in names]
    if len(shown) > _MAX_NAMES_SHOWN:
        shown[_MAX_NAMES_SHOWN:] = [f"and {len(shown) - _MAX_NAMES_SHOWN} more"]
    return ", ".join(shown) or "none"
