"""The form in which a node's operand lies on a device: dense, in slices, or as CSR."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ortlite.framework.arrays import Array
from ortlite.framework.device import Device
from ortlite.framework.sparse_tensor import SparseTensor
from ortlite.graph.ir import Node
from ortlite.kernels.device.products import Sparse
from ortlite.kernels.device.sliced_matrix import SlicedMatrix, count_runs
from ortlite.kernels.device.sparse_matrix import SparseMatrix, as_rows

# Where the sliced kernel stops being faster than the dense one; see docs/devices.md.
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
    is_convolution = node.op_type == "Conv"
    if is_convolution and 0 < weight.shape[0] < node.attributes.get("group", 1) * _FEWEST_ROWS:
        return "a group of channels is too small for the sparse device kernel"
    densest = _DENSEST_CONVOLUTION if is_convolution else _DENSEST_PRODUCT
    return f"the dense device kernel is faster above {densest:.0%}" if density > densest else ""


def pack_weight(node: Node, slot: int, weight: Array | SparseTensor, device: Device) -> Sparse:
    """A constant whose zeros are skipped, but which means the same as if it were dense."""
    rows = _as_rows(node, slot, weight)
    if node.op_type == "Conv":
        return SlicedMatrix.of(rows, weight.shape, device)
    if count_runs(rows.shape) <= _MOST_RUNS * rows.nnz:
        return SlicedMatrix.of(rows, rows.shape, device)
    is_finite = bool(np.isfinite(rows.values.numpy()).all())
    return replace(SparseMatrix.of(rows, device), is_weight=True, is_finite=is_finite)


def pack_feed(node: Node, slot: int, value: SparseTensor, device: Device) -> SparseMatrix:
    """An operand that is sparse by type: its absent entries are not multiplied."""
    matrix = SparseMatrix.of(_as_rows(node, slot, value), device)
    return replace(matrix, shape=value.shape) if node.op_type == "Conv" else matrix


def _as_rows(node: Node, slot: int, value: Array | SparseTensor) -> SparseTensor:
    return as_rows(value, (1, 0) if is_transposed(node, slot) else tuple(range(value.ndim)))
