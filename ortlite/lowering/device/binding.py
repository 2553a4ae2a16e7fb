"""A region's nodes as one script, at sizes that may be variables."""

from __future__ import annotations

import contextlib
import math
import operator
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ortlite.framework.arrays import Array, Shape, address_of
from ortlite.framework.element_types import DType
from ortlite.framework.status import Error, invalid_argument
from ortlite.framework.tensor import Tensor
from ortlite.graph.fused import FusedNode
from ortlite.graph.ir import Constant, Graph, Node
from ortlite.kernels.device.calls import Calls
from ortlite.kernels.device.layout import contiguous
from ortlite.kernels.device.script import Script
from ortlite.kernels.dispatch import prepare
from ortlite.kernels.numpy.common import check_indices
from ortlite.kernels.windows import per_axis
from ortlite.lowering.device.operations import head_of, is_lookup
from ortlite.lowering.device.placement import RegionNode, reads_shape
from ortlite.lowering.device.views import WHOLE_VIEWS
from ortlite.lowering.device.weights import Weight, Weights
from ortlite.lowering.size_rules import read_shape, work_out
from ortlite.plan.pending import Pending, derive, measure
from ortlite.plan.views import View, contiguous_strides
from ortlite.sparse.everyday import to_device
from ortlite.sparse.host import read_only

_LAYOUT, _TENSOR = operator.attrgetter("layout"), operator.attrgetter("tensor")


class Binding(NamedTuple):
    calls: Calls
    inputs: dict[str, View]
    results: dict[str, View]  # contiguous
    outlines: dict[str, Array]
    offsets: dict[int, int]  # of each buffer in the workspace
    workspace_bytes: int
    known: list[_Known]  # what shape arithmetic made for the kernels
    checks: list[None]  # A plan makes them again, and so refuses what they refuse.
    ends: dict[Node, int]  # how many calls there are after each node

    @property
    def uploaded_bytes(self) -> int:
        return sum(each.uploaded_bytes for each in self.known)


@dataclass(frozen=True)
class _Known:
    tensor: Tensor
    layout: tuple[int, ...]  # the offset, the shape and the strides
    uploaded_bytes: int


def outline(shape: Shape) -> Array:
    """An array that serves only for its shape."""
    return np.broadcast_to(np.float32(0), shape)


class RegionBinder:
    """Puts a region's weights on the device, and keeps on the host only what the host reads."""

    def __init__(self, region: RegionNode, weights: Weights) -> None:
        graph = region.graph
        self.nodes, self.operations, self.shared = graph.nodes, region.operations, weights
        self.arithmetic = {
            node: prepare(node) for node in self.nodes if node not in self.operations
        }
        self.weights = {node: self._weights_of(node, graph) for node in self.operations}
        self.literals = {node: self._literals_of(node, graph) for node in self.operations}
        self._lookups = [node for node in self.operations if is_lookup(node)]
        self._results, self._outlines = list(region.results), list(region.outlines)
        hosted = {name for node in self.arithmetic for name in node.inputs}
        hosted.update(name for each in self.operations.values() for name in each.parameters)
        hosted.update(node.inputs[1] for node in self._lookups)
        self.constants = {n: read_only(c) for n, c in graph.constants.items() if n in hosted}
        self._tables = self._cut_tables(graph)

    def _weights_of(self, node: Node, graph: Graph) -> dict[int, Weight]:
        """Its constant data, by their place."""
        head, weights = head_of(node), {}
        for slot, name in enumerate(self.operations[node].data):
            if name in graph.constants:
                place = slot if node.op_type == head.op_type else None  # Attention takes none.
                weights[slot] = self.shared.add(name, graph.constants[name], head, place)
        if head.op_type == "Conv" and 1 in weights:  # so that no run has to upload its table
            shape = weights[1].value.shape[1:]
            with contextlib.suppress(Error):  # A run says what is wrong.
                stated = head.attributes.get("dilations")
                if len(shape) > 1 and (
                    math.prod(shape[1:]) > 1 or any(head.attributes.get("pads", ()))
                ):
                    self.shared.taps(shape, per_axis("dilations", stated, len(shape) - 1, 1))
        return weights

    def _literals_of(self, node: Node, graph: Graph) -> dict[str, Constant]:
        """The constants that have become part of its formula."""
        if isinstance(node, FusedNode):
            return node.literals
        operation = self.operations[node]
        others = set(node.inputs) - {*operation.data, *operation.parameters}
        return {name: graph.constants[name] for name in others & graph.constants.keys()}

    def _cut_tables(self, graph: Graph) -> list[tuple[Array, Tensor]]:
        """The constants that shape arithmetic only cuts to size for kernels, such as positions."""
        cutters = {
            node.outputs[0]: node
            for node in self.arithmetic
            if node.op_type in (*WHOLE_VIEWS, "Slice")
        }
        tables = {}
        for node, operation in self.operations.items():
            for name in cutters.keys() & operation.data:
                while name in cutters:
                    name = cutters[name].inputs[0]
                table = self.constants.get(name)
                if isinstance(table, np.ndarray) and table.flags.c_contiguous:
                    there = self.shared.add(name, table, node, None).value
                    if isinstance(there, Tensor) and there.dtype == table.dtype:
                        tables[name] = table, there
        return list(tables.values())

    def check_indices(self, host: Mapping[str, Any]) -> list[None]:
        """Refuse an index out of range, among those that are at hand."""
        return [
            derive(self._check_lookup, node, indices)
            for node in self._lookups
            if isinstance(indices := host.get(node.inputs[1]), np.ndarray | Pending)
        ]

    def _check_lookup(self, node: Node, indices: Array) -> None:
        table = self.weights[node][0].value.shape
        try:
            check_indices(indices, 0, table[0])
        except IndexError as error:
            given = f"{node.inputs[0]!r} {table}, {node.inputs[1]!r} {indices.shape}"
            raise invalid_argument(f"{node}: {error}; given {given}") from None

    def bind(
        self, shapes: Mapping[str, Shape], dtypes: Mapping[str, DType], given: Mapping[str, Any]
    ) -> Binding:
        """The inputs with `dtypes` are on the device, and those `given` on the host."""
        script = Script(self.shared.device)
        inputs = {name: script.allocate(shapes[name], dtype) for name, dtype in dtypes.items()}
        host: dict[str, Any] = {"": None, **self.constants, **given}
        views, ends, known = dict(inputs), {}, list[_Known]()

        def shape_of(name: str) -> Shape:
            if name in shapes:
                return shapes[name]
            return tuple((views[name] if name in views else host[name]).shape)

        for node in self.nodes:
            if node in self.arithmetic:
                if reads_shape(node):
                    made = [read_shape(node, shape_of(node.inputs[0]))]
                else:
                    made = list(work_out(self.arithmetic[node], [host[n] for n in node.inputs]))
                host.update(zip(node.outputs, made, strict=True))
                host[""] = None
                continue
            operation, weights, data = self.operations[node], self.weights[node], list[Any]()
            for slot, name in enumerate(operation.data):
                if slot not in weights and name not in views:
                    known.append(derive(self._put_there, host[name]))
                    views[name] = _view_of(script, known[-1], host[name].dtype)
                data.append(weights[slot].value if slot in weights else views[name])
            results = self.bind_node(script, node, data, [host[n] for n in operation.parameters])
            views.update(zip(node.outputs, results, strict=False))
            ends[node] = len(script)
        finished = {name: contiguous(script, views[name]) for name in self._results}
        outlines = {name: derive(outline, views[name].shape) for name in self._outlines}
        workspace = script.place(list(inputs.values()), list(finished.values()))
        checks = self.check_indices(host)
        return Binding(script.calls, inputs, finished, outlines, *workspace, known, checks, ends)

    def bind_node(
        self, script: Script, node: Node, data: list[Any], parameters: list[Any]
    ) -> list[View]:
        """`data` holds views, tensors and sparse matrices."""
        views = [script.hold(each) if isinstance(each, Tensor) else each for each in data]
        results = self.operations[node].bind(script, self.shared, [*views, *parameters])
        return [results] if isinstance(results, View) else results

    def _put_there(self, array: Array) -> _Known:
        """A result of shape arithmetic on the device: a view of a table, or else a copy."""
        for table, there in self._tables:
            offset = address_of(array) - address_of(table)
            if 0 <= offset < table.nbytes and array.dtype == table.dtype and array.size:
                return _Known(there, (offset, *array.shape, *View.of(array, 0).strides), 0)
        once = array[(*(slice(None if stride else 1) for stride in array.strides), ...)]
        copy = to_device(once if array.size else array, self.shared.device)
        view = View(0, 0, copy.shape, contiguous_strides(copy.shape)).broadcast_to(array.shape)
        return _Known(copy, (0, *view.shape, *view.strides), copy.nbytes)


def _view_of(script: Script, known: _Known, dtype: DType) -> View:
    offset, *axes = measure(known, _LAYOUT)
    slot, rank = script.slot_for(derive(_TENSOR, known)), len(axes) // 2
    return View(slot, offset, tuple(axes[:rank]), tuple(axes[rank:]), dtype)
