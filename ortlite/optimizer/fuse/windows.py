"""Makes fused nodes of the float32 operators on planes: convolution, pooling and the like."""

from __future__ import annotations

from collections import Counter

import numpy as np

from ortlite.graph.fused import Work
from ortlite.graph.ir import Graph, Node, ValueType
from ortlite.kernels.dispatch import prepare
from ortlite.kernels.sparse.entries import dense
from ortlite.optimizer.fuse.fusion import fused, past_cast
from ortlite.optimizer.fuse.translation import translate
from ortlite.optimizer.narrow_weights import weight_casts
from ortlite.optimizer.rewriting import candidates, is_dense, is_float32, replace
from ortlite.plan.expression import Expression, Term

_GLOBAL = {"GlobalAveragePool": "ReduceMean", "GlobalMaxPool": "ReduceMax"}
_CONVOLUTIONS = ("Conv", "ConvTranspose")
_WINDOWS = ("MaxPool", "AveragePool", "Resize", "Upsample")
_REDUCTIONS = ("ReduceMean", "ReduceSum", "ReduceMax")
_OPERATORS = {*_CONVOLUTIONS, *_WINDOWS, *_REDUCTIONS, *_GLOBAL, "InstanceNormalization"}
_OPSET = 14  # of the nodes that a bias becomes


def fuse_windows(graph: Graph) -> None:
    readers, casts = graph.read_counts(), weight_casts(graph)
    replacements: dict[Node, list[Node]] = {}
    for node in candidates(graph, _OPERATORS):
        if not _are_plain(node.inputs[:1], graph):
            continue
        if node.op_type in _CONVOLUTIONS:
            node.refusal = _why_no_convolution(node, graph)
            if not node.refusal:
                after = _detach_bias(node, graph, readers)
                head = fused(Work.CONVOLUTION, node, *past_cast(node, 1, casts), graph)
                replacements[node] = [head, *after]
        elif node.op_type in _WINDOWS:
            node.refusal = _why_no_window(node, graph)
            if not node.refusal:
                replacements[node] = [fused(Work.WINDOW, node, [node], node.inputs[:1], graph)]
        elif (expression := _of_planes(node, graph)) is not None:
            inputs = node.inputs if node.op_type == "InstanceNormalization" else node.inputs[:1]
            replacements[node] = [planes := fused(Work.PLANES, node, [node], inputs, graph)]
            planes.expression = expression
    replace(graph, replacements)


def _are_plain(names: list[str], graph: Graph) -> bool:
    return bool(names) and is_float32(names, graph) and all(is_dense(n, graph) for n in names)


def _why_no_convolution(node: Node, graph: Graph) -> str:
    prepare(node)  # From here on, the attributes are known ones.
    if any(node.inputs[2:]) and not _has_fitting_bias(node, graph):
        return "its bias is not known to have one element for each channel"
    if node.inputs[1] not in graph.constants and not _are_plain(node.inputs[1:2], graph):
        return "generated kernels take a sparse weight only as a constant"
    return ""


def _has_fitting_bias(node: Node, graph: Graph) -> bool:
    """This must be certain at load, since an Add would broadcast a bias that is too short."""
    weight, bias = (graph.type_of(name).shape or () for name in node.inputs[1:])
    channels = weight[0 if node.op_type == "Conv" else 1] if len(weight) > 2 else None
    if not isinstance(channels, int) or not is_float32(node.inputs[2:], graph):
        return False
    groups = 1 if node.op_type == "Conv" else node.attributes.get("group", 1)
    return bias == (channels * groups,)


def _detach_bias(node: Node, graph: Graph, readers: Counter[str]) -> list[Node]:
    """Make the bias an Add, which becomes the start of the epilogue."""
    if not any(node.inputs[2:]):
        return []
    stored, result = node.inputs.pop(), node.outputs[0]
    bias, sums = graph.fresh_name(f"{stored}/channels"), graph.fresh_name(f"{node.name}/sums")
    graph.types[sums], node.outputs = graph.type_of(result), [sums]
    add = Node("Add", [sums, bias], [result], version=_OPSET, name=sums)
    shape = (-1, *[1] * (len(graph.type_of(node.inputs[1]).shape or ()) - 2))
    if stored in graph.constants:
        if readers[stored] == 1:  # It keeps its name, which `explain()` shows.
            bias = add.inputs[1] = stored
        graph.constants[bias] = dense(graph.constants[stored]).reshape(shape)
        return [add]
    sizes = graph.fresh_name(f"{stored}/shape")
    graph.constants[sizes] = np.array(shape, np.int64)
    graph.types[bias] = ValueType("tensor", np.dtype(np.float32), (None, *shape[1:]))
    return [Node("Reshape", [stored, sizes], [bias], version=_OPSET, name=bias), add]


def _why_no_window(node: Node, graph: Graph) -> str:
    if node.op_type.endswith("Pool"):
        return "generated kernels give no indices" if any(node.outputs[1:]) else ""
    crops = node.attributes.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    if crops or node.attributes.get("mode", "nearest") != "nearest":
        return "generated kernels resize only to the nearest neighbour, and do not crop"
    if node.attributes.get("axes") or not _scales_only_planes(node, graph):
        return "generated kernels need constant scales for all axes, with 1 for batch and channels"
    return ""


def _scales_only_planes(resize: Node, graph: Graph) -> bool:
    parameters = resize.inputs[1:]
    if not parameters or any(name and name not in graph.constants for name in parameters):
        return False
    scales = graph.constants.get(parameters[:2][-1])
    if not isinstance(scales, np.ndarray) or scales.ndim != 1 or scales[:2].tolist() != [1, 1]:
        return False
    return len(scales) == len(graph.type_of(resize.inputs[0]).shape or ())


def _of_planes(node: Node, graph: Graph) -> Expression | None:
    """What the node does, as it would be written for planes of one axis."""
    if node.op_type == "InstanceNormalization" and _are_plain(node.inputs, graph):
        prepare(node)
        twin = Node("LayerNormalization", ["x", "scale", "bias"], ["y"], node.attributes)
        return translate([twin], Graph([twin], twin.inputs, twin.outputs))[0]
    if node.op_type in _GLOBAL or _reduces_planes(node, graph):
        terms = (Term("operand"), Term(_GLOBAL.get(node.op_type, node.op_type), (0,)))
        return Expression(terms, np.zeros(0, np.float32), 0, -1)
    return None


def _reduces_planes(node: Node, graph: Graph) -> bool:
    if node.op_type not in _REDUCTIONS:
        return False
    axes = graph.constants.get(node.inputs[1]) if node.inputs[1:] else node.attributes.get("axes")
    rank = len(graph.type_of(node.inputs[0]).shape or ())
    if rank < 3 or not isinstance(axes, list | np.ndarray) or np.shape(axes) != (rank - 2,):
        return False
    if rank == 3 and node.attributes.get("keepdims", 1):  # That fuses with the nodes around it.
        return False
    return {axis + rank if axis < 0 else axis for axis in axes} == set(range(2, rank))
