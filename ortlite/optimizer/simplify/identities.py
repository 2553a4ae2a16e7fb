"""Removes nodes that give back their input: Identity, Dropout at inference, and the like."""

from __future__ import annotations

import numpy as np

from ortlite.graph.ir import Graph, Node
from ortlite.optimizer.renaming import redirect


def remove_identities(graph: Graph) -> None:
    outputs = set(graph.outputs)
    read = outputs.union(*(node.reads() for node in graph.nodes))
    # An output keeps its name, so the node that computes its value must take that name over.
    renamable = graph.producers().keys() - outputs
    sources: dict[str, str] = {}
    promoted: dict[str, str] = {}
    kept = []
    for node in graph.nodes:
        redirect(node, sources)
        if not _is_identity(node, graph) or not read.isdisjoint(node.outputs[1:]):
            kept.append(node)
        elif node.outputs[0] not in outputs:
            sources[node.outputs[0]] = node.inputs[0]
        elif node.inputs[0] in renamable:
            renamable.remove(node.inputs[0])
            promoted[node.inputs[0]] = node.outputs[0]
        else:
            kept.append(node)
    if promoted:
        for node in kept:
            redirect(node, promoted)
            node.outputs = [promoted.get(name, name) for name in node.outputs]
    graph.nodes = kept


def _is_identity(node: Node, graph: Graph) -> bool:
    if node.domain:
        return False
    match node.op_type:
        case "Identity":
            return True
        case "Concat" if len(node.inputs) == 1:
            rank = len(graph.type_of(node.inputs[0]).shape or ())
            return bool(-rank <= node.attributes.get("axis", 1) < rank)
        case "Cast" | "CastLike":
            given, made = (graph.type_of(names[0]).dtype for names in (node.inputs, node.outputs))
            return given is not None and made is not None and given == made
        case "Dropout" if node.version >= 7:
            if not any(node.inputs[2:]):
                return True
            training = graph.constants.get(node.inputs[2])
            return isinstance(training, np.ndarray) and training.size == 1 and not training
    return False
