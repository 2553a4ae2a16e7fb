"""Binds a large batch as pieces that fit the caches. A thread takes a piece through every layer."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ortlite.codegen.script import Linear
from ortlite.framework.rounding import divide_up
from ortlite.graph.ir import Node
from ortlite.kernels.cpu.binder import Binder, Binding
from ortlite.kernels.cpu.layout.conversions import Lookup
from ortlite.kernels.cpu.operation import KernelNode
from ortlite.kernels.cpu.tiling import PANEL
from ortlite.lowering.cpu.batch_cut import BatchCut
from ortlite.lowering.cpu.nesting import nested_stage
from ortlite.lowering.cpu.node_binding import NodeBinder
from ortlite.lowering.cpu.rearranging import states_its_shape
from ortlite.plan.views import UnbindableError, View

# These four are sizes of workspaces.
LARGE_BATCH_BYTES = 4 << 20
_LEAST_PIECE_BYTES = 1 << 19
_MOST_PIECE_BYTES = 16 << 20
LONG_RUN_BYTES = 32 << 20  # A run pauses after about this much, so that it can be stopped.

_FEWEST_ROUNDS = 3  # With fewer pieces for each thread, the wait for the last costs too much.
_MINOR = 8  # A result this many times smaller than the largest has no say in the size.
_RECOMPUTING = 16  # Computing a byte again costs as much as reading this many.


def piece_size(cut: BatchCut, values: Mapping[str, Any], workspace: int, threads: int) -> int:
    """How many items make a piece; 0 if the batch is better left whole."""
    names = [node.outputs[0] for node in cut.nodes if isinstance(node, KernelNode)]
    results = [(values[name], axis) for name in names if (axis := cut.axes[name]) is not None]
    if not results:
        return 0
    largest = max(view.size for view, _ in results)
    major = [(view, axis) for view, axis in results if view.size > largest // _MINOR]
    narrowest = min(view.shape[axis] * view.strides[axis] for view, axis in major)
    result_bytes = sum(view.nbytes for view, _ in results)
    shared_bytes = sum(_shared_bytes(node, cut, values) for node in cut.nodes)
    # What a piece needs, and how much of that the batch has. The cut may go across the lanes.
    needs = (shared_bytes, result_bytes), (PANEL, narrowest), (_LEAST_PIECE_BYTES, workspace)
    size = 1  # A power of two fills panels, and divides the usual batches.
    while size < cut.items and any(least * cut.items > size * whole for least, whole in needs):
        size *= 2
    fits = workspace * size <= _MOST_PIECE_BYTES * cut.items
    return size if fits and cut.items >= _FEWEST_ROUNDS * threads * size else 0


def _shared_bytes(node: Node, cut: BatchCut, values: Mapping[str, Any]) -> int:
    """What every piece reads or computes again. Its own results should be at least as much."""
    if not isinstance(node, KernelNode):
        return _copied_bytes(node, cut, values)
    total = sum(weight.nbytes for weight in node.operation.weights().values())
    if cut.axes[result := node.outputs[0]] is None:
        total += _RECOMPUTING * values[result].nbytes
    if not isinstance(node.operation, Lookup):  # which reads little of its table
        total += sum(values[name].nbytes for name in node.inputs if cut.axes[name] is None)
    return total


def _copied_bytes(node: Node, cut: BatchCut, values: Mapping[str, Any]) -> int:
    """Of a rearrangement that every piece needs whole, unless it only changes a view."""
    source = values[node.inputs[0]]
    source_slot = source.slot if type(source) is View else None
    shared = [values[name] for name in node.outputs if name in cut.axes and cut.axes[name] is None]
    return sum(view.nbytes for view in shared if view.slot != source_slot)


class Pieces:
    def __init__(
        self, nodes: NodeBinder, cut: BatchCut, values: Mapping[str, Any], outputs: Sequence[str]
    ) -> None:
        """`values` are those of the whole batch, once it is bound."""
        self._nodes, self._cut, self._whole, self._outputs = nodes, cut, values, outputs

    def bind(self, binder: Binder, inputs: Mapping[str, View], size: int) -> Binding:
        """Threads take pieces of `size` items, and share what is left as a batch of its own."""
        cut, dtypes = self._cut, self._nodes.dtypes
        sources = {name: view for name, view in inputs.items() if name in cut.axes}
        for name, axis in cut.axes.items():
            if axis is not None and type(self._whole[name]) is not View:
                sources[name] = binder.constant(self._whole[name], dtypes[name])
        outputs = {name: self._whole[name] for name in self._outputs}
        results = {n: binder.allocate(view.shape, dtype=view.dtype) for n, view in outputs.items()}

        inner = Binder(threads=1)
        arguments = [*sources.items(), *results.items()]
        self._add_piece(inner, size, *[self._given(inner, v, size) for v in (sources, results)])
        binder.hold(piece := inner.finish([]))
        if piece.workspace_bytes > _MOST_PIECE_BYTES:  # What all items share did not shrink.
            raise UnbindableError("a piece would be too large")
        count = cut.items // (size * binder.threads) * binder.threads
        together = divide_up(LONG_RUN_BYTES, piece.workspace_bytes or 1) * binder.threads
        first = 0
        while first < count:
            starts = [self._starts(name, view, first, size) for name, view in arguments]
            binder.stages.append(nested_stage(piece, min(together, count - first), starts))
            first += together

        if rest := cut.items - count * size:
            parts = [
                {name: self._part(name, view, count * size, rest) for name, view in views.items()}
                for views in (sources, results)
            ]
            self._add_piece(binder, rest, *parts)
        return binder.finish(list(results.values()))

    def _add_piece(
        self, binder: Binder, size: int, sources: dict[str, View], results: dict[str, View]
    ) -> None:
        cut, whole = self._cut, self._whole
        shapes = {
            node: cut.shape_of(node.outputs[0], whole[node.outputs[0]].shape, size)
            for node in cut.nodes
            if states_its_shape(node)
        }
        values = {name: value for name, value in whole.items() if type(value) is not View}
        values.update(sources)
        self._nodes.bind(binder, cut.nodes, values, shapes)
        for name, result in results.items():
            assert values[name].shape == result.shape
            (binder.move if result.is_contiguous() else binder.copy)(values[name], result)

    def _given(self, inner: Binder, views: dict[str, View], size: int) -> dict[str, View]:
        return {name: inner.given(self._part(name, view, 0, size)) for name, view in views.items()}

    def _part(self, name: str, view: View, first: int, size: int) -> View:
        if (axis := self._cut.axes[name]) is None:
            return view
        step = view.shape[axis] // self._cut.items
        return view.narrow(axis, first * step, size * step)

    def _starts(self, name: str, view: View, first: int, size: int) -> Linear:
        """The address of each piece of `view`, from the one numbered `first` on."""
        start, following = (
            self._part(name, view, n * size, size).offset for n in (first, first + 1)
        )
        return Linear(start, [following - start], view.slot)
