"""Gather from a sparse table as it is."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ortlite.framework.arrays import Array
from ortlite.framework.sparse_tensor import SparseTensor
from ortlite.framework.status import invalid_argument
from ortlite.kernels.numpy.common import check_indices, normalize_axis
from ortlite.kernels.registry import sparse_kernel
from ortlite.kernels.sparse.entries import Operand, dense, is_better_dense
from ortlite.sparse.host import densify, from_linear_entries, from_unsorted, linear_entries


@sparse_kernel("Gather")
def gather_node(table: Operand, indices: Operand, *, axis: int = 0) -> Any:
    if not isinstance(table, SparseTensor):
        return NotImplemented
    return gather(table, dense(indices), axis)


def gather(table: SparseTensor, indices: Array, axis: int) -> Operand:
    """Along axis 0 this takes time by the rows asked for, whatever the size of the table.

    A result that is small or well filled is dense, so that the layers after an embedding run on
    their dense kernels.
    """
    axis = normalize_axis(axis, table.ndim)
    chosen = _resolve(indices.reshape(-1), table.shape[axis], axis)
    shape = (*table.shape[:axis], *indices.shape, *table.shape[axis + 1 :])
    if axis == 0:
        result = from_linear_entries(*_gather_rows(table, chosen), shape)
    else:
        result = from_unsorted(*_gather_inner(table, chosen, axis), shape)
    return densify(result) if is_better_dense(shape, result.nnz) else result


def _resolve(indices: Array, size: int, axis: int) -> Array:
    if indices.dtype.kind not in "iu":
        raise invalid_argument(f"indices must be integers, not {indices.dtype}")
    check_indices(indices, axis, size)
    indices = indices.astype(np.int64, copy=False)
    return np.where(indices < 0, indices + size, indices)


def _runs(starts: Array, stops: Array) -> tuple[Array, Array]:
    """The members of the ranges from `starts` to `stops`, and the range of each."""
    counts = stops - starts
    owners = np.repeat(np.arange(counts.size), counts)
    return np.arange(owners.size) + (stops - np.cumsum(counts))[owners], owners


def _gather_rows(table: SparseTensor, rows: Array) -> tuple[Array, Array]:
    width = math.prod(table.shape[1:])
    if table.format == "csr":
        indptr = table.indptr.numpy()
        entries, owners = _runs(indptr[rows], indptr[rows + 1])
        columns = table.indices.numpy()[entries]
        return owners * width + columns, table.values.numpy()[entries]
    positions, values = linear_entries(table)
    starts = rows * width
    entries, owners = _runs(positions.searchsorted(starts), positions.searchsorted(starts + width))
    return owners * width + positions[entries] - starts[owners], values[entries]


def _gather_inner(table: SparseTensor, chosen: Array, axis: int) -> tuple[Array, Array]:
    inner = math.prod(table.shape[axis + 1 :])
    positions, values = linear_entries(table)
    slices, offsets = np.divmod(positions, inner)
    outer, index = np.divmod(slices, table.shape[axis])
    by_index = np.argsort(chosen)
    ordered = chosen[by_index]
    takers, entries = _runs(ordered.searchsorted(index), ordered.searchsorted(index, "right"))
    moved = (outer[entries] * chosen.size + by_index[takers]) * inner + offsets[entries]
    return moved, values[entries]
