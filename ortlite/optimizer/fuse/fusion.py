"""What the passes that make KernelNodes share."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from ortlite.framework.sparse_tensor import SparseTensor
from ortlite.graph.ir import Graph, Node
from ortlite.kernels.cpu.operation import KernelNode, Operation
from ortlite.kernels.cpu.products.non_finite import Zeros
from ortlite.kernels.dispatch import prepare
from ortlite.kernels.sparse.weights import skips_absent
from ortlite.optimizer.shape_arithmetic import shape_arithmetic


def candidates(graph: Graph) -> list[Node]:
    """The standard nodes that run on the CPU in every run, and are not fused yet."""
    once = shape_arithmetic(graph)
    return [
        node
        for node in graph.nodes
        if not (node.domain or node.device != "cpu" or node in once or isinstance(node, KernelNode))
    ]


def is_dense(name: str, graph: Graph) -> bool:
    """False for a value that is known to be sparse. A feed may still turn out to be."""
    stored = graph.constants.get(name, graph.defaults.get(name))
    return not isinstance(stored, SparseTensor) and graph.type_of(name).kind == "tensor"


def is_float32(names: Iterable[str], graph: Graph) -> bool:
    return all(graph.type_of(name).dtype == np.float32 for name in names if name)


def zeros_of(node: Node) -> Zeros:
    """Those of a product's or a convolution's weight."""
    return Zeros.ABSENT if skips_absent(node) else Zeros.PRUNED


def fused(
    main: Node, nodes: Sequence[Node], inputs: Sequence[str], operation: Operation, graph: Graph
) -> KernelNode:
    """A node, named after `main`, that gives the last of `nodes`' output. They may be fused too."""
    origin: list[Node] = []
    literals = {}
    for node in nodes:
        if isinstance(node, KernelNode):
            origin += node.origin
            literals.update(node.literals)
            continue
        prepare(node)  # Bad attributes are refused at load, whichever kernel runs.
        origin.append(node)
        unlisted = set(node.inputs) - {*inputs, *operation.weights()}
        literals.update({name: graph.constants[name] for name in unlisted & graph.constants.keys()})
    return KernelNode(
        main.op_type,
        list(inputs),
        nodes[-1].outputs[:1],
        name=main.name,
        operation=operation,
        origin=origin,
        literals=literals,
    )


def replace(graph: Graph, replacements: dict[Node, list[Node]]) -> None:
    graph.nodes = [new for old in graph.nodes for new in replacements.get(old, [old])]


def private_producers(graph: Graph) -> dict[str, Node]:
    """The producer of each value that one node reads, and that is not an output."""
    consumers = graph.consumers()
    return {
        name: node
        for name, node in graph.producers().items()
        if len(consumers[name]) == 1 and name not in graph.outputs
    }
