"""Turn a Pad with zeros into the `pads` of the convolution or average that reads it."""

from __future__ import annotations

import numpy as np

from ortlite.graph.ir import Graph, Node


def fold_window_padding(graph: Graph) -> None:
    """A Pad that is left without readers goes at the next clean-up."""
    producers = graph.producers()
    for node in graph.nodes:
        pad = producers.get(node.inputs[0]) if _pads_with_zeros(node) else None
        if pad is None or (extra := _spatial_zero_padding(graph, pad)) is None:
            continue
        own = node.attributes.get("pads") or [0] * len(extra)
        if node.attributes.get("auto_pad") == "VALID":
            own = [0] * len(extra)
        if len(own) != len(extra) or min(own) < 0:
            continue
        node.inputs[0] = pad.inputs[0]
        node.attributes |= {"auto_pad": "NOTSET", "pads": np.add(own, extra).tolist()}
        if node.op_type == "AveragePool":
            node.attributes["count_include_pad"] = 1


def _pads_with_zeros(node: Node) -> bool:
    get = node.attributes.get
    if node.domain or get("auto_pad", "NOTSET") not in ("NOTSET", "VALID"):
        return False
    if node.op_type == "AveragePool":
        return not get("ceil_mode") and (get("count_include_pad") or not any(get("pads", ())))
    return node.op_type == "Conv"


def _spatial_zero_padding(graph: Graph, node: Node) -> list[int] | None:
    """What `node` adds to the spatial dimensions, if it is a Pad that does nothing else."""
    if node.op_type != "Pad" or node.domain or any(node.inputs[3:]):
        return None
    stated = [node.attributes.get("pads"), node.attributes.get("value", 0)]
    for position, name in enumerate(node.inputs[1:3]):
        if name:
            constant = graph.constants.get(name)
            stated[position] = constant if isinstance(constant, np.ndarray) else None
    pads, value = map(np.asarray, stated)
    if node.attributes.get("mode", "constant") != "constant" or value.ravel().tolist() != [0]:
        return None
    if pads.dtype.kind != "i" or pads.ndim != 1 or pads.size < 6 or pads.size % 2:
        return None
    sides = pads.reshape(2, -1)
    return None if sides[:, :2].any() or pads.min() < 0 else list(sides[:, 2:].flat)
