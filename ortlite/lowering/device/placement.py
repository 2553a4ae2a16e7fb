"""Choose the nodes that a device runs, and put a copy wherever a value crosses the border."""

from __future__ import annotations

import numpy as np

from ortlite.graph.ir import Graph, Node
from ortlite.kernels.device.operators import Cost, find_operator
from ortlite.optimizer.narrow_weights import widen_weights

UPLOAD, DOWNLOAD = "MemcpyFromHost", "MemcpyToHost"


def place_on_device(graph: Graph, device: str) -> None:
    """Host values keep their names, and a value's twin in device memory gets a new one."""
    widen_weights(graph)  # Device kernels read float32.
    twins: dict[str, str] = {}
    computed_there: set[str] = set()
    only_there: set[str] = set()
    nodes: list[Node] = []

    def add_twin(name: str) -> str:
        twins[name] = graph.fresh_name(f"{name}@{device}")
        graph.types[twins[name]] = graph.type_of(name)
        return twins[name]

    def on_device(name: str) -> str:
        if not name or name in graph.constants:  # the node's step uploads a constant, once
            return name
        if name not in twins:
            label = graph.fresh_name(f"upload {name}")
            nodes.append(Node(UPLOAD, [name], [add_twin(name)], name=label, device=device))
        return twins[name]

    def bring_to_host(names: list[str]) -> None:
        for name in names:
            if name in only_there:
                only_there.remove(name)
                label = graph.fresh_name(f"download {name}")
                nodes.append(Node(DOWNLOAD, [twins[name]], [name], name=label, device=device))

    for node in graph.nodes:
        operator = find_operator(node)
        operands = [] if operator is None else node.inputs[: operator.operands]
        if operator is None or not _is_worth_it(operator.cost, operands, graph, computed_there):
            bring_to_host(node.reads())
            nodes.append(node)
            continue
        bring_to_host(node.inputs[len(operands) :])
        node.device = device
        node.inputs[: len(operands)] = [on_device(name) for name in operands]
        if operator.cost != "shape":
            computed_there.add(node.outputs[0])
            only_there.add(node.outputs[0])
            node.outputs[0] = add_twin(node.outputs[0])
        nodes.append(node)
    bring_to_host(graph.outputs)
    graph.nodes = nodes


def _is_worth_it(cost: Cost, operands: list[str], graph: Graph, computed_there: set[str]) -> bool:
    types = {name: graph.type_of(name) for name in operands if name}
    if not all(each.dtype == np.float32 and "tensor" in each.kind for each in types.values()):
        return False
    if cost == "heavy" or not computed_there.isdisjoint(types):
        return bool(types)
    # A scalar input is a setting or a loop's counter, and not worth a launch.
    return cost == "light" and any(n in graph.inputs and t.shape != () for n, t in types.items())
