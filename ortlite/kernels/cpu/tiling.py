"""Cutting views of shape (*outer, rows, lanes) into the tiles that tasks work on."""

from __future__ import annotations

from typing import NamedTuple

from ortlite.codegen.script import SCRATCH, Argument, Linear, piece
from ortlite.codegen.target import CACHE_LINE
from ortlite.framework.arrays import Shape
from ortlite.framework.rounding import divide_up, round_up
from ortlite.plan.sizes import larger, varies
from ortlite.plan.views import View

ITEM = 4  # bytes in a float32, the type of all scratch
LINE = CACHE_LINE // ITEM  # floats
PANEL = 64  # lanes in a row of scratch
HALF_PANEL = PANEL // 2
_TASK_ELEMENTS = 16384  # enough to hide the cost of claiming a task


class Tile(NamedTuple):
    """Where one task finds its part of an operand. Strides count elements."""

    address: Linear
    row_stride: int
    lane_stride: int


def scratch_tile(first_row: int) -> Tile:
    """A task's own rows of PANEL lanes."""
    return Tile(Linear(first_row * PANEL * ITEM, slot=SCRATCH), PANEL, 1)


def even_piece(total: int, most: int, multiple: int = 1) -> int:
    """The size that cuts `total` most evenly into the fewest pieces of about `most` or less."""
    count = divide_up(total, most)
    return round_up(divide_up(total, count), multiple)


class Tiling:
    """A grid of tasks: one for each outer position and each tile of `rows` by `lanes`."""

    def __init__(self, shape: Shape, rows: int, lanes: int, *, rows_fastest: bool = False) -> None:
        *outer, row_count, lane_count = shape
        self.height, self.width = rows, lanes
        self.lane_count, self._rows_fastest = lane_count, rows_fastest
        counts = divide_up(row_count, rows), divide_up(lane_count, lanes)
        self.grid = (*outer, *self._in_grid_order(*counts))
        self._row_axis, self._lane_axis = self._in_grid_order(len(outer), len(outer) + 1)
        self.rows: Argument = _extent(row_count, rows, self._row_axis)
        self.lanes: Argument = _extent(lane_count, lanes, self._lane_axis)

    @classmethod
    def for_streaming(cls, shape: Shape, multiple: int) -> Tiling:
        """Tiles for light work that reads each element once."""
        lanes = even_piece(shape[-1], _TASK_ELEMENTS, multiple)
        return cls(shape, larger(_TASK_ELEMENTS // lanes, 1), lanes)

    @property
    def first_row(self) -> Linear:
        return Linear(0, (0,) * self._row_axis + (self.height,))

    @property
    def first_lane(self) -> Linear:
        return Linear(0, (0,) * self._lane_axis + (self.width,))

    def tile(self, view: View, *, all_rows: bool = False, all_lanes: bool = False) -> Tile:
        """The task's part of `view`: its tile, or the whole column or row of tiles through it."""
        *outer, row_stride, lane_stride = view.strides
        item = view.dtype.itemsize
        down = 0 if all_rows else item * row_stride * self.height
        across = 0 if all_lanes else item * lane_stride * self.width
        strides = [item * stride for stride in outer]
        strides += self._in_grid_order(down, across)
        return Tile(Linear(view.offset, strides, view.slot), row_stride, lane_stride)

    def _in_grid_order(self, of_rows: int, of_lanes: int) -> tuple[int, int]:
        return (of_lanes, of_rows) if self._rows_fastest else (of_rows, of_lanes)


def _extent(total: int, size: int, axis: int) -> Argument:
    if varies(total) or varies(size) or (total > size and total % size):
        return piece(total, size, axis)
    return min(total, size)
