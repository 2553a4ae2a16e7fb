"""Magnitude pruning of one weight."""

import numpy as np

from ortlite.framework.arrays import Array


def prune_by_magnitude(weight: Array, sparsity: float, block: tuple[int, int] = (1, 1)) -> Array:
    """A copy of `weight` in which that share of the blocks, those of least magnitude, are zero.

    Blocks tile the first two axes as they are stored; those at the edges may be smaller.
    """
    if weight.size == 0:
        return weight.copy()
    scores = _mean_magnitudes(weight, block)
    dropped = _smallest(scores.ravel(), round(sparsity * scores.size)).reshape(scores.shape)
    for axis, size in enumerate(block):
        if size > 1:
            dropped = dropped.take(np.arange(weight.shape[axis]) // size, axis)
    return np.where(dropped, np.zeros((), weight.dtype), weight)


def _mean_magnitudes(weight: Array, block: tuple[int, int]) -> Array:
    scores: Array = np.abs(weight.astype(np.float64 if weight.itemsize > 4 else np.float32))
    for axis, size in enumerate(block):
        if size > 1:
            starts = np.arange(0, weight.shape[axis], size)
            lengths = np.diff(starts, append=weight.shape[axis])
            sums = np.add.reduceat(scores, starts, axis)
            scores = sums / lengths.reshape(-1, *[1] * (weight.ndim - axis - 1))
    return np.nan_to_num(scores, nan=np.inf, posinf=np.inf, copy=False)


def _smallest(scores: Array, count: int) -> Array:
    """A mask of exactly `count` least scores. Of equal ones, the first are taken."""
    if count == 0:
        return np.zeros(scores.size, bool)
    threshold = np.partition(scores, count - 1)[count - 1]
    chosen: Array = scores < threshold
    chosen[np.flatnonzero(scores == threshold)[: count - np.count_nonzero(chosen)]] = True
    return chosen
