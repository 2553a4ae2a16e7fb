"""Takes embeddings and integer masks into the region that reads them."""

from __future__ import annotations

import dataclasses

import numpy as np

from ortlite.graph.fused import FusedNode, Work
from ortlite.graph.ir import Graph, Node
from ortlite.optimizer.fuse.fusion import fused
from ortlite.optimizer.fuse.rearrangements import rearranged_inputs
from ortlite.optimizer.rewriting import candidates, is_dense, is_float32, private_producers, replace

_INTEGER_TYPES = (np.dtype(np.int32), np.dtype(np.int64))
_VIEWS = ("Unsqueeze", "Squeeze", "Reshape", "Flatten", "Expand")


def fuse_integer_inputs(graph: Graph) -> None:
    wanted, producers = _read_by_kernels(graph), private_producers(graph)
    nodes = candidates(graph)
    views = {node for node in nodes if node.op_type in _VIEWS}
    replacements: dict[Node, list[Node]] = {}
    for node in nodes:
        if node.op_type not in ("Gather", "Cast") or node.outputs[0] not in wanted:
            continue
        integers = node.inputs[-1]
        dtype = graph.type_of(integers).dtype
        if dtype is None or dtype not in _INTEGER_TYPES or not is_float32(node.outputs, graph):
            continue
        if node.op_type == "Gather":
            if _is_embedding(node, graph) and is_dense(integers, graph):
                replacements[node] = [fused(Work.LOOKUP, node, [node], node.inputs, graph)]
            continue
        chain: list[Node] = []
        while (view := producers.get(integers)) and view in views:
            integers = view.inputs[0]
            chain.insert(0, view)
        if integers in graph.inputs and is_dense(integers, graph):
            replacements.update({view: [] for view in chain})
            cast, *after = _cast_first(node, chain, graph)
            replacements[node] = [fused(Work.CONVERSION, cast, [cast], [integers], graph), *after]
    replace(graph, replacements)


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
    )


def _cast_first(cast: Node, views: list[Node], graph: Graph) -> list[Node]:
    """The same result, from the Cast and then the views that came before it."""
    ordered, source, result = [cast, *views], (views or [cast])[0].inputs[0], cast.outputs[0]
    types = [graph.type_of(node.inputs[0]) for node in (*views, cast)]
    for node, like in zip(ordered, types, strict=True):
        output = result if node is ordered[-1] else graph.fresh_name(result)
        graph.types[output] = dataclasses.replace(like, dtype=np.dtype(np.float32))
        node.inputs, node.outputs, source = [source, *node.inputs[1:]], [output], output
    return ordered
