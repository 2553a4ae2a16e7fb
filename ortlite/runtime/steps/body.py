"""A subgraph, planned once and called like a function."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from ortlite.graph.ir import Graph
from ortlite.runtime.steps.program import Program
from ortlite.runtime.steps.step import RunContext, Values

Planner: TypeAlias = Callable[[Graph], Program]


class Body:
    """The constants that it captures become its own, so that they are packed like any weight."""

    def __init__(self, graph: Graph, outer: Graph, plan: Planner) -> None:
        self.parameters = tuple(graph.inputs)
        self.parameter_types = [graph.type_of(name) for name in graph.inputs]
        self.captures: list[str] = []
        for name in graph.captures():
            if name in outer.constants:
                graph.constants[name] = outer.constants[name]
            else:
                graph.types.setdefault(name, outer.type_of(name))
                self.captures.append(name)
        self.output_types = graph.output_types
        graph.inputs = [*self.parameters, *self.captures]
        self.program = plan(graph)

    def __call__(self, arguments: Sequence[Any], outer: Values, context: RunContext) -> list[Any]:
        context.check_stop()  # a body may have no steps, and a loop no end
        values = dict(zip(self.parameters, arguments, strict=True))
        for name in self.captures:
            values[name] = outer[name]
        self.program.run(values, self.program.outputs, context)
        return [values[name] for name in self.program.outputs]
