"""Operators of object detectors."""

import contextlib
import functools
import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from ortlite.framework.arrays import Array
from ortlite.kernels.numpy.common import filled, result_shape, scalar, widened
from ortlite.kernels.numpy.ranking import stable_order
from ortlite.kernels.registry import kernel

_TAPS = 16  # pixels that an output of RoiAlign usually reads


@kernel("NonMaxSuppression")
def non_max_suppression(
    boxes: Array,
    scores: Array,
    max_output_boxes_per_class: Array | None = None,
    iou_threshold: Array | None = None,
    score_threshold: Array | None = None,
    *,
    center_point_box: Literal[0, 1] = 0,
) -> Array:
    if scores.ndim != 3 or boxes.shape != (len(scores), scores.shape[2], 4):
        raise ValueError("boxes must be [batch, boxes, 4], and scores [batch, classes, boxes]")
    most = max(int(_option(max_output_boxes_per_class, "max_output_boxes_per_class", 0)), 0)
    overlap = _option(iou_threshold, "iou_threshold", 0)
    if not 0 <= overlap <= 1:
        raise ValueError(f"iou_threshold is {overlap}, but must be from 0 to 1")
    corners = np.ascontiguousarray(np.moveaxis(boxes, -1, 0))  # NumPy is slow on short rows.
    first, second = corners[:2], corners[2:]
    if center_point_box:
        first, second = first - second / 2, first + second / 2
    low, high = np.minimum(first, second), np.maximum(first, second)
    table = np.stack([*low, *high, (high - low).prod(0)], -1)

    passing = np.ones(scores.shape, bool)
    if score_threshold is not None:
        passing = scores > scalar(score_threshold, "score_threshold")
    selected = [np.empty((0, 3), np.int64)]
    for sample, label in np.argwhere(passing.any(-1)).tolist():
        (candidates,) = passing[sample, label].nonzero()
        candidates = candidates[stable_order(-scores[sample, label, candidates])]
        survivors = _survivors(table[sample], candidates, most, overlap)
        selected.append(rows := np.empty((len(survivors), 3), np.int64))
        rows[:, :2], rows[:, 2] = (sample, label), survivors
    return np.concatenate(selected)


def _option(value: Array | None, name: str, default: float) -> float:
    return default if value is None or value.size == 0 else float(scalar(value, name))


def _survivors(table: Array, candidates: Array, most: int, overlap: float) -> Array:
    """Greedy suppression. A row is a box's two corners and area; the best candidate comes first."""
    from ortlite.codegen.jit import ExecutionForbiddenError
    from ortlite.kernels.cpu.spatial.suppression import survivors

    if table.dtype == np.float32:
        with contextlib.suppress(ExecutionForbiddenError):
            return survivors(table, candidates, most, overlap)
    chosen: list[int] = []
    while len(candidates) and len(chosen) < most:
        chosen.append(candidates[0])
        best, rest = table[candidates[0]], table[candidates[1:]]
        sides = np.minimum(best[2:4], rest[:, 2:4]) - np.maximum(best[:2], rest[:, :2])
        shared = sides.clip(0, np.inf).prod(1)
        overlaps = shared / (best[4] + rest[:, 4] - shared) > overlap  # Empty boxes give NaN.
        candidates = candidates[1:][~overlaps]
    return np.array(chosen, np.int64)


@kernel("MaxRoiPool")
@widened
def max_roi_pool(
    x: Array, rois: Array, *, pooled_shape: Sequence[int], spatial_scale: float = 1.0
) -> Array:
    if x.ndim != 4 or rois.shape[1:] != (5,) or len(pooled_shape) != 2:
        raise ValueError("the input must be NCHW, rois [regions, 5], and pooled_shape two sizes")
    result = filled((len(rois), x.shape[1], *pooled_shape), 0, x.dtype)
    scaled = rois[:, 1:] * spatial_scale
    corners = np.trunc(scaled + np.copysign(0.5, scaled)).astype(int).tolist()
    for pooled, sample, (left, top, right, bottom) in zip(result, rois[:, 0], corners, strict=True):
        image = _image(x, sample)
        for row, rows in enumerate(_bins(top, bottom, pooled_shape[0])):
            for column, columns in enumerate(_bins(left, right, pooled_shape[1])):
                if (window := image[:, rows, columns]).size:
                    pooled[:, row, column] = window.max((1, 2))
    return result


def _bins(first: int, last: int, count: int) -> list[slice]:
    edges = np.arange(count + 1, dtype=np.float32) * np.float32(max(last - first + 1, 1) / count)
    starts, stops = (
        (first + each).clip(0).astype(int) for each in (np.floor(edges), np.ceil(edges))
    )
    return list(map(slice, starts[:-1], stops[1:]))


@kernel("RoiAlign", since=16)
@widened
def roi_align(
    x: Array,
    rois: Array,
    batch_indices: Array,
    *,
    coordinate_transformation_mode: Literal["half_pixel", "output_half_pixel"] = "half_pixel",
    mode: Literal["avg", "max"] = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Array:
    if x.ndim != 4 or rois.shape[1:] != (4,) or batch_indices.shape != rois.shape[:1]:
        raise ValueError("the input must be NCHW, rois [regions, 4], and batch_indices [regions]")
    result = filled((len(rois), x.shape[1], output_height, output_width), 0, x.dtype)
    aligned = coordinate_transformation_mode == "half_pixel"
    corners = rois.reshape(-1, 2, 2)[..., ::-1] * spatial_scale - 0.5 * aligned  # row, then column
    sizes = np.maximum(corners[:, 1] - corners[:, 0], -np.inf if aligned else 1)
    bins = result.shape[2:]
    pixels = x.reshape(*x.shape[:2], x.shape[2] * x.shape[3]).swapaxes(1, 2)
    if _TAPS * result.size > x.size:  # the regions repay putting each pixel's channels together
        pixels = np.ascontiguousarray(pixels)
    for pooled, sample, start, size in zip(
        result, batch_indices, corners[:, 0], sizes, strict=True
    ):
        counts = [sampling_ratio or math.ceil(each) for each in size / np.array(bins, size.dtype)]
        if min(counts) < 1:
            continue
        result_shape((*pooled.shape, *counts), x.dtype)
        (rows, row_weights), (columns, column_weights) = map(
            _bilinear_taps, start, size, bins, counts, x.shape[2:]
        )
        # Both are [output rows, output columns, taps down, taps across].
        places = rows[:, None, :, None] * x.shape[3] + columns[:, None, :]
        weights = row_weights[:, None, :, None] * column_weights[:, None, :]
        terms = _image(pixels, sample)[places.reshape(*bins, -1)]
        weights = weights.reshape(*bins, 1, -1).astype(x.dtype, copy=False)
        if mode == "max":  # of the weighted pixels, not of the interpolated points
            values = (terms * weights.swapaxes(2, 3)).max(2)
        else:
            values = (weights @ terms)[:, :, 0] / math.prod(counts)
        pooled[...] = values.transpose(2, 0, 1)
    return result


def _bilinear_taps(
    start: float, size: float, bins: int, count: int, pixels: int
) -> tuple[Array, Array]:
    """For each bin of an axis, the pixels around its `count` points, and their weights."""
    steps = np.arange(bins * count, dtype=np.float32).reshape(bins, count) + 0.5
    points = start + steps * (size / (bins * count))
    inside = (points >= -1) & (points <= pixels)
    fraction, whole = np.modf(points.clip(0, pixels - 1))
    before = whole.astype(np.intp)
    return (
        np.concatenate([before, np.minimum(before + 1, pixels - 1)], 1),
        np.concatenate([(1 - fraction) * inside, fraction * inside], 1),
    )


@kernel("RoiAlign")
@functools.wraps(roi_align)
def roi_align_10(*inputs: Array, **attributes: Any) -> Array:
    return roi_align(*inputs, **attributes, coordinate_transformation_mode="output_half_pixel")


def _image(x: Array, sample: float) -> Array:
    if not 0 <= sample < len(x):
        raise IndexError(f"a region is in image {sample:g} of {len(x)}")
    return x[int(sample), ...]
