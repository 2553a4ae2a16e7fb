"""Spell inference's BatchNormalization in basic arithmetic, which folds and fuses."""

from __future__ import annotations

import numpy as np

from ortlite.graph.ir import Graph, Node

_PARTS = {"Sub": "mean", "Mul": "factor", "Add": "shift"}
_NEAR_ZERO = 16  # deviations; a mean further out is taken off first, or it would swamp the digits


def expand_batch_normalization(graph: Graph) -> None:
    graph.nodes = [new for node in graph.nodes for new in _expanded(graph, node) or [node]]


def _expanded(graph: Graph, node: Node) -> list[Node] | None:
    if node.op_type != "BatchNormalization" or node.domain:
        return None
    trains = node.attributes.get("training_mode", 0) or any(node.outputs[1:])
    x = graph.type_of(node.inputs[0])
    if trains or x.dtype not in (np.float32, np.float64) or x.shape is None or len(x.shape) < 2:
        return None
    found = (graph.constants.get(name) for name in node.inputs[1:])
    statistics = [each.astype(np.float64) for each in found if isinstance(each, np.ndarray)]
    if len(statistics) != 4 or any(each.shape != x.shape[1:2] for each in statistics):
        return None

    scale, bias, mean, variance = statistics
    with np.errstate(all="ignore"):
        deviation = np.sqrt(variance + node.attributes.get("epsilon", 1e-5))
        factor = scale / deviation
        steps = {"Mul": factor, "Add": bias - mean * factor}
        if (abs(mean) > _NEAR_ZERO * deviation).any():
            steps = {"Sub": mean, "Mul": factor, "Add": bias}
        operands = [operand.astype(x.dtype) for operand in steps.values()]
    if not np.isfinite(operands).all():
        return None

    nodes, so_far = [], node.inputs[0]
    for op_type, operand in zip(steps, operands, strict=True):
        name = graph.fresh_name(f"{node.name}/{_PARTS[op_type]}")
        graph.constants[name] = operand.reshape(-1, *[1] * (len(x.shape) - 2))
        graph.types[result := graph.fresh_name(f"{node.name}/{op_type}")] = x
        nodes.append(Node(op_type, [so_far, name], [result], version=node.version, name=result))
        so_far = result
    nodes[-1].outputs, nodes[-1].name = node.outputs[:1], node.name
    return nodes
