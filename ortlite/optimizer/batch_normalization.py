"""Spell inference's BatchNormalization as a product and a sum, which fold and fuse."""

from __future__ import annotations

import numpy as np

from ortlite.graph.ir import Graph, Node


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
        factor = scale / np.sqrt(variance + node.attributes.get("epsilon", 1e-5))
        terms = [term.astype(x.dtype) for term in (factor, bias - mean * factor)]
    if not np.isfinite(terms).all():
        return None
    names = [graph.fresh_name(f"{node.name}/{part}") for part in ("factor", "shift")]
    for name, term in zip(names, terms, strict=True):
        graph.constants[name] = term.reshape(-1, *[1] * (len(x.shape) - 2))
    scaled = graph.fresh_name(f"{node.name}/scaled")
    graph.types[scaled] = x
    return [
        Node("Mul", [node.inputs[0], names[0]], [scaled], version=node.version, name=scaled),
        Node("Add", [scaled, names[1]], node.outputs[:1], version=node.version, name=node.name),
    ]
