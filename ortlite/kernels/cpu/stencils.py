"""Windows that stay within one channel: depthwise convolution, and pooling."""

from __future__ import annotations

import math
from typing import Literal

from ortlite.codegen.builder import Code
from ortlite.codegen.jit import generated
from ortlite.codegen.script import SCRATCH, Argument, Call, Linear, Stage
from ortlite.codegen.target import Target, current_target
from ortlite.framework.arrays import Array
from ortlite.kernels.cpu.binder import Binder, pitch
from ortlite.kernels.cpu.elementwise import Epilogue
from ortlite.kernels.cpu.formulas import REDUCTIONS
from ortlite.kernels.cpu.planes import Planes
from ortlite.kernels.cpu.taps import Taps, split_call, tap_arguments
from ortlite.kernels.cpu.tiling import Tile, Tiling, even_piece
from ortlite.kernels.cpu.views import ITEM, View

Stencil = Literal["weighted", "maximum", "average"]

_VECTORS = 2  # of each channel in the register tile
_TASK_ELEMENTS = 4096  # so that the sums stay in the first cache level


def _channels_together(target: Target) -> int:
    return target.registers // (2 * _VECTORS)


def add_stencil(
    binder: Binder,
    kind: Stencil,
    planes: Planes,
    x: View,
    epilogue: Epilogue,
    result: View,
    factors: Array | None = None,
) -> None:
    """`x`, `result` and the epilogue's operands are (batch, channels, positions).

    `factors` are the weights, (channels, taps); or an average's divisors, (1, positions).
    """
    target = current_target()
    together, step = _channels_together(target), _VECTORS * target.lanes
    lanes = even_piece(planes.positions, _TASK_ELEMENTS // together, step)
    if planes.split is not None:  # A task splits its own channels, while they are in its cache.
        lanes = even_piece(planes.positions, planes.positions, step)
    rows = together * max(_TASK_ELEMENTS // (together * lanes), 1)
    tiling = Tiling(result.shape, rows, lanes)

    sums = Tile(Linear(0, slot=SCRATCH), pitch(lanes), 1)
    scratch = rows * sums.row_stride
    channels, calls = tiling.tile(x, all_lanes=True), []
    if planes.split is not None:
        source = channels
        channels = Tile(Linear(ITEM * scratch, slot=SCRATCH), pitch(planes.split.size), 1)
        scratch += min(rows, x.shape[1]) * channels.row_stride
        calls.append(split_call(binder, planes.split, source, channels, tiling.rows))
    own_factors: Argument = 0
    if factors is not None:
        view = binder.constant(factors).broadcast_to((*x.shape[:2], factors.shape[1]))
        own_factors = tiling.tile(view, all_lanes=kind == "weighted").address
    arguments = [*sums[:2], tiling.rows, tiling.lanes, own_factors]
    arguments += tap_arguments(binder, planes, channels, tiling.first_lane)
    calls.append(Call(_stencil(kind), arguments))
    calls += epilogue.calls(binder, tiling, sums, tiling.tile(result))
    binder.stages.append(Stage(tiling.grid, calls, ITEM * scratch))


@generated
def _stencil(code: Code, kind: Stencil) -> None:
    """Several channels go together, since they share each tap's masks."""
    sums, sums_stride, rows, lanes = code.floats(), code.integer(), code.integer(), code.integer()
    factors, taps = code.floats(), Taps(code)
    together = _channels_together(code.target)
    reduction = REDUCTIONS["ReduceMax" if kind == "maximum" else "ReduceSum"]
    padding = -math.inf if kind == "maximum" else 0.0

    with code.loop(0, rows, together) as first:
        # Channels past the last repeat it, and go to spare rows of the sums.
        channels = [(first + n).at_most(rows - 1) for n in range(together)]
        sources = [taps.source + channel * taps.channel_stride for channel in channels]
        weights = [factors + channel * taps.count for channel in channels]
        with code.loop(0, lanes, _VECTORS * code.lanes) as lane:
            totals = [
                [code.variable(code.vector(padding)) for _ in range(_VECTORS)] for _ in channels
            ]
            with code.loop(0, taps.count) as tap:
                masks, offset = taps.masks(tap, lane, _VECTORS), taps.offset(tap) + lane
                for source, weight, row in zip(sources, weights, totals, strict=True):
                    vectors = taps.load(source + offset, masks, padding)
                    if kind == "weighted":
                        factor = code.vector(weight[tap])
                        vectors = [vector * factor for vector in vectors]
                    for total, vector in zip(row, vectors, strict=True):
                        total.set(reduction.combine(total.get(), vector))
            for n in range(_VECTORS):
                at = lane + n * code.lanes
                results = [row[n].get() for row in totals]
                if kind == "average":
                    sizes = (factors + at).load(code.lanes, code.first_lanes(lanes - at))
                    results = [total / sizes for total in results]
                for number, vector in enumerate(results):
                    (sums + (first + number) * sums_stride + at).store(vector)
