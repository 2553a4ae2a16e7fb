"""Binds a region to one set of input shapes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ortlite.framework.allocator import check_allocation
from ortlite.framework.arrays import Array, owner_of
from ortlite.graph.ir import Graph, Node
from ortlite.kernels.cpu.binder import Binder, Binding
from ortlite.lowering.cpu.batch_cut import find_cut
from ortlite.lowering.cpu.batch_pieces import LARGE_BATCH_BYTES, LONG_RUN_BYTES, Pieces, piece_size
from ortlite.lowering.cpu.node_binding import NodeBinder
from ortlite.optimizer.shape_arithmetic import SHAPE_READERS
from ortlite.plan.views import UnbindableError, View
from ortlite.sparse.host import read_only


@dataclass(frozen=True)
class BoundRegion:
    binding: Binding
    computed: list[str]  # the names of the binding's outputs
    known: dict[str, Array]  # the outputs that the shapes decide
    stage_ends: list[int]  # for each fused node, if the batch is whole
    is_long: bool
    nbytes: int


class RegionBinder:
    """Sorts a region's inputs by what a binding depends on, and makes bindings.

    Attributes:
        by_value: Parameters, such as the shape for a Reshape.
        by_layout: The data that kernels read: their shapes and strides matter.
        by_shape: Values of which only the shape is asked.
    """

    def __init__(self, graph: Graph, once: set[Node], threads: int) -> None:
        """`once` holds the nodes that are shape arithmetic."""
        self._graph, self._threads = graph, threads
        self._constants = {name: read_only(value) for name, value in graph.constants.items()}
        self._constant_owners = _owners(self._constants.values()).keys()
        self._nodes = NodeBinder(graph, once)
        parameters = set()
        for node, names in self._nodes.data_inputs.items():
            if node.op_type not in SHAPE_READERS:
                parameters.update(node.inputs[len(names) :])
        data = self._nodes.dtypes.keys()
        self._computed_data = data - self._constants.keys()
        self.by_value = [name for name in graph.inputs if name in parameters]
        self.by_layout = [name for name in graph.inputs if name in data - parameters]
        self.by_shape = [name for name in graph.inputs if name not in data | parameters]

    def bind(self, inputs: Mapping[str, Any], *, keep_whole: bool) -> BoundRegion:
        """A large batch is bound in pieces if it can be, unless asked to `keep_whole`."""
        graph, binder = self._graph, Binder(self._threads)
        values: dict[str, Any] = dict(self._constants)
        values.update({name: inputs[name].copy() for name in self.by_value})
        values.update(self._views(binder, inputs))
        values.update({name: inputs[name] for name in self.by_shape})
        stage_ends = self._nodes.bind(binder, graph.nodes, values)

        computed = [name for name in graph.outputs if type(values[name]) is View]
        known = {name: read_only(values[name]) for name in graph.outputs if name not in computed}
        for name in computed:
            check_allocation(values[name].shape, np.float32, f"value {name!r}")
        binding = binder.finish([values[name] for name in computed])
        workspace = binding.workspace_bytes
        if workspace >= LARGE_BATCH_BYTES and not keep_whole:
            binding = self._in_pieces(inputs, values, computed, workspace) or binding

        kept = [*known.values(), *[values[name] for name in self._computed_data]]
        made = [array for key, array in _owners(kept).items() if key not in self._constant_owners]
        nbytes = binding.nbytes + sum(array.nbytes for array in made)
        is_long = workspace >= LONG_RUN_BYTES
        return BoundRegion(binding, computed, known, stage_ends, is_long, nbytes)

    def _views(self, binder: Binder, inputs: Mapping[str, Any]) -> dict[str, View]:
        dtypes = self._nodes.dtypes
        return {name: binder.input(inputs[name], dtypes[name]) for name in self.by_layout}

    def _in_pieces(
        self, inputs: Mapping[str, Any], values: dict[str, Any], outputs: list[str], workspace: int
    ) -> Binding | None:
        cut = find_cut(self._nodes.data_inputs, values, outputs)
        if cut is None or not (size := piece_size(cut, values, workspace, self._threads)):
            return None
        binder, pieces = Binder(self._threads), Pieces(self._nodes, cut, values, outputs)
        try:
            return pieces.bind(binder, self._views(binder, inputs), size)
        except UnbindableError:  # such as for a piece too large, or a Split that names the batch
            return None


def _owners(values: Iterable[Any]) -> dict[int, Array]:
    """By identity. A small view of a large array holds all of it."""
    arrays = [owner_of(value) for value in values if isinstance(value, np.ndarray)]
    return {id(array): array for array in arrays}
