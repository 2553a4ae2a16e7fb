"""Depthwise convolution and pooling on images, in strips one vector wide and several rows tall.

The rows of a strip overlap in their inputs, so that each load serves several taps.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Literal, NamedTuple

from ortlite.codegen.builder import Code, Variable
from ortlite.codegen.jit import generated
from ortlite.codegen.memory import Pointer
from ortlite.codegen.script import Argument, Call
from ortlite.codegen.target import current_target
from ortlite.codegen.values import Float, Int, Mask
from ortlite.framework.arrays import Shape
from ortlite.kernels.cpu.elementwise.formulas import REDUCTIONS, Reduction
from ortlite.kernels.cpu.spatial.taps import has_masked_loads
from ortlite.kernels.cpu.tiling import Tile, Tiling, even_piece
from ortlite.kernels.windows import Axis
from ortlite.plan.sizes import larger, smaller

Stencil = Literal["weighted", "maximum", "average"]
STENCILS: dict[Stencil, Reduction] = {
    "weighted": REDUCTIONS["ReduceSum"],
    "maximum": REDUCTIONS["ReduceMax"],
    "average": REDUCTIONS["ReduceSum"],
}

_ROWS = 7  # enough to hide the latency of a sum; and image networks end at 7 by 7
_MOST_TAPS = 13  # down a column, each of which is written out
_WEIGHTS_IN_REGISTERS = 9
_WHOLE_PLANE = 1 << 14  # Up to this size one task takes it, so the result can replace it.
_WIDEST = 1 << 24  # so that positions fit a vector's lanes


def suits_strips(axes: Sequence[Axis]) -> bool:
    if len(axes) != 2 or not has_masked_loads(current_target()):
        return False
    down, across = axes
    modest = all(axis.stride <= 2 and larger(axis.span, axis.padded) < _WIDEST for axis in axes)
    return modest and down.filter <= _MOST_TAPS and smaller(down.output, across.output) > _ROWS // 2


def strip_tiling(shape: Shape, axes: Sequence[Axis], elements: int) -> tuple[Tiling, int]:
    """Tasks of whole rows with about that many elements, and how far past them a task writes."""
    height, width = (axis.output for axis in axes)
    lanes = width * smaller(even_piece(height, larger(_WHOLE_PLANE // width, _ROWS), _ROWS), height)
    return Tiling(
        shape, larger(elements // lanes, 1), lanes
    ), _ROWS * width + current_target().lanes


def strip_call(
    kind: Stencil,
    axes: Sequence[Axis],
    task: Sequence[Argument],
    channels: Tile,
    first_lane: Argument,
) -> Call:
    down, across = axes
    together = across.filter if down.filter * across.filter <= _WEIGHTS_IN_REGISTERS else 1
    kernel = _strips(
        kind,
        _Unrolled(down.filter, down.dilation, down.stride),
        _Unrolled(together, across.dilation, across.stride),
    )
    sizes = down.input, down.pad_start, across.input, across.pad_start, across.output
    return Call(kernel, [*task, *channels[:2], first_lane, *sizes, across.filter])


class _Unrolled(NamedTuple):
    """The taps along one axis that are written out."""

    taps: int
    dilation: int
    stride: int


@generated
def _strips(code: Code, kind: Stencil, down: _Unrolled, across: _Unrolled) -> None:
    sums, sums_stride, channels, lanes = (
        code.floats(),
        code.integer(),
        code.integer(),
        code.integer(),
    )
    factors, source, channel_stride = code.floats(), code.floats(), code.integer()
    first_lane, height, pad_top, width, pad_left = (code.integer() for _ in range(5))
    columns, all_across = code.integer(), code.integer()

    reduction = STENCILS[kind]
    readers: dict[int, list[tuple[int, int]]] = {}  # for a line of input: output rows, and taps
    for row, tap in itertools.product(range(_ROWS), range(down.taps)):
        readers.setdefault(row * down.stride + tap * down.dilation, []).append((row, tap))

    def add_taps(
        totals: list[Variable[Float]],
        plane: Pointer[Float],
        y: Int,
        x: Int,
        weights: Pointer[Float],
    ) -> None:
        """Take in every tap down, for the unrolled ones across. The first reads (y, x)."""
        shifts = [tap * across.dilation for tap in range(across.taps)]
        masks = [_inside(code, x + shift, width, across.stride) for shift in shifts]
        if kind == "weighted":
            starts = [weights + all_across * tap for tap in range(down.taps)]
            own = [[code.vector(start[tap]) for start in starts] for tap in range(across.taps)]
        start, lines_left = plane + (y * width + x), height - y
        for previous, line in itertools.pairwise([0, *sorted(readers)]):
            start = (start + width * (line - previous)).in_register()
            with code.when(y >= -line), code.when(lines_left > line):
                for number, shift in enumerate(shifts):
                    vector = _load(code, start + shift, masks[number], reduction.start)
                    for row, tap in readers[line]:
                        term = vector * own[number][tap] if kind == "weighted" else vector
                        totals[row].set(reduction.combine(totals[row].get(), term))

    first_row, rows = first_lane // columns, lanes // columns
    with code.loop(0, channels) as channel, code.loop(0, rows, _ROWS) as top:
        plane, weights = (
            source + channel * channel_stride,
            factors + channel * all_across * down.taps,
        )
        y = (first_row + top) * down.stride - pad_top
        # Right to left, since the last strip overruns into the start of the next row.
        with code.loop(0, columns, code.lanes) as from_last:
            column = ((columns - 1) & -code.lanes) - from_last
            totals = [code.variable(code.vector(reduction.start)) for _ in range(_ROWS)]
            with code.loop(0, all_across, across.taps) as first_tap:
                x = column * across.stride + first_tap * across.dilation - pad_left
                add_taps(totals, plane, y, x, weights + first_tap)
            at = top * columns + column
            for total in totals:
                vector = total.get()
                if kind == "average":
                    vector /= (factors + at).load(code.lanes, code.first_lanes(lanes - at))
                (sums + channel * sums_stride + at).store(vector)
                at = (at + columns).in_register()


def _inside(code: Code, x: Int, width: Int, vectors: int) -> list[Mask]:
    places = [code.lane_numbers() + (x + n * code.lanes) for n in range(vectors)]
    return [(place >= 0) & (place < width) for place in places]


def _load(code: Code, start: Pointer[Float], masks: Sequence[Mask], padding: float) -> Float:
    """A vector of elements that are as far apart as there are masks: one or two."""
    parts = [(start + n * code.lanes).load(code.lanes, mask) for n, mask in enumerate(masks)]
    if padding:
        parts = [part.where(mask, padding) for part, mask in zip(parts, masks, strict=True)]
    return parts[0].shuffle(parts[1], range(0, 2 * code.lanes, 2)) if parts[1:] else parts[0]
