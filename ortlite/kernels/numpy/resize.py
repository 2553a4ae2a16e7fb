"""Resize and Upsample. Interpolation is separable, so one axis is resampled at a time."""

import math
from collections.abc import Sequence
from fractions import Fraction
from functools import partial
from typing import Literal

import numpy as np

from ortlite.framework.arrays import Array
from ortlite.kernels.numpy.common import (
    along,
    integers,
    normalize_axis,
    result_shape,
    spread,
)
from ortlite.kernels.registry import kernel

Transformation = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "tf_half_pixel_for_nn",
    "align_corners",
    "asymmetric",
    "tf_crop_and_resize",
]
Rounding = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
Policy = Literal["stretch", "not_larger", "not_smaller"]

_LONGEST_IN_FLOAT32 = 1 << 16  # axis; beyond it, positions would lose too much of their fraction
_FLOAT32_TIE = 1e-6  # how near to a half ONNX Runtime takes for one


def triangle_filter(distance: Array) -> Array:
    return np.asarray(np.maximum(1 - np.abs(distance), 0))


def cubic_filter(distance: Array, a: float = -0.75) -> Array:
    """Keys' cubic convolution kernel."""
    d = np.abs(distance)
    near, far = ((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4)
    return np.where(d <= 1, near, np.where(d < 2, far, 0))


@kernel("Resize", since=11)
def resize(
    x: Array,
    roi: Array | None = None,
    scales: Array | None = None,
    sizes: Array | None = None,
    *,
    mode: Literal["nearest", "linear", "cubic"] = "nearest",
    coordinate_transformation_mode: Transformation = "half_pixel",
    nearest_mode: Rounding = "round_prefer_floor",
    keep_aspect_ratio_policy: Policy = "stretch",
    axes: Sequence[int] | None = None,
    antialias: int = 0,
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
) -> Array:
    listed = [normalize_axis(axis, x.ndim) for axis in (axes or range(x.ndim))]
    targets = _targets([x.shape[axis] for axis in listed], scales, sizes, keep_aspect_ratio_policy)
    shape = list(x.shape)
    for axis, (size, _) in zip(listed, targets, strict=True):
        shape[axis] = size
    if 0 in result_shape(shape, x.dtype):
        return np.empty(shape, x.dtype)
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    if crops and (roi is None or roi.size != 2 * len(listed)):
        raise ValueError("tf_crop_and_resize needs a roi with a start and an end for each axis")
    windows = roi.reshape(2, -1).T.tolist() if crops and roi is not None else [(0, 1)] * len(listed)

    y = x if mode == "nearest" else x.astype(np.promote_types(x.dtype, np.float32), copy=False)
    outside = []
    # Shrinking first keeps every intermediate within the size of the input or of the result.
    for axis, (size, scale), window in sorted(
        zip(listed, targets, windows, strict=True), key=lambda each: each[1][1]
    ):
        if scale == 1 and not crops:
            continue
        # A scale of 1.1 is stored as 1.10000002, which misses the ties that its author meant.
        # Rounding each step to float32, as ONNX Runtime does, finds them again.
        rounds = mode == "nearest" and not crops and (sizes is None or not sizes.size)
        rounds &= max(size, x.shape[axis]) <= _LONGEST_IN_FLOAT32
        position = np.arange(size, dtype=np.float32 if rounds else np.float64)
        source = _sources(coordinate_transformation_mode, position, x.shape[axis], scale, *window)
        if crops:
            outside.append(along(axis, (source < 0) | (source > x.shape[axis] - 1)))
        if mode == "nearest":
            y = y.take(_nearest(source, nearest_mode).astype(np.intp), axis, mode="clip")
            continue
        weigh = triangle_filter if mode == "linear" else partial(cubic_filter, a=cubic_coeff_a)
        stretch = 1 / min(float(scale), 1) if antialias else 1
        radius = math.ceil((1 if mode == "linear" else 2) * min(stretch, 2 * x.shape[axis]))
        taps = np.floor(source).astype(np.intp) + np.arange(1 - radius, radius + 1)[:, None]
        weights = weigh((taps - source) / stretch)
        if exclude_outside:
            weights *= (taps >= 0) & (taps < x.shape[axis])
        y = _blend(y, axis, taps, weights / weights.sum(0))
    for subscript in outside:
        y[subscript] = extrapolation_value
    if x.dtype.kind in "iu" and mode != "nearest":
        y = np.rint(y).clip(np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
    return y.astype(x.dtype, copy=False)


def _targets(
    old: list[int], scales: Array | None, sizes: Array | None, policy: Policy
) -> list[tuple[int, Fraction]]:
    """The new size of each axis, and its scale."""
    given = [each for each in (scales, sizes) if each is not None and each.size]
    if len(given) != 1 or given[0].shape != (len(old),):
        raise ValueError(f"give either scales or sizes, with a value for each of {len(old)} axes")
    if given[0] is scales:
        if not (np.isfinite(scales) & (scales > 0)).all():
            raise ValueError(f"scales {scales.tolist()} must be positive and finite")
        return list(map(_scaled, old, scales))
    new = integers(given[0])
    if any(size and not before for size, before in zip(new, old, strict=True)):
        raise ValueError("an empty axis cannot grow")
    ratios = [
        Fraction(size, before) if before else Fraction(1)
        for size, before in zip(new, old, strict=True)
    ]
    if policy == "stretch":
        return list(zip(new, ratios, strict=True))
    scale = min(ratios) if policy == "not_larger" else max(ratios)
    return [(int(scale * size + Fraction(1, 2)), scale) for size in old]


def _scaled(size: int, scale: np.float32) -> tuple[int, Fraction]:
    """The product is a float32, as in ONNX Runtime, so that 10 times 0.7 is 7."""
    exact = Fraction(float(scale))
    return int(size * (exact if (size * exact).denominator == 1 else scale)), exact


def _sources(
    transformation: Transformation,
    position: Array,
    old: int,
    scale: Fraction,
    start: float,
    end: float,
) -> Array:
    """Where in the input each output lies. In float64 only one division rounds: a tie is exact."""
    new = len(position)

    def unscaled(place: Array) -> Array:
        return np.asarray(place * scale.denominator / scale.numerator)

    match transformation:
        case "asymmetric":
            return unscaled(position)
        case "tf_half_pixel_for_nn":
            return unscaled(position + 0.5)
        case "align_corners" | "pytorch_half_pixel" if new == 1:
            return position
        case "align_corners":
            return np.arange(new, dtype=np.float64) * (old - 1) / (new - 1)
        case "tf_crop_and_resize" if new == 1:
            return position + (start + end) * (old - 1) / 2
        case "tf_crop_and_resize":
            between = start * (new - 1 - position) + end * position
            return np.asarray(between * (old - 1) / (new - 1))
        case "half_pixel_symmetric":
            from_center = np.arange(new, dtype=np.float64) - (new - 1) / 2
            return np.asarray(unscaled(from_center) + (old - 1) / 2)
        case _:
            return unscaled(position + 0.5) - 0.5


def _nearest(source: Array, rounding: Rounding) -> Array:
    slack = _FLOAT32_TIE if source.dtype == np.float32 else 0
    below: Array = np.floor(source)
    match rounding:
        case "round_prefer_floor":
            return below + (source - below > 0.5 + slack)
        case "round_prefer_ceil":
            return below + (source - below >= 0.5 - slack)
        case "ceil":
            return below + (source > below)
        case "floor":
            return below


def _blend(x: Array, axis: int, taps: Array, weights: Array) -> Array:
    """Sum the weighted neighbours along an axis. Beyond its ends, the edge repeats."""

    def term(positions: Array, weight: Array) -> Array:
        neighbours = x.take(positions, axis, mode="clip")
        neighbours *= spread(weight.astype(x.dtype), axis, x.ndim)
        return neighbours

    terms = map(term, taps, weights)
    total = next(terms)
    for each in terms:
        total += each
    return total


@kernel("Resize", since=10)
@kernel("Upsample", since=9)
def resize_10(x: Array, scales: Array, *, mode: Literal["nearest", "linear"] = "nearest") -> Array:
    fixed = partial(resize, mode=mode, coordinate_transformation_mode="asymmetric")
    if mode == "linear":
        return fixed(x, None, scales)
    # The nearest neighbour is the next one on a shrinking axis, and the last on a growing one.
    shrunk = fixed(x, None, np.minimum(scales, 1), nearest_mode="ceil")
    return fixed(shrunk, None, np.maximum(scales, 1), nearest_mode="floor")


@kernel("Upsample", since=7)
def upsample_7(x: Array, *, scales: Array, mode: Literal["nearest", "linear"] = "nearest") -> Array:
    return resize_10(x, scales.astype(np.float32), mode=mode)
