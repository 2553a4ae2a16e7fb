"""Gives float32 operators on planes to generated kernels: convolution, pooling and the like."""

from __future__ import annotations

import functools
from collections import Counter

import numpy as np

from ortlite.graph.ir import Constant, Graph, Node
from ortlite.kernels.cpu.convolution import Convolution, suits_patches
from ortlite.kernels.cpu.normalization import InstanceNormalization
from ortlite.kernels.cpu.operation import Operation
from ortlite.kernels.cpu.pooling import GlobalPooling, Pooling
from ortlite.kernels.cpu.resize import NearestResize
from ortlite.kernels.cpu.transposed import TransposedConvolution, phases_of
from ortlite.kernels.dispatch import prepare
from ortlite.kernels.onnx_convolution import lower_conv, lower_conv_transpose
from ortlite.kernels.sparse.entries import dense
from ortlite.optimizer.fusion import candidates, fused, is_dense, is_float32, replace
from ortlite.optimizer.settings import Settings

_GLOBAL = {"GlobalAveragePool": "ReduceMean", "GlobalMaxPool": "ReduceMax"}
_ADD_OPSET = 14


def fuse_windows(graph: Graph, settings: Settings) -> None:
    """A weight is freed as soon as its last reader has packed it."""
    readers = Counter(graph.outputs + [name for node in graph.nodes for name in node.reads()])
    replacements: dict[Node, list[Node]] = {}
    for node in candidates(graph):
        x = node.inputs[:1]
        if not (x and is_float32(x, graph) and is_dense(x[0], graph)) or any(node.outputs[1:]):
            continue
        if node.op_type in ("Conv", "ConvTranspose"):
            if (operation := _convolution(node, graph, settings)) is None:
                continue
            bias = _detach_bias(node, graph)
            replacements[node] = [fused(node, [node], x, operation, graph), *bias]
            readers[node.inputs[1]] -= 1
            if not readers[node.inputs[1]]:
                del graph.constants[node.inputs[1]]
        elif node.op_type == "InstanceNormalization":
            if all(is_dense(name, graph) and is_float32([name], graph) for name in node.inputs):
                operation = InstanceNormalization(node)
                replacements[node] = [fused(node, [node], node.inputs, operation, graph)]
        elif (operation := _pooling(node, graph) or _resize(node, graph)) is not None:
            replacements[node] = [fused(node, [node], x, operation, graph)]
    replace(graph, replacements)


def _convolution(node: Node, graph: Graph, settings: Settings) -> Operation | None:
    prepare(node)  # From here on, the attributes are known ones.
    name, attributes, sparse = node.inputs[1], node.attributes, settings.sparse_kernels
    weight, groups = graph.constants.get(name), attributes.get("group", 1)
    if weight is None or name == node.inputs[0] or not suits_patches(weight, groups):
        return None
    channels = weight.shape[0] if node.op_type == "Conv" else weight.shape[1] * groups
    if any(node.inputs[2:]) and not _is_bias(graph.constants.get(node.inputs[2]), channels):
        return None
    if node.op_type == "Conv":
        lower = functools.partial(lower_conv, **attributes)
        return Convolution(name, weight, groups, lower, sparse=sparse)
    phases = phases_of(weight.shape[2:], attributes.get("strides"), attributes.get("dilations"))
    if phases is None:
        return None
    lower = functools.partial(lower_conv_transpose, **attributes)
    return TransposedConvolution(name, weight, groups, phases, lower, sparse=sparse)


def _is_bias(bias: Constant | None, channels: int) -> bool:
    return bias is not None and bias.shape == (channels,) and bias.dtype == np.float32


def _detach_bias(node: Node, graph: Graph) -> list[Node]:
    """Make the bias an Add, which becomes the start of the epilogue."""
    if not any(node.inputs[2:]):
        return []
    stored, result = node.inputs.pop(), node.outputs[0]
    bias, sums = graph.fresh_name(f"{stored}/channels"), graph.fresh_name(f"{node.name}/sums")
    spatial = graph.constants[node.inputs[1]].ndim - 2
    graph.constants[bias] = dense(graph.constants[stored]).reshape(-1, *[1] * spatial)
    graph.types[sums], node.outputs = graph.type_of(result), [sums]
    return [Node("Add", [sums, bias], [result], version=_ADD_OPSET, name=bias)]


def _pooling(node: Node, graph: Graph) -> Operation | None:
    if node.op_type in ("MaxPool", "AveragePool"):
        return Pooling(node.attributes, average=node.op_type == "AveragePool")
    if node.op_type in _GLOBAL:
        return GlobalPooling(_GLOBAL[node.op_type])
    if node.op_type not in ("ReduceMean", "ReduceSum", "ReduceMax"):
        return None
    axes = graph.constants.get(node.inputs[1]) if node.inputs[1:] else node.attributes.get("axes")
    rank = len(graph.type_of(node.inputs[0]).shape or ())
    if rank < 3 or not isinstance(axes, list | np.ndarray) or np.shape(axes) != (rank - 2,):
        return None
    keep_axes = bool(node.attributes.get("keepdims", 1))
    if rank == 3 and keep_axes:  # One axis that is kept fuses with the nodes around it.
        return None
    if {axis + rank if axis < 0 else axis for axis in axes} != set(range(2, rank)):
        return None
    return GlobalPooling(node.op_type, keep_axes=keep_axes)


def _resize(node: Node, graph: Graph) -> Operation | None:
    """Takes constant scales that are 1 for the batch and the channels."""
    if node.op_type not in ("Resize", "Upsample") or node.attributes.get("axes"):
        return None
    crops = node.attributes.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    if crops or node.attributes.get("mode", "nearest") != "nearest":
        return None
    parameters = [graph.constants.get(name) for name in node.inputs[1:]]
    scales = parameters[min(len(parameters), 2) - 1] if parameters else None
    if not isinstance(scales, np.ndarray) or scales.ndim != 1 or scales[:2].tolist() != [1, 1]:
        return None
    if any(name and name not in graph.constants for name in node.inputs[1:]):
        return None
    if len(scales) != len(graph.type_of(node.inputs[0]).shape or ()):
        return None
    prepared = prepare(node)
    return NearestResize(lambda x: prepared(x, *parameters)[0])
