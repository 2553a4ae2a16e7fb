"""The operators that run a subgraph: If, Loop, Scan and SequenceMap."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from ortlite.framework.allocator import check_allocation
from ortlite.framework.arrays import Array
from ortlite.framework.element_types import zeros
from ortlite.framework.sparse_tensor import SparseTensor
from ortlite.framework.status import Error, invalid_argument, invalid_graph
from ortlite.graph.ir import Graph, Node, ValueType
from ortlite.runtime.explain import ExplainRow
from ortlite.runtime.steps.body import Body, Planner
from ortlite.runtime.steps.step import RunContext, Step, Values
from ortlite.sparse.host import densify


def control_flow_step(node: Node, graph: Graph, plan: Planner) -> Step | None:
    """The step for `node`, or None if it is not control flow."""
    if node.domain:
        return None
    scan = _Scan if node.version >= 9 else _BatchedScan
    classes: dict[str, type[_ControlFlow]]
    classes = {"If": _If, "Loop": _Loop, "Scan": scan, "SequenceMap": _SequenceMap}
    return classes[node.op_type](node, graph, plan) if node.op_type in classes else None


class _ControlFlow(Step):
    """Keeps no reference to its node, whose subgraphs hold the unpacked weights."""

    body_names: ClassVar[tuple[str, ...]] = ("body",)

    def __init__(self, node: Node, graph: Graph, plan: Planner) -> None:
        self._label = str(node)
        self._row = ExplainRow(
            node.name, node.op_type, "numpy", reason="control flow; its bodies' steps follow"
        )
        self._operands = list(node.inputs)
        self._results = list(node.outputs)
        for name in self.body_names:
            if not isinstance(node.attributes.get(name), Graph):
                raise invalid_graph(f"{node} needs a graph as its attribute {name!r}")
        self._bodies = [Body(node.attributes[name], graph, plan) for name in self.body_names]
        self._configure(node.attributes)
        captures = [name for body in self._bodies for name in body.captures]
        self.inputs = list(dict.fromkeys(filter(None, node.inputs + captures)))
        self.outputs = [name for name in node.outputs if name]

    @abstractmethod
    def _configure(self, attributes: dict[str, Any]) -> None:
        """Read the attributes, and check that the node and its bodies agree."""

    @abstractmethod
    def _compute(self, operands: list[Any], outer: Values, context: RunContext) -> list[Any]: ...

    def run(self, values: Values, context: RunContext) -> None:
        operands = [values[name] if name else None for name in self._operands]
        results = self._compute(operands, values, context)
        values.update(zip(self._results, results, strict=False))

    def explain(self) -> list[ExplainRow]:
        return [self._row, *(row for body in self._bodies for row in body.program.explain())]

    def release_memory(self) -> None:
        for body in self._bodies:
            body.program.release_memory()

    def _check_bodies(self, *, inputs: int, outputs: int) -> None:
        for name, body in zip(self.body_names, self._bodies, strict=True):
            if (len(body.parameters), len(body.output_types)) != (inputs, outputs):
                raise invalid_graph(
                    f"{self._label}: its {name} has {len(body.parameters)} inputs and "
                    f"{len(body.output_types)} outputs, but the node needs {inputs} and {outputs}"
                )

    def _error(self, fault: str) -> Error:
        return invalid_argument(f"{self._label}: {fault}")

    def _array(self, value: Any, what: str) -> Array:
        if isinstance(value, SparseTensor):
            return densify(value, f"the dense copy of {what} that {self._label} needs")
        if not isinstance(value, np.ndarray):
            raise self._error(f"{what} must be a tensor")
        return value

    def _integer(self, value: Any, what: str) -> int:
        array = self._array(value, what)
        if array.size != 1 or array.dtype.kind not in "biu":
            raise self._error(
                f"{what} must be one boolean or integer, not {array.dtype} of shape {array.shape}"
            )
        return int(array.item())

    def _axis(self, axis: int, rank: int, what: str) -> int:
        if not -rank <= axis < rank:
            raise self._error(f"{what} has rank {rank}, and so no axis {axis}")
        return axis % rank

    def _stack(self, slices: Sequence[Any], declared: ValueType, axis: int = 0) -> Array:
        """Join the values that one output had in each iteration along a new axis."""
        arrays = [self._array(value, "a scan output") for value in slices]
        if not arrays:
            shape = [size if isinstance(size, int) else 0 for size in declared.shape or ()]
            axis = 0 if declared.shape is None else axis
            shape.insert(self._axis(axis, len(shape) + 1, "a scan output"), 0)
            dtype = np.dtype(np.float32) if declared.dtype is None else declared.dtype
            check_allocation(tuple(shape), dtype, f"a scan output of {self._label}")
            return np.empty(shape, dtype)
        first = arrays[0]
        for array in arrays:
            if array.shape != first.shape or array.dtype != first.dtype:
                raise self._error(
                    f"a scan output changed from {first.dtype} {first.shape} "
                    f"to {array.dtype} {array.shape} between iterations"
                )
        check_allocation(
            (len(arrays), *first.shape), first.dtype, f"a scan output of {self._label}"
        )
        return np.stack(arrays, self._axis(axis, first.ndim + 1, "a scan output"))


class _If(_ControlFlow):
    body_names = ("then_branch", "else_branch")

    def _configure(self, attributes: dict[str, Any]) -> None:
        if len(self._operands) != 1:
            raise invalid_graph(f"{self._label} takes one input, not {len(self._operands)}")
        self._check_bodies(inputs=0, outputs=len(self._results))

    def _compute(self, operands: list[Any], outer: Values, context: RunContext) -> list[Any]:
        branch = self._bodies[0 if self._integer(operands[0], "the condition") else 1]
        return branch((), outer, context)


class _Loop(_ControlFlow):
    def _configure(self, attributes: dict[str, Any]) -> None:
        self._operands += [""] * (2 - len(self._operands))
        outputs = max(len(self._results), len(self._operands) - 2)
        self._check_bodies(inputs=len(self._operands), outputs=1 + outputs)

    def _compute(self, operands: list[Any], outer: Values, context: RunContext) -> list[Any]:
        (body,) = self._bodies
        count, condition, *state = operands
        limit = np.inf if count is None else self._integer(count, "the trip count")
        condition = np.array(True) if condition is None else condition
        scan_types = body.output_types[1 + len(state) :]
        scans: list[list[Any]] = [[] for _ in scan_types]
        # A body may declare its counter and its condition as vectors of one element.
        counter_rank, condition_rank = (len(each.shape or ()) for each in body.parameter_types[:2])
        iteration = 0
        while iteration < limit and self._integer(condition, "the condition"):
            counter = np.array(iteration, np.int64, ndmin=counter_rank)
            arguments = [counter, np.ones(1, bool) if condition_rank else condition, *state]
            condition, *results = body(arguments, outer, context)
            state = results[: len(state)]
            for scan, value in zip(scans, results[len(state) :], strict=True):
                scan.append(value)
            iteration += 1
        return state + list(map(self._stack, scans, scan_types))


class _Scan(_ControlFlow):
    input_directions: ClassVar[str] = "scan_input_directions"
    leading_operands: ClassVar[int] = 0

    def _configure(self, attributes: dict[str, Any]) -> None:
        operands = len(self._operands) - self.leading_operands
        inputs = attributes.get("num_scan_inputs")
        if not isinstance(inputs, int) or not 1 <= inputs <= operands:
            raise invalid_graph(
                f"{self._label}: num_scan_inputs must be from 1 to {operands}, not {inputs}"
            )
        self._states = operands - inputs
        outputs = max(len(self._results) - self._states, 0)
        self._check_bodies(inputs=operands, outputs=self._states + outputs)

        def integers(name: str, count: int) -> list[int]:
            given = attributes.get(name, [0] * count)
            if not isinstance(given, list) or [type(item) for item in given] != [int] * count:
                raise invalid_graph(f"{self._label}: {name} must be {count} integers")
            return given

        self._input_axes = integers("scan_input_axes", inputs)
        self._inputs_reversed = integers(self.input_directions, inputs)
        self._output_axes = integers("scan_output_axes", outputs)
        self._outputs_reversed = integers("scan_output_directions", outputs)

    def _compute(self, operands: list[Any], outer: Values, context: RunContext) -> list[Any]:
        (body,) = self._bodies
        state = operands[: self._states]
        sequences = [
            self._sequence(*layout)
            for layout in zip(
                operands[self._states :], self._input_axes, self._inputs_reversed, strict=True
            )
        ]
        scans: list[list[Any]] = [[] for _ in self._output_axes]
        for index in range(self._common_length(sequences, "its scan inputs")):
            results = body(state + [array[index, ...] for array in sequences], outer, context)
            state = results[: self._states]
            for scan, value in zip(scans, results[self._states :], strict=True):
                scan.append(value)
        types = body.output_types[self._states :]
        layouts = zip(scans, types, self._output_axes, self._outputs_reversed, strict=True)
        return state + [
            self._stack(scan[::-1] if reverse else scan, declared, axis)
            for scan, declared, axis, reverse in layouts
        ]

    def _sequence(self, value: Any, axis: int = 0, reverse: int = 0) -> Array:
        array = self._array(value, "a scan input")
        array = np.moveaxis(array, self._axis(axis, array.ndim, "a scan input"), 0)
        return array[::-1] if reverse else array

    def _common_length(self, arrays: list[Array], what: str) -> int:
        lengths = [len(array) for array in arrays]
        if len(set(lengths)) > 1:
            raise self._error(f"{what} must be equally long, but have lengths {lengths}")
        return lengths[0]


class _BatchedScan(_Scan):
    """Scan in opset 8: every operand has a batch axis, and each item its own length."""

    input_directions = "directions"
    leading_operands = 1

    def _compute(self, operands: list[Any], outer: Values, context: RunContext) -> list[Any]:
        batches = [self._sequence(value) for value in operands[1:]]
        batch = self._common_length(batches, "its inputs' batch axes")
        by_time = [self._sequence(array, 1) for array in batches[self._states :]]
        longest = self._common_length(by_time, "its scan inputs")
        items = []
        for index, length in enumerate(self._lengths(operands[0], batch, longest)):
            state = [array[index, ...] for array in batches[: self._states]]
            sequences = [array[:length, index] for array in by_time]
            results = super()._compute(state + sequences, outer, context)
            padded = [_pad(scan, longest) for scan in results[self._states :]]
            items.append(results[: self._states] + padded)
        types = self._bodies[0].output_types
        return [self._stack([item[i] for item in items], types[i]) for i in range(len(types))]

    def _lengths(self, value: Any, batch: int, longest: int) -> list[int]:
        if value is None:
            return [longest] * batch
        lengths = [self._integer(np.array(n), "a length") for n in self._sequence(value)]
        if len(lengths) != batch or not all(0 <= length <= longest for length in lengths):
            raise self._error(f"sequence_lens must be {batch} lengths from 0 to {longest}")
        return lengths


class _SequenceMap(_ControlFlow):
    def _configure(self, attributes: dict[str, Any]) -> None:
        self._check_bodies(inputs=max(len(self._operands), 1), outputs=len(self._results))
        if not self._operands:
            raise invalid_graph(f"{self._label} needs a sequence as its first input")

    def _compute(self, operands: list[Any], outer: Values, context: RunContext) -> list[Any]:
        if not isinstance(operands[0], list):
            raise self._error("its first input must be a sequence")
        lengths = [len(operand) for operand in operands if isinstance(operand, list)]
        if len(set(lengths)) > 1:
            raise self._error(f"its sequences must be equally long, but have lengths {lengths}")
        columns = [x if isinstance(x, list) else [x] * lengths[0] for x in operands]
        rows = [self._bodies[0](row, outer, context) for row in zip(*columns, strict=True)]
        return [[row[index] for row in rows] for index in range(len(self._results))]


def _pad(array: Array, length: int) -> Array:
    padded = zeros((length, *array.shape[1:]), array.dtype)
    padded[: len(array)] = array
    return padded
