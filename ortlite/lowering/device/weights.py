"""A graph's constants in device memory."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np

from ortlite.framework.arrays import Shape
from ortlite.framework.device import Device
from ortlite.framework.element_types import HALF_FLOATS
from ortlite.framework.sparse_tensor import SparseTensor
from ortlite.framework.tensor import Tensor
from ortlite.graph.ir import Constant, Node
from ortlite.kernels.device.columns import tabulate_taps
from ortlite.kernels.device.packing import is_transposed, pack, takes_sparse, why_dense
from ortlite.kernels.device.products import Sparse
from ortlite.kernels.sparse.weights import as_weight, skips_absent
from ortlite.sparse.everyday import to_device
from ortlite.sparse.host import count_nonzeros, densify, with_values


@dataclass(frozen=True)
class Weight:
    value: Tensor | Sparse
    density: float | None
    reason: str  # for explain(), if there is something to say about its form

    @property
    def nbytes(self) -> int:
        parts = self.value.parts if isinstance(self.value, Sparse) else (self.value,)
        return sum(part.nbytes for part in parts)

    @property
    def size(self) -> int:
        return math.prod(self.value.shape)


class Weights:
    """A constant that several nodes read in the same way goes up once."""

    def __init__(self, device: Device, *, sparse_kernels: bool) -> None:
        self.device, self._sparse_kernels = device, sparse_kernels
        self._uploaded: dict[Hashable, Tensor | Sparse] = {}
        self._taps: dict[tuple[Shape, Shape], Tensor] = {}

    def add(self, name: str, constant: Constant, reader: Node, slot: int | None) -> Weight:
        """`slot` is its place among the reader's inputs, if it may be the reader's weight."""
        if constant.dtype in HALF_FLOATS:
            constant = _widened(constant)
        density = count_nonzeros(constant) / constant.size if constant.size else None
        if slot is None or not takes_sparse(reader, slot, constant.ndim):
            reason = None
        elif self._sparse_kernels:
            reason = why_dense(reader, constant, density)
        else:
            reason = "sparse_kernels is 'off'"
        if slot is not None and reason == "":
            key: Hashable = name, is_transposed(reader, slot), skips_absent(reader)
            if key not in self._uploaded:
                self._uploaded[key] = pack(reader, slot, as_weight(constant), self.device)
        elif (key := name) not in self._uploaded:
            self._uploaded[key] = dense_on(self.device, constant, reader, name)
        value = self._uploaded[key]
        if isinstance(value, Sparse):
            reason = f"the weight is on the device as {value}"
        elif reason is None and isinstance(constant, SparseTensor):
            reason = f"no sparse device kernel takes {name!r}, so it was made dense"
        return Weight(value, density, reason or "")

    def taps(self, shape: Shape, dilations: Shape) -> Tensor:
        """The table for filters of this shape."""
        if (shape, dilations) not in self._taps:
            self._taps[shape, dilations] = to_device(tabulate_taps(shape, dilations), self.device)
        return self._taps[shape, dilations]


def dense_on(device: Device, value: Constant, node: Node, name: str) -> Tensor:
    if isinstance(value, SparseTensor):
        value = densify(value, f"the dense copy of sparse {name!r} that {node} needs")
    return to_device(value, device)


def _widened(constant: Constant) -> Constant:
    if isinstance(constant, SparseTensor):
        return with_values(constant, constant.values.numpy().astype(np.float32))
    return constant.astype(np.float32)
