"""Gives float32 operators on planes to generated kernels: convolution, pooling and the like."""

from __future__ import annotations

import functools
from collections import Counter

import numpy as np

from ortlite.graph.ir import Graph, Node, ValueType
from ortlite.kernels.cpu.operation import Operation
from ortlite.kernels.cpu.spatial.convolution import Convolution, DynamicConvolution, suits_patches
from ortlite.kernels.cpu.spatial.normalization import InstanceNormalization
from ortlite.kernels.cpu.spatial.pooling import GlobalPooling, Pooling
from ortlite.kernels.cpu.spatial.resize import NearestResize
from ortlite.kernels.cpu.spatial.transposed import TransposedConvolution, phases_of
from ortlite.kernels.dispatch import prepare
from ortlite.kernels.onnx_convolution import lower_conv, lower_conv_transpose
from ortlite.kernels.sparse.entries import dense
from ortlite.kernels.sparse.weights import is_finite
from ortlite.optimizer.fuse.fusion import candidates, fused, is_dense, is_float32, replace, zeros_of
from ortlite.optimizer.settings import Settings

_GLOBAL = {"GlobalAveragePool": "ReduceMean", "GlobalMaxPool": "ReduceMax"}
_OPSET = 14  # of the nodes that a bias becomes


def fuse_windows(graph: Graph, settings: Settings) -> None:
    """A weight is freed as soon as its last reader has packed it."""
    readers = graph.read_counts()
    replacements: dict[Node, list[Node]] = {}
    for node in candidates(graph):
        if not _are_plain(node.inputs[:1], graph) or any(node.outputs[1:]):
            continue
        inputs, after = node.inputs[:1], []
        operation: Operation | None
        if node.op_type in ("Conv", "ConvTranspose"):
            if (operation := _convolution(node, graph, settings)) is not None:
                after = _detach_bias(node, graph, readers)
                inputs = inputs if operation.weights() else node.inputs[:2]
        elif node.op_type == "InstanceNormalization" and _are_plain(node.inputs, graph):
            operation, inputs = InstanceNormalization(node), node.inputs
        else:
            operation = _pooling(node, graph) or _resize(node, graph)
        if operation is None:
            continue
        replacements[node] = [fused(node, [node], inputs, operation, graph), *after]
        for name in operation.weights():
            readers[name] -= 1
            if not readers[name]:
                del graph.constants[name]
    replace(graph, replacements)


def _are_plain(names: list[str], graph: Graph) -> bool:
    return bool(names) and is_float32(names, graph) and all(is_dense(n, graph) for n in names)


def _convolution(node: Node, graph: Graph, settings: Settings) -> Operation | None:
    prepare(node)  # From here on, the attributes are known ones.
    if any(node.inputs[2:]) and not _has_fitting_bias(node, graph):
        return None
    name, attributes, sparse = node.inputs[1], node.attributes, settings.sparse_kernels
    is_forward, groups = node.op_type == "Conv", attributes.get("group", 1)
    lower = functools.partial(lower_conv if is_forward else lower_conv_transpose, **attributes)
    if (weight := graph.constants.get(name)) is None:
        return DynamicConvolution(lower) if is_forward and _are_plain([name], graph) else None
    if name == node.inputs[0] or not suits_patches(weight, groups):
        return None
    if is_forward:
        return Convolution(name, weight, groups, lower, sparse=sparse, zeros=zeros_of(node))
    phases = phases_of(weight.shape[2:], attributes.get("strides"), attributes.get("dilations"))
    if phases is None or not is_finite(weight):
        return None
    return TransposedConvolution(name, weight, groups, phases, lower, sparse=sparse)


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


def _pooling(node: Node, graph: Graph) -> Operation | None:
    if node.op_type in ("MaxPool", "AveragePool"):
        return Pooling(node.attributes, average=node.op_type == "AveragePool", opset=node.version)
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
