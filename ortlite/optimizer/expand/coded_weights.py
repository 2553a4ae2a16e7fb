"""Keeps a large weight in its codes where a model dequantises it for a float32 input.

The product becomes a MatMulNBits. A decoder's step then reads a quarter of the bytes, or less.
"""

from __future__ import annotations

import numpy as np

from ortlite.framework.arrays import Array
from ortlite.framework.rounding import divide_up
from ortlite.graph.ir import Graph, Node
from ortlite.kernels.dispatch import prepare
from ortlite.kernels.numpy.low_bits import bytes_of, unsigned
from ortlite.kernels.numpy.microsoft import DOMAIN as MICROSOFT
from ortlite.optimizer.emitter import Emitter
from ortlite.optimizer.rewriting import is_dense, is_float32, private_producers

_BITS = {"int8": 8, "uint8": 8, "int4": 4, "uint4": 4}
_LEAST_WEIGHTS = 1 << 18  # Fewer stay cached in float32, and need no widening there.
_LEAST_DENSITY = 0.55  # A weight with more zeros is quicker in float32, where they are skipped.
_LEAST_SIDE = 128  # A thinner weight would be mostly padding.
_GROUP = 64  # for a scale that serves a whole column
_SAMPLED_ROWS = 64


def keep_weights_coded(graph: Graph) -> None:
    if not any(node.op_type == "DequantizeLinear" for node in graph.nodes):
        return
    emit, producers = Emitter(graph), private_producers(graph)
    sources = set()
    for node in graph.nodes:
        source = producers.get(node.inputs[1]) if _is_float32_product(node, graph) else None
        if source is None or (product := _coded_product(emit, node, source)) is None:
            emit.add(node)
        else:
            emit.add(product)
            sources.add(source)
    graph.nodes = [node for node in emit.nodes if node not in sources]


def _is_float32_product(node: Node, graph: Graph) -> bool:
    if node.op_type != "MatMul" or node.domain or not is_float32(node.inputs, graph):
        return False
    x = node.inputs[0]
    may_be_sparse = x in graph.inputs or not is_dense(x, graph)  # Each run would widen the weight.
    return not may_be_sparse and x != node.inputs[1] and x not in graph.constants


def _coded_product(emit: Emitter, product: Node, source: Node) -> Node | None:
    if source.op_type != "DequantizeLinear" or source.domain:
        return None
    emit.stem = product.name
    prepare(source)  # refuses bad attributes
    stored = [emit.graph.constants.get(name) for name in source.inputs if name]
    arrays = [each for each in stored if type(each) is np.ndarray]
    if len(arrays) < len(stored):
        return None
    codes, scales = arrays[:2]
    zeros = arrays[2] if arrays[2:] else np.zeros(scales.shape, codes.dtype)
    if codes.ndim != 2 or codes.size < _LEAST_WEIGHTS or codes.dtype.name not in _BITS:
        return None
    if min(codes.shape) < _LEAST_SIDE:
        return None
    if scales.dtype != np.float32 or not np.isfinite(scales).all() or zeros.dtype != codes.dtype:
        return None
    (depth, width), bits = codes.shape, _BITS[codes.dtype.name]
    if zeros.shape != scales.shape or not (size := _group_size(source, codes, scales)):
        return None
    groups = divide_up(depth, size)
    codes = unsigned(codes, bits)
    scales, zeros = (np.broadcast_to(x, (groups, width)) for x in (scales, unsigned(zeros, bits)))
    sample = np.arange(0, depth, depth // _SAMPLED_ROWS | 1)
    if np.mean(codes[sample] != zeros[sample // size]) < _LEAST_DENSITY:
        return None

    rows = np.pad(codes.T, [(0, 0), (0, -depth % size)]) if depth % size else codes.T
    packed = rows if bits == 8 else bytes_of(rows, bits)
    inputs = [
        product.inputs[0],
        emit.weight(source.inputs[0], packed),
        emit.constant(scales.T),
        emit.constant(bytes_of(zeros.T, bits)),
    ]
    attributes = {"K": depth, "N": width, "bits": bits, "block_size": size}
    node = Node("MatMulNBits", inputs, product.outputs, attributes, MICROSOFT, name=product.name)
    node.written_as = product.op_type
    return node


def _group_size(source: Node, codes: Array, scales: Array) -> int:
    """How many inputs share a scale; 0 if no group of them does."""
    (depth, width), axis = codes.shape, source.attributes.get("axis", 1)
    if not (size := source.attributes.get("block_size", 0)):
        fits = scales.shape in ((), (1,)) or (scales.shape == (width,) and axis in (1, -1))
        return _GROUP if fits else 0
    fits = size >= 16 and not size & (size - 1) and size <= depth and axis in (0, -2)
    return size if fits and scales.shape == (divide_up(depth, size), width) else 0
