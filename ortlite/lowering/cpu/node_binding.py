"""Binds a region's nodes, one after another."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Container, Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from ortlite.framework.arrays import Shape
from ortlite.graph.ir import Graph, Node
from ortlite.kernels.cpu.binder import Binder
from ortlite.kernels.cpu.operation import KernelNode, Pattern
from ortlite.kernels.dispatch import prepare
from ortlite.lowering.cpu.grouped_heads import bind_grouped, reshapes_for_attention
from ortlite.lowering.cpu.rearranging import (
    grow_in_place,
    rearrange,
    rearrange_to,
    rearranging_pattern,
)
from ortlite.lowering.cpu.repeats import Repeats
from ortlite.lowering.size_rules import read_shape, work_out
from ortlite.optimizer.fuse.rearrangements import rearranged_inputs
from ortlite.optimizer.shape_arithmetic import SHAPE_READERS
from ortlite.plan.pending import SizeArray
from ortlite.plan.sizes import signature
from ortlite.plan.views import UnbindableError, View

_SMALL_PARAMETER = 64
_FITTING = ("Expand", "Slice", "Transpose", "Unsqueeze")


class Outline(NamedTuple):
    """An input of which only the shape is asked."""

    shape: Shape


class NodeBinder:
    """What is known of a region's nodes before any shape is.

    Attributes:
        data_inputs: Each node's first inputs, which it takes as views. The others are parameters.
        dtypes: What the kernels take those values for. A binding refuses an array of another type.
    """

    def __init__(self, graph: Graph, once: set[Node]) -> None:
        """`once` holds the nodes that are shape arithmetic."""
        self._graph = graph
        self._prepared = {n: prepare(n) for n in graph.nodes if not isinstance(n, KernelNode)}
        self.data_inputs: dict[Node, list[str]] = {}
        for node in graph.nodes:
            moved = node.inputs if isinstance(node, KernelNode) else rearranged_inputs(node, graph)
            self.data_inputs[node] = [] if node in once else moved
        self._view_tables(once)
        self._may_repeat = reshapes_for_attention(graph)
        self.dtypes = self._data_types()
        self._patterns = self._repeated_patterns()

    def bind(
        self,
        binder: Binder,
        nodes: Iterable[Node],
        values: dict[str, Any],
        shapes: Mapping[Node, Shape] | None = None,
        growing: Container[Node] = (),
    ) -> list[int]:
        """Add the nodes' results to `values`, and return where each fused node's stages end.

        `shapes` overrides the parameters of nodes that state their result's shape. The nodes in
        `growing` write behind their first input.
        """
        stage_ends, repeats = [], Repeats(binder)
        for node in nodes:
            values[""] = None
            operands = [values[name] for name in node.inputs]
            for position, name in enumerate(self.data_inputs[node]):
                if type(operands[position]) is not View:
                    operands[position] = binder.constant(operands[position], self.dtypes[name])
            if shapes and node in shapes:
                results = [rearrange_to(node, binder, operands[0], shapes[node])]
            elif node in growing:
                results = [grow_in_place(node, binder, operands)]
            else:
                results = self._bind_node(node, binder, repeats, operands)
            values.update(zip(node.outputs, results, strict=True))
            if isinstance(node, KernelNode):
                stage_ends.append(len(binder.stages))
        return stage_ends

    def _bind_node(self, node: Node, binder: Binder, repeats: Repeats, operands: list[Any]) -> Any:
        count, pattern = len(self.data_inputs[node]), self._patterns.get(node)
        if pattern is None:
            return self._bind_afresh(node, binder, operands)
        if isinstance(node, KernelNode):
            pattern = pattern.including(node.operation.weight_pattern(operands))
        form = (pattern.form, *map(_identity, operands[count:]))
        bind = functools.partial(self._bind_afresh, node, binder, operands)
        return repeats.bind(form, operands[:count], pattern.addresses, bind)

    def _bind_afresh(self, node: Node, binder: Binder, operands: list[Any]) -> Any:
        if isinstance(node, KernelNode):
            leaves = node.outputs[0] in self._graph.outputs
            if any(view.repeats > 1 for view in operands):
                return [bind_grouped(node.operation, binder, operands, leaves=leaves)]
            return [node.operation.bind(binder, operands, leaves=leaves)]
        prepared, count = self._prepared[node], len(self.data_inputs[node])
        if node.op_type in SHAPE_READERS:
            return [read_shape(node, operands[0].shape)]
        if any(type(operand) is View for operand in operands[count:]):
            raise UnbindableError("a parameter is computed by a kernel of the same region")
        if not count:
            return work_out(prepared, operands)
        return rearrange(prepared, binder, operands, may_repeat=node in self._may_repeat)

    def _view_tables(self, once: set[Node]) -> None:
        """Take as views the nodes that only fit a constant to the input, for kernels to read.

        A table of positions is such a constant. A new length then needs no NumPy call.
        """
        graph, fitting = self._graph, []
        tables = {name for name, value in graph.constants.items() if type(value) is np.ndarray}
        for node in graph.nodes:
            fits = node.op_type in _FITTING or (
                node.op_type == "Pad" and rearranged_inputs(node, graph)
            )
            if node in once and fits and node.inputs[0] in tables:
                fitting.append(node)
                tables.update(node.outputs)
        consumers = graph.consumers()
        for node in reversed(fitting):
            (name,) = node.outputs
            readers = [each for each in consumers[name] if each.op_type not in SHAPE_READERS]
            is_data = all(name not in r.inputs[len(self.data_inputs[r]) :] for r in readers)
            if readers and is_data and name not in graph.outputs:
                self.data_inputs[node] = node.inputs[:1]

    def _data_types(self) -> dict[str, npt.DTypeLike]:
        dtypes: dict[str, npt.DTypeLike] = {}
        for node, names in self.data_inputs.items():
            for position, name in enumerate(names):
                wanted: npt.DTypeLike = np.float32
                if isinstance(node, KernelNode):
                    wanted = node.operation.input_type(position)
                else:
                    wanted = self._graph.type_of(name).dtype or wanted
                dtypes[name] = wanted if dtypes.get(name, wanted) == wanted else np.float32
        return dtypes

    def _repeated_patterns(self) -> dict[Node, Pattern]:
        """For the nodes that have a like in the region. Each form is a number, quick to hash."""
        alike: defaultdict[Hashable, dict[Node, Pattern]] = defaultdict(dict)
        for node in self._graph.nodes:
            if isinstance(node, KernelNode):
                pattern = node.operation.pattern()
                kind: Hashable = (type(node.operation), node.outputs[0] in self._graph.outputs)
            else:
                pattern = rearranging_pattern(node) if self.data_inputs[node] else None
                kind = node in self._may_repeat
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
    if type(parameter) is SizeArray:
        return parameter.dtype, parameter.shape, signature(parameter.items)
    return id(parameter)
