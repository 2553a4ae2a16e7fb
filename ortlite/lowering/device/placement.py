"""Choose the nodes that a device runs, gather them in regions, and copy what crosses the border."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from ortlite.devices.discovery import get_driver
from ortlite.framework.device import Device
from ortlite.graph.fused import FusedNode
from ortlite.graph.ir import Graph, Node
from ortlite.kernels.device.script import MAX_ELEMENTS
from ortlite.lowering.device.operations import OPERATORS, Cost, Operation, find_operation, is_lookup
from ortlite.optimizer.narrow_weights import widen_weights
from ortlite.optimizer.rewriting import is_float32
from ortlite.optimizer.shape_arithmetic import SHAPE_READERS, shape_arithmetic
from ortlite.optimizer.simplify.dead_code import remove_dead_code

UPLOAD, DOWNLOAD = "MemcpyFromHost", "MemcpyToHost"


@dataclass(eq=False, kw_only=True)
class RegionNode(Node):
    """Nodes that a device runs with no word from the host, and the shape arithmetic they need.

    Inside, values keep their names. Each dict gives the name that a value has outside.
    """

    graph: Graph
    operations: dict[Node, Operation]  # for all but the shape arithmetic
    by_layout: dict[str, str] = field(default_factory=dict)  # inputs in device memory
    by_shape: dict[str, str] = field(default_factory=dict)  # inputs of which only the shape is read
    by_value: list[str] = field(default_factory=list)  # parameters on the host
    indices: list[str] = field(default_factory=list)  # in `by_layout`, and checked on the host
    results: dict[str, str] = field(default_factory=dict)
    outlines: dict[str, str] = field(default_factory=dict)  # host stand-ins, for their shapes


def place_on_device(graph: Graph, device: str) -> None:
    """Host values keep their names, and a value's twin in device memory gets a new one."""
    graph.nodes = [part for node in graph.nodes for part in _parts(node, graph)]
    widen_weights(graph)
    once = shape_arithmetic(graph)
    operations = _choose(graph, once, get_driver(Device.parse(device)).largest_block)
    border = _Border(graph, device, once)
    for is_there, nodes in _stages(graph, once, operations):
        if is_there:
            border.add_region({node: operations[node] for node in nodes})
        else:
            border.add_host_nodes(nodes)
    border.bring_to_host(graph.outputs)
    graph.nodes = border.nodes
    remove_dead_code(graph)


def reads_shape(node: Node) -> bool:
    return node.op_type in SHAPE_READERS and not node.domain


def _parts(node: Node, graph: Graph) -> list[Node]:
    """A fused node whose formula is too large for a device goes there as the nodes that it was."""
    if not isinstance(node, FusedNode) or find_operation(node, graph) is not None:
        return [node]
    if not all(is_float32(filter(None, part.outputs), graph) for part in node.origin):
        return [node]
    # A weight's Cast may be in the origin of several nodes.
    if any(part.domain or part.op_type not in OPERATORS - {"Cast"} for part in node.origin):
        return [node]
    graph.constants.update(node.literals)
    return node.origin


def _choose(graph: Graph, once: set[Node], room_for_tables: int) -> dict[Node, Operation]:
    able = {n: op for n in graph.nodes if n not in once and (op := find_operation(n, graph))}
    chosen: dict[Node, Operation] = {}
    # A scalar input is a setting or a loop's counter, and not worth a launch.
    fed = {name for name in graph.inputs if graph.type_of(name).shape != ()}
    computed: set[str] = set()
    for node, operation in able.items():
        is_fed = operation.cost is Cost.LIGHT and not fed.isdisjoint(operation.data)
        if operation.cost is Cost.HEAVY or is_fed or not computed.isdisjoint(operation.data):
            chosen[node] = operation
            computed.update(node.outputs)

    consumers = graph.consumers()
    for node, operation in reversed(able.items()):
        name = node.outputs[0]
        if node in chosen or operation.cost is Cost.PARTIAL or name in graph.outputs:
            continue
        readers = [reader for reader in consumers[name] if not reads_shape(reader)]
        if not readers or graph.type_of(name).shape == () or not chosen.keys() >= set(readers):
            continue
        if is_lookup(node):  # A table that would crowd the device stays on the host.
            size = graph.constants[node.inputs[0]].size
            if size > MAX_ELEMENTS or 4 * size > room_for_tables:
                continue
            room_for_tables -= 4 * size
        chosen[node] = operation
    return chosen


def _stages(
    graph: Graph, once: set[Node], operations: dict[Node, Operation]
) -> list[tuple[bool, list[Node]]]:
    """The host and the device take turns, and each node runs in the first turn that it can."""
    ready: defaultdict[str, int] = defaultdict(int)  # The device's turns are the odd ones.
    turns: defaultdict[int, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        earliest = max((ready[name] for name in node.reads()), default=0)
        turn = earliest + (earliest + (node in operations)) % 2
        turns[turn].append(node)
        # A region does shape arithmetic for itself, and need not wait for the host's.
        ready.update(dict.fromkeys(node.outputs, earliest if node in once else turn))
    return [(turn % 2 == 1, turns[turn]) for turn in sorted(turns)]


class _Border:
    """Lists the new graph's nodes. A region gets an output when a later node asks for it."""

    def __init__(self, graph: Graph, device: str, once: set[Node]) -> None:
        self.nodes: list[Node] = []
        self._graph, self._device = graph, device
        self._arithmetic = {name: node for node in once for name in node.outputs if name}
        self._twins: dict[str, str] = {}
        self._regions: dict[str, RegionNode] = {}  # that compute each value
        self._downloaded: set[str] = set()

    def add_host_nodes(self, nodes: list[Node]) -> None:
        for node in nodes:
            if reads_shape(node) and node.inputs[0] in self._regions:
                self.nodes.append(dataclasses.replace(node, inputs=[self._outline(node.inputs[0])]))
            else:
                self.bring_to_host(node.reads())
                self.nodes.append(node)

    def bring_to_host(self, names: Iterable[str]) -> None:
        for name in names:
            if name in self._regions and name not in self._downloaded:
                self._downloaded.add(name)
                self._copy(DOWNLOAD, f"download {name}", self._twin(name), name)

    def add_region(self, operations: dict[Node, Operation]) -> None:
        members = {*operations, *self._arithmetic_for(operations)}
        part = self._graph.part([node for node in self._graph.nodes if node in members], [])
        region = RegionNode(
            "Region",
            [],
            [],
            domain="device",
            device=self._device,
            graph=part,
            operations=operations,
        )
        outside = set(part.inputs)
        for node, operation in operations.items():
            region.by_layout |= {n: self._twin(n) for n in operation.data if n in outside}
            region.by_value += [name for name in operation.parameters if name in outside]
            if is_lookup(node) and node.inputs[1] in outside:
                region.indices.append(node.inputs[1])
        for name in [node.inputs[0] for node in part.nodes if reads_shape(node)]:
            if name in outside and name not in region.by_layout:
                region.by_shape[name] = self._outline(name) if name in self._regions else name
        self.bring_to_host(region.by_value)
        named = *region.by_layout.values(), *region.by_shape.values(), *region.by_value
        region.inputs = list(dict.fromkeys([*named, *region.indices]))
        self._regions |= {name: region for node in operations for name in node.outputs if name}
        self.nodes.append(region)

    def _arithmetic_for(self, nodes: dict[Node, Operation]) -> set[Node]:
        found: set[Node] = set()
        wanted = [name for node in nodes for name in node.inputs]
        while wanted:
            node = self._arithmetic.get(wanted.pop())
            if node is not None and node not in found:
                found.add(node)
                wanted += node.inputs
        return found

    def _twin(self, name: str) -> str:
        if name not in self._twins:
            twin = self._twins[name] = self._like(name, f"{name}@{self._device}")
            if region := self._regions.get(name):
                region.results[name] = twin
                region.outputs.append(twin)
            else:
                self._copy(UPLOAD, f"upload {name}", name, twin)
        return self._twins[name]

    def _outline(self, name: str) -> str:
        region = self._regions[name]
        if name not in region.outlines:
            region.outlines[name] = self._like(name, f"{name}/outline")
            region.outputs.append(region.outlines[name])
        return region.outlines[name]

    def _like(self, name: str, stem: str) -> str:
        new = self._graph.fresh_name(stem)
        self._graph.types[new] = self._graph.type_of(name)
        return new

    def _copy(self, op_type: str, label: str, source: str, target: str) -> None:
        name = self._graph.fresh_name(label)
        self.nodes.append(Node(op_type, [source], [target], name=name, device=self._device))
