"""Replaces an If whose condition is constant with the branch that it takes."""

from __future__ import annotations

import numpy as np

from ortlite.graph.ir import Graph
from ortlite.optimizer.renaming import copy_of


def fold_branches(graph: Graph) -> None:
    nodes = []
    for node in graph.nodes:
        is_if = node.op_type == "If" and not node.domain
        condition = graph.constants.get(node.inputs[0]) if is_if else None
        if not isinstance(condition, np.ndarray) or condition.size != 1:
            nodes.append(node)
            continue
        branch: Graph = node.attributes["then_branch" if condition else "else_branch"]
        graph.constants.update(branch.constants)
        graph.types.update({name: branch.type_of(name) for name in branch.producers()})
        nodes += branch.nodes
        for result, output in zip(branch.outputs, node.outputs, strict=True):
            if output:
                graph.types[output] = branch.type_of(result)
                nodes.append(copy_of(result, output, graph.fresh_name(node.name)))
    graph.nodes = nodes
