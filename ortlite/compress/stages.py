"""A graph that runs a stretch at a time, so that a weight can change before its turn comes."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ortlite.framework.arrays import Array
from ortlite.graph.ir import Graph, Node
from ortlite.optimizer.settings import Settings
from ortlite.runtime.executor import Executor
from ortlite.runtime.process import available_cores


@dataclass(frozen=True)
class State:
    """One batch after `done` stages: the values of the last of them, and what later ones need."""

    done: int
    values: dict[str, Any]

    @property
    def nbytes(self) -> int:
        return sum(getattr(value, "nbytes", 0) for value in self.values.values())


class Stages:
    """Stage k computes `goals[k]`, and nothing that they do not need.

    A stage takes its constants from `graph` when it first runs.
    """

    def __init__(self, graph: Graph, goals: Sequence[Sequence[str]]) -> None:
        self.graph = graph
        self._goals = [[name for name in names if name] for names in goals]
        self._nodes = _partition(graph, self._goals)
        self._executors: dict[int, Executor] = {}
        self._have_run: set[int] = set()  # since their memory was released
        self._kept: list[set[str]] = []
        later: set[str] = set()
        for nodes, names in zip(self._nodes[::-1], self._goals[::-1], strict=True):
            later = later.union(names)
            self._kept.insert(0, later)
            later = later.union(*(node.reads() for node in nodes))

    def with_constants(self, constants: Mapping[str, Array]) -> Stages:
        """The same stages with other values. Those that read none of them are not built again."""
        other = copy.copy(self)
        other.graph = dataclasses.replace(
            self.graph, constants={**self.graph.constants, **constants}
        )
        other._executors = {
            index: executor
            for index, executor in self._executors.items()
            if all(constants.keys().isdisjoint(node.reads()) for node in self._nodes[index])
        }
        return other

    def start(self, feeds: dict[str, Any]) -> State:
        return State(0, self.graph.defaults | feeds)

    def advance(self, state: State, stage: int) -> State:
        """Run up to and including `stage`."""
        values = state.values
        for index in range(state.done, stage + 1):
            if self._nodes[index]:
                executor = self._executor(index)
                self._have_run.add(index)
                feeds = {name: values[name] for name in executor.input_types}
                results = executor.run(None, feeds, None, None)
                values = values | dict(zip(executor.output_names, results, strict=True))
            values = {name: values[name] for name in values if name in self._kept[index]}
        return State(max(state.done, stage + 1), values)

    def release(self, stage: int) -> None:
        """Give back the workspaces of the stages up to that one."""
        for index in self._have_run.intersection(self._executors, range(stage + 1)):
            self._executors[index].release_memory()
            self._have_run.remove(index)

    def _executor(self, index: int) -> Executor:
        if index not in self._executors:
            nodes = [copied(node) for node in self._nodes[index]]
            outputs = [name for node in nodes for name in node.outputs if name in self._kept[index]]
            part = self.graph.part(nodes, outputs)
            part.output_types = [part.type_of(name) for name in outputs]
            part.used_names = set(self.graph.used_names)
            self._executors[index] = Executor(part, Settings(threads=available_cores()), None)
        return self._executors[index]


def _partition(graph: Graph, goals: list[list[str]]) -> list[list[Node]]:
    """Each node goes to the first stage that needs it."""
    first = {name: stage for stage in reversed(range(len(goals))) for name in goals[stage]}
    stages: list[list[Node]] = [[] for _ in goals]
    for node in reversed(graph.nodes):
        if needs := [first[name] for name in node.outputs if name in first]:
            stages[stage := min(needs)].append(node)
            first |= {name: min(stage, first.get(name, stage)) for name in node.reads()}
    return [nodes[::-1] for nodes in stages]


def copied(node: Node) -> Node:
    """For planning and inference, which rewrite what they are given."""
    attributes = copy.deepcopy(node.attributes)
    return dataclasses.replace(
        node, inputs=list(node.inputs), outputs=list(node.outputs), attributes=attributes
    )
