"""Resize and Upsample. Interpolation is separable, so one axis is resampled at a time."""

import math
from collections.abc import Callable, Sequence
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

_ROUNDINGS: dict[Rounding, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda source: np.ceil(source - 0.5),
    "round_prefer_ceil": lambda source: np.floor(source + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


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
        source = _sources(coordinate_transformation_mode, x.shape[axis], size, scale, *window)
        if crops:
            outside.append(along(axis, (source < 0) | (source > x.shape[axis] - 1)))
        if mode == "nearest":
            y = y.take(_ROUNDINGS[nearest_mode](source).astype(np.intp), axis, mode="clip")
            continue
        weigh = triangle_filter if mode == "linear" else partial(cubic_filter, a=cubic_coeff_a)
        stretch = 1 / min(scale, 1) if antialias else 1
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
) -> list[tuple[int, float]]:
    """The new size of each axis, and its scale."""
    given = [each for each in (scales, sizes) if each is not None and each.size]
    if len(given) != 1 or given[0].shape != (len(old),):
        raise ValueError(f"give either scales or sizes, with a value for each of {len(old)} axes")
    if given[0] is scales:
        if not (np.isfinite(scales) & (scales > 0)).all():
            raise ValueError(f"scales {scales.tolist()} must be positive and finite")
        return [(int(scale * size), float(scale)) for scale, size in zip(scales, old, strict=True)]
    new = integers(given[0])
    if any(size and not before for size, before in zip(new, old, strict=True)):
        raise ValueError("an empty axis cannot grow")
    ratios = [size / before if before else 1.0 for size, before in zip(new, old, strict=True)]
    if policy == "stretch":
        return list(zip(new, ratios, strict=True))
    scale = min(ratios) if policy == "not_larger" else max(ratios)
    return [(int(scale * size + 0.5), scale) for size in old]


def _sources(
    transformation: Transformation, old: int, new: int, scale: float, start: float, end: float
) -> Array:
    """Where in the input each output lies: in float32, so that ties fall as in ONNX Runtime."""
    position = np.arange(new, dtype=np.float32)
    match transformation:
        case "asymmetric":
            return position / scale
        case "tf_half_pixel_for_nn":
            return (position + 0.5) / scale
        case "align_corners" | "pytorch_half_pixel" if new == 1:
            return position
        case "align_corners":
            return position * (old - 1) / (new - 1)
        case "tf_crop_and_resize" if new == 1:
            return position + (start + end) * (old - 1) / 2
        case "tf_crop_and_resize":
            return start * (old - 1) + position * (end - start) * (old - 1) / (new - 1)
        case "half_pixel_symmetric":
            return (old - new / scale) / 2 + (position + 0.5) / scale - 0.5
        case _:
            return (position + 0.5) / scale - 0.5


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
