"""Orders a graph's nodes so that those that a region can take form few, large runs."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from ortlite.graph.ir import Graph, Node
from ortlite.kernels.cpu.operation import KernelNode
from ortlite.optimizer.fuse.rearrangements import rearranged_inputs
from ortlite.optimizer.rewriting import is_dense, is_float32
from ortlite.optimizer.shape_arithmetic import shape_arithmetic


class Phase(NamedTuple):
    nodes: list[Node]
    is_region: bool


def phases(graph: Graph) -> list[Phase]:
    """Regions and other nodes alternate, and each node runs in the last phase that it can.

    So a mask's few nodes finish before a model's body starts, and do not cut it in two.
    """
    consumers = graph.consumers()
    native = _native_nodes(graph, consumers)
    from_end: dict[Node, int] = {}  # even for regions
    for node in reversed(graph.nodes):
        readers = (reader for name in node.outputs for reader in consumers[name])
        latest = max((from_end[reader] for reader in readers), default=0)
        from_end[node] = latest + (latest + (node not in native)) % 2
    grouped: defaultdict[int, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        grouped[from_end[node]].append(node)
    return [Phase(grouped[number], number % 2 == 0) for number in sorted(grouped, reverse=True)]


def _native_nodes(graph: Graph, consumers: defaultdict[str, list[Node]]) -> set[Node]:
    """Shape arithmetic, fused nodes, and the rearrangements next to fused nodes."""
    once = shape_arithmetic(graph)
    native: set[Node] = set()
    computed: set[str] = set()
    known = {name for node in once for name in node.outputs} | graph.constants.keys()
    others = []
    for node in graph.nodes:
        moved = [] if node in once or node.device != "cpu" else rearranged_inputs(node, graph)
        moved = moved if all(is_dense(name, graph) for name in moved) else []
        if node.op_type == "GatherElements" and node.inputs[-1] not in known:
            continue  # New indices would need a new binding.
        if isinstance(node, KernelNode) or not computed.isdisjoint(moved):
            native.add(node)
            computed.update(node.outputs)
        elif moved and node.op_type != "Concat":
            others.append(node)
    for node in reversed(others):
        readers = {reader for name in node.outputs for reader in consumers[name]} - once
        # No kernel copies a mask, so a view of one must not leave its reader's region.
        uses = len(consumers[node.outputs[0]]) + (node.outputs[0] in graph.outputs)
        if readers and readers <= native and (uses == 1 or is_float32(node.inputs[:1], graph)):
            native.add(node)
    return native | once
