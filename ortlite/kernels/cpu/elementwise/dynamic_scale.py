"""The scale and zero point of DynamicQuantizeLinear, from one pass over its input."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ortlite.codegen.builder import Code
from ortlite.codegen.jit import generated
from ortlite.codegen.script import Argument, Call, Linear, Stage
from ortlite.codegen.target import current_target
from ortlite.codegen.values import Float
from ortlite.kernels.cpu.binder import Binder
from ortlite.kernels.cpu.operation import Operation, Pattern
from ortlite.kernels.cpu.tiling import ITEM, Tiling
from ortlite.plan.views import View, as_matrices, merge_axes

_LARGEST_CODE = 255.0
_TOGETHER = 4  # vectors, so that no comparison waits for the one before


class DynamicScale(Operation):
    """Each task finds the extremes of its tile, and then one finds the extremes of those."""

    reason = "generated kernel that finds the scale and the zero point"

    def pattern(self) -> Pattern:
        return Pattern(None)

    def bind(self, binder: Binder, inputs: Sequence[View], *, leaves: bool) -> View:
        x = inputs[0].unbroadcast()
        order = x.memory_order()
        x = binder.along(x, order[-1]) if order else x
        (x,) = as_matrices([x], merge_axes([x], order))
        tiling = Tiling.for_streaming(x.shape, current_target().lanes)
        extremes, result = binder.allocate((*tiling.grid, 2)), binder.allocate((2,))

        own = Linear(0, [ITEM * stride for stride in extremes.strides[:-1]], extremes.slot)
        of_tile = [*tiling.tile(x)[:2], tiling.rows, tiling.lanes, own]
        binder.stages.append(Stage(tiling.grid, [Call(_extremes(), of_tile)]))
        pair = Linear(0, slot=result.slot)
        of_all: list[Argument] = [Linear(0, slot=extremes.slot), 0, 1, extremes.size, pair]
        binder.stages.append(Stage((1,), [Call(_extremes(), of_all), Call(_scale(), [pair])]))
        return result


@generated
def _extremes(code: Code) -> None:
    """The least and the greatest, of the values and 0. Both are NaN if a value is."""
    source, stride, rows, count = code.floats(), code.integer(), code.integer(), code.integer()
    result, zeros = code.floats(), code.vector(0.0)
    low, high, nans = code.variable(zeros), code.variable(zeros), code.variable(zeros.is_nan())

    def see(vectors: list[Float]) -> None:
        least = most = vectors[0]
        for vector in vectors:
            least, most = least.at_most(vector), most.at_least(vector)
            nans.set(nans.get() | vector.is_nan())
        low.set(low.get().at_most(least))
        high.set(high.get().at_least(most))

    step = _TOGETHER * code.lanes
    with code.loop(0, rows) as row:
        start, whole = source + row * stride, count & -step
        with code.loop(0, whole, step) as first:
            see([(start + first + at).load(code.lanes) for at in range(0, step, code.lanes)])
        with code.loop(whole, count, code.lanes) as first:
            see([(start + first).load(code.lanes, code.first_lanes(count - first))])
    found = low.get().across(Float.at_most), high.get().across(Float.at_least)
    for place, vector in enumerate(found):
        result[place] = vector.lane(0).where(nans.get().bits().equals(0), math.nan)


@generated
def _scale(code: Code) -> None:
    """Replaces the extremes with the scale and the zero point."""
    pair = code.floats()
    low, span = pair[0], pair[1] - pair[0]
    pair[0] = scale = span.filled(1.0).where(span <= 0.0, span / _LARGEST_CODE)
    pair[1] = ((0.0 - low) / scale).round().at_least(0.0).at_most(_LARGEST_CODE)
