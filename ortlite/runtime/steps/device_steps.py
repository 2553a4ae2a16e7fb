"""The steps of nodes that are placed on a device, and of the copies at its border."""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ortlite.allocators import get_allocator
from ortlite.devices.discovery import get_driver
from ortlite.framework.device import CPU, Device
from ortlite.framework.sparse_tensor import SparseTensor
from ortlite.framework.status import Error, StatusCode
from ortlite.framework.tensor import Tensor
from ortlite.graph.ir import Constant, Graph, Node
from ortlite.kernels.device.launch import clone
from ortlite.kernels.device.operators import Operator, find_operator
from ortlite.kernels.device.packing import (
    is_transposed,
    pack,
    takes_sparse,
    why_dense,
)
from ortlite.kernels.device.products import Factor, Sparse
from ortlite.kernels.dispatch import prepare
from ortlite.kernels.registry import find_kernel
from ortlite.kernels.sparse.weights import as_weight, skips_absent
from ortlite.lowering.device.placement import UPLOAD
from ortlite.optimizer.settings import Settings
from ortlite.runtime.explain import ExplainRow, Kind
from ortlite.runtime.profiler import Profiler
from ortlite.runtime.steps.step import RunContext, Step, Values
from ortlite.sparse.everyday import to_device
from ortlite.sparse.host import count_nonzeros, densify


@dataclass(frozen=True)
class Weight:
    """A constant in device memory."""

    value: Factor
    density: float | None
    reason: str

    @property
    def nbytes(self) -> int:
        parts = self.value.parts if isinstance(self.value, Sparse) else (self.value,)
        return sum(part.nbytes for part in parts)


class DeviceSteps:
    """Makes the steps of one graph. A constant that several of them read goes up once."""

    def __init__(self, graph: Graph, settings: Settings) -> None:
        self._graph = graph
        self._constants = graph.constants
        self._settings = settings
        self._device = Device.parse(settings.device)
        self._on_device: dict[tuple[str, tuple[bool, bool] | None], Factor] = {}

    def step(self, node: Node) -> Step:
        operator = find_operator(node)
        if operator is not None:
            operands = enumerate(node.inputs[: operator.operands])
            weights = {i: self._weight(node, i) for i, name in operands if name in self._constants}
            return KernelStep(node, operator, weights)
        if node.op_type == UPLOAD:
            return UploadStep(node)
        return DownloadStep(node, only_an_output=node.outputs[0] not in self._read)

    @functools.cached_property
    def _read(self) -> set[str]:
        return set(self._graph.consumers())

    def _weight(self, node: Node, slot: int) -> Weight:
        name = node.inputs[slot]
        constant = self._constants[name]
        density = self._density(name)
        if not takes_sparse(node, slot, constant.ndim):
            reason = None
        elif self._settings.sparse_kernels:
            reason = why_dense(node, constant, density)
        else:
            reason = "sparse_kernels is 'off'"
        key = name, (is_transposed(node, slot), skips_absent(node)) if reason == "" else None
        if key not in self._on_device:
            self._on_device[key] = (
                pack(node, slot, as_weight(constant), self._device)
                if reason == ""
                else _dense_on(self._device, constant, node, name)
            )
        value = self._on_device[key]
        if isinstance(value, Sparse):
            reason = f"the weight is on the device as {value}"
        elif reason is None and isinstance(constant, SparseTensor):
            reason = f"no sparse device kernel takes {name!r}, so it was made dense"
        return Weight(value, density, reason or "")

    def _density(self, name: str) -> float | None:
        constant = self._constants[name]
        return count_nonzeros(constant) / constant.size if constant.size else None


class DeviceStep(Step):
    def __init__(self, node: Node) -> None:
        self.inputs = [name for name in node.inputs if name]
        self.outputs = node.outputs[:1]
        self._node = node
        self._device = Device.parse(node.device)

    def profile(self, values: Values, context: RunContext, profiler: Profiler) -> None:
        start = time.perf_counter_ns()
        self.run(values, context)
        get_driver(self._device).synchronize()  # running only queues the work
        profiler.record_step(self.explain()[0], start, time.perf_counter_ns())

    def release_memory(self) -> None:
        get_allocator(self._device).shrink()

    def _row(self, reason: str, kind: Kind = "dense", **weights: Any) -> list[ExplainRow]:
        node = self._node
        return [ExplainRow(node.name, node.op_type, kind, node.device, reason=reason, **weights)]


class UploadStep(DeviceStep):
    def run(self, values: Values, context: RunContext) -> None:
        value = values[self.inputs[0]]
        # The form in which a sparse value goes up depends on the node that reads it.
        target = CPU if isinstance(value, SparseTensor) else self._device
        values[self.outputs[0]] = to_device(value, target)

    def explain(self) -> list[ExplainRow]:
        return self._row(f"copies {self.inputs[0]!r} to the device, unless it is fed there")


class DownloadStep(DeviceStep):
    def __init__(self, node: Node, *, only_an_output: bool) -> None:
        super().__init__(node)
        self._only_an_output = only_an_output

    def run(self, values: Values, context: RunContext) -> None:
        tensor: Tensor | SparseTensor = values[self.inputs[0]]
        (name,) = self.outputs
        if isinstance(tensor, SparseTensor):  # it never left the host
            values[name] = tensor
        elif self._only_an_output and name in context.device_outputs:
            values[name] = clone(tensor)  # it may be a view of a feed, or of another output
        else:
            values[name] = to_device(tensor, CPU).numpy()

    def explain(self) -> list[ExplainRow]:
        reader = "the caller" if self._only_an_output else "a node that runs on the CPU"
        return self._row(f"copies {self.outputs[0]!r} to the host, for {reader}")


class KernelStep(DeviceStep):
    """`weights` holds the constant operands, by their place among the node's inputs."""

    def __init__(self, node: Node, operator: Operator, weights: dict[int, Weight]) -> None:
        super().__init__(node)
        self.inputs = [name for i, name in enumerate(node.inputs) if name and i not in weights]
        self._operator = operator
        self._weights = weights
        self._on_host = prepare(node)  # which also refuses attributes that do not fit
        self._operand_count = len(node.inputs[: operator.operands])
        self._was_fed_sparse = False
        self._ran_on_host = False

    def run(self, values: Values, context: RunContext) -> None:
        on_host = self._ran_on_host = self._keeps_sparse_on_host(values)
        if on_host:
            values[self.outputs[0]] = self._run_on_host(values)
            return
        inputs = [self._input(slot, name, values) for slot, name in enumerate(self._node.inputs)]
        if self._operator.run is None:
            values[self.outputs[0]] = self._run_on_shape(*inputs)
            return
        try:
            values[self.outputs[0]] = self._operator.run(self._node, *inputs)
        except Error as error:
            raise self._failure(error.status.code, error, inputs) from error
        except ValueError as error:
            raise self._failure(StatusCode.INVALID_ARGUMENT, error, inputs) from error

    def _keeps_sparse_on_host(self, values: Values) -> bool:
        """A device has sparse kernels only for products of one such operand."""
        sparse = sum(isinstance(values[name], SparseTensor) for name in self.inputs)
        is_heavy = self._operator.cost == "heavy"
        if is_heavy and any(isinstance(each.value, Sparse) for each in self._weights.values()):
            return False
        return sparse > is_heavy and find_kernel(self._node, "sparse") is not None

    def _run_on_host(self, values: Values) -> Any:
        inputs = []
        for slot, name in enumerate(self._node.inputs):
            value = self._operand(slot, name, values)
            inputs.append(to_device(value, CPU).numpy() if isinstance(value, Tensor) else value)
        result = self._on_host(*inputs)[0]
        stays = isinstance(result, SparseTensor) or self._operator.cost == "shape"
        return result if stays else to_device(result, self._device)

    def _operand(self, slot: int, name: str, values: Values) -> Any:
        if slot in self._weights:
            return self._weights[slot].value
        return values[name] if name else None

    def _input(self, slot: int, name: str, values: Values) -> Any:
        value = self._operand(slot, name, values)
        if not isinstance(value, SparseTensor):
            return value
        if slot >= self._operand_count:
            return densify(value)
        if takes_sparse(self._node, slot, value.ndim):
            self._was_fed_sparse = True
            return pack(self._node, slot, value, self._device)
        return _dense_on(self._device, value, self._node, name)

    def _run_on_shape(self, x: Tensor, *rest: Any) -> Any:
        (result,) = self._on_host(np.broadcast_to(np.float32(0), x.shape), *rest)
        return result if self._operator.cost == "shape" else x.reshape(result.shape)

    def _failure(self, code: StatusCode, error: Exception, inputs: list[Any]) -> Error:
        given = []
        for slot, (name, value) in enumerate(zip(self._node.inputs, inputs, strict=True)):
            if name:
                flipped = isinstance(value, Sparse) and is_transposed(self._node, slot)
                given.append(f"{name!r} {value.shape[:: -1 if flipped else 1]}")
        return Error(code, f"{self._node}: {error}; given {', '.join(given)}")

    def explain(self) -> list[ExplainRow]:
        if self._ran_on_host:
            reason = "an operand was sparse in the latest run, and only the CPU keeps it so"
            return [ExplainRow(self._node.name, self._node.op_type, "sparse", reason=reason)]
        weights = self._weights.values()
        main = max(weights, key=lambda weight: math.prod(weight.value.shape), default=None)
        reason = next((weight.reason for weight in weights if weight.reason), "")
        is_sparse = any(isinstance(weight.value, Sparse) for weight in weights)
        if self._was_fed_sparse and not is_sparse:
            is_sparse, reason = True, "a sparse operand goes to the device as it is, in each run"
        elif self._operator.run is None:
            reason = "needs only its operand's shape, and moves no data"
        return self._row(
            reason or "a device kernel",
            "sparse" if is_sparse else "dense",
            weights=tuple(dict.fromkeys(self._node.inputs[slot] for slot in self._weights)),
            density=main and main.density,
            weight_bytes=sum(weight.nbytes for weight in weights),
        )


def device_inputs(steps: Sequence[Step]) -> set[str]:
    """The values that are only ever uploaded, and so may be fed in device memory."""
    uploaded = {step.inputs[0] for step in steps if isinstance(step, UploadStep)}
    return uploaded.difference(*(step.inputs for step in steps if not isinstance(step, UploadStep)))


def _dense_on(device: Device, value: Constant, node: Node, name: str) -> Tensor:
    if isinstance(value, SparseTensor):
        value = densify(value, f"the dense copy of sparse {name!r} that {node} needs")
    return to_device(value, device)
