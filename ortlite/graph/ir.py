"""The graph that every later stage works on."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

import numpy as np

from ortlite.framework.arrays import Array
from ortlite.graph.stamps import Stamp

if TYPE_CHECKING:
    from ortlite.framework.sparse_tensor import SparseTensor

Constant: TypeAlias = "Array | SparseTensor"
Dimension: TypeAlias = int | str | None


class ValueType(NamedTuple):
    """What is known of a value before a run. None stands for "unknown"."""

    kind: Literal["tensor", "sparse_tensor", "sequence", "map", "optional"] = "tensor"
    dtype: np.dtype[Any] | None = None  # of a map: its keys
    shape: tuple[Dimension, ...] | None = None
    element: ValueType | None = None  # of a sequence, map or optional

    @property
    def is_tensor(self) -> bool:
        return self.kind in ("tensor", "sparse_tensor")


@dataclass(eq=False)
class Node:
    """One operator. An empty name in `inputs` or `outputs` is an omitted optional one.

    Attributes are plain values: int, float, str, Constant, Graph, ValueType, or lists of them.
    """

    op_type: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any] = field(default_factory=dict)
    domain: str = ""
    version: int = 1  # the opset of `domain` that gives the node its meaning
    name: str = ""
    device: str = "cpu"
    written_as: str = ""  # the model's operator, if a pass has put an equivalent in its place
    refusal: str = ""  # why generated kernels do not take it, if a pass has found a cause

    @property
    def is_random(self) -> bool:
        return self.op_type.startswith(("Random", "Bernoulli", "Multinomial", "Dropout"))

    def subgraphs(self) -> Iterator[Graph]:
        return (value for value in self.attributes.values() if isinstance(value, Graph))

    def reads(self) -> Sequence[str]:
        """Its inputs, and what its subgraphs capture. It may be `inputs` itself."""
        names = [*filter(None, self.inputs)] if "" in self.inputs else self.inputs
        for value in self.attributes.values():  # Passes call this so often that a generator shows.
            if isinstance(value, Graph):
                names = names + value.captures()
        return names

    def __str__(self) -> str:
        return f"{self.written_as or self.op_type} node {self.name!r}"


@dataclass(eq=False)
class Graph:
    """Nodes in an order that can run. Each name is defined once.

    `types` holds what is certain once the feeds fit the inputs' types; a named dimension is only
    a label. `output_types` holds what the file claims of each output, which may be stale.
    """

    nodes: list[Node]
    inputs: list[str]
    outputs: list[str]
    constants: dict[str, Constant] = field(default_factory=dict)
    defaults: dict[str, Constant] = field(default_factory=dict)  # of inputs; a feed overrides one
    types: dict[str, ValueType] = field(default_factory=dict)
    name: str = ""
    output_types: list[ValueType] = field(default_factory=list)
    used_names: set[str] = field(default_factory=set, repr=False)  # one set for nested graphs

    def fresh_name(self, stem: str) -> str:
        """A name for a new value or node: `stem`, or `stem` with a number."""
        name = stem
        number = len(self.used_names)
        while name in self.used_names or name in self.types or name in self.constants:
            name = f"{stem}_{number}"
            number += 1
        self.used_names.add(name)
        return name

    def type_of(self, name: str) -> ValueType:
        if (constant := self.constants.get(name)) is not None:
            return ValueType("tensor", constant.dtype, constant.shape)
        return self.types.get(name) or ValueType()

    def producers(self) -> dict[str, Node]:
        return {name: node for node in self.nodes for name in node.outputs if name}

    def consumers(self) -> defaultdict[str, list[Node]]:
        """The nodes that read each value, each node once."""
        readers: defaultdict[str, list[Node]] = defaultdict(list)
        for node in self.nodes:
            for name in node.reads():
                if not (known := readers[name]) or known[-1] is not node:
                    known.append(node)
        return readers

    def read_counts(self) -> Counter[str]:
        """How often each value is read, by a node or as an output."""
        return Counter(self.outputs + [name for node in self.nodes for name in node.reads()])

    def captures(self) -> list[str]:
        """The values of enclosing graphs that this one reads."""
        defined = {*self.inputs, *self.constants, *self.producers()}
        read = [name for node in self.nodes for name in node.reads()] + self.outputs
        return [name for name in dict.fromkeys(read) if name not in defined]

    def part(self, nodes: list[Node], outputs: list[str]) -> Graph:
        """A graph of some of the nodes, with only the constants and types that they use."""
        part = Graph(nodes, [], outputs)
        read = part.captures()
        part.inputs = [name for name in read if name not in self.constants]
        part.constants = {name: self.constants[name] for name in read if name in self.constants}
        part.types = {name: self.type_of(name) for name in [*read, *part.producers()]}
        return part


@dataclass(eq=False)
class Model:
    """A validated graph, and what its file says about it."""

    graph: Graph
    opsets: dict[str, int]
    name: str = ""  # the path, or a placeholder for a model that came from memory
    producer_name: str = ""
    domain: str = ""
    description: str = ""
    graph_description: str = ""
    version: int = 0
    metadata: dict[str, str] = field(default_factory=dict)
    data_folder: Path | None = None  # where external data was looked for
    stamps: dict[Path, Stamp] = field(default_factory=dict)  # of each file that was read
