"""Gathers elementwise nodes, and reductions along one axis, into kernels and epilogues.

There are no patterns here: however an exporter spells GELU or LayerNorm, its nodes form one group.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from ortlite.graph.fused import FusedNode, Work
from ortlite.graph.ir import Graph, Node, ValueType
from ortlite.optimizer.fuse.fusion import fused
from ortlite.optimizer.fuse.translation import (
    OPERATORS,
    data_inputs,
    reduced_axis,
    reduces,
    translate,
    why_inexpressible,
)
from ortlite.optimizer.rewriting import (
    candidates,
    cast,
    is_dense,
    is_float32,
    is_half,
    is_widening,
    private_producers,
    replace,
)

_MOST_INPUTS = 64  # of all a group's nodes together; it bounds a kernel's size and arguments


@dataclass(eq=False)
class _Group:
    """Nodes in running order. Only the last one's output is read from outside."""

    nodes: list[Node] = field(default_factory=list)
    axis: int | None = None


def fuse_elementwise(graph: Graph) -> None:
    # A boolean that several groups read gets a Cast to float32, which makes a group of its own.
    if _fuse(graph):
        _fuse(graph)


def _fuse(graph: Graph) -> bool:
    """Returns whether it has added Casts."""
    nodes = candidates(graph, OPERATORS)
    roundings = _roundings(nodes, graph)
    for node in nodes:
        why = "" if node in roundings else why_inexpressible(node, graph)
        node.refusal = why or _why_unsuited(node, graph)
    nodes = [node for node in nodes if not node.refusal]
    fuser = _Fuser(graph)
    groups = _groups(nodes, graph, fuser.consumers, set())
    if reread := {name for group in groups for name in _reread(group, graph)}:
        groups = _groups(nodes, graph, fuser.consumers, reread)
    for group in groups:
        fuser.fuse(group)
    replace(graph, fuser.replacements)
    return bool(fuser.as_float)


def _roundings(nodes: list[Node], graph: Graph) -> set[Node]:
    """The pairs of Casts that take float32 to 16 bits, and at once back."""
    widenings = [node for node in nodes if is_widening(node, graph)]
    producers = private_producers(graph) if widenings else {}
    pairs: set[Node] = set()
    for up in widenings:
        down = producers.get(up.inputs[0])
        if down is None or down.op_type != "Cast" or down.domain or down.device != "cpu":
            continue
        if is_float32(down.inputs, graph) and is_dense(down.inputs[0], graph):
            pairs.update((down, up))
    return pairs


def _why_unsuited(node: Node, graph: Graph) -> str:
    if len(node.inputs) > _MOST_INPUTS:
        return f"generated kernels take at most {_MOST_INPUTS} operands"
    if not all(is_dense(name, graph) for name in data_inputs(node)):
        return "generated kernels take no sparse operand of this operator"
    return ""


def _groups(
    nodes: list[Node], graph: Graph, consumers: Mapping[str, list[Node]], stored: set[str]
) -> list[_Group]:
    """From the last node back, each joins the group that holds all its readers, or starts one."""
    group_of: dict[Node, _Group] = {}
    groups = []
    for node in reversed(nodes):
        output = node.outputs[0]
        axis = reduced_axis(node, graph) if reduces(node) else None
        readers = {group_of.get(reader) for reader in consumers[output]}
        group = readers.pop() if len(readers) == 1 else None
        if (
            group is None
            or output in stored
            or output in graph.outputs
            or len({axis, group.axis} - {None}) > 1
            or (_is_full(group, node) and not is_half(output, graph))  # A rounding stays whole.
        ):
            if not is_float32([output], graph):
                node.refusal = "generated kernels store no booleans, and this one must be stored"
                continue
            groups.append(group := _Group())
        group.nodes.insert(0, node)
        group.axis = group.axis or axis
        group_of[node] = group
    return groups[::-1]


def _is_full(group: _Group, node: Node) -> bool:
    return sum(len(member.inputs) for member in [node, *group.nodes]) > _MOST_INPUTS


def _reread(group: _Group, graph: Graph) -> set[str]:
    """The values from before a group's reductions that are needed again after one.

    They are better stored than computed in each pass, and can then be a product's epilogue.
    """
    after: set[str] = set()
    reread: set[str] = set()
    for node in group.nodes:
        if reduces(node) or not after.isdisjoint(node.inputs):
            after.update(node.outputs)
            if not node.op_type.startswith("Reduce"):
                reread.update(name for name in node.inputs if is_float32([name], graph))
    return reread - after


class _Fuser:
    def __init__(self, graph: Graph) -> None:
        self.replacements: dict[Node, list[Node]] = {}
        self._graph = graph
        self._producers, self.consumers = graph.producers(), graph.consumers()
        self._position = {node: position for position, node in enumerate(graph.nodes)}
        self.as_float: dict[str, str] = {}

    def fuse(self, group: _Group) -> None:
        graph, nodes = self._graph, group.nodes
        product = self._product_before(group)
        readers = self.consumers[nodes[-1].outputs[0]]
        expression, operands = translate(
            nodes,
            graph,
            product.outputs[0] if product else None,
            smooth=all(reader.op_type == "Softmax" for reader in readers) and bool(readers),
        )
        if not operands or [node.op_type for node in nodes] == ["Cast"]:
            for member in nodes:
                member.refusal = "alone, it is too little work for a generated kernel"
            return
        before: list[Node] = []
        restored: list[Node] = []
        inputs = [self._float_operand(name, before, restored) for name in operands]
        if product is None:
            main = next((node for node in nodes if reduces(node)), nodes[-1])
            node = fused(Work.ELEMENTWISE, main, restored + nodes, inputs, graph)
            node.expression = expression
        else:
            inputs = product.inputs + inputs[1:]
            node = fused(product.work, product.head, [product, *restored, *nodes], inputs, graph)
            node.epilogue = expression
            self.replacements[product] = []
        self.replacements.update({member: [] for member in nodes})
        self.replacements[nodes[-1]] = [*before, node]

    def _product_before(self, group: _Group) -> FusedNode | None:
        """The latest product that only this group reads."""
        if group.axis is not None:
            return None
        products = [
            producer
            for node in group.nodes
            for name in node.inputs
            if isinstance(producer := self._producers.get(name), FusedNode)
            and producer.takes_epilogue
            and name not in self._graph.outputs
            and all(reader in group.nodes for reader in self.consumers[name])
        ]
        return max(products, key=self._position.__getitem__, default=None)

    def _float_operand(self, name: str, before: list[Node], restored: list[Node]) -> str:
        """Kernels read booleans as 0 and 1. The NumPy twin needs them `restored`."""
        graph = self._graph
        if is_float32([name], graph):
            return name
        if name not in self.as_float:
            converted = self.as_float[name] = graph.fresh_name(f"{name}/float")
            graph.types[converted] = ValueType(
                "tensor", np.dtype(np.float32), graph.type_of(name).shape
            )
            before.append(cast(name, converted, graph))
        restored.append(cast(self.as_float[name], name, graph))
        return self.as_float[name]
