"""TopK. Of equal values the first comes first, and NaN comes last in either direction."""

import contextlib

import numpy as np

from ortlite.framework.arrays import Array
from ortlite.kernels.numpy.common import MANY, WORTH_COMPILING, normalize_axis, scalar, widen
from ortlite.kernels.registry import kernel

_LONGEST_LIST = 128  # beyond it, inserting into a sorted list can be slower than sorting all


@kernel("TopK", since=10)
def top_k(
    x: Array, k: Array, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Array, Array]:
    axis, count = normalize_axis(axis, x.ndim), scalar(k, "k")
    if not 0 <= count <= x.shape[axis]:
        raise ValueError(f"k is {count}, but axis {axis} has {x.shape[axis]} elements")
    values = widen(x).swapaxes(axis, -1)
    positions = _best_positions(values, count, bool(largest)).swapaxes(axis, -1)
    return np.take_along_axis(x, positions, axis), positions.astype(np.int64, copy=False)


@kernel("TopK")
def top_k_1(x: Array, *, k: int, axis: int = -1) -> tuple[Array, Array]:
    return top_k(x, np.array(k), axis=axis)


def _best_positions(values: Array, count: int, largest: bool) -> Array:
    """Along the last axis, the best first."""
    is_few = 0 < count <= _LONGEST_LIST
    if values.dtype == np.float32 and is_few and values.size >= WORTH_COMPILING:
        from ortlite.codegen.jit import ExecutionForbiddenError
        from ortlite.kernels.cpu.layout.ranking import best_positions

        with contextlib.suppress(ExecutionForbiddenError):
            matrix = values.reshape(-1, values.shape[-1])
            positions = best_positions(matrix, count, largest)
            if (unfilled := positions[:, -1] < 0).any():
                positions[unfilled] = _sorted_positions(matrix[unfilled], count, largest)
            return positions.reshape(*values.shape[:-1], count)
    return _sorted_positions(values, count, largest)


def _sorted_positions(keys: Array, count: int, largest: bool) -> Array:
    if largest:
        keys = -keys if keys.dtype.kind == "f" else ~keys  # negation overflows integers
    if 0 < 8 * count < keys.shape[-1]:  # sort only the winners
        threshold = np.partition(keys, count - 1)[..., count - 1 : count]
        if not np.isnan(threshold).any():
            winners = _winners(keys, threshold, count)
            order = stable_order(np.take_along_axis(keys, winners, -1))
            return np.asarray(np.take_along_axis(winners, order, -1))
    return stable_order(keys)[..., :count]


def stable_order(keys: Array) -> Array:
    """A stable argsort along the last axis. Numbered keys never tie, so a vector sort will do."""
    if keys.dtype != np.float32 or keys.size < MANY or not 16 <= keys.shape[-1] < 2**32:
        return np.argsort(keys, kind="stable")
    size = np.abs(keys).view(np.int32)
    ranks = np.where(np.isnan(keys), np.iinfo(np.int32).max, np.where(keys < 0, -size, size))
    numbered = ranks.astype(np.int64) << 32 | np.arange(keys.shape[-1])
    numbered.sort()
    return np.asarray(numbered & 0xFFFFFFFF)


def _winners(keys: Array, threshold: Array, count: int) -> Array:
    """The positions of the keys below the threshold, and of the first few that equal it."""
    chosen = keys <= threshold
    if np.count_nonzero(chosen) > count * threshold.size:
        tied = keys == threshold
        places = count - (keys < threshold).sum(-1, keepdims=True)
        chosen &= ~tied | (tied.cumsum(-1) <= places)
    columns: Array = np.flatnonzero(chosen) % keys.shape[-1]
    return columns.reshape(*keys.shape[:-1], count)
