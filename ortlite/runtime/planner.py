"""From a graph to the steps that run it."""

from __future__ import annotations

import functools

from ortlite.graph.ir import Graph, Node
from ortlite.optimizer.pipeline import optimize
from ortlite.optimizer.settings import Settings
from ortlite.runtime.control_flow import control_flow_step
from ortlite.runtime.device_steps import DeviceSteps
from ortlite.runtime.numpy_step import NumpyStep
from ortlite.runtime.program import Program
from ortlite.runtime.step import Step


def plan(graph: Graph, settings: Settings) -> Program:
    """Optimize `graph` in place and choose its steps. The program does not keep the graph."""
    optimize(graph, settings)
    on_device = DeviceSteps(graph, settings)
    steps = [
        _node_step(node, graph, settings) if node.device == "cpu" else on_device.step(node)
        for node in graph.nodes
    ]
    return Program(steps, graph.constants, graph.outputs)


def _node_step(node: Node, graph: Graph, settings: Settings) -> Step:
    step = control_flow_step(node, graph, functools.partial(plan, settings=settings))
    return step or NumpyStep(node, graph, settings)
