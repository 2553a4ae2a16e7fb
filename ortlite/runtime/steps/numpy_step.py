"""One node on its NumPy, sparse or reference kernel."""

from __future__ import annotations

import dataclasses

import numpy as np

from ortlite.codegen.jit import can_execute
from ortlite.framework.sparse_tensor import SparseTensor
from ortlite.graph.ir import Graph, Node
from ortlite.kernels.dispatch import prepare
from ortlite.kernels.registry import find_kernel
from ortlite.optimizer.fuse.rearrangements import rearranged_inputs
from ortlite.optimizer.rewriting import is_half
from ortlite.optimizer.settings import Settings
from ortlite.runtime.explain import ExplainRow
from ortlite.runtime.steps.step import RunContext, Step, Values
from ortlite.sparse.host import count_nonzeros

_PRODUCTS = ("MatMul", "Gemm", "Conv", "ConvTranspose")
_FEW = 16


class NumpyStep(Step):
    """`reason` says why no faster kernel took the node, if the caller knows."""

    def __init__(self, node: Node, graph: Graph, settings: Settings, reason: str = "") -> None:
        self.inputs = [name for name in node.inputs if name]
        self.outputs = [name for name in node.outputs if name]
        self._node = node
        self._prepared = prepare(node)
        self._weights = {n: graph.constants[n] for n in self.inputs if _is_weight(n, graph)}
        candidates = dict.fromkeys(self.inputs if settings.sparse_kernels else ())
        self._sparse_operands = [name for name in candidates if _is_sparse(name, graph)]
        self._reason = reason or _why_not_generated(node, graph, settings)
        self._row: ExplainRow | None = None

    def run(self, values: Values, context: RunContext) -> None:
        node = self._node
        results = self._prepared(*[values[name] if name else None for name in node.inputs])
        if len(results) == 1:
            values[node.outputs[0]] = results[0]
        else:
            values.update(zip(node.outputs, results, strict=True))

    def explain(self) -> list[ExplainRow]:
        if self._row is None:
            self._row = self._dense_row()
        row = self._row
        # Whether a sparse kernel takes its operands can depend on what is fed.
        kept_sparse = self._prepared.kept_sparse
        if kept_sparse is None:
            if not self._sparse_operands:
                return [row]
            kept_sparse = find_kernel(self._node, "sparse") is not None
        names = ", ".join(map(repr, self._sparse_operands)) or "an operand that was sparse in a run"
        if kept_sparse:
            return [
                dataclasses.replace(row, kind="sparse", reason=f"reads {names} as it is stored")
            ]
        reason = f"no sparse kernel takes these operands, so each run makes a dense copy of {names}"
        return [dataclasses.replace(row, reason=reason)]

    def _dense_row(self) -> ExplainRow:
        weights = self._weights.values()
        largest = max(weights, key=lambda weight: weight.size, default=None)
        slow = "ortlite has no kernel for it, so onnx's slow reference evaluator runs it"
        return ExplainRow(
            self._node.name,
            self._node.written_as or self._node.op_type,
            self._prepared.kind,
            weights=tuple(self._weights),
            density=count_nonzeros(largest) / largest.size
            if largest is not None and largest.size
            else None,
            weight_bytes=sum(weight.nbytes for weight in weights),
            reason=slow if self._prepared.kind == "reference" else self._reason,
        )


def _is_weight(name: str, graph: Graph) -> bool:
    """Whether `name` is a constant worth reporting: not a scalar, a shape or a list of axes."""
    constant = graph.constants.get(name)
    if not isinstance(constant, np.ndarray):
        return constant is not None
    is_setting = constant.ndim == 1 and constant.dtype == np.int64 and constant.size <= _FEW
    return constant.ndim > 0 and not is_setting


def _is_sparse(name: str, graph: Graph) -> bool:
    stored = graph.constants.get(name, graph.defaults.get(name))
    return isinstance(stored, SparseTensor) or graph.type_of(name).kind == "sparse_tensor"


def _why_not_generated(node: Node, graph: Graph, settings: Settings) -> str:
    if not settings.optimize:
        if not can_execute():
            return "this process may not make memory executable, so it has no generated kernels"
        return "graph_optimization_level is ORT_DISABLE_ALL"
    if is_half(node.outputs[0], graph) and node.op_type != "Cast":
        return "it needs its 16-bit type or only moves elements, so it stays out of float32"
    dtypes = [graph.type_of(name).dtype for name in node.inputs if name]
    if dtypes and all(dtype != np.float32 for dtype in dtypes):
        if dtypes[0] is None:
            return "the model does not say what type its operands have"
        name = "string" if dtypes[0].hasobject else dtypes[0].name
        return f"generated kernels compute in float32, and this is {name}"
    if node.op_type in _PRODUCTS and any(name in graph.defaults for name in node.inputs):
        return "its weight is also a graph input, which a feed may override; remove that input"
    if not node.refusal and rearranged_inputs(node, graph):
        return "it only moves elements, and cannot be part of a generated kernel's plan here"
    return node.refusal or "no generated kernel takes this operator with these operands"
