"""What the passes that make FusedNodes share."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ortlite.graph.fused import FusedNode, Work
from ortlite.graph.ir import Graph, Node
from ortlite.kernels.dispatch import prepare


def weight_position(inputs: Sequence[str], graph: Graph) -> int | None:
    """Which of a product's two operands is a constant matrix. Of two such, the second."""
    for position in (1, 0) if inputs[0] != inputs[1] else ():
        matrix = graph.constants.get(inputs[position])
        if matrix is not None and matrix.ndim == 2 and 0 not in matrix.shape:
            return position
    return None


def past_cast(node: Node, position: int, casts: Mapping[str, Node]) -> tuple[list[Node], list[str]]:
    """The nodes and the two operands of a product that reads a 16-bit weight as it is stored."""
    inputs = node.inputs[:2]
    if (cast := casts.get(inputs[position])) is None:
        return [node], inputs
    inputs[position] = cast.inputs[0]
    return [cast, node], inputs


def fused(
    work: Work, head: Node, nodes: Sequence[Node], inputs: Sequence[str], graph: Graph
) -> FusedNode:
    """A node, named after `head`, that gives the last of `nodes`' output. They may be fused too."""
    origin: list[Node] = []
    literals = {}
    for node in nodes:
        if isinstance(node, FusedNode):
            origin += node.origin
            literals.update(node.literals)
            continue
        prepare(node)  # Bad attributes are refused at load, whichever kernel runs.
        origin.append(node)
        unlisted = set(node.inputs) - set(inputs)
        literals.update({name: graph.constants[name] for name in unlisted & graph.constants.keys()})
    return FusedNode(
        head.op_type,
        list(inputs),
        nodes[-1].outputs[:1],
        name=head.name,
        work=work,
        head=head,
        origin=origin,
        literals=literals,
    )
