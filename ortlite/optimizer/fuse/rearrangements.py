"""The nodes that only rearrange elements, which can stand between the kernels of one plan."""

from __future__ import annotations

import numpy as np

from ortlite.graph.extensions import INTERNAL
from ortlite.graph.ir import Graph, Node
from ortlite.optimizer.rewriting import is_float32

RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")
_SELECTIONS = ("Transpose", "Slice", "Split", "Expand")
_MASK_VIEWS = ("Expand", "Slice", "Squeeze", "Transpose", "Unsqueeze")  # They never copy.
_COPIES = ("GatherElements", "Tile")


def rearranged_inputs(node: Node, graph: Graph) -> list[str]:
    """The inputs whose elements the node rearranges; none if it does something else."""
    if node.domain == INTERNAL and node.op_type == "AppendToCache":
        return node.inputs[:2] if is_float32(node.inputs[:2], graph) else []
    if node.domain or not node.inputs:
        return []
    if (dtype := graph.type_of(node.inputs[0]).dtype) != np.float32:
        return node.inputs[:1] if dtype == np.bool_ and node.op_type in _MASK_VIEWS else []
    if node.op_type == "Concat":
        return node.inputs
    picks_one = node.op_type == "Gather" and graph.type_of(node.inputs[1]).shape == ()
    fills = node.op_type == "Pad" and node.attributes.get("mode", "constant") == "constant"
    always = node.op_type in RESHAPES + _SELECTIONS + _COPIES
    return node.inputs[:1] if picks_one or fills or always else []
