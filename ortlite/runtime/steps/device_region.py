"""A run of device kernels, with the views and shape arithmetic between them, as one step."""

from __future__ import annotations

import dataclasses
import functools
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from ortlite.devices.discovery import get_driver
from ortlite.devices.driver import Launch
from ortlite.framework.status import Error, StatusCode
from ortlite.framework.tensor import Tensor
from ortlite.graph.fused import FusedNode
from ortlite.graph.ir import Node
from ortlite.kernels.device.products import Sparse
from ortlite.lowering.device.binding import Binding, RegionBinder, outline
from ortlite.lowering.device.placement import RegionNode
from ortlite.lowering.device.weights import Weights
from ortlite.lowering.size_ranges import SizeRanges
from ortlite.plan.views import UnbindableError
from ortlite.runtime.explain import ExplainRow
from ortlite.runtime.profiler import Profiler
from ortlite.runtime.steps.device_twin import Twin
from ortlite.runtime.steps.device_workspace import Job, Workspace
from ortlite.runtime.steps.step import RunContext, Step, Values

_MOST_BINDINGS = 64
_MOST_UPLOADED_BYTES = 64 << 20


class DeviceRegion(Step):
    """Bound once for a range of input shapes. What cannot be bound runs node by node."""

    def __init__(self, region: RegionNode, weights: Weights, workspace: Workspace) -> None:
        self.inputs, self.outputs = region.inputs, region.outputs
        self._binder, self._workspace = RegionBinder(region, weights), workspace
        self._twin = Twin(self._binder, [*region.results, *region.outlines])
        # Without its graph, which holds the weights as they were on the host.
        self._names = dataclasses.replace(region, graph=region.graph.part([], []))
        self._rows = self._kernel_rows()
        self._notes: dict[Node, dict[str, Any]] = {}  # how the latest run differed from the rows
        self._ranges = SizeRanges[Binding]()
        self._jobs: dict[Hashable, Job] = {}  # the latest used is the last
        self._lock = threading.Lock()

    def run(self, values: Values, context: RunContext) -> None:
        self._run(values, context, None)

    def profile(self, values: Values, context: RunContext, profiler: Profiler) -> None:
        self._run(values, context, profiler)

    def explain(self) -> list[ExplainRow]:
        notes = self._notes
        rows = [dataclasses.replace(row, **notes.get(n, {})) for n, row in self._rows.items()]
        if arithmetic := list(self._binder.arithmetic):
            first, count = arithmetic[0], len(arithmetic)
            nodes = "shape arithmetic" if count == 1 else f"{count} nodes of shape arithmetic"
            reason = f"{nodes}, worked out with the plan's sizes"
            rows.insert(0, ExplainRow(first.name, first.op_type, "numpy", reason=reason))
        return rows

    def release_memory(self) -> None:
        with self._lock:
            self._jobs.clear()
            self._ranges.forget()
        self._workspace.release()

    def _run(self, values: Values, context: RunContext, profiler: Profiler | None) -> None:
        names = self._names
        tensors = {name: values[twin] for name, twin in names.by_layout.items()}
        host = {name: outline(values[other].shape) for name, other in names.by_shape.items()}
        host |= {name: values[name] for name in names.by_value}
        self._binder.check_indices({name: values[name] for name in names.indices})
        if (done := self._run_whole(tensors, host, profiler)) is not None:
            (results, outlines), self._notes = done, {}
        else:
            record = None if profiler is None else functools.partial(self._record, profiler)
            results, self._notes = self._twin.run(tensors, host, context, record)
            outlines = {name: outline(results[name].shape) for name in names.outlines}
        values.update({twin: results[name] for name, twin in names.results.items()})
        values.update({other: outlines[name] for name, other in names.outlines.items()})

    def _run_whole(
        self, tensors: Values, host: Values, profiler: Profiler | None
    ) -> tuple[Values, Values] | None:
        """None for a sparse input, operands that do not fit, or no room for a workspace."""
        if not all(isinstance(each, Tensor) for each in tensors.values()):
            return None
        if not all(isinstance(each, np.ndarray) for each in host.values()):
            return None
        try:
            job = self._job(tensors, host)
            queue = None if profiler is None else self._timed(job.binding, profiler)
            return self._workspace.run(job, tensors, queue), job.binding.outlines
        except (ValueError, UnbindableError):
            return None
        except Error as error:
            if error.status.code is StatusCode.DEVICE_ERROR:
                raise
            return None

    def _job(self, tensors: Values, host: Values) -> Job:
        inputs, by_value = tensors | host, self._names.by_value
        shapes = [each.shape for each in inputs.values()]
        key = (*shapes, *(host[name].tobytes() for name in by_value))

        def bind(parts: list[Any], given: list[Any]) -> Binding:
            return self._binder.bind(
                dict(zip(inputs, map(tuple, parts), strict=True)),
                {name: tensor.dtype for name, tensor in tensors.items()},
                dict(zip(by_value, given, strict=True)),
            )

        with self._lock:
            kept = self._jobs
            if (job := kept.pop(key, None)) is None:
                given = [host[name].copy() for name in by_value]
                job = Job(self._ranges.bind(None, shapes, given, bind))
                while kept and (
                    len(kept) >= _MOST_BINDINGS
                    or sum(each.binding.uploaded_bytes for each in kept.values())
                    > _MOST_UPLOADED_BYTES
                ):
                    del kept[next(iter(kept))]
            kept[key] = job
        return job

    def _timed(self, binding: Binding, profiler: Profiler) -> Callable[[Sequence[Launch]], None]:
        """Copies between layouts count toward the kernel that follows them, or the last."""

        def queue(launches: Sequence[Launch]) -> None:
            driver, first = get_driver(binding.calls.device), 0
            ends = {node: binding.ends[node] for node in self._rows}
            for node, end in (ends | {list(ends)[-1]: len(launches)}).items():
                start = time.perf_counter_ns()
                for launch in launches[first:end]:
                    driver.launch(*launch)
                driver.synchronize()
                self._record(profiler, node, start)
                first = end

        return queue

    def _record(self, profiler: Profiler, node: Node, start: int) -> None:
        if node in self._rows:
            profiler.record_step(self._rows[node], start, time.perf_counter_ns())

    def _kernel_rows(self) -> dict[Node, ExplainRow]:
        operations = self._binder.operations
        listed = [node for node, operation in operations.items() if not operation.is_view]
        return {node: self._row(node) for node in listed or operations}

    def _row(self, node: Node) -> ExplainRow:
        weights, data = self._binder.weights[node], self._binder.operations[node].data
        named = {data[slot]: weight for slot, weight in weights.items()}
        main = max(named.values(), key=lambda weight: weight.size, default=None)
        reason = next((each.reason for each in named.values() if each.reason), "a device kernel")
        origin = node.origin if isinstance(node, FusedNode) else []
        if len(fused := list(dict.fromkeys(each.op_type for each in origin))) > 1:
            reason += f"; fuses {', '.join(fused)}"
        return ExplainRow(
            node.name,
            node.op_type,
            "sparse" if any(isinstance(w.value, Sparse) for w in weights.values()) else "dense",
            self._names.device,
            weights=tuple(named),
            density=None if main is None else main.density,
            weight_bytes=sum(weight.nbytes for weight in named.values()),
            reason=reason,
        )
