"""A run of generated kernels, with the views and shape arithmetic between them, as one step."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import time
from collections.abc import Hashable

import numpy as np

from ortlite.graph.ir import Graph, Node
from ortlite.kernels.cpu.operation import FusedNode
from ortlite.kernels.cpu.views import UnbindableError
from ortlite.optimizer.settings import Settings
from ortlite.runtime.explain import ExplainRow
from ortlite.runtime.numpy_step import NumpyStep
from ortlite.runtime.profiler import Profiler
from ortlite.runtime.program import Program
from ortlite.runtime.region_binding import BoundRegion, RegionBinder
from ortlite.runtime.step import RunContext, Step, Values
from ortlite.runtime.workspace import Workspaces

_MOST_BINDINGS = 256
_MOST_BINDING_BYTES = 8 << 20


class Region(Step):
    """Bound once for each set of input shapes, and then run in one native call.

    Inputs that generated kernels cannot take, such as sparse or empty ones, make it run node by
    node, and only the nodes that meet them fall back to their NumPy twins.
    """

    def __init__(
        self, graph: Graph, once: set[Node], settings: Settings, workspaces: Workspaces
    ) -> None:
        """`graph` is the region's own; `once` holds the nodes that are shape arithmetic."""
        self.inputs, self.outputs = graph.inputs, graph.outputs
        self._graph, self._settings, self._workspaces = graph, settings, workspaces
        self._once = [node for node in graph.nodes if node in once]
        self._fused = [node for node in graph.nodes if isinstance(node, FusedNode)]
        self._binder = RegionBinder(graph, once, settings.threads)
        self._bindings: dict[Hashable, BoundRegion | None] = {}
        self._fallback: Program | None = None
        self._was_fed_sparse = False

    def run(self, values: Values, context: RunContext) -> None:
        bound = self._bound(values)
        if bound is None:
            self._fall_back(values, context)
            return
        values.update(bound.known)
        if bound.computed:
            inputs = [values[name] for name in self._binder.by_layout]
            values.update(
                zip(bound.computed, self._workspaces.run(bound.binding, inputs), strict=True)
            )

    def profile(self, values: Values, context: RunContext, profiler: Profiler) -> None:
        start = time.perf_counter_ns()
        bound = self._bound(values)
        if bound is None:
            self._fall_back(values, context)
            return
        rows = list(self._rows)
        if self._once:
            profiler.record_step(rows.pop(0), start, time.perf_counter_ns())
        values.update(bound.known)
        # Copies between layouts count toward the kernel that follows them, or the last.
        edges = itertools.pairwise([0, *bound.stage_ends[:-1], bound.binding.script.stage_count])
        timed = [
            (range(*edge), functools.partial(profiler.record_step, row))
            for edge, row in zip(edges, rows, strict=False)
        ]
        inputs = [values[name] for name in self._binder.by_layout]
        values.update(
            zip(bound.computed, self._workspaces.run(bound.binding, inputs, timed), strict=True)
        )

    def explain(self) -> list[ExplainRow]:
        fallback = self._fallback
        return fallback.explain() if fallback and self._was_fed_sparse else list(self._rows)

    def release_memory(self) -> None:
        self._bindings = {}
        self._fallback = None
        self._workspaces.release()

    def _bound(self, values: Values) -> BoundRegion | None:
        binder = self._binder
        key: list[Hashable] = [values[name].shape for name in binder.by_shape]
        for name in binder.by_layout + binder.by_value:
            array = values[name]
            self._was_fed_sparse = type(array) is not np.ndarray
            if self._was_fed_sparse:
                return None
            if not array.flags.aligned:
                array = values[name] = array.copy()
            key += (array.shape, array.strides)
        key += [values[name].tobytes() for name in binder.by_value]
        bindings, frozen = self._bindings, tuple(key)
        try:
            return bindings[frozen]
        except KeyError:
            pass
        try:
            bound = binder.bind(values)
        except UnbindableError:
            bound = None
        _make_room(bindings)
        bindings[frozen] = bound
        return bound

    def _fall_back(self, values: Values, context: RunContext) -> None:
        program = self._fallback = self._fallback or self._node_by_node()
        own = {name: values[name] for name in self.inputs}
        program.run(own, program.outputs, context)
        values.update({name: own[name] for name in self.outputs})

    def _node_by_node(self) -> Program:
        graph, settings = self._graph, self._settings
        if self._fused == graph.nodes and len(graph.nodes) == 1:
            (node,) = self._fused
            constants = {**graph.constants, **node.literals, **node.operation.unpacked()}
            graph = dataclasses.replace(graph, nodes=node.origin, constants=constants)
        reason = "generated kernels take no sparse input, and this is or follows one"
        steps = [
            Region(part_of(graph, [node], node.outputs), set(), settings, self._workspaces)
            if isinstance(node, FusedNode)
            else NumpyStep(node, graph, settings, reason)
            for node in graph.nodes
        ]
        return Program(steps, graph.constants, graph.outputs)

    @functools.cached_property
    def _rows(self) -> list[ExplainRow]:
        rows = [_row(node, self._graph) for node in self._fused]
        if self._once:
            first, count = self._once[0], len(self._once)
            nodes = "shape arithmetic" if count == 1 else f"{count} nodes of shape arithmetic"
            reason = f"{nodes}, worked out once for each input shape"
            rows.insert(0, ExplainRow(first.name, first.op_type, "numpy", reason=reason))
        return rows


def part_of(graph: Graph, nodes: list[Node], outputs: list[str]) -> Graph:
    """A graph of some of `graph`'s nodes, with only the constants and types that they use."""
    part = Graph(nodes, [], outputs)
    read = part.captures()
    part.inputs = [name for name in read if name not in graph.constants]
    part.constants = {name: graph.constants[name] for name in read if name in graph.constants}
    part.types = {name: graph.type_of(name) for name in [*read, *part.producers()]}
    return part


def _make_room(bindings: dict[Hashable, BoundRegion | None]) -> None:
    """Drop the oldest. Other threads may be doing the same."""
    sizes = [(key, bound.nbytes if bound else 0) for key, bound in bindings.copy().items()]
    count, total = len(sizes), sum(size for _, size in sizes)
    for key, size in sizes:
        if count < _MOST_BINDINGS and total < _MOST_BINDING_BYTES:
            break
        bindings.pop(key, None)
        count, total = count - 1, total - size


def _row(node: FusedNode, graph: Graph) -> ExplainRow:
    packed = node.operation.weights()
    others = {name: graph.constants[name] for name in node.inputs if name in graph.constants}
    main = next(iter(packed.values()), None)
    fused = list(dict.fromkeys(each.op_type for each in node.origin))
    return ExplainRow(
        node.name,
        node.op_type,
        main.kind if main else "dense",
        weights=(*packed, *others),
        density=main.density if main else None,
        weight_bytes=sum(weight.nbytes for weight in [*packed.values(), *others.values()]),
        reason=node.operation.reason + (f"; fuses {', '.join(fused)}" if len(fused) > 1 else ""),
    )
