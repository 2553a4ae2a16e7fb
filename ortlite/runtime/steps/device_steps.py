"""The steps of a graph's device nodes: its regions, and the copies at their border."""

from __future__ import annotations

import functools
import time
from collections.abc import Sequence

from ortlite.devices.discovery import get_driver
from ortlite.framework.device import CPU, Device
from ortlite.framework.sparse_tensor import SparseTensor
from ortlite.framework.tensor import Tensor
from ortlite.graph.ir import Graph, Node
from ortlite.lowering.device.placement import UPLOAD, RegionNode
from ortlite.lowering.device.weights import Weights
from ortlite.optimizer.settings import Settings
from ortlite.runtime.explain import ExplainRow
from ortlite.runtime.profiler import Profiler
from ortlite.runtime.steps.device_region import DeviceRegion
from ortlite.runtime.steps.device_workspace import Workspace
from ortlite.runtime.steps.step import RunContext, Step, Values
from ortlite.sparse.everyday import to_device


class DeviceSteps:
    """Makes the steps of one graph, which share their weights and their workspace."""

    def __init__(self, graph: Graph, settings: Settings) -> None:
        device = Device.parse(settings.device)
        self._graph, self._workspace = graph, Workspace(device)
        self._weights = Weights(device, sparse_kernels=settings.sparse_kernels)

    def step(self, node: Node) -> Step:
        if isinstance(node, RegionNode):
            return DeviceRegion(node, self._weights, self._workspace)
        if node.op_type == UPLOAD:
            return UploadStep(node)
        return DownloadStep(node, only_an_output=node.outputs[0] not in self._read)

    @functools.cached_property
    def _read(self) -> set[str]:
        return set(self._graph.consumers())


class _CopyStep(Step):
    def __init__(self, node: Node) -> None:
        self.inputs, self.outputs = node.inputs, node.outputs
        self._node = node
        self._device = Device.parse(node.device)

    def profile(self, values: Values, context: RunContext, profiler: Profiler) -> None:
        start = time.perf_counter_ns()
        self.run(values, context)
        get_driver(self._device).synchronize()  # running only queues the work
        profiler.record_step(self.explain()[0], start, time.perf_counter_ns())

    def _row(self, reason: str) -> list[ExplainRow]:
        node = self._node
        return [ExplainRow(node.name, node.op_type, "dense", node.device, reason=reason)]


class UploadStep(_CopyStep):
    def run(self, values: Values, context: RunContext) -> None:
        value = values[self.inputs[0]]
        # The form in which a sparse value goes up depends on the node that reads it.
        target = CPU if isinstance(value, SparseTensor) else self._device
        values[self.outputs[0]] = to_device(value, target)

    def explain(self) -> list[ExplainRow]:
        return self._row(f"copies {self.inputs[0]!r} to the device, unless it is fed there")


class DownloadStep(_CopyStep):
    def __init__(self, node: Node, *, only_an_output: bool) -> None:
        super().__init__(node)
        self._only_an_output = only_an_output

    def run(self, values: Values, context: RunContext) -> None:
        tensor: Tensor | SparseTensor = values[self.inputs[0]]
        (name,) = self.outputs
        stays = self._only_an_output and name in context.device_outputs
        if stays or isinstance(tensor, SparseTensor):  # A sparse value never left the host.
            values[name] = tensor
        else:
            values[name] = to_device(tensor, CPU).numpy()

    def explain(self) -> list[ExplainRow]:
        reader = "the caller" if self._only_an_output else "a node that runs on the CPU"
        return self._row(f"copies {self.outputs[0]!r} to the host, for {reader}")


def device_inputs(steps: Sequence[Step]) -> set[str]:
    """The values that are only ever uploaded, and so may be fed in device memory."""
    uploaded = {step.inputs[0] for step in steps if isinstance(step, UploadStep)}
    return uploaded.difference(*(step.inputs for step in steps if not isinstance(step, UploadStep)))
