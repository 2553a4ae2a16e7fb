"""Computes at load what does not depend on the inputs, unless the result would be much larger.

A sparse constant is never made dense: a node that cannot keep it sparse is left for the run.
"""

from __future__ import annotations

import math

import numpy as np

from ortlite.framework.element_types import nonzero_mask, zeros
from ortlite.framework.sparse_tensor import SparseTensor
from ortlite.framework.status import Error
from ortlite.graph.facts import Facts
from ortlite.graph.inference import infer_node
from ortlite.graph.ir import Constant, Graph, Node
from ortlite.kernels.dispatch import prepare
from ortlite.kernels.registry import find_kernel
from ortlite.kernels.sparse.elementwise import BINARY, UNARY
from ortlite.optimizer.narrow_weights import stays_narrow
from ortlite.optimizer.renaming import redirect

_NODE_GROWTH = 1 << 20  # by how many elements a node's results may outgrow its operands

_MOVES_ENTRIES = (
    "Concat",
    "Flatten",
    "Reshape",
    "Slice",
    "Split",
    "Squeeze",
    "Transpose",
    "Unsqueeze",
)


def fold_constants(graph: Graph, budget: int) -> int:
    """Lets results outgrow their operands by `budget` elements in all, and returns what is left.

    A weight that only a folded node read is freed at once, and passes its name on.
    """
    readers, consumers = graph.read_counts(), graph.consumers()
    renamed: dict[str, str] = {}
    kept = []
    for node in graph.nodes:
        redirect(node, renamed)
        sizes = {name: _stored(graph.constants.get(name)) for name in node.inputs}
        room = sum(sizes.values()) + min(_NODE_GROWTH, budget)
        results = None if stays_narrow(node, graph, consumers) else _evaluate(node, graph, room)
        if results is None:
            kept.append(node)
            continue
        growth = sum(map(_stored, results.values())) - sum(sizes.values())
        budget -= min(max(growth, 0), budget)
        sparse = [name for name in sizes if isinstance(graph.constants.get(name), SparseTensor)]
        readers.subtract(node.inputs)
        for name in filter(None, sizes):
            if not readers[name]:
                del graph.constants[name]

        # explain() then calls a transposed or masked weight what the user calls it.
        weight, output = max(sparse or sizes, key=sizes.__getitem__), node.outputs[0]
        if weight and output and not readers[weight] and output not in graph.outputs:
            renamed[output], readers[weight] = weight, readers[output]
            graph.types.pop(weight, None)
        graph.constants.update({renamed.get(name, name): value for name, value in results.items()})
    graph.nodes = kept
    return budget


def _stored(value: Constant | None) -> int:
    return 0 if value is None else value.nnz if isinstance(value, SparseTensor) else value.size


def _evaluate(node: Node, graph: Graph, room: int) -> dict[str, Constant] | None:
    """The node's results, if they are constant and take no more than `room` elements."""
    names = [name for name in node.inputs if name]
    if not names or not all(name in graph.constants for name in names):
        return None
    # Behind DequantizeLinear a later pass finds the pruned weights, by their zero point.
    if node.is_random or node.op_type == "DequantizeLinear" or any(node.subgraphs()):
        return None
    operands = [graph.constants.get(name) for name in node.inputs]
    count = _result_count(node, {name: graph.constants[name] for name in names})
    try:
        if any(isinstance(operand, SparseTensor) for operand in operands):
            if not _stays_sparse(node, operands, count):
                return None
        elif count > room:
            return None
        results = prepare(node)(*operands)
    except Error:
        return None  # The node may be in a branch that is never taken. If not, its step says why.
    largest = max(map(_stored, operands))
    pairs = zip(node.outputs, results, strict=True)
    return {name: _as_constant(value, largest) for name, value in pairs if name}


def _result_count(node: Node, constants: dict[str, Constant]) -> float:
    """How many elements the results have, found without computing them; infinity if unknown."""
    if node.domain:
        return math.inf
    operands = [constants[name] for name in node.inputs if name]
    if node.op_type in ("NonZero", "TopK"):
        return math.prod(operands[0].shape) * (operands[0].ndim + 2)
    if node.op_type == "Range":
        bounds = [x.item() for x in operands if isinstance(x, np.ndarray) and x.size == 1]
        length = (bounds[1] - bounds[0]) / bounds[2] if len(bounds) == 3 and bounds[2] else math.nan
        return length if math.isfinite(length) else math.inf
    facts = {name: Facts.of_constant(value) for name, value in constants.items()}
    count = 0
    for name, result in zip(node.outputs, infer_node(node, facts), strict=True):
        sizes = [size for size in result.shape or () if isinstance(size, int)]
        if name and (result.shape is None or len(sizes) < len(result.shape)):
            return math.inf
        count += math.prod(sizes)
    return count


def _stays_sparse(node: Node, operands: list[Constant | None], count: float) -> bool:
    if find_kernel(node, "sparse") is None or count == math.inf:
        return False
    if node.op_type in _MOVES_ENTRIES:
        return True
    sparse = [operand for operand in operands if isinstance(operand, SparseTensor)]
    if node.op_type.startswith("Reduce"):  # such as the norms of weight normalisation
        return count <= sparse[0].nnz
    if node.op_type not in UNARY + BINARY or any(math.prod(x.shape) != count for x in sparse):
        return False
    blanks = [zeros((), x.dtype) if isinstance(x, SparseTensor) else x for x in operands]
    return not nonzero_mask(prepare(node)(*blanks)[0]).any()


def _as_constant(value: Constant, largest_operand: int) -> Constant:
    if isinstance(value, np.ndarray):
        # A view of a part would keep the whole alive. A transposed weight may stay a view.
        is_partial_view = value.base is not None and value.size != largest_operand
        value = value.copy() if is_partial_view else value.view()
        value.flags.writeable = False
    return value
