"""Spelling one node as several."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ortlite.graph.ir import Constant, Graph, Node
from ortlite.kernels.broadcasting import BiasNode
from ortlite.optimizer.renaming import copy_of

OPSET = 13
_LATER_OPERATORS = {"Reshape": 14, "LayerNormalization": 17, "Gelu": 20}


class Emitter:
    """Collects a graph's new nodes. Run type inference once they are in place."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.nodes: list[Node] = []
        self.stem = ""  # of the new names
        self._readers = graph.read_counts()

    def __call__(self, op_type: str, *inputs: str | Constant | float, **attributes: Any) -> str:
        """Add a node, by default of opset 13, and return its result's name. Numbers are float32."""
        output = self.graph.fresh_name(f"{self.stem}/{op_type}")
        names = [each if isinstance(each, str) else self.constant(each) for each in inputs]
        version = _LATER_OPERATORS.get(op_type, OPSET)
        self.add(Node(op_type, names, [output], attributes, version=version, name=output))
        return output

    def node(
        self,
        domain: str,
        op_type: str,
        inputs: Sequence[str],
        attributes: Mapping[str, Any],
        written_as: str = "",
        version: int = 1,
    ) -> str:
        """Add a node that the emitter's opset lacks."""
        output = self.graph.fresh_name(f"{self.stem}/{op_type}")
        node = Node(op_type, list(inputs), [output], dict(attributes), domain, version, output)
        node.written_as = written_as
        self.add(node)
        return output

    def biased(self, x: str, *biases: str) -> str:
        """The sum with those that are not left out. None of them may enlarge `x`."""
        for bias in filter(None, biases):
            x = self.one_way("Add", x, bias)
        return x

    def one_way(self, op_type: str, x: str, operand: str) -> str:
        """Arithmetic whose `operand` may not enlarge `x`."""
        output = self.graph.fresh_name(f"{self.stem}/{op_type}")
        self.add(BiasNode(op_type, [x, operand], [output], version=OPSET, name=output))
        return output

    def add(self, node: Node) -> None:
        self.nodes.append(node)

    def is_read(self, name: str) -> bool:
        return self._readers[name] > 0

    def copy(self, source: str, output: str) -> None:
        if output:
            self.add(copy_of(source, output, self.graph.fresh_name(f"{self.stem}/result")))

    def weight(self, original: str, value: Constant) -> str:
        """Another form of a constant. It takes over the name, which `explain()` shows, and frees
        the original, if only the node that is being replaced reads that."""
        name = original if self._readers[original] == 1 else self.graph.fresh_name(original)
        self.graph.constants[name] = value
        self.graph.types.pop(name, None)
        return name

    def constant(self, value: Constant | float) -> str:
        name = self.graph.fresh_name(f"{self.stem}/constant")
        constant = np.array(value, np.float32) if isinstance(value, int | float) else value
        self.graph.constants[name] = constant
        return name
