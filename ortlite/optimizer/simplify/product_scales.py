"""Puts the scales and biases around matrix products where an epilogue can take them."""

from __future__ import annotations

import numpy as np

from ortlite.framework.sparse_tensor import SparseTensor
from ortlite.graph.ir import Graph, Node, ValueType
from ortlite.kernels.broadcasting import BiasNode
from ortlite.kernels.dispatch import prepare
from ortlite.optimizer.renaming import redirect
from ortlite.optimizer.rewriting import candidates, is_float32, replace
from ortlite.optimizer.shape_arithmetic import SHAPE_READERS
from ortlite.plan.expression import is_mild_scale
from ortlite.sparse.host import densify

_BROADCASTING_OPSET = 13
_EXPONENTS = {"Mul": 1, "Div": -1}
_MOVERS = ("Reshape", "Transpose")
_CACHE_VIEWS = (*_MOVERS, "Expand", "Slice", "Unsqueeze")


def move_product_scales(graph: Graph) -> None:
    producers, consumers = _sole_feeders(graph), graph.consumers()
    replacements: dict[Node, list[Node]] = {}
    for node in candidates(graph, ("Gemm", "MatMul")):
        if not is_float32(node.inputs, graph):
            continue
        if node.op_type == "Gemm":
            replacements[node] = _then(node, _take_gemm_terms(node, graph), graph)
        elif graph.constants.keys().isdisjoint(node.inputs):
            replacements |= _scale_at_source(node.inputs[0], graph, producers, consumers)
            replacements |= _scale_the_queries(node, graph, producers, consumers) or (
                _scale_at_source(node.inputs[1], graph, producers, consumers)
            )
    replace(graph, replacements)


def _take_gemm_terms(node: Node, graph: Graph) -> list[tuple[str, list[str]]]:
    """Leave the Gemm its operands and transposes, and return the rest."""
    prepare(node)
    alpha, beta = node.attributes.pop("alpha", 1.0), node.attributes.pop("beta", 1.0)
    bias = node.inputs[2] if node.inputs[2:] and beta != 0 else ""
    node.inputs, node.version = node.inputs[:2], max(node.version, _BROADCASTING_OPSET)
    node.attributes.pop("broadcast", None)
    if isinstance(stored := graph.constants.get(bias), SparseTensor) and stored.ndim < 2:
        bias = _constant(densify(stored), bias, graph)
    steps = [("Mul", [_constant(np.float32(alpha), "alpha", graph)])] if alpha != 1 else []
    if bias:
        steps.append(("Add", [bias] + [_constant(np.float32(beta), "beta", graph)] * (beta != 1)))
    return steps


def _scale_at_source(
    scaled: str, graph: Graph, producers: dict[str, Node], consumers: dict[str, list[Node]]
) -> dict[Node, list[Node]]:
    """Move a constant scale of an operand before the Reshapes and Transposes that lead to it.

    Exports of attention scale both operands. Behind the product the scale would cost as little,
    but the sums might then overflow or vanish.
    """
    if (found := _scaling(scaled, graph, producers)) is None:
        return {}
    scaling, place, _ = found
    operand = scaling.inputs[place]
    first, source = None, operand
    while (mover := producers.get(source)) is not None and mover.op_type in _MOVERS:
        first, source = mover, mover.inputs[0]
    if first is None:
        return {}
    early = graph.fresh_name(scaled)
    graph.types[early] = graph.type_of(source)
    scaling.inputs[place], scaling.outputs = source, [early]
    first.inputs[0] = early
    for reader in consumers[scaled]:
        redirect(reader, {scaled: operand})
    return {scaling: [], first: [scaling, first]}


def _scale_the_queries(
    product: Node, graph: Graph, producers: dict[str, Node], consumers: dict[str, list[Node]]
) -> dict[Node, list[Node]]:
    """Hand a scale of keys that the caller keeps to the other operand: it would copy the cache."""
    queries, scaled = product.inputs
    if (found := _scaling(scaled, graph, producers)) is None or queries == scaled:
        return {}
    scaling, place, factor = found
    source = keys = scaling.inputs[place]
    while (view := producers.get(source)) is not None and view.op_type in _CACHE_VIEWS:
        source = view.inputs[0]
    is_cache = source != keys and (source in graph.inputs or source in graph.outputs)
    is_mild = factor and is_mild_scale(factor ** _EXPONENTS[scaling.op_type])
    if not is_cache or not is_mild:
        return {}
    for reader in consumers[scaled]:
        redirect(reader, {scaled: keys})
    product.inputs[0] = graph.fresh_name(queries)
    graph.types[product.inputs[0]] = graph.type_of(queries)._replace(kind="tensor")
    scaling.inputs[place], scaling.outputs = queries, product.inputs[:1]
    return {scaling: [], product: [scaling, product]}


def _scaling(name: str, graph: Graph, producers: dict[str, Node]) -> tuple[Node, int, float] | None:
    """The node that makes this value with a constant scalar, the other input's place, and that."""
    node = producers.get(name)
    if node is None or node.op_type not in _EXPONENTS or node.attributes:
        return None
    place = int(node.op_type == "Mul" and node.inputs[0] in graph.constants)
    factor = graph.constants.get(node.inputs[1 - place])
    if not isinstance(factor, np.ndarray) or factor.ndim:
        return None
    return node, place, float(factor)


def _sole_feeders(graph: Graph) -> dict[str, Node]:
    """The producers of values whose elements are read just once. Their shapes may be read too."""
    reads = graph.read_counts()
    reads.subtract(n.inputs[0] for n in graph.nodes if n.op_type in SHAPE_READERS and not n.domain)
    return {name: node for node in candidates(graph) for name in node.outputs if reads[name] == 1}


def _then(product: Node, steps: list[tuple[str, list[str]]], graph: Graph) -> list[Node]:
    """The product, followed by an operator for each step, with the product of the step's names."""
    nodes, result = [product], product.outputs[0]
    like_result = graph.type_of(result)._replace(kind="tensor")

    def add(op_type: str, inputs: list[str], output: str) -> None:
        name = graph.fresh_name(f"{product.name}/{op_type}")
        kind = BiasNode if op_type == "Add" else Node
        nodes.append(kind(op_type, inputs, [output], version=_BROADCASTING_OPSET, name=name))

    for op_type, names in steps:
        so_far = nodes[-1].outputs[0] = graph.fresh_name(result)
        graph.types[so_far], operand = like_result, names[0]
        if len(names) > 1:
            operand = graph.fresh_name(names[0])
            graph.types[operand] = ValueType("tensor", like_result.dtype)
            add("Mul", names, operand)
        add(op_type, [so_far, operand], result)
    return nodes


def _constant(value: np.ndarray | np.generic, stem: str, graph: Graph) -> str:
    name = graph.fresh_name(stem)
    graph.constants[name] = np.asarray(value)
    return name
