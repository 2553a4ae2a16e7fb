"""What becomes of each of a model's weights in a session, and which operators it cannot run."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ortlite.framework.arrays import Array
from ortlite.framework.sparse_tensor import SparseTensor
from ortlite.framework.status import Error, StatusCode
from ortlite.graph.ir import Constant, Graph
from ortlite.graph.load import load_model
from ortlite.kernels.dispatch import prepare
from ortlite.kernels.sparse.entries import dense
from ortlite.optimizer.simplify.dead_code import remove_dead_code
from ortlite.runtime.explain import ExplainRow
from ortlite.sparse.host import count_nonzeros

# By operator, the positions of a weight and of its zero point, and the axis of the channels.
_ZERO_POINTS = {
    "ConvInteger": (1, 3, 0),
    "DequantizeLinear": (0, 2, 1),
    "DynamicQuantizeMatMul": (1, 3, -1),
    "MatMulInteger": (1, 3, -1),
    "MatMulIntegerToFloat": (1, 5, -1),
    "QGemm": (3, 5, -1),
    "QLinearConv": (3, 5, 0),
    "QLinearMatMul": (3, 5, -1),
}


@dataclass(frozen=True, eq=False)
class WeightReport:
    """A weight as the file has it, and the steps that use it or what was folded from it."""

    name: str
    value: Constant
    nonzeros: int
    steps: Sequence[ExplainRow]
    loaded_bytes: int

    @property
    def zeros(self) -> float:
        return 1 - self.nonzeros / self.value.size

    @property
    def dense_bytes(self) -> int:
        return self.value.size * self.value.dtype.itemsize

    @property
    def nodes(self) -> list[str]:
        return list(dict.fromkeys(step.name for step in self.steps))

    @property
    def operator(self) -> str:
        return "+".join(dict.fromkeys(step.op_type for step in self.steps))

    @property
    def kernel(self) -> str:
        return "+".join(dict.fromkeys(step.kind for step in self.steps)) or "none"

    @property
    def reason(self) -> str:
        if not self.steps:
            return "no step reads it: it is unused, or was folded away"
        return "; ".join(dict.fromkeys(step.reason for step in self.steps if step.reason))


@dataclass(frozen=True)
class Unsupported:
    """The nodes of one operator that are refused for one reason."""

    operator: str
    opset: int
    reason: str
    nodes: list[str]


def unsupported_operators(model: str | os.PathLike[str]) -> list[Unsupported]:
    """All that an output needs and that has no kernel. A session stops at the first."""
    found: defaultdict[tuple[str, int, str], list[str]] = defaultdict(list)
    for graph in _levels(load_model(model).graph):
        remove_dead_code(graph)
        for node in graph.nodes:
            if not node.domain and any(node.subgraphs()):  # control flow needs no kernel
                continue
            try:
                prepare(node)
            except Error as error:
                if error.status.code is StatusCode.NOT_IMPLEMENTED:
                    operator = f"{node.domain or 'ai.onnx'}.{node.op_type}"
                    reason = str(error).removeprefix(f"{node}: ")
                    found[operator, node.version, reason].append(node.name)
    return [Unsupported(*key, nodes) for key, nodes in found.items()]


def report_weights(model: str | os.PathLike[str], rows: Sequence[ExplainRow]) -> list[WeightReport]:
    """The model's matrices and filters, matched to the `rows` of its session, in their order."""
    levels = list(_levels(load_model(model).graph))
    constants = {name: value for g in levels for name, value in (g.constants | g.defaults).items()}
    weights = {name: value for name, value in constants.items() if _is_weight(value)}

    # Folding renames a weight, so follow it to the values made from it and on to their readers.
    origins = {name: {name} & weights.keys() for name in constants}
    read_by: dict[str, set[str]] = {}
    for node in (node for graph in levels for node in graph.nodes):
        inputs = [name for name in node.inputs if name]
        sources = set[str]().union(*(origins.get(name, ()) for name in inputs))
        if all(name in origins for name in inputs):
            origins |= dict.fromkeys(node.outputs, sources)
        read_by[node.name] = sources

    centred = dict(_centred_weights(levels, weights, constants))
    nonzeros = {name: count_nonzeros(centred.get(name, value)) for name, value in weights.items()}
    steps: defaultdict[str, list[ExplainRow]] = defaultdict(list)
    loaded: dict[str, int] = {}
    for row in rows:
        named = set[str]().union(*(origins.get(name, ()) for name in row.weights))
        used = sorted(named or read_by.get(row.name, set()))
        for name in used:
            # A step counts its weights together, and steps may share one.
            share = (nonzeros[name] + 1) / sum(nonzeros[other] + 1 for other in used)
            loaded[name] = max(loaded.get(name, 0), round(row.weight_bytes * share))
            steps[name].append(row)
    return [
        WeightReport(name, weights[name], nonzeros[name], steps.get(name, []), loaded.get(name, 0))
        for name in dict.fromkeys([*steps, *weights])
    ]


def _centred_weights(
    levels: Sequence[Graph], weights: Mapping[str, Constant], constants: Mapping[str, Constant]
) -> Iterator[tuple[str, Array]]:
    """Where quantised weights differ from their zero points, which stand for zero."""
    for node in (node for graph in levels for node in graph.nodes if node.op_type in _ZERO_POINTS):
        position, zero_position, axis = _ZERO_POINTS[node.op_type]
        names = dict(enumerate(node.inputs))
        weight = weights.get(names.get(position, ""))
        zero = constants.get(names.get(zero_position, ""))
        if weight is None or not isinstance(zero, np.ndarray) or not zero.any():
            continue
        axis = 0 if node.attributes.get("transB") else node.attributes.get("axis", axis)
        shape = [1] * weight.ndim
        shape[axis % weight.ndim] = zero.size
        if all(size in (1, whole) for size, whole in zip(shape, weight.shape, strict=True)):
            yield node.inputs[position], dense(weight) != zero.reshape(shape)


def _levels(graph: Graph) -> Iterator[Graph]:
    yield graph
    for node in graph.nodes:
        for subgraph in node.subgraphs():
            yield from _levels(subgraph)


def _is_weight(value: Constant) -> bool:
    if isinstance(value, SparseTensor):
        return value.size > 0
    return value.ndim >= 2 and value.size > 1 and value.dtype.name not in ("int64", "bool")
