"""Fold constant per-channel arithmetic into the convolution before it. Zeros stay zeros."""

from __future__ import annotations

import math

import numpy as np

from ortlite.framework.arrays import Array
from ortlite.graph.ir import Constant, Graph, Node
from ortlite.sparse.host import from_linear_entries, linear_entries

_ARITHMETIC = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": np.divide}
# Terms that cancel may overflow once they are scaled; with this limit, only those over 3e35.
_LARGEST_GAIN = 1024


def fold_convolution_scales(graph: Graph) -> None:
    consumers = graph.consumers()
    folded: set[Node] = set()

    def replace_operand(node: Node, position: int, value: Constant) -> None:
        """An operand that nothing else reads keeps its name, which `explain()` shows."""
        node.inputs += [""] * (3 - len(node.inputs))
        name = node.inputs[position]
        if consumers[name] != [node] or name in graph.outputs or node.inputs.count(name) > 1:
            name = node.inputs[position] = graph.fresh_name(name or f"{node.name}/bias")
            consumers[name] = [node]
        graph.constants[name] = value

    for node in graph.nodes:
        if (operands := _constant_operands(graph, node)) is None:
            continue
        (weight, bias), gain = operands, np.ones(())
        while node.outputs[0] not in graph.outputs and len(consumers[node.outputs[0]]) == 1:
            (follower,) = consumers[node.outputs[0]]
            operand = _channel_operand(graph, follower, node.outputs[0], weight, len(bias))
            if operand is None:
                break
            apply = _ARITHMETIC[follower.op_type]
            with np.errstate(all="ignore"):
                if not np.isfinite(bias := apply(bias, operand)).all():
                    break
                if follower.op_type in ("Mul", "Div"):
                    gain = apply(gain, operand)
                    scaled = _scaled(node, weight, apply, operand)
                    if scaled is None or not (abs(gain) <= _LARGEST_GAIN).all():
                        break
                    replace_operand(node, 1, weight := scaled)
                replace_operand(node, 2, bias)
            node.outputs = follower.outputs
            folded.add(follower)
    graph.nodes = [node for node in graph.nodes if node not in folded]


def _constant_operands(graph: Graph, node: Node) -> tuple[Constant, Array] | None:
    """A convolution's weight and bias, if they are constant and agree with each other."""
    if node.op_type not in ("Conv", "ConvTranspose") or node.domain:
        return None
    weight, groups = graph.constants.get(node.inputs[1]), node.attributes.get("group", 1)
    if weight is None or weight.dtype not in (np.float32, np.float64) or weight.ndim < 3:
        return None
    if 0 in weight.shape or groups < 1 or weight.shape[0] % groups:
        return None
    channels = weight.shape[0] if node.op_type == "Conv" else weight.shape[1] * groups
    if not any(node.inputs[2:]):
        return weight, np.broadcast_to(np.zeros((), weight.dtype), channels)
    bias = graph.constants.get(node.inputs[2])
    return (weight, bias) if isinstance(bias, np.ndarray) and bias.shape == (channels,) else None


def _channel_operand(
    graph: Graph, node: Node, source: str, weight: Constant, channels: int
) -> Array | None:
    """The constant with which `node` combines each channel of `source`, if it does only that."""
    if node.op_type not in _ARITHMETIC or node.domain or node.attributes:
        return None
    commutes = node.op_type in ("Add", "Mul")
    operand = graph.constants.get(node.inputs[0 if commutes and node.inputs[0] != source else 1])
    if not isinstance(operand, np.ndarray) or operand.dtype != weight.dtype:
        return None
    shape = (1,) * (weight.ndim - operand.ndim) + operand.shape
    if shape not in [(1, size, *[1] * (weight.ndim - 2)) for size in (1, channels)]:
        return None
    return np.broadcast_to(operand.ravel(), channels) if np.isfinite(operand).all() else None


def _scaled(node: Node, weight: Constant, apply: np.ufunc, factors: Array) -> Constant | None:
    """The weight with each output channel scaled by its factor, if that loses nothing."""
    by_pair = factors[:, None]
    if node.op_type == "ConvTranspose":
        by_group = factors.reshape(-1, weight.shape[1])
        by_pair = by_group.repeat(weight.shape[0] // len(by_group), axis=0)
    if isinstance(weight, np.ndarray):
        return _in_range(apply, weight, by_pair.reshape(by_pair.shape + (1,) * (weight.ndim - 2)))
    positions, values = linear_entries(weight)
    pairs = np.divmod(positions // math.prod(weight.shape[2:]), weight.shape[1])
    scaled = _in_range(apply, values, np.broadcast_to(by_pair, weight.shape[:2])[pairs])
    return None if scaled is None else from_linear_entries(positions, scaled, weight.shape)


def _in_range(apply: np.ufunc, values: Array, factors: Array) -> Array | None:
    """None if a result overflows, or is too small to keep its digits."""
    try:
        with np.errstate(all="raise"):
            scaled: Array = apply(values, factors)
    except FloatingPointError:
        return None
    return scaled
