"""Sums, Softmax and LayerNormalization in float32. Each reduces the trailing axes."""

from __future__ import annotations

import math
from collections.abc import Collection

import numpy as np

from ortlite.devices.driver import GROUP_SIZE, WARP
from ortlite.framework.rounding import divide_up
from ortlite.framework.tensor import Tensor
from ortlite.kernels.device.elementwise import binary
from ortlite.kernels.device.launch import FLOAT32, Operand, Source, empty, launch
from ortlite.kernels.device.layout import broadcast_strides, permute

SOURCES = {team: Source("rows.c", defines=(("TEAM", team),)) for team in (WARP, GROUP_SIZE)}
_LONGEST_FOR_A_WARP = 2048


def _for_rows(name: str, x: Tensor, y: Tensor, count: int, length: int, *rest: Operand) -> None:
    team = WARP if length <= _LONGEST_FOR_A_WARP else GROUP_SIZE
    groups = divide_up(count, GROUP_SIZE // team)
    launch(x.device, SOURCES[team], name, groups, x, y, count, length, *rest)


def reduce_sum(x: Tensor, reduced: Collection[int], *, mean: bool, keepdims: bool) -> Tensor:
    kept = [axis for axis in range(x.ndim) if axis not in reduced]
    shape = tuple(x.shape[axis] for axis in kept)
    y = empty(shape, FLOAT32, x.device)
    length = math.prod(x.shape[axis] for axis in reduced)
    rows = permute(x, [*kept, *sorted(reduced)])
    _for_rows("row_mean" if mean else "row_sum", rows, y, y.size, length)
    if keepdims:
        return y.reshape(1 if axis in reduced else size for axis, size in enumerate(x.shape))
    return y


def softmax(x: Tensor, first: int, stop: int, *, logarithm: bool) -> Tensor:
    """Over the axes from `first` up to `stop`, together."""
    outer, length, inner = map(math.prod, (x.shape[:first], x.shape[first:stop], x.shape[stop:]))
    rows = permute(x.reshape((outer, length, inner)), (0, 2, 1))
    y = empty(rows.shape, FLOAT32, x.device)
    _for_rows("softmax", rows, y, outer * inner, length, logarithm)
    return permute(y, (0, 2, 1)).reshape(x.shape)


def layer_norm(x: Tensor, scale: Tensor, bias: Tensor | None, first: int, epsilon: float) -> Tensor:
    """Over the axes from `first` on."""
    factors = [("Mul", scale)] + ([] if bias is None else [("Add", bias)])
    for _, factor in factors:
        broadcast_strides(factor.shape, x.shape)
    fused = all(factor.shape == x.shape[first:] for _, factor in factors)
    y = empty(x.shape, FLOAT32, x.device)
    count, length = math.prod(x.shape[:first]), math.prod(x.shape[first:])
    flags = fused, fused and bias is not None
    _for_rows("layer_norm", x, y, count, length, scale, bias, *flags, np.float32(epsilon))
    if not fused:
        for name, factor in factors:
            y = binary(name, y, factor)
    return y
