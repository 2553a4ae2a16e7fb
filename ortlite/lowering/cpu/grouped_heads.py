"""Attention in which several heads of the queries share one of the keys and the values.

Exporters repeat those with an Expand and a Reshape. The Reshape would be a copy, so it gives a view
that has `repeats` instead, and only attention reads such a view.
"""

from __future__ import annotations

from collections.abc import Sequence

from ortlite.framework.arrays import Shape
from ortlite.graph.fused import Work
from ortlite.graph.ir import Graph, Node
from ortlite.kernels.cpu.binder import Binder
from ortlite.kernels.cpu.operation import KernelNode, Operation
from ortlite.optimizer.shape_arithmetic import SHAPE_READERS
from ortlite.plan.views import View

_RANK = 4  # batch, heads, and a matrix
_GROUP_AS_QUERIES = (0, 1, 3, 2, 4)


def reshapes_for_attention(graph: Graph) -> set[Node]:
    """The Reshapes whose results are read only as attention's keys or values."""
    consumers = graph.consumers()

    def takes_repeats(reader: Node, name: str) -> bool:
        if isinstance(reader, KernelNode):
            others = [reader.inputs[0], *reader.inputs[2:-1]]
            return reader.work is Work.ATTENTION and name not in others
        if reader.op_type == "Transpose":
            return reader.attributes.get("perm") == [0, 1, 3, 2] and may_repeat(reader)
        return reader.op_type in SHAPE_READERS

    def may_repeat(node: Node) -> bool:
        name = node.outputs[0]
        return name not in graph.outputs and all(takes_repeats(r, name) for r in consumers[name])

    return {node for node in graph.nodes if node.op_type == "Reshape" and may_repeat(node)}


def with_repeats(view: View, shape: Shape) -> View | None:
    """`view` in `shape`, if that only joins an axis of heads and one that repeats each."""
    if view.ndim != _RANK + 1 or view.strides[2] != 0:
        return None
    batch, heads, repeats, *matrix = view.shape
    if shape != (batch, heads * repeats, *matrix):
        return None
    return view.transpose([0, 1, 3, 4])._replace(shape=shape, repeats=int(repeats))


def bind_grouped(
    attention: Operation, binder: Binder, inputs: Sequence[View], *, leaves: bool
) -> View:
    """Each group of heads gets an axis of its own, along which keys and values broadcast."""
    queries, keys, *_, values = inputs
    if not _are_alike(inputs):
        whole = [
            binder.reshape(_split(v, v.repeats), v.shape) if v.repeats > 1 else v for v in inputs
        ]
        return attention.bind(binder, whole, leaves=leaves)
    split = [_split(view, keys.repeats) for view in inputs]
    # A single query would fill one lane. The group's heads fill more, and read the cache once.
    as_queries = all(view.shape[3] == 1 for view in (split[0], *split[2:-1]))
    if as_queries:
        split = [view.transpose(_GROUP_AS_QUERIES) for view in split]
        split[1], split[-1] = (_split(v, v.repeats).narrow(2, 0, 1) for v in (keys, values))
    result = attention.bind(binder, split, leaves=False)
    result = result.transpose(_GROUP_AS_QUERIES) if as_queries else result
    return binder.reshape(result, (result.shape[0], queries.shape[1], *result.shape[3:]))


def _are_alike(inputs: Sequence[View]) -> bool:
    queries, keys, *masks, values = inputs
    if keys.repeats != values.repeats or queries.ndim != _RANK:
        return False
    heads = queries.shape[1]
    return keys.shape[1] == heads == values.shape[1] and all(
        mask.ndim <= _RANK and all(n in (1, heads) for n in mask.shape[-3:-2]) for mask in masks
    )


def _split(view: View, repeats: int) -> View:
    """With five axes: the batch, the groups, the heads in a group, and the matrix."""
    view = view.broadcast_to((1,) * (_RANK - view.ndim) + view.shape)
    (batch, heads, *matrix), (outer, step, *inner) = view.shape, view.strides
    lengths = (1, 1) if heads == 1 else (heads // repeats, repeats)
    steps = (step, 0) if view.repeats > 1 else (step * repeats, step)
    shape, strides = (batch, *lengths, *matrix), (outer, *steps, *inner)
    return View(view.slot, view.offset, shape, strides, view.dtype)
