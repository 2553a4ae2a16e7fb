"""The form in which a node's operand lies on a device: dense, in slices, or as CSR."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ortlite.devices.discovery import get_driver
from ortlite.framework.arrays import Array
from ortlite.framework.device import Device
from ortlite.framework.sparse_tensor import SparseTensor
from ortlite.framework.tensor import Tensor
from ortlite.graph.ir import Node
from ortlite.kernels.device.products import Sparse
from ortlite.kernels.device.sliced_matrix import SHARED_BYTES, SlicedMatrix, count_runs
from ortlite.kernels.device.sparse_matrix import SparseMatrix, as_rows
from ortlite.kernels.sparse.weights import StoredWeight, skips_absent
from ortlite.sparse.everyday import to_device
from ortlite.sparse.host import densify

# Estimates, from their loads, of where the dense kernels overtake the sliced one.
_DENSEST_PRODUCT, _DENSEST_CONVOLUTION = 0.2, 1 / 3
# With more runs than this for each entry, slices would hold mostly padding.
_MOST_RUNS = 2
_FEWEST_ROWS = 4  # A warp sums this many, so a depthwise filter would leave it nearly idle.


def takes_sparse(node: Node, slot: int, rank: int) -> bool:
    if node.op_type == "Conv":
        return slot == 1 and rank > 2
    return node.op_type in ("MatMul", "Gemm") and slot < 2 and rank == 2


def is_transposed(node: Node, slot: int) -> bool:
    """Whether a sparse operand's second axis is the one that the result keeps."""
    if node.op_type == "Conv":
        return False
    return bool(node.attributes.get(("transA", "transB")[slot])) != (slot == 1)


def why_dense(node: Node, weight: Array | SparseTensor, density: float | None) -> str:
    """Why a weight that the node `takes_sparse` is better dense. Empty if it is not."""
    if density is None:
        return "the weight is empty"
    if skips_absent(node) and isinstance(weight, SparseTensor):
        return ""
    is_convolution = node.op_type == "Conv"
    if is_convolution and 0 < weight.shape[0] < node.attributes.get("group", 1) * _FEWEST_ROWS:
        return "a group of channels is too small for the sparse device kernel"
    densest = _DENSEST_CONVOLUTION if is_convolution else _DENSEST_PRODUCT
    return f"the dense device kernel is faster above {densest:.0%}" if density > densest else ""


def pack(node: Node, slot: int, value: Array | SparseTensor, device: Device) -> Tensor | Sparse:
    """An operand that the node `takes_sparse`.

    Unless it is sparse by type, it is a weight, which means the same as if it were dense.
    """
    is_convolution = node.op_type == "Conv"
    is_weight = isinstance(value, np.ndarray | StoredWeight) and not skips_absent(node)
    can_slice = is_weight and value.size and get_driver(device).shared_bytes >= SHARED_BYTES
    if is_convolution and is_weight and not can_slice:  # CSR's convolution skips inf and NaN
        return to_device(value if isinstance(value, np.ndarray) else densify(value), device)
    rows = as_rows(value, (1, 0) if is_transposed(node, slot) else tuple(range(value.ndim)))
    shape = value.shape if is_convolution else rows.shape
    if can_slice and (is_convolution or count_runs(rows.shape) <= _MOST_RUNS * rows.nnz):
        return SlicedMatrix.of(rows, shape, device)
    is_finite = bool(np.isfinite(rows.values.numpy()).all())
    matrix = SparseMatrix.of(rows, device)
    return replace(matrix, shape=shape, is_weight=is_weight, is_finite=is_finite)
