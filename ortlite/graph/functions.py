"""A model's own functions, and the proof that inlining them ends."""

from __future__ import annotations

from collections.abc import Iterable

from onnx import AttributeProto, FunctionProto, ModelProto, NodeProto

from ortlite.framework.status import invalid_graph
from ortlite.graph.fields import read_domain
from ortlite.graph.limits import MAX_NESTING, MAX_NODES

_Key = tuple[str, str, str]


def check_expansion(nodes: int, depth: int) -> None:
    if nodes > MAX_NODES:
        raise invalid_graph(
            f"with its functions inlined, the model is over the limit of {MAX_NODES:,} nodes"
        )
    if depth > MAX_NESTING:
        raise invalid_graph(
            f"subgraphs and functions are nested deeper than the limit of {MAX_NESTING}"
        )


class Functions:
    """Refuses recursion, and calls that multiply beyond the limit, before any is inlined."""

    def __init__(self, model: ModelProto) -> None:
        self._by_key: dict[_Key, FunctionProto] = {}
        for function in model.functions:
            key = (read_domain(function.domain), function.name, function.overload)
            if self._by_key.setdefault(key, function) != function:
                raise invalid_graph(f"function {function.name!r} is defined twice")
        self._sizes: dict[_Key, int] = {}
        if self._by_key:
            self._measure(model.graph.node, (), 0)

    def called_by(self, node: NodeProto) -> FunctionProto | None:
        return self._by_key.get(_callee(node)) if self._by_key else None

    def _measure(self, nodes: Iterable[NodeProto], callers: tuple[_Key, ...], depth: int) -> int:
        check_expansion(0, depth)
        total = 0
        for node in nodes:
            key = _callee(node)
            if key in callers:
                raise invalid_graph(f"function {node.op_type!r} is recursive: it calls itself")
            if key in self._by_key and key not in self._sizes:
                body = self._by_key[key].node
                self._sizes[key] = self._measure(body, (*callers, key), depth + 1)
            total += 1 + self._sizes.get(key, 0)
            for attribute in node.attribute:
                if attribute.type == AttributeProto.GRAPH:
                    total += self._measure(attribute.g.node, callers, depth + 1)
        check_expansion(total, depth)
        return total


def _callee(node: NodeProto) -> _Key:
    return read_domain(node.domain), node.op_type, node.overload
