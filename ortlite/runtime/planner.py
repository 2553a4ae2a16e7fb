"""From a graph to the steps that run it."""

from __future__ import annotations

import functools

from ortlite.graph.ir import Graph, Node
from ortlite.kernels.cpu.workspace import Workspaces
from ortlite.lowering.cpu.operations import lower_to_cpu
from ortlite.lowering.cpu.phases import phases
from ortlite.lowering.device.placement import place_on_device
from ortlite.optimizer.pipeline import EXPAND, FUSE, SIMPLIFY, SIMPLIFY_TO_FLOAT32, run_passes
from ortlite.optimizer.settings import Settings
from ortlite.optimizer.shape_arithmetic import shape_arithmetic
from ortlite.optimizer.simplify.dead_code import remove_dead_code
from ortlite.optimizer.simplify.densify import densify_constants
from ortlite.optimizer.simplify.product_scales import move_product_scales
from ortlite.runtime.steps.control_flow import control_flow_step
from ortlite.runtime.steps.device_steps import DeviceSteps
from ortlite.runtime.steps.numpy_step import NumpyStep
from ortlite.runtime.steps.program import Program
from ortlite.runtime.steps.region import Region
from ortlite.runtime.steps.step import Step


def plan(graph: Graph, settings: Settings) -> Program:
    """Optimize `graph` in place and choose its steps. The program does not keep the graph."""
    _rewrite(graph, settings)
    on_device = DeviceSteps(graph, settings)
    once, workspaces = shape_arithmetic(graph), Workspaces(settings.threads)
    needed = set(graph.outputs)
    steps: list[Step] = []
    for nodes, is_region in reversed(
        phases(graph) if settings.optimize else [(graph.nodes, False)]
    ):
        if is_region:
            outputs = [name for node in nodes for name in node.outputs if name in needed]
            made: list[Step] = [Region(graph.part(nodes, outputs), once, settings, workspaces)]
        else:
            made = [
                _node_step(node, graph, settings) if node.device == "cpu" else on_device.step(node)
                for node in nodes
            ]
        steps[:0] = made
        needed.update(name for step in made for name in step.inputs)
    return Program(steps, graph.constants, graph.outputs)


def _rewrite(graph: Graph, settings: Settings) -> None:
    if settings.optimize:
        run_passes(EXPAND, graph)
    if not settings.sparse_kernels:
        densify_constants(graph)
    on_device = settings.device != "cpu"
    if settings.optimize:
        run_passes(SIMPLIFY_TO_FLOAT32 if on_device else SIMPLIFY, graph)
        run_passes(FUSE, graph)
    elif on_device:  # A device's Gemm has no scales and no bias of its own.
        remove_dead_code(graph)
        move_product_scales(graph)
    if on_device:
        place_on_device(graph, settings.device)
    if settings.optimize:
        lower_to_cpu(graph, settings)


def _node_step(node: Node, graph: Graph, settings: Settings) -> Step:
    step = control_flow_step(node, graph, functools.partial(plan, settings=settings))
    return step or NumpyStep(node, graph, settings)
