"""A region's nodes one at a time, for inputs that generated kernels cannot take."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from ortlite.framework.sparse_tensor import SparseTensor
from ortlite.graph.ir import Graph
from ortlite.kernels.cpu.operation import KernelNode
from ortlite.optimizer.settings import Settings
from ortlite.runtime.explain import ExplainRow
from ortlite.runtime.steps.numpy_step import NumpyStep
from ortlite.runtime.steps.program import Program
from ortlite.runtime.steps.step import RunContext, Step, Values


class Obstacle(enum.Enum):
    """Why a run did not use generated kernels. The values are for explain()."""

    SPARSE = "generated kernels take no sparse input, and the latest run had one"
    EMPTY = "generated kernels take no empty input, and the latest run had one"
    OPERANDS = "generated kernels could not take the operands of the latest run"

    @classmethod
    def among(cls, inputs: Iterable[Any]) -> Obstacle:
        values = list(inputs)
        if any(isinstance(value, SparseTensor) for value in values):
            return cls.SPARSE
        return cls.EMPTY if any(0 in value.shape for value in values) else cls.OPERANDS


class Twin:
    """Of several nodes, each fused one becomes a region again, and may run generated after all.

    A fused node alone becomes the nodes that it replaced, with its weights unpacked.
    """

    def __init__(
        self, graph: Graph, obstacle: Obstacle, settings: Settings, region: Callable[[Graph], Step]
    ) -> None:
        self.lacks_weights = False
        match graph.nodes:
            case [KernelNode() as node]:
                weights = node.operation.unpacked()
                self.lacks_weights = obstacle is Obstacle.EMPTY and bool(weights)
                if self.lacks_weights:  # They reach no result, so only their shapes are kept.
                    weights = {
                        name: np.broadcast_to(np.zeros((), w.dtype), w.shape)
                        for name, w in weights.items()
                    }
                constants = {**graph.constants, **node.literals, **weights}
                graph = dataclasses.replace(graph, nodes=node.origin, constants=constants)
        steps = [
            region(graph.part([node], node.outputs))
            if isinstance(node, KernelNode)
            else NumpyStep(node, graph, settings, obstacle.value)
            for node in graph.nodes
        ]
        self._inputs = graph.inputs
        self._program = Program(steps, graph.constants, graph.outputs)

    def run(self, values: Values, context: RunContext) -> None:
        own, outputs = {name: values[name] for name in self._inputs}, self._program.outputs
        self._program.run(own, outputs, context)
        values.update({name: own[name] for name in outputs})

    def explain(self, reason: str) -> list[ExplainRow]:
        """`reason` is why the latest run was refused."""
        general = Obstacle.OPERANDS.value
        return [
            dataclasses.replace(row, reason=f"{general}: {reason}")
            if row.reason == general
            else row
            for row in self._program.explain()
        ]
