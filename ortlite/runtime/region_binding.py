"""Binds a region's nodes to one set of input shapes."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from ortlite.framework.allocator import check_allocation
from ortlite.framework.arrays import Array
from ortlite.graph.ir import Graph, Node
from ortlite.kernels.cpu.binder import Binder, Binding
from ortlite.kernels.cpu.operation import FusedNode, Pattern
from ortlite.kernels.cpu.rearranging import (
    rearrange,
    rearranged_inputs,
    rearranging_pattern,
    stand_in,
)
from ortlite.kernels.cpu.repeats import Repeats
from ortlite.kernels.cpu.views import UnbindableError, View
from ortlite.kernels.dispatch import prepare
from ortlite.optimizer.shape_arithmetic import SHAPE_READERS
from ortlite.runtime.program import read_only

_SMALL_PARAMETER = 64


@dataclass(frozen=True)
class BoundRegion:
    binding: Binding
    computed: list[str]  # the names of the binding's outputs
    known: dict[str, Array]  # the outputs that the shapes decide
    stage_ends: list[int]  # for each fused node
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
        self._prepared = {n: prepare(n) for n in graph.nodes if not isinstance(n, FusedNode)}
        self._data_counts: dict[Node, int] = {}  # how many of its first inputs are views
        parameters = set()
        for node in graph.nodes:
            moved = node.inputs if isinstance(node, FusedNode) else rearranged_inputs(node, graph)
            count = self._data_counts[node] = 0 if node in once else len(moved)
            if node.op_type not in SHAPE_READERS:
                parameters.update(node.inputs[count:])
        self._dtypes = self._data_types()
        self._patterns = self._repeated_patterns()
        data = self._dtypes.keys()
        self.by_value = [name for name in graph.inputs if name in parameters]
        self.by_layout = [name for name in graph.inputs if name in data - parameters]
        self.by_shape = [name for name in graph.inputs if name not in data | parameters]

    def bind(self, inputs: Mapping[str, Any]) -> BoundRegion:
        graph, dtypes, binder = self._graph, self._dtypes, Binder(self._threads)
        values: dict[str, Any] = {"": None, **self._constants}
        values.update({name: inputs[name].copy() for name in self.by_value})
        values.update({name: binder.input(inputs[name], dtypes[name]) for name in self.by_layout})
        values.update({name: inputs[name] for name in self.by_shape})
        kept_bytes, stage_ends, repeats = 0, [], Repeats(binder)
        for node in graph.nodes:
            operands = [values[name] for name in node.inputs]
            for position in range(self._data_counts[node]):
                if type(operand := operands[position]) is not View:
                    operands[position] = binder.constant(operand, dtypes[node.inputs[position]])
                    kept_bytes += 0 if node.inputs[position] in self._constants else operand.nbytes
            results = self._bind_node(node, binder, repeats, operands)
            values.update(zip(node.outputs, results, strict=True))
            values[""] = None
            if isinstance(node, FusedNode):
                stage_ends.append(len(binder.stages))

        computed = [name for name in graph.outputs if type(values[name]) is View]
        known = {name: read_only(values[name]) for name in graph.outputs if name not in computed}
        for name in computed:
            check_allocation(values[name].shape, np.float32, f"value {name!r}")
        binding = binder.finish([values[name] for name in computed])
        kept_bytes += binding.script.nbytes + binder.table_bytes
        kept_bytes += sum(value.nbytes for value in known.values())
        return BoundRegion(binding, computed, known, stage_ends, kept_bytes)

    def _bind_node(self, node: Node, binder: Binder, repeats: Repeats, operands: list[Any]) -> Any:
        count, pattern = self._data_counts[node], self._patterns.get(node)
        if pattern is None:
            return self._bind_afresh(node, binder, operands)
        form = (pattern.form, *map(_identity, operands[count:]))
        bind = functools.partial(self._bind_afresh, node, binder, operands)
        return repeats.bind(form, operands[:count], pattern.addresses, bind)

    def _bind_afresh(self, node: Node, binder: Binder, operands: list[Any]) -> Any:
        if isinstance(node, FusedNode):
            leaves = node.outputs[0] in self._graph.outputs
            return [node.operation.bind(binder, operands, leaves=leaves)]
        prepared, count = self._prepared[node], self._data_counts[node]
        if node.op_type in SHAPE_READERS:
            return prepared(stand_in(operands[0]))
        if any(type(operand) is View for operand in operands[count:]):
            raise UnbindableError  # a parameter that is not known until the run
        return rearrange(prepared, binder, operands) if count else prepared(*operands)

    def _data_types(self) -> dict[str, npt.DTypeLike]:
        """What the kernels take each value for. A binding refuses an array of another type."""
        dtypes: dict[str, npt.DTypeLike] = {}
        for node, count in self._data_counts.items():
            for position, name in enumerate(node.inputs[:count]):
                wanted: npt.DTypeLike = np.float32
                if isinstance(node, FusedNode):
                    wanted = node.operation.input_type(position)
                dtypes[name] = wanted if dtypes.get(name, wanted) == wanted else np.float32
        return dtypes

    def _repeated_patterns(self) -> dict[Node, Pattern]:
        """For the nodes that have a like in the region. Each form is a number, quick to hash."""
        alike: defaultdict[Hashable, dict[Node, Pattern]] = defaultdict(dict)
        for node in self._graph.nodes:
            if isinstance(node, FusedNode):
                pattern = node.operation.pattern()
                kind: Hashable = (type(node.operation), node.outputs[0] in self._graph.outputs)
            else:
                pattern = rearranging_pattern(node) if self._data_counts[node] else None
                kind = None
            if pattern is not None:
                alike[kind, pattern.form][node] = pattern
        return {
            node: Pattern(number, pattern.addresses)
            for number, patterns in enumerate(alike.values())
            if len(patterns) > 1
            for node, pattern in patterns.items()
        }


def _identity(parameter: Any) -> Hashable:
    """Equal only for equal parameters, for as long as they exist."""
    if type(parameter) is np.ndarray and parameter.size <= _SMALL_PARAMETER:
        return parameter.dtype, parameter.shape, parameter.tobytes()
    return id(parameter)
