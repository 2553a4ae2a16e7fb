"""How generated kernels read sliding windows: each tap is one offset into a flattened plane.

That holds while the input's rows are as long as the output's and the stride is 1. Padding is never
stored: a table of bits says at which outputs a tap is inside. Any other input is first split, by
phase, into planes for which it does hold.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ortlite.framework.arrays import Array
from ortlite.framework.rounding import divide_up
from ortlite.kernels.cpu.tiling import PANEL
from ortlite.kernels.windows import Axis
from ortlite.plan.views import UnbindableError, contiguous_strides

MAX_RANK = 3
MAX_TAPS = 1 << 14
_MAX_GROWTH = 16  # of a large plane when it is split, which takes a wide filter with no padding
_SMALL_PLANE = 1 << 16


class Reach(NamedTuple):
    """Along one axis: at output `o`, each tap reads input `o * stride + offset`."""

    input: int
    output: int
    stride: int
    offsets: tuple[int, ...]

    @classmethod
    def of(cls, axis: Axis) -> Reach:
        if axis.filter > MAX_TAPS:
            raise UnbindableError
        offsets = range(axis.offset(0), axis.offset(axis.filter), axis.dilation)
        return cls(axis.input, axis.output, axis.stride, tuple(offsets))

    def inside(self, offset: int) -> range:
        """The outputs at which a tap reads no padding."""
        first = max(0, -(offset // self.stride))
        return range(first, min(self.output, (self.input - 1 - offset) // self.stride + 1))


class Split(NamedTuple):
    """The strided blocks to copy out of each input plane, always as three axes."""

    blocks: Array  # a row for each: source offset, result offset, and the three lengths
    source_steps: tuple[int, ...]
    result_steps: tuple[int, ...]
    size: int  # of the result


@dataclass(frozen=True, eq=False)
class Planes:
    positions: int  # in an output plane
    offsets: Array  # for each tap, from an output's position to its input's
    inside: Array  # bit `tap % 8` of [tap // 8, position]; zero for a panel beyond the last
    split: Split | None


class _Cut(NamedTuple):
    """One axis as strided pieces, and the piece that each tap reads, at what shift."""

    pieces: list[range]
    length: int  # of the room that each piece gets
    taps: list[tuple[int, int]]


@functools.lru_cache(maxsize=128)
def lay_out(reaches: tuple[Reach, ...], margins: bool) -> Planes:
    """With `margins`, planes are always copied, and every tap may be read at every position."""
    reaches = tuple(each for each in reaches if each != (1, 1, each.stride, (0,))) or reaches[:1]
    if len(reaches) > MAX_RANK or math.prod(len(each.offsets) for each in reaches) > MAX_TAPS:
        raise UnbindableError
    in_place = all(each.stride == 1 for each in reaches)
    in_place &= all(each.input == each.output for each in reaches[1:])
    cuts = [
        _whole(reach) if in_place else _cut(reach, reach.output if number else None)
        for number, reach in enumerate(reaches)
    ]
    counts, lengths = [len(cut.pieces) for cut in cuts], [cut.length for cut in cuts]
    size, positions = math.prod(counts + lengths), math.prod(each.output for each in reaches)
    if size > max(_MAX_GROWTH * math.prod(each.input for each in reaches), _SMALL_PLANE):
        raise UnbindableError
    strides = contiguous_strides((*counts, *lengths))
    steps = list(zip(strides[: len(cuts)], strides[len(cuts) :], strict=True))
    by_axis = [
        [piece * between + shift * within for piece, shift in cut.taps]
        for cut, (between, within) in zip(cuts, steps, strict=True)
    ]
    offsets = np.array(list(map(sum, itertools.product(*by_axis))), np.int64)
    split = None
    if margins or not in_place:
        before = max(-int(offsets.min()), 0) if margins else 0
        end = max(size, positions + int(offsets.max())) if margins else size
        split = _split(reaches, cuts, steps, before, before + end + PANEL)
        offsets += before
    return Planes(positions, offsets, _inside_bits(reaches), split)


def _whole(reach: Reach) -> _Cut:
    taps = [(0, offset if reach.inside(offset) else 0) for offset in reach.offsets]
    return _Cut([range(reach.input)], reach.input, taps)


def _cut(reach: Reach, length: int | None) -> _Cut:
    """Taps of one phase share a piece for as long as it stays within `length`."""
    pieces: list[range] = []
    taps = {}
    stride = reach.stride
    for offset in sorted(reach.offsets, key=lambda offset: (offset % stride, offset)):
        if not (outputs := reach.inside(offset)):
            continue
        first, stop = outputs[0] * stride + offset, outputs[-1] * stride + offset + 1
        if pieces and (first - pieces[-1].start) % stride == 0:
            longer = range(pieces[-1].start, stop, stride)
            if length is None or len(longer) <= length:
                first = pieces.pop().start
        pieces.append(range(first, stop, stride))
        taps[offset] = (len(pieces) - 1, (offset - first) // stride)
    room = length or max(map(len, pieces), default=1)
    return _Cut(pieces, room, [taps.get(offset, (0, 0)) for offset in reach.offsets])


def _split(
    reaches: Sequence[Reach],
    cuts: Sequence[_Cut],
    steps: Sequence[tuple[int, int]],
    start: int,
    size: int,
) -> Split:
    source = contiguous_strides(tuple(reach.input for reach in reaches))
    missing = MAX_RANK - len(cuts)
    blocks = []
    for block in itertools.product(*(enumerate(cut.pieces) for cut in cuts)):
        origin = sum(piece.start * step for (_, piece), step in zip(block, source, strict=True))
        place = sum(number * step for (number, _), (step, _) in zip(block, steps, strict=True))
        blocks.append([origin, start + place, *[1] * missing, *(len(piece) for _, piece in block)])
    # A stride that is never taken may be too large for an argument.
    source_steps = [min(r.stride, r.input) * step for r, step in zip(reaches, source, strict=True)]
    return Split(
        np.array(blocks, np.int64),
        (*[0] * missing, *source_steps),
        (*[0] * missing, *(within for _, within in steps)),
        size,
    )


def _inside_bits(reaches: Sequence[Reach]) -> Array:
    shape = [reach.output for reach in reaches]
    positions = math.prod(shape)
    spans = [[reach.inside(offset) for offset in reach.offsets] for reach in reaches]
    taps = list(itertools.product(*spans))
    bits = np.zeros((divide_up(len(taps), 8), positions + PANEL), np.uint8)
    for tap, ranges in enumerate(taps):
        if all(ranges):
            box = tuple(slice(each.start, each.stop) for each in ranges)
            bits[tap // 8, :positions].reshape(shape)[box] |= 1 << tap % 8
    return bits
