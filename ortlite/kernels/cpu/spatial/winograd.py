"""Dense 3x3 convolution by Winograd's F(2x2, 3x3): 16 products for a square of outputs, not 36.

Squares lie along the lanes. A task transforms its windows and its filters a few channels at a time,
so the weight keeps its usual packing and size. The transforms only add and halve, and an output is
made of no input outside its own window. They would turn inf into NaN, so a result that is not
finite leaves the node to its NumPy twin.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from ortlite.codegen.builder import Code
from ortlite.codegen.jit import Kernel, generated
from ortlite.codegen.memory import Pointer
from ortlite.codegen.script import FAULT, Argument, Call, Linear, Stage
from ortlite.codegen.values import Float, Int
from ortlite.framework.arrays import address_of
from ortlite.framework.rounding import divide_up
from ortlite.kernels.convolution_problem import LoopCounts
from ortlite.kernels.cpu.binder import Binder
from ortlite.kernels.cpu.elementwise.operation import Epilogue
from ortlite.kernels.cpu.layout.copying import strided_copy
from ortlite.kernels.cpu.products.formats.dense import Dense
from ortlite.kernels.cpu.products.multiply import panel_lanes
from ortlite.kernels.cpu.products.non_finite import Witness
from ortlite.kernels.cpu.products.packing import PackedWeight
from ortlite.kernels.cpu.products.tiles import SPARE_ROWS, call_strided_tile, lane_step
from ortlite.kernels.cpu.spatial.patches import split_planes
from ortlite.kernels.cpu.spatial.planes import Reach
from ortlite.kernels.cpu.spatial.taps import Taps, planes_for, tap_arguments
from ortlite.kernels.cpu.tiling import ITEM, PANEL, Tile, Tiling, even_piece, scratch_tile
from ortlite.plan.views import View

_TAPS, _POINTS = 9, 16  # of a filter, before and after its transform
_LEAST_CHANNELS, _LEAST_SIDE = 32, 6  # With less, the transforms cost what they save.
_CHANNELS = 32  # at a time, so that a task's scratch stays in the second cache level

# From one point's matrix to the next: odd counts of rows, so that they use different cache sets.
_FACTOR_PITCH, _SUMS_PITCH = (_CHANNELS + 1) * PANEL, (PANEL + SPARE_ROWS + 1) * PANEL
_SCRATCH = _POINTS * (_SUMS_PITCH + 2 * _FACTOR_PITCH) + _TAPS * _CHANNELS * PANEL


def suits_winograd(counts: LoopCounts, weight: PackedWeight) -> bool:
    rows, channels, *filter_ = counts.weight_shape
    if counts.groups > 1 or filter_ != [3, 3] or min(rows, channels) < _LEAST_CHANNELS:
        return False
    packing = weight.packing()
    return (
        isinstance(packing, Dense)
        and packing.traits.dtype == np.float32
        and all(axis.stride == axis.dilation == 1 for axis in counts.axes)
        and all(axis.output >= _LEAST_SIDE for axis in counts.axes)
    )


def add_winograd(
    binder: Binder,
    counts: LoopCounts,
    weight: PackedWeight,
    x: View,
    epilogue: Epilogue,
    result: View,
) -> None:
    """`x`, `result` and the epilogue's operands are (batch, channels, positions)."""
    planes = planes_for(
        Reach(axis.input, divide_up(axis.output, 2), 2, tuple(map(axis.offset, range(4))))
        for axis in counts.axes
    )
    assert planes.split is not None
    x, packing = split_planes(binder, planes.split, x), weight.packing()
    shape = (result.shape[0], weight.rows, planes.positions)
    tiling = Tiling(shape, even_piece(weight.rows, PANEL), panel_lanes(planes.positions))
    written = tiling.tile(result, all_lanes=True)
    arguments: dict[str, Argument] = {
        **packing.numbers,
        "values": Linear(0, slot=binder.slot_at(address_of(packing.arrays["values"]))),
        "channels": x.shape[1],
        "first_row": tiling.first_row,
        "rows": tiling.rows,
        "first_square": tiling.first_lane,
        "lanes": tiling.lanes,
        "height": counts.axes[0].output,
        "width": counts.axes[1].output,
        "result": written.address,
        "result_stride": written.row_stride,
        "scratch": scratch_tile(0).address,
        "fault": Linear(0, slot=FAULT),
    }
    channels = tiling.tile(x, all_rows=True, all_lanes=True)
    kernel = _winograd(strided_copy(Tile(Linear(0), 1, packing.block)))
    taps = tap_arguments(binder, planes, channels, tiling.first_lane)
    call = Call(kernel, kernel.arranged(arguments, taps))
    binder.stages.append(Stage(tiling.grid, [call], ITEM * _SCRATCH))

    if epilogue.operation is not None:  # A task's squares are no stretch of the plane.
        tiling = Tiling.for_streaming(result.shape, PANEL)
        calls = epilogue.calls(binder, tiling, tiling.tile(result), tiling.tile(result))
        binder.stages.append(Stage(tiling.grid, calls))


@generated
def _winograd(code: Code, transpose: Kernel) -> None:
    """The arguments without a name are those of Taps."""
    taps, weight = Taps(code), _Weight(code, transpose)
    channels, lanes = code.integer("channels"), code.integer("lanes")
    sums = code.floats(name="scratch")
    windows = sums + _POINTS * _SUMS_PITCH
    filters = windows + _POINTS * _FACTOR_PITCH
    columns = filters + _POINTS * _FACTOR_PITCH

    with code.loop(0, channels, _CHANNELS) as first:
        count = (channels - first).at_most(_CHANNELS)
        weight.copy_columns(first * _TAPS, count * _TAPS, columns)
        with code.loop(0, count) as channel, code.loop(0, weight.rows, code.lanes) as row:
            start = columns + (channel * _TAPS * PANEL + row)
            loaded = [(start + tap * PANEL).load(code.lanes) for tap in range(_TAPS)]
            _store_points(filters + channel * PANEL + row, _both_ways(_of_filter, loaded, 3))
        _transform_windows(code, taps, first, count, lanes, windows)
        with code.loop(0, _POINTS) as point:
            call_strided_tile(
                code,
                block_number=first,
                features=count,
                slice=windows + point * _FACTOR_PITCH,
                lanes=lanes,
                sums=sums + point * _SUMS_PITCH,
                rows=weight.rows,
                values=filters + point * _FACTOR_PITCH,
                row_stride=1,
                depth_stride=PANEL,
                **weight.ahead((first + count) * _TAPS, point),
            )
    _write_squares(code, sums, weight.rows, lanes)


class _Weight:
    """A task's rows of a Dense packing."""

    def __init__(self, code: Code, transpose: Kernel) -> None:
        self._code, self._transpose = code, transpose
        self.rows, self._block = code.integer("rows"), code.integer("block")
        self._start = code.floats(name="values") + code.integer("first_row") * self._block
        self._block_stride = code.integer("all_rows") * self._block

    def copy_columns(self, first: Int, count: Int, result: Pointer[Float]) -> None:
        """Each becomes a row of `result`."""
        code, block = self._code, self._block
        # Whatever is in the spare lanes might be subnormal, which is slow to halve.
        with code.when((self.rows & (code.lanes - 1)) > 0), code.loop(0, count) as column:
            (result + column * PANEL + (self.rows & -code.lanes)).store(code.vector(0.0))
        with code.loop(first // block, (first + count - 1) // block + 1) as number:
            start = (number * block).at_least(first)
            length = (number * block + block).at_most(first + count) - start
            source = self._start + (number * self._block_stride + start - number * block)
            copy = result + (start - first) * PANEL
            code.call(self._transpose, source, 1, block, copy, PANEL, 1, length, self.rows)

    def ahead(self, column: Int, point: Int) -> dict[str, Int | Pointer[Float] | int]:
        """What a point's tile is to fetch: a quarter of one of the blocks from `column` on."""
        quarter = self.rows * self._block // 4
        block = self._start + (column // self._block + point // 4) * self._block_stride
        return {
            "next_slice": block + point % 4 * quarter,
            "next_slice_stride": PANEL,
            "next_slice_rows": quarter // PANEL,
        }


def _transform_windows(
    code: Code, taps: Taps, first: Int, count: Int, lanes: Int, result: Pointer[Float]
) -> None:
    step = lane_step(code.lanes)
    with code.loop(0, (lanes + (step - 1)) & -step, code.lanes) as lane:
        numbers = [code.constant(tap) for tap in range(_POINTS)]
        reads = [(taps.offset(tap), taps.masks(tap, lane, 1)) for tap in numbers]
        with code.loop(0, count) as channel:
            plane = (taps.source + ((first + channel) * taps.channel_stride + lane)).in_register()
            window = [taps.load(plane + offset, masks)[0] for offset, masks in reads]
            _store_points(result + channel * PANEL + lane, _both_ways(_of_window, window, 4))


def _store_points(start: Pointer[Float], points: Sequence[Float]) -> None:
    for number, point in enumerate(points):
        (start + number * _FACTOR_PITCH).store(point)


def _write_squares(code: Code, sums: Pointer[Float], rows: Int, lanes: Int) -> None:
    """Goes through the task's squares a vector at a time, or to the end of their line."""
    height, width, first = (code.integer(name) for name in ("height", "width", "first_square"))
    result, stride = code.floats(name="result"), code.integer("result_stride")
    across, side, witness = (width + 1) // 2, code.lanes, Witness(code)
    done = code.variable(code.constant(0))
    with code.repeat() as leave:
        lane = done.get()
        leave(lane >= lanes)
        y, x = (first + lane) // across * 2, (first + lane) % across * 2
        count = (across - x // 2).at_most(lanes - lane).at_most(side)
        in_line = [code.first_lanes((2 * count).at_most(width - x) - at) for at in (0, side)]
        in_plane = [in_line, [mask & (y + 1 < height) for mask in in_line]]
        with code.loop(0, rows) as row:
            start = sums + row * PANEL + lane
            points = [(start + number * _SUMS_PITCH).load(side) for number in range(_POINTS)]
            square = _both_ways(_of_sums, points, 4)
            for below, masks in enumerate(in_plane):
                line = result + (row * stride + (y + below) * width + x)
                left, right = square[2 * below : 2 * below + 2]
                for at, mask in zip((0, side), masks, strict=True):
                    picks = [n // 2 + n % 2 * side for n in range(at, at + side)]
                    outputs = left.shuffle(right, picks)
                    (line + at).store(outputs, mask)
                    witness.see([outputs.where(mask, 0.0)])
        done.set(lane + count)
    with code.when(witness.suspects()):
        code.integers(name="fault")[0] = 1


def _both_ways(
    transform: Callable[..., list[Float]], square: Sequence[Float], side: int
) -> list[Float]:
    """Apply it down each column of a square, which is given row by row, and then along each row."""
    columns = [transform(*square[column::side]) for column in range(side)]
    return [value for row in zip(*columns, strict=True) for value in transform(*row)]


def _of_filter(a: Float, b: Float, c: Float) -> list[Float]:
    ends, middle = (a + c) * 0.5, b * 0.5
    return [a, ends + middle, ends - middle, c]


def _of_window(a: Float, b: Float, c: Float, d: Float) -> list[Float]:
    return [a - c, b + c, c - b, b - d]


def _of_sums(a: Float, b: Float, c: Float, d: Float) -> list[Float]:
    return [a + b + c, b - c - d]
