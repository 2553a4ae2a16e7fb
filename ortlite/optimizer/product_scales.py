"""Moves the scales and biases of matrix products behind them, where an epilogue takes them."""

from __future__ import annotations

import dataclasses

import numpy as np

from ortlite.framework.sparse_tensor import SparseTensor
from ortlite.graph.ir import Graph, Node, ValueType
from ortlite.kernels.dispatch import prepare
from ortlite.optimizer.fusion import (
    candidates,
    has_one_element,
    is_float32,
    private_producers,
    replace,
)
from ortlite.sparse.host import densify

_BROADCASTING_OPSET = 13


def move_product_scales(graph: Graph) -> None:
    producers = private_producers(graph)
    replacements: dict[Node, list[Node]] = {}
    for node in candidates(graph):
        if not is_float32(node.inputs, graph):
            continue
        if node.op_type == "Gemm":
            replacements[node] = _then(node, _take_gemm_terms(node, graph), graph)
        elif node.op_type == "MatMul" and graph.constants.keys().isdisjoint(node.inputs):
            scalings = _take_scalings(node, producers, graph)
            replacements.update({scaling: [] for scaling, _ in scalings})
            replacements[node] = _then(node, [(s.op_type, [by]) for s, by in scalings], graph)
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


def _take_scalings(node: Node, producers: dict[str, Node], graph: Graph) -> list[tuple[Node, str]]:
    """Give the MatMul its operands as they were before scaling; exports of attention scale both."""
    scalings = []
    for position, name in enumerate(node.inputs):
        scaling = producers.get(name)
        if (
            scaling is None
            or scaling.domain
            or scaling.device != "cpu"
            or node.inputs.count(name) > 1
        ):
            continue
        orders = {"Mul": (scaling.inputs, scaling.inputs[::-1]), "Div": (scaling.inputs,)}
        for operand, factor in orders.get(scaling.op_type, ()):
            rank, factor_rank = (len(graph.type_of(n).shape or ()) for n in (operand, factor))
            if has_one_element(factor, graph) and factor_rank < min(rank, 2):
                node.inputs[position] = operand
                scalings.append((scaling, factor))
                break
    return scalings


def _then(product: Node, steps: list[tuple[str, list[str]]], graph: Graph) -> list[Node]:
    """The product, followed by an operator for each step, with the product of the step's names."""
    nodes, result = [product], product.outputs[0]
    like_result = dataclasses.replace(graph.type_of(result), kind="tensor")

    def add(op_type: str, inputs: list[str], output: str) -> None:
        name = graph.fresh_name(f"{product.name}/{op_type}")
        nodes.append(Node(op_type, inputs, [output], version=_BROADCASTING_OPSET, name=name))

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
