"""Normalisations."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from ortlite.framework.arrays import Array
from ortlite.framework.element_types import dtype_of
from ortlite.kernels.numpy.common import (
    along,
    normalize_axis,
    spread,
    wide_sum,
    widen,
    widened,
)
from ortlite.kernels.registry import kernel


def _wide_mean(x: Array, axes: tuple[int, ...]) -> Array:
    sums = wide_sum(x, axes)
    return sums / (x.size // max(sums.size, 1))


def _mean_square(x: Array, axes: tuple[int, ...]) -> Array:
    return _wide_mean(x * x, axes).astype(x.dtype, copy=False)


def _center(x: Array, axes: tuple[int, ...]) -> tuple[Array, Array]:
    """x less its mean, and the mean. Rounded first, a large mean would drown a small spread."""
    mean = _wide_mean(x, axes)
    return np.subtract(x, mean, out=np.empty_like(x)), mean.astype(x.dtype, copy=False)


def _standardize(x: Array, axes: tuple[int, ...], epsilon: float) -> tuple[Array, Array, Array]:
    """The standard scores, the mean and the reciprocal of the deviation."""
    scores, mean = _center(x, axes)
    inverse_deviation = 1 / np.sqrt(_mean_square(scores, axes) + epsilon)
    scores *= inverse_deviation
    return scores, mean, inverse_deviation


def _axes_from(axis: int, x: Array) -> tuple[int, ...]:
    return tuple(range(normalize_axis(axis, x.ndim), x.ndim))


def _per_channel(vector: Array, x: Array) -> Array:
    if x.ndim < 2 or vector.shape != x.shape[1:2]:
        raise ValueError(f"a parameter of shape {vector.shape} does not have one value a channel")
    return spread(vector.astype(x.dtype, copy=False), 1, x.ndim)


@kernel("LayerNormalization")
def layer_normalization(
    x: Array,
    scale: Array,
    bias: Array | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Array, Array, Array]:
    y, mean, inverse_deviation = _standardize(widen(x), _axes_from(axis, x), epsilon)
    y *= widen(scale)
    if bias is not None:
        y += widen(bias)
    stash = dtype_of(stash_type)
    return y.astype(scale.dtype, copy=False), mean.astype(stash), inverse_deviation.astype(stash)


@kernel("RMSNormalization")
def rms_normalization(
    x: Array, scale: Array, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Array:
    wide = widen(x)
    y = wide / np.sqrt(_mean_square(wide, _axes_from(axis, x)) + epsilon)
    y *= widen(scale)
    return y.astype(scale.dtype, copy=False)


@kernel("InstanceNormalization")
@widened
def instance_normalization(x: Array, scale: Array, bias: Array, *, epsilon: float = 1e-5) -> Array:
    scores, _, _ = _standardize(x, _axes_from(2, x), epsilon)
    return np.asarray(scores * _per_channel(scale, x) + _per_channel(bias, x))


@kernel("GroupNormalization", since=21)
@widened
def group_normalization(
    x: Array,
    scale: Array,
    bias: Array,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Array:
    batch, channels, *extent = x.shape
    if num_groups < 1 or channels % num_groups:
        raise ValueError(f"{channels} channels do not form {num_groups} groups")
    groups = x.reshape(batch, num_groups, channels // num_groups, *extent)
    scores, _, _ = _standardize(groups, _axes_from(2, groups), epsilon)
    return np.asarray(scores.reshape(x.shape) * _per_channel(scale, x) + _per_channel(bias, x))


@kernel("GroupNormalization", since=18)
def group_normalization_18(
    x: Array, scale: Array, bias: Array, *, num_groups: int, epsilon: float = 1e-5
) -> Array:
    """Here scale and bias have one value a group."""
    scale, bias = (each.repeat(x.shape[1] // num_groups) for each in (scale, bias))
    return group_normalization(x, scale, bias, num_groups=num_groups, epsilon=epsilon)


@kernel("BatchNormalization", since=9)
def batch_normalization(
    x: Array,
    scale: Array,
    bias: Array,
    mean: Array,
    variance: Array,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> Array | tuple[Array, ...]:
    wide = widen(x[:, None] if x.ndim == 1 else x)
    center, spread_squared = _per_channel(mean, wide), _per_channel(variance, wide)
    running: list[Array] = []
    if training_mode:
        axes = (0, *range(2, wide.ndim))
        y, center = _center(wide, axes)
        spread_squared = _mean_square(y, axes)
        running = [
            (widen(old) * momentum + new.ravel() * (1 - momentum)).astype(old.dtype)
            for old, new in ((mean, center), (variance, spread_squared))
        ]
    else:
        y = wide - center
    y *= _per_channel(scale, wide) / np.sqrt(spread_squared + epsilon)
    y += _per_channel(bias, wide)
    return y.reshape(x.shape).astype(x.dtype, copy=False), *running


@kernel("BatchNormalization", since=7)
def batch_normalization_7(
    x: Array,
    scale: Array,
    bias: Array,
    mean: Array,
    variance: Array,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
) -> Array:
    """Unless `spatial`, each position of each channel has parameters of its own."""
    parameters = (each.ravel() for each in (scale, bias, mean, variance))
    rows = x if spatial else x.reshape(len(x), scale.size)
    return batch_normalization(rows, *parameters, epsilon=epsilon)[0].reshape(x.shape)


@kernel("MeanVarianceNormalization", since=9)
@widened
def mean_variance_normalization(
    x: Array, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9
) -> Array:
    over = tuple(axes or range(x.ndim))
    centered, _ = _center(x, over)
    return np.asarray(centered / (np.sqrt(_mean_square(centered, over)) + epsilon))


@kernel("MeanVarianceNormalization")
@widened
def mean_variance_normalization_1(
    x: Array, *, across_channels: int = 0, normalize_variance: int = 1
) -> Array:
    axes = (0, 1, 2, 3) if across_channels else (0, 2, 3)
    return mean_variance_normalization(x, axes=axes) if normalize_variance else _center(x, axes)[0]


@kernel("LpNormalization")
@widened
def lp_normalization(x: Array, *, axis: int = -1, p: Literal[1, 2] = 2) -> Array:
    norm = (wide_sum(np.abs(x) ** p, axis) ** (1 / p)).astype(x.dtype)
    return x / np.where(norm == 0, 1, norm)


@kernel("LRN")
@widened
def local_response_normalization(
    x: Array, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Array:
    squares = x * x
    sums = squares.copy()
    for distance in range(1, min(size // 2 + 1, x.shape[1])):
        front, back = along(1, slice(-distance)), along(1, slice(distance, None))
        sums[front] += squares[back]
        if distance <= (size - 1) // 2:  # an even window reaches one less far back
            sums[back] += squares[front]
    return np.asarray(x / (bias + alpha / size * sums) ** beta)
