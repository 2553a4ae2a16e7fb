"""Operators of object detectors."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from ortlite.framework.arrays import Array
from ortlite.kernels.numpy.common import filled, scalar, widened
from ortlite.kernels.registry import kernel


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
    most = _option(max_output_boxes_per_class, "max_output_boxes_per_class", 0)
    overlap = _option(iou_threshold, "iou_threshold", 0)
    if not 0 <= overlap <= 1:
        raise ValueError(f"iou_threshold is {overlap}, but must be from 0 to 1")
    first, second = boxes[..., :2], boxes[..., 2:]
    if center_point_box:
        first, second = first - second / 2, first + second / 2
    low, high = np.minimum(first, second), np.maximum(first, second)
    areas = (high - low).prod(-1, keepdims=True)
    table = np.concatenate([low, high, areas], -1).swapaxes(1, 2)

    passing = np.ones(scores.shape, bool)
    if score_threshold is not None:
        passing = scores > scalar(score_threshold, "score_threshold")
    selected = []
    for sample, label in np.argwhere(passing.any(-1)):
        (candidates,) = passing[sample, label].nonzero()
        candidates = candidates[(-scores[sample, label, candidates]).argsort(kind="stable")]
        survivors = _survivors(table[sample].take(candidates, 1), most, overlap)
        selected += [(sample, label, box) for box in candidates[survivors]]
    return np.array(selected, np.int64).reshape(-1, 3)


def _option(value: Array | None, name: str, default: float) -> float:
    return default if value is None or value.size == 0 else float(scalar(value, name))


def _survivors(table: Array, most: float, overlap: float) -> list[int]:
    """Greedy suppression. A column is a box's two corners and area; the best box comes first."""
    survivors: list[int] = []
    alive = np.ones(table.shape[1], bool)
    best = 0
    while len(survivors) < most and alive[best]:
        survivors.append(best)
        box, rest = table[:, best, None], table[:, best:]
        sides = np.maximum(np.minimum(box[2:4], rest[2:4]) - np.maximum(box[:2], rest[:2]), 0)
        shared = sides[0] * sides[1]
        alive[best:] &= ~(shared / (box[4] + rest[4] - shared) > overlap)  # empty boxes give NaN
        alive[best] = False
        best = int(alive.argmax())
    return survivors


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
        if not 0 <= sample < len(x):
            raise IndexError(f"a region is in image {sample:g} of {len(x)}")
        for row, rows in enumerate(_bins(top, bottom, pooled_shape[0])):
            for column, columns in enumerate(_bins(left, right, pooled_shape[1])):
                if (window := x[int(sample), :, rows, columns]).size:
                    pooled[:, row, column] = window.max((1, 2))
    return result


def _bins(first: int, last: int, count: int) -> list[slice]:
    edges = np.arange(count + 1, dtype=np.float32) * np.float32(max(last - first + 1, 1) / count)
    starts, stops = (
        (first + each).clip(0).astype(int) for each in (np.floor(edges), np.ceil(edges))
    )
    return list(map(slice, starts[:-1], stops[1:]))
