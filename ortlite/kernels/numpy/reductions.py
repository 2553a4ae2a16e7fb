"""Reductions, running totals, and the search for extreme values."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ortlite.framework.arrays import Array
from ortlite.kernels.numpy.common import (
    MANY,
    along,
    integers,
    normalize_axis,
    reduced,
    scalar,
    sum_type,
    wide_sum,
    widened,
)
from ortlite.kernels.registry import kernel

Axes = tuple[int, ...]
Reduction = Callable[[Array, Axes, bool], Any]

_WIDE_SLICE = 512  # elements that repay a call of their own


@functools.cache
def _extremes(dtype: np.dtype[Any]) -> tuple[Any, Any]:
    if dtype.kind in "iu":
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return (False, True) if dtype.kind == "b" else (-np.inf, np.inf)


def _max(x: Array, axes: Axes, keep: bool) -> Any:
    return reduced(np.maximum, x, axes, keep, initial=_extremes(x.dtype)[0])


def _min(x: Array, axes: Axes, keep: bool) -> Any:
    return reduced(np.minimum, x, axes, keep, initial=_extremes(x.dtype)[1])


def _mean(x: Array, axes: Axes, keep: bool) -> Any:
    return wide_sum(x, axes, keep) / max(math.prod(x.shape[axis] for axis in axes), 1)


def _log_sum_exp(x: Array, axes: Axes, keep: bool) -> Any:
    peak = _max(x, axes, True)
    peak = np.where(np.isfinite(peak), peak, 0)
    result = np.log(wide_sum(np.exp(x - peak), axes, True)) + peak
    return result if keep else result.squeeze(axes)


_REDUCTIONS: dict[str, Reduction] = {
    "ReduceSum": wide_sum,
    "ReduceMax": _max,
    "ReduceMin": _min,
    "ReduceMean": _mean,
    "ReduceProd": lambda x, axes, keep: reduced(np.multiply, x, axes, keep),
    "ReduceL1": lambda x, axes, keep: wide_sum(np.abs(x), axes, keep),
    "ReduceL2": lambda x, axes, keep: np.sqrt(wide_sum(x * x, axes, keep)),
    "ReduceSumSquare": lambda x, axes, keep: wide_sum(x * x, axes, keep),
    "ReduceLogSum": lambda x, axes, keep: np.log(wide_sum(x, axes, keep)),
    "ReduceLogSumExp": _log_sum_exp,
}


def _register_reduction(op_type: str, reduction: Reduction) -> None:
    @kernel(op_type, since=13 if op_type == "ReduceSum" else 18)
    @widened
    def reduce(
        x: Array,
        axes: Array | Sequence[int] | None = None,
        *,
        keepdims: int = 1,
        noop_with_empty_axes: int = 0,
    ) -> Array:
        chosen = {normalize_axis(axis, x.ndim) for axis in ([] if axes is None else integers(axes))}
        if not chosen and not noop_with_empty_axes:
            chosen = set(range(x.ndim))
        return np.asarray(reduction(x, tuple(chosen), bool(keepdims))).astype(x.dtype, copy=False)

    @kernel(op_type)
    def reduce_1(x: Array, *, axes: Sequence[int] = (), keepdims: int = 1) -> Array:
        return reduce(x, np.array(axes, np.int64), keepdims=keepdims)


for _op_type, _reduction in _REDUCTIONS.items():
    _register_reduction(_op_type, _reduction)


def _register_search(op_type: str, search: Callable[..., Array], extreme: np.ufunc) -> None:
    @kernel(op_type)
    def position(
        x: Array, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
    ) -> Array:
        axis = normalize_axis(axis, x.ndim)
        if select_last_index:
            return np.asarray(
                x.shape[axis] - 1 - position(np.flip(x, axis), axis=axis, keepdims=keepdims)
            )
        # NumPy would copy the axis to the end, and then search one short row at a time.
        if x.size >= MANY and math.prod(x.shape[axis + 1 :]) >= _WIDE_SLICE:
            best = extreme.reduce(x, axis, keepdims=True)
            if not np.isnan(best).any():
                return _first_true(x == best, axis, bool(keepdims))
        return search(x, axis, keepdims=bool(keepdims)).astype(np.int64, copy=False)


def _first_true(truths: Array, axis: int, keepdims: bool) -> Array:
    length = truths.shape[axis]
    countdown = np.arange(length, 0, -1).astype(np.min_scalar_type(length))
    marks = truths * countdown.reshape(-1, *[1] * (truths.ndim - 1 - axis))
    return np.asarray(length - marks.max(axis, keepdims=keepdims).astype(np.int64))


_register_search("ArgMax", np.argmax, np.maximum)
_register_search("ArgMin", np.argmin, np.minimum)


def _running(ufunc: np.ufunc, x: Array, axis: int, exclusive: int, reverse: int) -> Array:
    axis = normalize_axis(axis, x.ndim)
    if reverse:
        return np.flip(_running(ufunc, np.flip(x, axis), axis, exclusive, reverse=0), axis)
    if not exclusive:
        return _accumulated(ufunc, x, axis)
    result = np.full(x.shape, ufunc.identity, x.dtype)
    result[along(axis, slice(1, None))] = _accumulated(ufunc, x[along(axis, slice(-1))], axis)
    return result


def _accumulated(ufunc: np.ufunc, x: Array, axis: int) -> Array:
    dtype = sum_type(x) or x.dtype
    if x.size < MANY or axis == x.ndim - 1 or x.size < _WIDE_SLICE * x.shape[axis]:
        return np.asarray(ufunc.accumulate(x, axis, dtype), x.dtype)
    # NumPy would walk down one column at a time, and miss the cache at every element.
    result = np.empty(x.shape, x.dtype)
    sources, targets = np.moveaxis(x, axis, 0), np.moveaxis(result, axis, 0)
    total = targets[0] = sources[0].astype(dtype)
    for source, target in zip(sources[1:], targets[1:], strict=True):
        target[...] = ufunc(total, source, out=total)
    return result


@kernel("CumSum")
@widened
def cumulative_sum(x: Array, axis: Array, *, exclusive: int = 0, reverse: int = 0) -> Array:
    return _running(np.add, x, scalar(axis, "axis"), exclusive, reverse)


@kernel("LogCumSumExp")
@widened
def log_cumulative_sum_exp(x: Array, *, axis: int = 0) -> Array:
    return _running(np.logaddexp, x, axis, exclusive=0, reverse=0)


@kernel("CumProd")
@widened
def cumulative_product(x: Array, axis: Array, *, exclusive: int = 0, reverse: int = 0) -> Array:
    return _running(np.multiply, x, scalar(axis, "axis"), exclusive, reverse)
