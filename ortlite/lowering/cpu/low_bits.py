"""The operations for MatMulNBits and GatherBlockQuantized, whose weights stay a few bits each."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from ortlite.framework.arrays import Array, Shape
from ortlite.framework.rounding import divide_up
from ortlite.graph.fused import FusedNode
from ortlite.graph.ir import Constant, Graph
from ortlite.kernels.cpu.products.format import Packing, Traits
from ortlite.kernels.cpu.products.formats.low_bits import LowBits, group_type
from ortlite.kernels.cpu.products.matmul import WeightProduct
from ortlite.kernels.cpu.products.non_finite import Zeros
from ortlite.kernels.cpu.products.packed_lookup import PackedLookup
from ortlite.kernels.cpu.products.packing import PackedWeight
from ortlite.kernels.numpy.low_bits import bytes_of, zero_points_of
from ortlite.optimizer.fuse.low_bits import stored_names

_AsStored = Callable[[Packing], Sequence[Constant]]


class LowBitProduct(WeightProduct):
    def __init__(self, node: FusedNode, graph: Graph) -> None:
        self._names, stated = stored_names(node.head), node.head.attributes
        weight, self._as_stored = _packed(node, graph, stated["N"], stated["K"])
        super().__init__(self._names[0], weight, on_left=False, gemm=None)
        self.reason = f"its weight stays {stated.get('bits', 4)} bits"

    def weights(self) -> dict[str, PackedWeight]:
        return dict.fromkeys(self._names, self._weight)

    def unpacked(self) -> dict[str, Constant]:
        stored = self._as_stored(self._weight.packing())
        return dict(zip(self._names, stored, strict=True))


def low_bit_lookup(node: FusedNode, graph: Graph) -> PackedLookup:
    names = stored_names(node.head)
    rows, nbytes = graph.constants[names[0]].shape
    weight, as_stored = _packed(
        node, graph, rows, nbytes * 8 // node.head.attributes.get("bits", 4)
    )
    return PackedLookup(names, weight, np.dtype(graph.type_of(node.inputs[0]).dtype), as_stored)


def _packed(node: FusedNode, graph: Graph, rows: int, depth: int) -> tuple[PackedWeight, _AsStored]:
    stored = [np.asarray(graph.constants[name]) for name in stored_names(node.head)]
    (codes, scales, *zero_points), get = stored, node.head.attributes.get
    size, bits = get("block_size", 128), get("bits", 4)
    groups, codes = divide_up(depth, size), codes.reshape(rows, -1)
    if missing := groups * size * bits // 8 - codes.shape[1]:  # A table's last group may be short.
        codes = np.pad(codes, [(0, 0), (0, missing)])
    zeros = [zero_points_of(each, rows, groups, bits) for each in zero_points]
    dtype = group_type(size, bits, zeros[0].dtype if zeros else None)
    traits = Traits(rows, depth, dtype, 1.0, Zeros.PRUNED)
    packing = LowBits(codes, [scales.reshape(rows, groups), *zeros], traits)
    as_stored = functools.partial(_as_stored, [array.shape for array in stored], bits)
    return PackedWeight(packing, LowBits, sparse=True), as_stored


def _as_stored(shapes: Sequence[Shape], bits: int, packing: Packing) -> list[Array]:
    assert isinstance(packing, LowBits)
    codes, (scales, *zeros) = packing.unpack(), packing.scaling()
    parts = [codes[:, : math.prod(shapes[0]) // len(codes)], scales]
    parts += [bytes_of(each, bits) if each.dtype == np.uint8 else each for each in zeros]
    return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]
