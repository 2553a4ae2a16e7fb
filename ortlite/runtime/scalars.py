"""Scalar inputs that are fed as vectors of one element, which ONNX Runtime allows.

The model was optimised for scalars, so it runs on them. The outputs to which ONNX Runtime would
have carried the vector's axis then get that axis.
"""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np

from ortlite.framework.status import Error
from ortlite.framework.tensor import Tensor
from ortlite.graph.facts import Facts
from ortlite.graph.inference import infer_node
from ortlite.graph.ir import Graph, Node
from ortlite.runtime.steps.step import Values

# By output, the scalar inputs that give it another axis, and where.
ExtraAxes: TypeAlias = dict[str, dict[str, int]]


def extra_axes(graph: Graph) -> ExtraAxes:
    scalars = [name for name in graph.inputs if graph.type_of(name).shape == ()]
    if not scalars:
        return {}
    axes: ExtraAxes = {name: {name: 0} for name in scalars}
    for node in graph.nodes:
        if any(node.subgraphs()):
            continue
        # Scalars that reach a node in the same way are followed together.
        ways: dict[tuple[int | None, ...], list[str]] = {}
        for scalar in {scalar for name in node.inputs for scalar in axes.get(name, ())}:
            way = tuple(axes.get(name, {}).get(scalar) for name in node.inputs)
            ways.setdefault(way, []).append(scalar)
        for way, sources in ways.items():
            for name, axis in _carried(node, way, graph).items():
                axes.setdefault(name, {}).update(dict.fromkeys(sources, axis))
    return {name: axes[name] for name in graph.outputs if name in axes}


def add_axes(values: Values, feeds: Mapping[str, Any], axes: ExtraAxes) -> None:
    for name, by_scalar in axes.items():
        if isinstance(value := values.get(name), np.ndarray | Tensor):
            for scalar, axis in by_scalar.items():
                if _is_vector(feeds.get(scalar)):
                    values[name] = value.reshape((*value.shape[:axis], 1, *value.shape[axis:]))
                    break


def _is_vector(feed: Any) -> bool:
    return len(feed.shape if hasattr(feed, "shape") else np.shape(feed)) == 1


def _carried(node: Node, input_axes: tuple[int | None, ...], graph: Graph) -> dict[str, int]:
    """Where the node's outputs gain an axis of length 1, if its inputs gain these."""
    facts = {}
    for name, axis in zip(node.inputs, input_axes, strict=True):
        constant = graph.constants.get(name)
        own = (
            Facts.of_type(graph.type_of(name)) if constant is None else Facts.of_constant(constant)
        )
        if axis is not None and own.shape is not None:
            own = Facts(own.type, (*own.shape[:axis], 1, *own.shape[axis:]))
        facts[name] = own
    gained = {}
    with suppress(Error):
        for name, result in zip(node.outputs, infer_node(node, facts), strict=True):
            before, after = graph.type_of(name).shape, result.to_type().shape
            if before is not None and after is not None:
                for axis, size in enumerate(after):
                    if size == 1 and after[:axis] + after[axis + 1 :] == before:
                        gained[name] = axis
    return gained
