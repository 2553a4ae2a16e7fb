"""Copies between strided views, which is how a layout changes."""

from __future__ import annotations

from ortlite.codegen.builder import Code
from ortlite.codegen.jit import Kernel, generated
from ortlite.codegen.script import Argument, Call, Stage
from ortlite.codegen.values import Float
from ortlite.kernels.cpu.tiling import PANEL, Tile, Tiling
from ortlite.kernels.cpu.views import View, merge_axes, regroup

_TRANSPOSED_ROWS = 256


def copy_stage(source: View, result: View) -> Stage:
    """Copy between two views of one shape."""
    groups = merge_axes([result, source], result.memory_order())
    groups = [[]] * (2 - len(groups)) + groups
    # If the source runs along another axis than the result, a tile has both.
    across = [group for group in groups[:-1] if group and source.strides[group[-1]] == 1][:1]
    if across:
        groups.remove(across[0])
        groups.insert(-1, across[0])
    source, result = regroup(source, groups), regroup(result, groups)
    if across:
        tiling = Tiling(result.shape, _TRANSPOSED_ROWS, PANEL)
    else:
        tiling = Tiling.for_streaming(result.shape, PANEL)
    call = copy_call(tiling.tile(source), tiling.tile(result), tiling.rows, tiling.lanes)
    return Stage(tiling.grid, [call])


def copy_call(source: Tile, result: Tile, rows: Argument, lanes: Argument) -> Call:
    if result.lane_stride != 1 and result.row_stride == 1:
        source, result = (Tile(t.address, t.lane_stride, t.row_stride) for t in (source, result))
        rows, lanes = lanes, rows
    kernel = copy_kernel(source) if result.lane_stride == 1 else _copy_elements()
    return Call(kernel, [*source, *result, rows, lanes])


def copy_kernel(source: Tile) -> Kernel:
    """The kernel for a result whose lanes are adjacent. It takes two Tiles, rows and lanes."""
    if source.lane_stride == 1:
        return _copy_rows()
    return _transpose() if source.row_stride == 1 else _copy_elements()


class _Copy:
    """The arguments that all copying kernels take."""

    def __init__(self, code: Code) -> None:
        self.source, self.source_row, self.source_lane = (
            code.floats(),
            code.integer(),
            code.integer(),
        )
        self.result, self.result_row, self.result_lane = (
            code.floats(),
            code.integer(),
            code.integer(),
        )
        self.rows, self.lanes = code.integer(), code.integer()


@generated
def _copy_elements(code: Code) -> None:
    copy = _Copy(code)
    with code.loop(0, copy.rows) as row:
        source, result = copy.source + row * copy.source_row, copy.result + row * copy.result_row
        with code.loop(0, copy.lanes) as lane:
            result[lane * copy.result_lane] = source[lane * copy.source_lane]


@generated
def _copy_rows(code: Code) -> None:
    copy = _Copy(code)
    with code.loop(0, copy.rows) as row:
        source, result = copy.source + row * copy.source_row, copy.result + row * copy.result_row
        for lane, mask in code.vectors(copy.lanes):
            (result + lane).store((source + lane).load(code.lanes, mask), mask)


@generated
def _transpose(code: Code) -> None:
    """Goes square by square: a vector of rows from each lane becomes a vector of lanes."""
    copy, side = _Copy(code), code.lanes
    with code.loop(0, copy.lanes, side) as lane, code.loop(0, copy.rows, side) as row:
        source = copy.source + lane * copy.source_lane + row
        result = copy.result + row * copy.result_row + lane
        rows, lanes = copy.rows - row, copy.lanes - lane
        whole = (rows >= side) & (lanes >= side)
        with code.when(whole):
            square = [(source + copy.source_lane * n).load(side) for n in range(side)]
            for n, vector in enumerate(_transposed(square)):
                (result + copy.result_row * n).store(vector)
        with code.when(~whole):
            # Lanes beyond the edge repeat the last one, and are not stored.
            starts = [source + copy.source_lane * (lanes - 1).at_most(n) for n in range(side)]
            in_rows, in_lanes = code.first_lanes(rows), code.first_lanes(lanes)
            square = [start.load(side, in_rows) for start in starts]
            for n, vector in enumerate(_transposed(square)):
                with code.when(rows > n):
                    (result + copy.result_row * n).store(vector, in_lanes)


def _transposed(square: list[Float]) -> list[Float]:
    """Swap the off-diagonal blocks at each scale, from single elements up."""
    side, block = len(square), 1
    while block < side:
        low = [side + n - block if n & block else n for n in range(side)]
        high = [side + n if n & block else n + block for n in range(side)]
        square = [
            square[n - block].shuffle(vector, high)
            if n & block
            else vector.shuffle(square[n + block], low)
            for n, vector in enumerate(square)
        ]
        block *= 2
    return square
