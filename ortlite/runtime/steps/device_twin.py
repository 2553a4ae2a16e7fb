"""A device region's nodes one at a time, for inputs that cannot be bound as a whole.

A sparse operand goes to the device only for a product. A node that the device cannot take runs as
the nodes that it replaced, on NumPy kernels, which also word any error.
"""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from ortlite.devices.discovery import get_driver
from ortlite.framework.device import CPU
from ortlite.framework.sparse_tensor import SparseTensor
from ortlite.framework.status import Error, StatusCode
from ortlite.framework.tensor import Tensor
from ortlite.graph.fused import FusedNode
from ortlite.graph.ir import Node
from ortlite.kernels.device.layout import contiguous
from ortlite.kernels.device.packing import is_transposed, pack, takes_sparse
from ortlite.kernels.device.products import Sparse
from ortlite.kernels.device.script import Script
from ortlite.kernels.dispatch import prepare
from ortlite.lowering.device.binding import RegionBinder, outline
from ortlite.lowering.device.operations import Cost, head_of
from ortlite.lowering.device.placement import reads_shape
from ortlite.lowering.device.weights import dense_on
from ortlite.plan.views import UnbindableError
from ortlite.runtime.steps.step import RunContext, Values
from ortlite.sparse.everyday import to_device

# The fields of a node's ExplainRow that a run has changed.
Notes: TypeAlias = dict[Node, dict[str, Any]]

_FED_SPARSE = {
    "kind": "sparse",
    "reason": "a sparse operand goes to the device as it is, in each run",
}
_KEPT_SPARSE = "an operand was sparse in the latest run, and only the CPU keeps it so"
_REFUSED = "device kernels could not take the operands of the latest run"


class Twin:
    def __init__(self, binder: RegionBinder, outputs: list[str]) -> None:
        self._binder, self._device = binder, binder.shared.device
        self._prepared = functools.cache(prepare)
        last = {name: node for node in binder.nodes for name in node.inputs}
        self._last_readers = {name: node for name, node in last.items() if name not in outputs}
        self._outputs = outputs

    def run(
        self,
        tensors: Values,
        host: Values,
        context: RunContext,
        record: Callable[[Node, int], None] | None,
    ) -> tuple[Values, Notes]:
        """The outputs, on the device unless they are sparse. `record` takes when a node began."""
        binder, notes = self._binder, Notes()
        values = {**binder.constants, **host, **tensors}
        for node in binder.nodes:
            context.check_stop()
            start = time.perf_counter_ns()
            if node in binder.arithmetic:
                given = [values.get(name) for name in node.inputs]
                given = [outline(values[node.inputs[0]].shape)] if reads_shape(node) else given
                results = list(binder.arithmetic[node](*given))
            else:
                results = self._run_node(node, values, notes)
            values.update((n, x) for n, x in zip(node.outputs, results, strict=False) if n)
            for name in node.inputs:
                if self._last_readers.get(name) is node:
                    values.pop(name, None)
            if record is not None:
                get_driver(self._device).synchronize()
                record(node, start)
        return {name: self._there(values[name]) for name in self._outputs}, notes

    def _there(self, value: Any) -> Any:
        return to_device(value, self._device) if isinstance(value, np.ndarray) else value

    def _run_node(self, node: Node, values: Values, notes: Notes) -> list[Any]:
        operation, weights = self._binder.operations[node], self._binder.weights[node]
        data = [
            weights[slot].value if slot in weights else values[name]
            for slot, name in enumerate(operation.data)
        ]
        parameters = [_on_host(values.get(name)) for name in operation.parameters]
        self._binder.check_indices({name: values.get(name) for name in node.inputs})
        is_packed = any(isinstance(each, Sparse) for each in data)
        sparse = sum(isinstance(each, SparseTensor) for each in (*data, *parameters))
        takes_one = operation.cost is Cost.HEAVY and node.op_type == head_of(node).op_type
        if sparse > takes_one and not is_packed:
            notes[node] = {"kind": "sparse", "device": "cpu", "reason": _KEPT_SPARSE}
            return self._run_on_host(node, data, parameters)
        operands = [self._operand(node, slot, each) for slot, each in enumerate(data)]
        if not is_packed and any(isinstance(each, Sparse) for each in operands):
            notes[node] = _FED_SPARSE
        try:
            script = Script(self._device)
            views = self._binder.bind_node(script, node, operands, parameters)
            return script.run(*[contiguous(script, view) for view in views])
        except (Error, ValueError, UnbindableError) as error:
            code = error.status.code if isinstance(error, Error) else StatusCode.INVALID_ARGUMENT
            if is_packed or code in (StatusCode.DEVICE_ERROR, StatusCode.OUT_OF_MEMORY):
                raise Error(code, f"{node}: {error}; given {self._listed(node, data)}") from error
        notes[node] = {"kind": "numpy", "device": "cpu", "reason": _REFUSED}
        return self._run_on_host(node, data, parameters)

    def _operand(self, node: Node, slot: int, value: Any) -> Any:
        if not isinstance(value, SparseTensor):
            return self._there(value)
        if takes_sparse(head := head_of(node), slot, value.ndim):
            return pack(head, slot, value, self._device)
        return dense_on(self._device, value, node, self._binder.operations[node].data[slot])

    def _run_on_host(self, node: Node, data: list[Any], parameters: list[Any]) -> list[Any]:
        operation = self._binder.operations[node]
        values: Values = {**self._binder.literals[node], "": None}
        values.update(zip(operation.data, map(_on_host, data), strict=True))
        values.update(zip(operation.parameters, parameters, strict=True))
        for part in node.origin if isinstance(node, FusedNode) else [node]:
            results = self._prepared(part)(*[values[name] for name in part.inputs])
            values.update((n, x) for n, x in zip(part.outputs, results, strict=True) if n)
        return [values[name] for name in node.outputs]

    def _listed(self, node: Node, data: list[Any]) -> str:
        given = []
        for slot, name in enumerate(self._binder.operations[node].data):
            value = data[slot]
            flipped = isinstance(value, Sparse) and is_transposed(head_of(node), slot)
            given.append(f"{name!r} {value.shape[:: -1 if flipped else 1]}")
        return ", ".join(given)


def _on_host(value: Any) -> Any:
    return to_device(value, CPU).numpy() if isinstance(value, Tensor) else value
