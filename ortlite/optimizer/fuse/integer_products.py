"""Makes each product of 8-bit codes and a constant weight the start of a fused node.

The search for the scale of those codes is a fused node too.
"""

from __future__ import annotations

from collections import ChainMap

import numpy as np

from ortlite.framework.arrays import Array
from ortlite.graph.extensions import INTERNAL
from ortlite.graph.fused import FusedNode, Work
from ortlite.graph.ir import Graph, Node
from ortlite.kernels.sparse.entries import dense
from ortlite.optimizer.expand.integer_operands import suits_integers
from ortlite.optimizer.fuse.fusion import fused
from ortlite.optimizer.rewriting import candidates, is_dense, is_float32, replace


def fuse_integer_products(graph: Graph) -> None:
    nodes = candidates(graph)
    products = [node for node in nodes if node.op_type in ("MatMulInteger", "ConvInteger")]
    if not products:
        return
    readers = graph.read_counts()
    sole_readers = {name: node for node in nodes for name in node.inputs if readers[name] == 1}
    casts = {node.outputs[0]: node for node in nodes if _casts_floats(node, graph)}
    replacements: dict[Node, list[Node]] = {}
    for head in products:
        if not suits_integers(head.op_type, head.inputs, head.attributes, graph):
            head.refusal = (
                "integer kernels take 8-bit codes with one zero point, a constant weight on the "
                "right, and no groups"
            )
            continue
        x, weight, zero_point = (*head.inputs, "")[:3]
        origin = [*(casts[name] for name in dict.fromkeys([x, zero_point]) if name in casts), head]
        follower = sole_readers.get(head.outputs[0])
        if follower is not None and _adds_biases(follower, head, graph):
            origin.append(follower)
            follower = sole_readers.get(follower.outputs[0])
        if follower and follower.op_type == "Cast" and is_float32(follower.outputs, graph):
            origin.append(follower)
        if not zero_point:
            graph.constants[zero_point := graph.fresh_name("zero")] = np.zeros((), np.float32)
        inputs = [
            casts[name].inputs[0] if name in casts else name for name in (x, weight, zero_point)
        ]
        replacements.update({node: [] for node in origin[origin.index(head) :]})
        replacements[origin[-1]] = [fused(Work.INTEGER_PRODUCT, head, origin, inputs, graph)]
    replace(graph, replacements)


def fuse_dynamic_scales(graph: Graph) -> None:
    replacements: dict[Node, list[Node]] = {}
    for node in graph.nodes:
        if node.op_type != "DynamicScale" or node.domain != INTERNAL:
            continue
        if is_float32(node.inputs, graph) and all(is_dense(name, graph) for name in node.inputs):
            search = fused(Work.DYNAMIC_SCALE, node, [node], node.inputs, graph)
            search.op_type = "DynamicQuantizeLinear"
            replacements[node] = [search]
    replace(graph, replacements)


def integer_parameters(node: FusedNode, graph: Graph) -> tuple[Array, Array | None]:
    """The zero points of its weight, and its biases."""
    constants = ChainMap(node.literals, graph.constants)
    _, weight, _, zero_points = (*node.head.inputs, "", "")[:4]
    zeros = dense(constants[zero_points]) if zero_points else np.zeros((), constants[weight].dtype)
    after = node.origin[node.origin.index(node.head) + 1 :]
    if not after or after[0].op_type != "Add":
        return zeros, None
    return zeros, dense(constants[after[0].inputs[after[0].inputs[0] == node.head.outputs[0]]])


def _casts_floats(node: Node, graph: Graph) -> bool:
    source = node.inputs[:1]
    return node.op_type == "Cast" and is_float32(source, graph) and is_dense(source[0], graph)


def _adds_biases(node: Node, product: Node, graph: Graph) -> bool:
    """Whether it adds a constant with one element for each of the product's outputs."""
    if node.op_type != "Add" or node.attributes:
        return False
    bias = graph.constants.get(node.inputs[node.inputs[0] == product.outputs[0]])
    shape = graph.constants[product.inputs[1]].shape
    wanted = shape[1:] if product.op_type == "MatMulInteger" else (shape[0], *[1] * len(shape[2:]))
    return bias is not None and bias.shape == wanted
