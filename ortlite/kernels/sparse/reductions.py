"""Sums over a sparse tensor's axes. The result is dense, unless it is the tensor over its norms."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from ortlite.framework.allocator import check_allocation
from ortlite.framework.arrays import Array
from ortlite.framework.sparse_tensor import SparseTensor
from ortlite.kernels.numpy.common import integers, normalize_axis
from ortlite.kernels.registry import Function, sparse_kernel
from ortlite.kernels.sparse.entries import Operand, combine, dense
from ortlite.sparse.host import linear_entries

# What each operator does to an entry before the sum, and to (the sum, the count of terms) after.
_SUMS: dict[str, tuple[Function, Function]] = {
    "ReduceSum": (np.asarray, lambda total, _: total),
    "ReduceMean": (np.asarray, np.divide),
    "ReduceL1": (np.abs, lambda total, _: total),
    "ReduceL2": (np.square, lambda total, _: np.sqrt(total)),
    "ReduceSumSquare": (np.square, lambda total, _: total),
}


def sum_entries(x: SparseTensor, axes: Collection[int], term: Function) -> Array:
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


@sparse_kernel("LpNormalization")
def lp_normalization(x: SparseTensor, *, axis: int = -1, p: int = 2) -> Operand:
    norms = sum_entries(x, [normalize_axis(axis, x.ndim)], np.abs if p == 1 else np.square)
    norms = np.where(norms == 0, 1, norms if p == 1 else np.sqrt(norms))
    return combine(lambda values, by: (values / by).astype(x.dtype), x, norms)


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
            axes = integers(dense(axes_input))
        if not isinstance(x, SparseTensor) or 0 in x.shape or (noop_with_empty_axes and not axes):
            return NotImplemented
        summed = {normalize_axis(axis, x.ndim) for axis in axes or range(x.ndim)}
        count = math.prod(x.shape[axis] for axis in summed)
        result = np.asarray(finish(sum_entries(x, summed, term), count)).astype(x.dtype)
        return result if keepdims else result.squeeze(tuple(summed))

    return reduce


for _op_type, _steps in _SUMS.items():
    sparse_kernel(_op_type)(_reduction(*_steps))
