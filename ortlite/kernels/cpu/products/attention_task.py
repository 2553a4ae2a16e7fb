"""The arguments and the scratch memory of one task of Softmax attention."""

from __future__ import annotations

import math
from collections.abc import Iterator

from ortlite.codegen.builder import Code
from ortlite.codegen.memory import Pointer
from ortlite.codegen.target import Target, current_target
from ortlite.codegen.values import Float, Int, Mask
from ortlite.framework.rounding import divide_up
from ortlite.kernels.cpu.products.attention_tiles import strip_lanes
from ortlite.kernels.cpu.products.non_finite import Witness
from ortlite.kernels.cpu.products.tiles import BLOCK, SPARE_ROWS
from ortlite.kernels.cpu.tiling import PANEL

_MOST_KEYS = 512  # in a block; more gain nothing
_NARROW_STRIP = 16  # lanes, which the second cache level supplies as fast as a tile takes them


def own_rows(depth: int, width: int) -> int:
    """Of scratch: see AttentionTask."""
    return 3 + _rows_of_scores(current_target()) + depth + width + 2 * SPARE_ROWS


def _rows_of_scores(target: Target) -> int:
    return divide_up((keys_in_block(target) + SPARE_ROWS) * strip_lanes(target), PANEL)


def keys_in_block(target: Target) -> int:
    """The scores of a wide strip are no larger than a slice."""
    lanes = strip_lanes(target)
    return _MOST_KEYS if lanes <= _NARROW_STRIP else BLOCK * PANEL // lanes


class _Matrix:
    """The arguments for keys or values, which have a row for each key."""

    def __init__(self, code: Code, name: str) -> None:
        self.start, self.width = code.floats(name=name), code.integer(f"{name}_width")
        self.key_stride = code.integer(f"{name}_key_stride")
        self.stride, self._code = code.integer(f"{name}_stride"), code

    def show(self, witness: Witness, first: Int, count: Int, times: float = 1.0) -> None:
        """Some keys' elements. If none are adjacent, it sees NaN: to read them would not pay."""
        code, along_keys = self._code, self.key_stride.equals(1)
        is_adjacent = along_keys | self.stride.equals(1)
        witness.see([code.vector(0.0).where(is_adjacent, math.nan)])
        start = self.start + first * self.key_stride
        step = self.stride.where(along_keys, self.key_stride)
        with code.when(is_adjacent), code.loop(0, self.width.where(along_keys, count)) as line:
            witness.see_all(start + line * step, count.where(along_keys, self.width), times)


class _Strips:
    """Scratch for a panel of so many `rows`, strip after strip."""

    def __init__(self, code: Code, start: Pointer[Float], rows: Int) -> None:
        self._code, self._pitch = code, strip_lanes(code.target)
        self._start, self._rows = start, rows
        self.end = start + (rows + SPARE_ROWS) * PANEL

    def at(self, lane: Int) -> Pointer[Float]:
        within = lane & (self._pitch - 1)
        return self._start + (lane - within) * (self._rows + SPARE_ROWS) + within

    def column(self, lane: Int) -> Iterator[tuple[Int, Pointer[Float]]]:
        start = self.at(lane)
        with self._code.loop(0, self._rows) as row:
            yield row, start + row * self._pitch


class AttentionTask:
    """One panel of queries, in scratch memory. The result takes their place."""

    def __init__(self, code: Code) -> None:
        self.code, self.lanes, self.pitch = code, code.integer("lanes"), strip_lanes(code.target)
        self.keys, self.values = _Matrix(code, "keys"), _Matrix(code, "values")
        self.panel, own = code.floats(name="panel"), code.floats(name="own")
        self.peaks, self.earlier_peaks, self.totals = (own + row * PANEL for row in range(3))
        self.scores = own + 3 * PANEL  # of one strip
        after_scores = self.scores + _rows_of_scores(code.target) * PANEL
        self.queries = _Strips(code, after_scores, self.keys.width)
        self.sums = _Strips(code, self.queries.end, self.values.width)

    def vectors(self, lanes: Int | int | None = None) -> Iterator[Int]:
        with self.code.loop(0, self.lanes if lanes is None else lanes, self.code.lanes) as lane:
            yield lane

    def of_strip(self, strip: Int) -> Iterator[tuple[Int, Pointer[Float]]]:
        """The first lane of each of its vectors, and their scores."""
        for at in self.vectors((self.lanes - strip).at_most(self.pitch)):
            yield strip + at, self.scores + at

    def load(self, start: Pointer[Float]) -> Float:
        return start.load(self.code.lanes)

    def any_query(self, condition: Mask, lane: Int) -> Mask:
        return (condition & self.code.first_lanes(self.lanes - lane)).bits() > 0
