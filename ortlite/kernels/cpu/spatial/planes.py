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
from typing import NamedTuple

import numpy as np

from ortlite.framework.arrays import Array
from ortlite.framework.rounding import divide_up
from ortlite.kernels.cpu.tiling import PANEL
from ortlite.kernels.windows import Axis
from ortlite.plan.pending import array_of, derive
from ortlite.plan.sizes import larger, smaller
from ortlite.plan.views import UnbindableError, contiguous_strides

MAX_RANK = 3
MAX_TAPS = 1 << 14
_BLOCK_WORDS = 2 + MAX_RANK
_MAX_GROWTH = 16  # of a large plane when it is split, which takes a wide filter with no padding
_SMALL_PLANE = 1 << 16
_TOO_WIDE = f"the window has more than {MAX_RANK} axes or {MAX_TAPS:,} taps"


class Reach(NamedTuple):
    """Along one axis: at output `o`, each tap reads input `o * stride + offset`."""

    input: int
    output: int
    stride: int
    offsets: tuple[int, ...]

    @classmethod
    def of(cls, axis: Axis) -> Reach:
        if axis.filter > MAX_TAPS:
            raise UnbindableError(_TOO_WIDE)
        offsets = tuple([axis.offset(tap) for tap in range(axis.filter)])
        return cls(axis.input, axis.output, axis.stride, offsets)

    def inside(self, offset: int) -> tuple[int, int]:
        """The first output at which a tap reads no padding, and how many do; maybe fewer than 0."""
        first = larger(0, -(offset // self.stride))
        return first, smaller(self.output, (self.input - 1 - offset) // self.stride + 1) - first


class Split(NamedTuple):
    """The strided blocks to copy out of each input plane, always as three axes."""

    blocks: Array  # a row for each: source offset, result offset, and the three lengths
    source_steps: tuple[int, ...]
    result_steps: tuple[int, ...]
    size: int  # of the result


class Planes(NamedTuple):
    positions: int  # in an output plane
    offsets: Array  # for each tap, from an output's position to its input's
    inside: Array  # bit `tap % 8` of [tap // 8, position]; zero for a panel beyond the last
    split: Split | None


class _Cut(NamedTuple):
    """One axis as strided pieces, and the piece that each tap reads, at what shift."""

    pieces: list[tuple[int, int]]  # the first input of each, and its length
    length: int  # of the room that each piece gets
    taps: list[tuple[int, int]]


def lay_out(reaches: tuple[Reach, ...], margins: bool) -> Planes:
    """With `margins`, planes are always copied, and every tap may be read at every position."""
    reaches = tuple(each for each in reaches if each != (1, 1, each.stride, (0,))) or reaches[:1]
    if len(reaches) > MAX_RANK or math.prod(len(each.offsets) for each in reaches) > MAX_TAPS:
        raise UnbindableError(_TOO_WIDE)
    in_place = all(each.stride == 1 for each in reaches)
    in_place &= all(each.input == each.output for each in reaches[1:])
    cuts = [
        _whole(reach) if in_place else _cut(reach, reach.output if number else None)
        for number, reach in enumerate(reaches)
    ]
    counts, lengths = [len(cut.pieces) for cut in cuts], [cut.length for cut in cuts]
    size, positions = math.prod(counts + lengths), math.prod(each.output for each in reaches)
    if size > larger(_MAX_GROWTH * math.prod(each.input for each in reaches), _SMALL_PLANE):
        raise UnbindableError("the filter is so wide that its planes would grow too much")
    strides = contiguous_strides((*counts, *lengths))
    steps = list(zip(strides[: len(cuts)], strides[len(cuts) :], strict=True))
    by_axis = [
        [piece * between + shift * within for piece, shift in cut.taps]
        for cut, (between, within) in zip(cuts, steps, strict=True)
    ]
    offsets = list(map(sum, itertools.product(*by_axis)))
    split, before = None, 0
    if margins or not in_place:
        before = -functools.reduce(smaller, offsets, 0) if margins else 0
        end = larger(size, positions + functools.reduce(larger, offsets)) if margins else size
        split = _split(reaches, cuts, steps, before, before + end + PANEL)
    table = array_of([before + offset for offset in offsets])
    return Planes(positions, table, derive(_inside_bits, reaches), split)


def _whole(reach: Reach) -> _Cut:
    taps = [(0, at if -reach.output < at < reach.input else 0) for at in reach.offsets]
    return _Cut([(0, reach.input)], reach.input, taps)


def _cut(reach: Reach, length: int | None) -> _Cut:
    """Taps of one phase share a piece for as long as it stays within `length`."""
    pieces: list[tuple[int, int]] = []
    taps, stride = [(0, 0)] * len(reach.offsets), reach.stride
    for tap, offset in sorted(enumerate(reach.offsets), key=lambda tap: (tap[1] % stride, tap[1])):
        output, count = reach.inside(offset)
        if count < 1:
            continue
        first = output * stride + offset
        if pieces and (first - pieces[-1][0]) % stride == 0:
            longer = (first - pieces[-1][0]) // stride + count
            if length is None or longer <= length:
                first, count = pieces.pop()[0], longer
        pieces.append((first, count))
        taps[tap] = (len(pieces) - 1, (offset - first) // stride)
    return _Cut(pieces, length or functools.reduce(larger, [n for _, n in pieces], 1), taps)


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
        origin = sum(first * step for (_, (first, _)), step in zip(block, source, strict=True))
        place = sum(number * step for (number, _), (step, _) in zip(block, steps, strict=True))
        blocks += [origin, start + place, *[1] * missing, *(count for _, (_, count) in block)]
    # A stride that is never taken may be too large for an argument.
    source_steps = [min(r.stride, r.input) * step for r, step in zip(reaches, source, strict=True)]
    return Split(
        array_of(blocks, shape=(len(blocks) // _BLOCK_WORDS, _BLOCK_WORDS)),
        (*[0] * missing, *source_steps),
        (*[0] * missing, *(within for _, within in steps)),
        size,
    )


@functools.lru_cache(maxsize=32)
def _inside_bits(reaches: tuple[Reach, ...]) -> Array:
    shape = [reach.output for reach in reaches]
    positions = math.prod(shape)
    spans = [[reach.inside(offset) for offset in reach.offsets] for reach in reaches]
    taps = list(itertools.product(*spans))
    bits = np.zeros((divide_up(len(taps), 8), positions + PANEL), np.uint8)
    for tap, ranges in enumerate(taps):
        if all(count > 0 for _, count in ranges):
            box = tuple(slice(first, first + count) for first, count in ranges)
            bits[tap // 8, :positions].reshape(shape)[box] |= 1 << tap % 8
    return bits
