"""The dense operand of a product or a convolution, as source/columns.h reads it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ortlite.framework.arrays import Array, Shape
from ortlite.framework.status import not_implemented
from ortlite.framework.tensor import Tensor
from ortlite.kernels.device.layout import walk
from ortlite.kernels.device.script import Operand, axes, check_size, struct
from ortlite.kernels.windows import Axis
from ortlite.plan.views import View

SPACE = 3  # the most spatial axes


class Columns(NamedTuple):
    """The kernels' COLUMN_PARAMETERS: a column of features for each position of a result."""

    x: View
    taps: Tensor | None
    positions: int
    geometry: Array

    @staticmethod
    def of(x: View, group_stride: int = 0) -> Columns:
        """The features are along x's last axis."""
        positions, steps = x.shape[:-1], (x.strides[-1], group_stride)
        geometry = struct(*walk(positions, x.strides[:-1]), steps, [0] * 5 * SPACE)
        return Columns(x, None, math.prod(positions), geometry)

    @staticmethod
    def of_windows(
        x: View, windows: Sequence[Axis], taps: Tensor | None = None, group_stride: int = 0
    ) -> Columns:
        """x is NCHW. `taps` is a table from `tabulate_taps`."""
        for axis in windows:
            check_size(axis.input + axis.pad_start + abs(axis.pad_end))
        outputs, steps, pads, lengths = zip(
            *((axis.output, axis.stride, axis.pad_start, axis.input) for axis in in_space(windows)),
            strict=True,
        )
        spacings = ((0,) * SPACE + x.strides[2:])[-SPACE:]
        batch = axes(x.shape[:1], unused=1), axes(x.strides[:1]), (x.strides[1], group_stride)
        geometry = struct(*batch, outputs, steps, pads, lengths, spacings)
        return Columns(x, taps, x.shape[0] * math.prod(outputs), geometry)

    def arguments(self) -> list[Operand]:
        return list(self)


def in_space(windows: Sequence[Axis]) -> list[Axis]:
    if len(windows) > SPACE:
        raise not_implemented(f"device kernels take {SPACE} spatial axes, not {len(windows)}")
    return [Axis(1, 1)] * (SPACE - len(windows)) + list(windows)


def tabulate_taps(shape: Shape, dilations: Shape, order: Shape | None = None) -> Array:
    """The channel, and the place in a window, of each element of a filter of this shape (CYX).

    `order` lists the filter's axes from the outermost in the weight's rows.
    """
    for taps, dilation in zip(shape[1:], dilations, strict=True):
        check_size(taps * dilation)
    table = np.zeros((*shape, 1 + SPACE), np.int32)
    channel, *places = np.indices(shape, sparse=True)
    table[..., 0] = channel
    for column, (place, dilation) in enumerate(zip(places, dilations, strict=True), -len(places)):
        table[..., column] = place * dilation
    return table.transpose(*(order or range(len(shape))), len(shape)).reshape(-1, 1 + SPACE)
