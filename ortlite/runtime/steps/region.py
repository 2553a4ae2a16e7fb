"""A run of generated kernels, with the views and shape arithmetic between them, as one step."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import time
from collections.abc import Hashable

import numpy as np

from ortlite.graph.ir import Graph, Node
from ortlite.kernels.cpu.operation import KernelNode
from ortlite.kernels.cpu.workspace import TimedParts, Workspaces
from ortlite.lowering.cpu.plans import Plans
from ortlite.lowering.cpu.region_binding import BoundRegion, Mode, RegionBinder
from ortlite.optimizer.settings import Settings
from ortlite.plan.views import UnbindableError
from ortlite.runtime.explain import ExplainRow
from ortlite.runtime.profiler import Profiler
from ortlite.runtime.steps.growing_caches import GrowingCaches
from ortlite.runtime.steps.region_twin import Obstacle, Twin
from ortlite.runtime.steps.step import RunContext, Runner, Step, Values

_NONE: frozenset[str] = frozenset()
_MOST_BINDINGS = 256
_MOST_BINDING_BYTES = 8 << 20


class Region(Step):
    """Bound once for a range of input shapes, and then run in one native call.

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
        self._fused = [node for node in graph.nodes if isinstance(node, KernelNode)]
        self._binder = RegionBinder(graph, once, settings.threads)
        self._rows = self._generated_rows()
        self._plans, self._recent = Plans(self._binder), _Recent()
        self._caches = GrowingCaches(self._binder.growths)
        self._twins: dict[Obstacle, Twin] = {}
        self._latest_twin: tuple[Twin, str] | None = None  # if the latest run needed one, and why

    def runner(self, unwanted: frozenset[str]) -> Runner:
        unwanted -= {growth.present for growth in self._binder.growths}
        return functools.partial(self.run, unwanted=unwanted) if unwanted else self.run

    def run(self, values: Values, context: RunContext, unwanted: frozenset[str] = _NONE) -> None:
        if self._binder.growths and self._run_growing(values, context, unwanted):
            return
        bound = self._bound(values, Mode.PLAIN, unwanted)
        if isinstance(bound, str):
            self._fall_back(values, context, bound)
        elif (reason := self._run_bound(bound, values, _pauses(bound, context))) is not None:
            self._fall_back(values, context, reason)
        elif self._binder.growths:
            self._caches.expect_back(values)

    def profile(self, values: Values, context: RunContext, profiler: Profiler) -> None:
        start = time.perf_counter_ns()
        bound = self._bound(values, Mode.WHOLE, _NONE)  # so that each step has one time
        if isinstance(bound, str):
            self._fall_back(values, context, bound)
            return
        rows = list(self._rows)
        if self._once:
            profiler.record_step(rows.pop(0), start, time.perf_counter_ns())
        # Copies between layouts count toward the kernel that follows them, or the last.
        edges = itertools.pairwise([0, *bound.stage_ends[:-1], bound.binding.script.stage_count])
        timed = [
            (range(*edge), functools.partial(profiler.record_step, row))
            for edge, row in zip(edges, rows, strict=False)
        ]
        if (reason := self._run_bound(bound, values, timed)) is not None:
            self._fall_back(values, context, reason)

    def explain(self) -> list[ExplainRow]:
        if (latest := self._latest_twin) is None:
            return self._generated_rows()  # A run may have packed a weight again.
        twin, reason = latest
        if twin.lacks_weights:
            return [dataclasses.replace(self._rows[0], kind="numpy", reason=Obstacle.EMPTY.value)]
        return twin.explain(reason)

    def release_memory(self) -> None:
        self._recent, self._twins, self._latest_twin = _Recent(), {}, None
        self._plans.forget()
        self._caches = GrowingCaches(self._binder.growths)
        self._workspaces.release()

    def _run_growing(self, values: Values, context: RunContext, unwanted: frozenset[str]) -> bool:
        """Whether the pasts could grow in place, and did."""
        caches = self._caches
        if (store := caches.claim(values)) is None:
            return False
        own = values | store.pasts()
        bound = self._bound(own, Mode.GROWING, unwanted)
        if isinstance(bound, str):
            caches.are_of_use &= isinstance(self._bound(values, Mode.PLAIN, unwanted), str)
            return False
        if not store.make_ready(values, bound.lengths):
            return False
        if self._run_bound(bound, own, _pauses(bound, context)) is not None:
            return False
        own |= caches.presents(store)
        values.update({name: own[name] for name in self.outputs if name not in unwanted})
        return True

    def _bound(self, values: Values, mode: Mode, unwanted: frozenset[str]) -> BoundRegion | str:
        """The binding, or why there is none."""
        binder, self._latest_twin = self._binder, None
        key: list[Hashable] = [mode, unwanted, *[values[name].shape for name in binder.by_shape]]
        for name in binder.by_layout + binder.by_items + binder.by_value:
            array = values[name]
            if type(array) is not np.ndarray:
                return "an input is not a dense array on the host"
            if not array.flags.aligned:
                array = values[name] = array.copy()
            key += (array.shape, array.strides)
        key += [values[name].tobytes() for name in binder.by_items + binder.by_value]
        recent, frozen = self._recent, tuple(key)
        if (entry := recent.entries.get(frozen)) is not None:
            return entry[0]
        try:
            bound = self._plans.bind(values, mode, unwanted)
        except UnbindableError as error:
            return recent.add(frozen, str(error), 0)
        return recent.add(frozen, bound, binder.bytes_of(bound))

    def _run_bound(self, bound: BoundRegion, values: Values, parts: TimedParts) -> str | None:
        """Returns why it failed, if it did."""
        values.update(bound.known)
        if not bound.computed and not bound.lengths:
            return None
        inputs = [values[name] for name in self._binder.by_layout]
        try:
            results = self._workspaces.run(bound.binding, inputs, parts)
        except UnbindableError as error:  # such as for an index out of range
            return str(error)
        values.update(zip(bound.computed, results, strict=True))
        return None

    def _fall_back(self, values: Values, context: RunContext, reason: str) -> None:
        obstacle = Obstacle.among(values[name] for name in self.inputs)
        twin = self._twins.get(obstacle) or Twin(self._graph, obstacle, self._settings, self._part)
        twin.run(values, context)
        # Only now: a bad feed must not leave a second copy of the weights behind.
        self._twins[obstacle], self._latest_twin = twin, (twin, reason)

    def _part(self, graph: Graph) -> Region:
        return Region(graph, set(), self._settings, self._workspaces)

    def _generated_rows(self) -> list[ExplainRow]:
        rows = [_row(node, self._graph) for node in self._fused]
        if self._once:
            first, count = self._once[0], len(self._once)
            nodes = "shape arithmetic" if count == 1 else f"{count} nodes of shape arithmetic"
            reason = f"{nodes}, worked out with the plan's sizes"
            rows.insert(0, ExplainRow(first.name, first.op_type, "numpy", reason=reason))
        return rows


class _Recent:
    """The latest bindings, by their inputs' shapes. Threads may add at once."""

    def __init__(self) -> None:
        self.entries: dict[Hashable, tuple[BoundRegion | str, int]] = {}
        self._nbytes = 0

    def add(self, key: Hashable, bound: BoundRegion | str, nbytes: int) -> BoundRegion | str:
        if len(self.entries) >= _MOST_BINDINGS or self._nbytes >= _MOST_BINDING_BYTES:
            newer = list(self.entries.copy().items())[len(self.entries) // 2 + 1 :]
            self.entries, self._nbytes = dict(newer), sum(size for _, (_, size) in newer)
        self.entries[key] = bound, nbytes
        self._nbytes += nbytes
        return bound


def _pauses(bound: BoundRegion, context: RunContext) -> TimedParts:
    """Between the stages of a long run, Ctrl-C and `terminate` get their turn."""
    stages = range(bound.binding.script.stage_count if bound.is_long else 0)
    return [(range(n, n + 1), lambda *_: context.check_stop()) for n in stages]


def _row(node: KernelNode, graph: Graph) -> ExplainRow:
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
        weight_bytes=sum(weight.nbytes for weight in [*set(packed.values()), *others.values()]),
        reason=node.operation.reason + (f"; fuses {', '.join(fused)}" if len(fused) > 1 else ""),
    )
