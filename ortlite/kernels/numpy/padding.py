"""Pad."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from ortlite.framework.arrays import Array
from ortlite.framework.element_types import zeros
from ortlite.kernels.numpy.common import filled, integers, normalize_axis, result_shape
from ortlite.kernels.registry import kernel

Mode = Literal["constant", "reflect", "edge", "wrap"]


@kernel("Pad", since=11)
def pad(
    x: Array,
    pads: Array | Sequence[int],
    value: Array | None = None,
    axes: Array | None = None,
    *,
    mode: Mode = "constant",
) -> Array:
    margins = pad_margins(integers(pads), axes, x.ndim)
    shape = [size + sum(margin) for size, margin in zip(x.shape, margins, strict=True)]
    # Negative margins crop, and do so before the others pad.
    kept = x[(*(slice(max(-before, 0), min(after, 0) or None) for before, after in margins), ...)]
    if list(kept.shape) == shape:
        return kept
    added = [(max(before, 0), max(after, 0)) for before, after in margins]
    if mode != "constant":
        result_shape(shape, x.dtype)
        if kept.size == 0 and 0 not in shape:
            raise ValueError(f"no elements are left to repeat in mode {mode!r}")
        return np.pad(kept, added, mode) if kept.size else np.empty(shape, x.dtype)
    blank = zeros((), x.dtype)
    result = filled(shape, blank if value is None or not value.size else value.reshape(()), x.dtype)
    inside = (slice(at, at + size) for (at, _), size in zip(added, kept.shape, strict=True))
    result[tuple(inside)] = kept
    return result


def pad_margins(pads: list[int], axes: Array | None, rank: int) -> list[tuple[int, int]]:
    listed = range(rank) if axes is None else integers(axes)
    if len(pads) != 2 * len(listed):
        raise ValueError(f"pads holds {len(pads)} values, but {len(listed)} axes need two each")
    margins = [(0, 0)] * rank
    for axis, before, after in zip(listed, pads, pads[len(listed) :], strict=False):
        margins[normalize_axis(axis, rank)] = (before, after)
    return margins


@kernel("Pad", since=2)
def pad_2(x: Array, *, pads: Sequence[int], mode: Mode = "constant", value: float = 0.0) -> Array:
    return pad(x, pads, np.array(value).astype(x.dtype), mode=mode)
