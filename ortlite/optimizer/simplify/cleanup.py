"""The portable passes: they make a graph smaller, and know nothing of the machine."""

from __future__ import annotations

from ortlite.graph.ir import Graph, Node
from ortlite.optimizer.simplify.dead_code import remove_dead_code
from ortlite.optimizer.simplify.duplicates import merge_duplicates
from ortlite.optimizer.simplify.embedding_shapes import measure_indices
from ortlite.optimizer.simplify.empty_slices import drop_empty_slices
from ortlite.optimizer.simplify.fold_branches import fold_branches
from ortlite.optimizer.simplify.fold_constants import fold_constants
from ortlite.optimizer.simplify.fold_fills import fold_fills
from ortlite.optimizer.simplify.fold_shapes import fold_shapes
from ortlite.optimizer.simplify.identities import remove_identities

# What one round folds can tell the next a shape, and that a branch. Real models need two or three.
_MAX_ROUNDS = 8
_FOLDING_BUDGET = 1 << 23  # elements


def clean_up(graph: Graph) -> None:
    """Simplifies one level of a graph in place. Its inputs and outputs keep their names."""
    remove_dead_code(graph)
    budget = _FOLDING_BUDGET
    for _ in range(_MAX_ROUNDS):
        fold_shapes(graph)
        drop_empty_slices(graph)
        remove_identities(graph)
        remove_dead_code(graph)
        before = list(graph.nodes)
        budget = fold_constants(graph, budget)
        fold_fills(graph)
        fold_branches(graph)
        if not any(_may_tell_more(node, graph) for node in set(before).difference(graph.nodes)):
            break
    measure_indices(graph)
    merge_duplicates(graph)
    remove_identities(graph)
    remove_dead_code(graph)


def _may_tell_more(folded: Node, graph: Graph) -> bool:
    """False for a weight that was only transposed: its type and shape were known before."""
    shape = graph.type_of(folded.outputs[0]).shape if folded.op_type == "Transpose" else None
    return shape is None or len(shape) < 2
