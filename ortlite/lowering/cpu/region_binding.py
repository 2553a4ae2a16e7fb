"""Binds a region to sizes, which may be variables."""

from __future__ import annotations

import collections
import enum
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ortlite.framework.arrays import Array, Shape, owner_of
from ortlite.framework.collector import collector_paused
from ortlite.graph.ir import Graph, Node, ValueType
from ortlite.kernels.cpu.binder import Binder, Binding, checked_view
from ortlite.lowering.cpu.batch_cut import find_cut
from ortlite.lowering.cpu.batch_pieces import LARGE_BATCH_BYTES, LONG_RUN_BYTES, Pieces, piece_size
from ortlite.lowering.cpu.node_binding import NodeBinder, Outline
from ortlite.lowering.cpu.rearranging import growing_axis
from ortlite.lowering.size_rules import SHORT_VECTOR
from ortlite.optimizer.shape_arithmetic import SHAPE_READERS
from ortlite.plan.pending import derive
from ortlite.plan.views import UnbindableError, View, check_room
from ortlite.sparse.host import read_only


class Mode(enum.Enum):
    PLAIN = enum.auto()  # A large batch goes in pieces if it can.
    WHOLE = enum.auto()
    GROWING = enum.auto()  # Whole, and each of the `growths` happens in the memory of its past.


class Growth(NamedTuple):
    """An output that is an input with more behind it along an axis, as a decoder's cache is."""

    past: str
    present: str
    axis: int


class Inputs(NamedTuple):
    """All that a binding may know of a region's inputs."""

    layouts: dict[str, tuple[Sequence[int], np.dtype[Any]]]
    shapes: dict[str, Shape]
    arrays: dict[str, Any]


class BoundRegion(NamedTuple):
    binding: Binding
    computed: list[str]  # the names of the binding's outputs
    known: dict[str, Array]  # the outputs that the shapes decide
    stage_ends: list[int]  # for each fused node, if the batch is whole
    is_long: bool
    lengths: list[int]  # of the presents that grow in place; they are not among the `computed`


class RegionBinder:
    """Sorts a region's inputs by what a binding depends on, and makes bindings.

    Attributes:
        by_items: Parameters that are a few integers, such as the shape for a Reshape.
        by_value: Other parameters.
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
        # These may be empty, as a cache is at first.
        self._only_joined = data - {
            name
            for node, names in self._nodes.data_inputs.items()
            for name in names[node.op_type == "AppendToCache" :]
            if node.op_type != "Concat"
        }
        self._computed_data = data - self._constants.keys()
        given = [name for name in graph.inputs if name in parameters]
        self.by_items = [name for name in given if _holds_sizes(graph.type_of(name))]
        self.by_value = [name for name in given if name not in self.by_items]
        self.by_layout = [name for name in graph.inputs if name in data - parameters]
        self.by_shape = [name for name in graph.inputs if name not in data | parameters]
        self._growths = self._find_growths()
        self.growths = list(self._growths.values())

    @collector_paused()
    def bind(self, inputs: Inputs, mode: Mode, unwanted: frozenset[str]) -> BoundRegion:
        """Outputs that are `unwanted` stay in the workspace, in any layout."""
        graph, binder = self._graph, Binder(self._threads)
        values: dict[str, Any] = self._constants | inputs.arrays | self._views(binder, inputs)
        values.update({name: Outline(shape) for name, shape in inputs.shapes.items()})
        growing = self._growths if mode is Mode.GROWING else {}
        stage_ends = self._nodes.bind(binder, graph.nodes, values, growing=growing)

        lengths = {name: values[name].shape[axis] for _, name, axis in growing.values()}
        outputs = [name for name in graph.outputs if name not in lengths and name not in unwanted]
        computed = [name for name in outputs if type(values[name]) is View]
        known = {name: derive(read_only, values[name]) for name in outputs if name not in computed}
        for name in computed:
            check_room(values[name].shape, f"value {name!r}")
        binding = binder.finish([values[name] for name in computed])
        workspace = binding.workspace_bytes
        if workspace >= LARGE_BATCH_BYTES and mode is Mode.PLAIN:
            binding = self._in_pieces(inputs, values, computed, workspace) or binding

        made = [values[name] for name in self._computed_data]
        binding.tables.extend(value for value in made if type(value) is np.ndarray)
        is_long = workspace >= LONG_RUN_BYTES
        return BoundRegion(binding, computed, known, stage_ends, is_long, list(lengths.values()))

    def bytes_of(self, bound: BoundRegion) -> int:
        """The memory that was made for one set of sizes."""
        owners = _owners([*bound.known.values(), *bound.binding.tables])
        made = [array.nbytes for key, array in owners.items() if key not in self._constant_owners]
        return bound.binding.script.words.nbytes + sum(made)

    def _find_growths(self) -> dict[Node, Growth]:
        inputs, outputs = set(self.by_layout), set(self._graph.outputs)
        found = {
            node: Growth(names[0], node.outputs[0], growing_axis(node))
            for node, names in self._nodes.data_inputs.items()
            if node.op_type in ("AppendToCache", "Concat") and len(names) == 2
            if names[0] in inputs and node.outputs[0] in outputs
        }
        uses = collections.Counter(growth.past for growth in found.values())
        return {node: growth for node, growth in found.items() if uses[growth.past] == 1}

    def _views(self, binder: Binder, inputs: Inputs) -> dict[str, View]:
        dtypes, joined = self._nodes.dtypes, self._only_joined
        return {
            name: binder.given(
                checked_view(layout, dtype, dtypes[name], may_be_empty=name in joined)
            )
            for name, (layout, dtype) in inputs.layouts.items()
        }

    def _in_pieces(
        self, inputs: Inputs, values: dict[str, Any], outputs: list[str], workspace: int
    ) -> Binding | None:
        cut = find_cut(self._nodes.data_inputs, values, outputs)
        if cut is None or not (size := piece_size(cut, values, workspace, self._threads)):
            return None
        binder, pieces = Binder(self._threads), Pieces(self._nodes, cut, values, outputs)
        try:
            return pieces.bind(binder, self._views(binder, inputs), size)
        except UnbindableError:  # such as for a piece too large, or a Split that names the batch
            return None


def _holds_sizes(described: ValueType) -> bool:
    lengths = [n if isinstance(n, int) else SHORT_VECTOR + 1 for n in described.shape or ()]
    is_short = described.shape is not None and math.prod(lengths) <= SHORT_VECTOR
    return is_short and described.dtype in (np.int64, np.int32)


def _owners(values: Iterable[Any]) -> dict[int, Array]:
    """By identity. A small view of a large array holds all of it."""
    arrays = [owner_of(value) for value in values if isinstance(value, np.ndarray)]
    return {id(array): array for array in arrays}
