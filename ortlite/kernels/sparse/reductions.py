"""Sums over a sparse tensor's axes. The result is dense."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ortlite.framework.allocator import check_allocation
from ortlite.framework.arrays import Array
from ortlite.framework.sparse_tensor import SparseTensor
from ortlite.kernels.registry import sparse_kernel
from ortlite.kernels.sparse.entries import Function, Operand, dense
from ortlite.sparse.host import linear_entries

# What each operator does to an entry before the sum, and to (the sum, the count of terms) after.
SUMS: dict[str, tuple[Function, Function]] = {
    "ReduceSum": (np.asarray, lambda total, _: total),
    "ReduceMean": (np.asarray, np.divide),
    "ReduceL1": (np.abs, lambda total, _: total),
    "ReduceL2": (np.square, lambda total, _: np.sqrt(total)),
    "ReduceSumSquare": (np.square, lambda total, _: total),
}


def sum_entries(x: SparseTensor, axes: Sequence[int], term: Function) -> Array:
    """The sums of `term(entry)` in a wide type, with the summed axes kept at size 1."""
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    wide = np.dtype({"i": np.int64, "u": np.uint64}.get(x.dtype.kind, np.float64))
    check_allocation(shape, wide, "the sums")
    positions, values = linear_entries(x)
    targets = np.zeros_like(positions)
    for axis, size in enumerate(x.shape):
        if axis not in axes:
            targets = targets * size + positions // math.prod(x.shape[axis + 1 :]) % size
    totals = np.zeros(math.prod(shape), wide)
    np.add.at(totals, targets, term(values.astype(wide)))
    return totals.reshape(shape)


def _reduction(term: Function, finish: Function) -> Function:
    def reduce(
        x: Operand,
        axes_input: Operand | None = None,
        *,
        axes: Sequence[int] = (),
        keepdims: int = 1,
        noop_with_empty_axes: int = 0,
    ) -> Any:
        if axes_input is not None:
            axes = dense(axes_input).reshape(-1).tolist()
        if not isinstance(x, SparseTensor) or 0 in x.shape or (noop_with_empty_axes and not axes):
            return NotImplemented
        summed = np.lib.array_utils.normalize_axis_tuple(axes or range(x.ndim), x.ndim, None, True)
        count = math.prod(x.shape[axis] for axis in set(summed))
        result = np.asarray(finish(sum_entries(x, summed, term), count)).astype(x.dtype)
        return result if keepdims else result.squeeze(tuple(set(summed)))

    return reduce


for _op_type, _steps in SUMS.items():
    sparse_kernel(_op_type)(_reduction(*_steps))
