"""Takes embeddings, and Casts between element types, into the regions next to them."""

from __future__ import annotations

import numpy as np

from ortlite.graph.fused import FusedNode, Work
from ortlite.graph.ir import Graph, Node
from ortlite.optimizer.expand.integer_operands import is_bytes
from ortlite.optimizer.fuse.fusion import fused
from ortlite.optimizer.fuse.rearrangements import rearranged_inputs
from ortlite.optimizer.rewriting import (
    candidates,
    is_dense,
    is_float32,
    is_half,
    is_widening,
    private_producers,
    replace,
)

_INTEGER_TYPES = (np.dtype(np.int32), np.dtype(np.int64))
_VIEWS = ("Unsqueeze", "Squeeze", "Reshape", "Flatten", "Expand")


def fuse_lookups(graph: Graph) -> None:
    """The rows of a table of 8 or 16 bits are widened as they are copied."""
    wanted, producers = _read_by_kernels(graph), private_producers(graph)
    nodes = candidates(graph)
    gathers = {node for node in nodes if node.op_type == "Gather" and _is_embedding(node, graph)}
    replacements: dict[Node, list[Node]] = {}
    for last in nodes:
        widens = is_widening(last, graph) or (
            last.op_type == "Cast" and is_bytes(last.inputs[0], graph)
        )
        gather = producers.get(last.inputs[0]) if widens else last
        if gather is None or gather not in gathers or not is_float32(last.outputs, graph):
            continue
        if last.outputs[0] not in wanted:
            gather.refusal = "no generated kernel reads its rows, and NumPy copies them as quickly"
            continue
        origin = list(dict.fromkeys([gather, last]))
        replacements[gather] = []
        replacements[last] = [fused(Work.LOOKUP, gather, origin, gather.inputs, graph)]
    replace(graph, replacements)


def fuse_conversions(graph: Graph) -> None:
    """Any Cast between float32 and 16 bits; and that of a mask, if a kernel reads it."""
    wanted, producers = _read_by_kernels(graph), private_producers(graph)
    nodes = candidates(graph)
    views = {node for node in nodes if node.op_type in _VIEWS}
    replacements: dict[Node, list[Node]] = {}
    for node in nodes:
        if node.op_type != "Cast" or (source := node.inputs[0]) in graph.constants:
            continue
        chain: list[Node] = []
        is_narrowing = is_float32(node.inputs, graph) and is_half(node.outputs[0], graph)
        if not is_narrowing and not is_widening(node, graph):
            while (view := producers.get(source)) and view in views:
                source = view.inputs[0]
                chain.insert(0, view)
            is_read = node.outputs[0] in wanted and is_float32(node.outputs, graph)
            if not is_read or not _is_mask(source, graph):
                continue
        if is_dense(source, graph):
            replacements.update({view: [] for view in chain})
            cast, *after = _cast_first(node, chain, graph) if chain else [node]
            replacements[node] = [fused(Work.CONVERSION, cast, [cast], [source], graph), *after]
    replace(graph, replacements)


def _is_mask(name: str, graph: Graph) -> bool:
    is_fed = name in graph.inputs and _has_integers(name, graph)
    return is_fed or graph.type_of(name).dtype == np.bool_


def _has_integers(name: str, graph: Graph) -> bool:
    return (dtype := graph.type_of(name).dtype) is not None and dtype in _INTEGER_TYPES


def _read_by_kernels(graph: Graph) -> set[str]:
    """The values that reach a generated kernel as they are, or as views."""
    names: set[str] = set()
    for node in reversed(graph.nodes):
        if isinstance(node, FusedNode):
            names.update(node.inputs)
        elif not names.isdisjoint(node.outputs):
            names.update(rearranged_inputs(node, graph))
    return names


def _is_embedding(gather: Node, graph: Graph) -> bool:
    """Not with a single index, which gives a view."""
    table = graph.constants.get(gather.inputs[0])
    return (
        isinstance(table, np.ndarray)
        and table.ndim == 2
        and table.flags.c_contiguous
        and gather.attributes.get("axis", 0) in (0, -2)
        and graph.type_of(gather.inputs[1]).shape != ()
        and _has_integers(gather.inputs[1], graph)
        and is_dense(gather.inputs[1], graph)
    )


def _cast_first(cast: Node, views: list[Node], graph: Graph) -> list[Node]:
    """The same result, from the Cast and then the views that came before it."""
    ordered, source, result = [cast, *views], views[0].inputs[0], cast.outputs[0]
    types = [graph.type_of(node.inputs[0]) for node in (*views, cast)]
    for node, like in zip(ordered, types, strict=True):
        output = result if node is ordered[-1] else graph.fresh_name(result)
        graph.types[output] = like._replace(dtype=np.dtype(np.float32))
        node.inputs, node.outputs, source = [source, *node.inputs[1:]], [output], output
    return ordered
