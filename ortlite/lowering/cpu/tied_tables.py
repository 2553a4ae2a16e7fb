"""Holds once an embedding table that is also the weight of a product, as in most decoders.

Exporters may write it twice, so the values are compared.
"""

from __future__ import annotations

import numpy as np

from ortlite.framework.arrays import Array
from ortlite.graph.fused import Work
from ortlite.graph.ir import Graph
from ortlite.kernels.cpu.operation import KernelNode
from ortlite.kernels.cpu.products.format import Packing
from ortlite.kernels.cpu.products.formats.dense import Dense
from ortlite.kernels.cpu.products.packed_lookup import PackedLookup
from ortlite.kernels.cpu.products.packing import PackedWeight


def share_tied_tables(graph: Graph) -> None:
    """A pruned weight keeps its table: no row can be found quickly in a sparse packing."""
    nodes = [node for node in graph.nodes if isinstance(node, KernelNode)]
    products = (node.operation for node in nodes if node.work is Work.PRODUCT)
    weights = [w for each in products for w in each.weights().values() if w.has_one_format]
    for node in nodes:
        if node.work is Work.LOOKUP:
            if isinstance(node.operation, PackedLookup):
                _share_packed(node.operation, weights)
            else:
                _share_plain(node, graph, weights)


def _share_packed(lookup: PackedLookup, weights: list[PackedWeight]) -> None:
    own = lookup.weight.packing()
    for weight in weights:
        if (other := weight.packing()).form() == own.form() and all(
            _has_same_bits(array, other.arrays[name]) for name, array in own.arrays.items()
        ):
            lookup.weight = weight
            return


def _share_plain(node: KernelNode, graph: Graph, weights: list[PackedWeight]) -> None:
    name, indices = node.inputs
    table = np.asarray(graph.constants[name])
    for weight in weights:
        if (weight.rows, weight.depth) == table.shape and _holds(weight.packing(), table):
            index_type = np.dtype(graph.type_of(indices).dtype)
            node.operation = PackedLookup([name], weight, index_type, lambda each: [each.unpack()])
            node.inputs = [indices]
            return


def _holds(packing: Packing, table: Array) -> bool:
    if type(packing) is not Dense or packing.traits.dtype != table.dtype:
        return False
    rows, depth, step = *table.shape, packing.block
    blocks = packing.arrays["values"][: packing.block_count * rows].reshape(-1, rows, step)
    return all(
        _has_same_bits(table[:, first : first + step], block[:, : depth - first])
        for first, block in zip(range(0, depth, step), blocks, strict=True)
    )


def _has_same_bits(a: Array, b: Array) -> bool:
    a, b = (array.view(f"u{array.itemsize}") for array in (a, b))
    return np.array_equal(a[:1], b[:1]) and np.array_equal(a, b)
