"""Replacing nodes by others with the same results, where that takes knowledge of their operands."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ortlite.framework.status import Error
from ortlite.graph.facts import Facts, Sizes, Unknown, require
from ortlite.graph.inference import infer_node, infer_types
from ortlite.graph.ir import Constant, Graph, Node
from ortlite.kernels.dispatch import prepare
from ortlite.optimizer.emitter import Emitter

# Takes the Speller, the inputs' names ("" if left out) and, by keyword, the attributes, as the
# operator's NumPy kernel does. Gives the first outputs' names, or raises Unknown to keep the node.
Spelling = Callable[..., str | Sequence[str]]


class Speller(Emitter):
    """Infers as it emits, so that each replacement tells the next its operands' types."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self._facts: dict[str, Facts] | None = None

    @property
    def facts(self) -> dict[str, Facts]:
        """Inferred when first asked for: a large graph may hold no node that needs spelling."""
        if self._facts is None:
            self._facts = infer_types(self.graph)
        return self._facts

    def add(self, node: Node) -> None:
        super().add(node)
        for name in self.graph.constants.keys() & node.inputs:
            self.facts[name] = Facts.of_constant(self.graph.constants[name])
        self.facts.update(zip(node.outputs, infer_node(node, self.facts), strict=True))

    def dtype(self, name: str) -> np.dtype[Any] | None:
        return self.facts[name].type.dtype if name else None

    def require_float32(self, *names: str) -> None:
        require(all(self.dtype(name) == np.float32 for name in names if name))

    def shape(self, name: str) -> Sizes:
        if not name or (shape := self.facts[name].shape) is None:
            raise Unknown
        return shape

    def fixed_size(self, name: str, axis: int) -> int:
        if not (shape := self.shape(name)) or not isinstance(size := shape[axis], int):
            raise Unknown
        return size

    def size(self, name: str, axis: int) -> str:
        """The length of an axis, as a vector of one element. Clean-up folds a fixed one."""
        return self("Gather", self("Shape", name), integers(axis))

    def vector(self, *items: int | str) -> str:
        parts = (item if isinstance(item, str) else integers(item) for item in items)
        return self("Concat", *parts, axis=0)

    def reshape(self, name: str, *sizes: int | str) -> str:
        """A literal 0 keeps the size of that axis. A size that turns out to be 0 is one."""
        kept = (size or self.size(name, axis) for axis, size in enumerate(sizes))
        return self("Reshape", name, self.vector(*kept), allowzero=1)

    def slice(
        self, name: str, start: int | str, end: int | str, step: int = 1, axis: int = -1
    ) -> str:
        return self("Slice", name, *map(self.vector, (start, end, axis, step)))

    def sum(self, first: str, *others: str) -> str:
        """Of those that are not left out."""
        for name in filter(None, others):
            first = self("Add", first, name)
        return first

    def positions(self, name: str, axis: int) -> str:
        """0, 1, 2 and so on, for each place along an axis."""
        length = self("Gather", self("Shape", name), np.array(axis, np.int64))
        return self("Range", np.array(0, np.int64), length, np.array(1, np.int64))


def integers(*values: int) -> Constant:
    return np.array(values, np.int64)


def respell(graph: Graph, spellings: Mapping[tuple[str, str], Spelling]) -> None:
    """`spellings` are by domain and operator."""
    if not any((node.domain, node.op_type) in spellings for node in graph.nodes):
        return
    emit, has_changed = Speller(graph), False
    for node in graph.nodes:
        spelling = spellings.get((node.domain, node.op_type))
        if spelling is not None and _replace(node, spelling, emit):
            has_changed = True
        elif has_changed:
            emit.add(node)
        else:
            emit.nodes.append(node)  # Its facts still hold.
    if has_changed:
        graph.nodes = emit.nodes
        infer_types(graph)


def _replace(node: Node, spelling: Spelling, emit: Speller) -> bool:
    prepare(node)  # refuses bad attributes
    emit.stem, first = node.name, len(emit.nodes)
    try:
        spelled = spelling(emit, *node.inputs, **node.attributes)
        names = [spelled] if isinstance(spelled, str) else spelled
        results = dict(zip(node.outputs, names, strict=False))
        require(all(results.get(name) for name in node.outputs if emit.is_read(name)))
    except (Unknown, Error):  # If the node is wrong, its own kernel reports it.
        del emit.nodes[first:]
        return False
    for output, result in results.items():
        if result:
            emit.copy(result, output)
    return True
