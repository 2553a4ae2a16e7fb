"""Windows that stay within one channel: depthwise convolution, and pooling.

This kernel takes any geometry, at one load for each tap. `strips` has a quicker one for images.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence

from ortlite.codegen.builder import Code
from ortlite.codegen.jit import generated
from ortlite.codegen.script import SCRATCH, Argument, Call, Linear, Stage
from ortlite.codegen.target import Target, current_target
from ortlite.kernels.cpu.binder import Binder, pitch
from ortlite.kernels.cpu.elementwise.operation import Epilogue
from ortlite.kernels.cpu.elementwise.totals import LongSum, Total, in_runs
from ortlite.kernels.cpu.spatial.planes import Reach
from ortlite.kernels.cpu.spatial.strips import (
    STENCILS,
    Stencil,
    strip_call,
    strip_tiling,
    suits_strips,
)
from ortlite.kernels.cpu.spatial.taps import Taps, planes_for, split_call, tap_arguments
from ortlite.kernels.cpu.tiling import ITEM, Tile, Tiling, even_piece
from ortlite.kernels.windows import Axis
from ortlite.plan.sizes import larger, smaller
from ortlite.plan.views import View

_TOGETHER = 4  # channels in the register tile, which share each tap's masks
_LONG_SUM = 256  # taps, beyond which a float32 sum may be off by more than 1e-5
_TASK_ELEMENTS = 4096  # so that the sums stay in the first cache level


def add_stencil(
    binder: Binder,
    kind: Stencil,
    axes: Sequence[Axis],
    x: View,
    epilogue: Epilogue,
    result: View,
    factors: View | None = None,
) -> None:
    """`x`, `result` and the epilogue's operands are (batch, channels, positions).

    `factors` are contiguous: weights, (channels, taps); or an average's divisors, (1, positions).
    """
    is_long = STENCILS[kind].is_sum and math.prod(axis.filter for axis in axes) > _LONG_SUM
    if in_strips := suits_strips(axes) and not is_long:
        tiling, spare = strip_tiling(result.shape, axes, _TASK_ELEMENTS)
    else:
        planes = planes_for(map(Reach.of, axes))
        tiling, spare = _flat_tiling(result, whole_planes=planes.split is not None), 0
    sums = Tile(Linear(0, slot=SCRATCH), pitch(tiling.width), 1)
    scratch = tiling.height * sums.row_stride + spare

    own_factors: Argument = 0
    if factors is not None:
        view = factors.broadcast_to((*x.shape[:2], factors.shape[1]))
        own_factors = tiling.tile(view, all_lanes=kind == "weighted").address
    task = [*sums[:2], tiling.rows, tiling.lanes, own_factors]
    channels, calls = tiling.tile(x, all_lanes=True), []
    if in_strips:
        calls.append(strip_call(kind, axes, task, channels, tiling.first_lane))
    else:
        if planes.split is not None:  # A task splits its own channels, so they stay in its cache.
            source = channels
            channels = Tile(Linear(ITEM * scratch, slot=SCRATCH), pitch(planes.split.size), 1)
            scratch += smaller(tiling.height, x.shape[1]) * channels.row_stride
            calls.append(split_call(binder, planes.split, source, channels, tiling.rows))
        taps = tap_arguments(binder, planes, channels, tiling.first_lane)
        calls.append(Call(_stencil(kind, is_long), task + taps))
    calls += epilogue.calls(binder, tiling, sums, tiling.tile(result))
    binder.stages.append(Stage(tiling.grid, calls, ITEM * scratch))
    whole_planes = tiling.width >= tiling.lane_count
    binder.may_overwrite([*epilogue.operands, *[x] * whole_planes], result)


def _vectors(target: Target) -> int:
    return target.registers // (2 * _TOGETHER)


def _flat_tiling(result: View, *, whole_planes: bool) -> Tiling:
    target, positions = current_target(), result.shape[2]
    most = positions if whole_planes else _TASK_ELEMENTS // _TOGETHER
    lanes = even_piece(positions, most, _vectors(target) * target.lanes)
    return Tiling(result.shape, _TOGETHER * larger(_TASK_ELEMENTS // (_TOGETHER * lanes), 1), lanes)


@generated
def _stencil(code: Code, kind: Stencil, is_long: bool) -> None:
    sums, sums_stride, rows, lanes = code.floats(), code.integer(), code.integer(), code.integer()
    factors, taps = code.floats(), Taps(code)
    reduction, vectors = STENCILS[kind], _vectors(code.target)
    total_from = functools.partial(LongSum, exact=False) if is_long else Total

    with code.loop(0, rows, _TOGETHER) as first:
        # Channels past the last repeat it, and go to spare rows of the sums.
        channels = [(first + n).at_most(rows - 1) for n in range(_TOGETHER)]
        sources = [taps.source + channel * taps.channel_stride for channel in channels]
        weights = [factors + channel * taps.count for channel in channels]
        with code.loop(0, lanes, vectors * code.lanes) as lane:
            start = code.vector(reduction.start)
            totals = [
                [total_from(code, reduction, start) for _ in range(vectors)] for _ in channels
            ]
            for tap in in_runs(code, itertools.chain(*totals), taps.count):
                masks, offset = taps.masks(tap, lane, vectors), taps.offset(tap) + lane
                for source, weight, row in zip(sources, weights, totals, strict=True):
                    terms = taps.load(source + offset, masks, reduction.start)
                    if kind == "weighted":
                        factor = code.vector(weight[tap])
                        terms = [term * factor for term in terms]
                    for total, term in zip(row, terms, strict=True):
                        total.add(term)
            for n in range(vectors):
                at = lane + n * code.lanes
                results = [row[n].result().narrowed() for row in totals]
                if kind == "average":
                    sizes = (factors + at).load(code.lanes, code.first_lanes(lanes - at))
                    results = [total / sizes for total in results]
                for number, vector in enumerate(results):
                    (sums + (first + number) * sums_stride + at).store(vector)
