"""What `dot` cannot take of dense quads: a weight that does not fit a byte, or a pair that would
saturate. It is taken out as further quads. Trained weights have little."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ortlite.codegen.builder import Code
from ortlite.codegen.jit import generated
from ortlite.codegen.quads import PAIR_LIMIT, QUAD, Dot
from ortlite.codegen.target import current_target
from ortlite.codegen.values import Int
from ortlite.framework.arrays import Array

_MOST_CLASHES = 0.08  # of the couples. More would take the time saved, and much memory.


class Excess(NamedTuple):
    places: Array  # the numbers of the quads that it belongs to, sorted
    weights: Array  # a quad as int32 for each
    joint: int  # how many of the quads that are left a `joint_dot` can take at a time


def take_excess(weights: Array, values: Array) -> Excess:
    """Leave what fits in `values`. Those are bytes, a multiple of 16, and may be `weights`."""
    quads, fitted = weights.reshape(-1, QUAD), values.reshape(-1, QUAD)
    suspects = np.empty(0, np.int64)
    if weights is not values:
        fitted[...] = quads
        suspects = np.flatnonzero(quads != fitted) // QUAD
    if Dot.current().limits_pairs:
        suspects = np.concatenate([suspects, _saturating(fitted, joint=1)])
    places = np.unique(suspects)
    rest = quads[places].astype(np.int16)
    fitted[places] = part = _fitting(rest)
    found, parts, joint = [places[:0]], [part[:0]], 1
    while (is_left := (rest := rest - part).any(axis=1)).any():
        places, rest = places[is_left], rest[is_left]
        found.append(places)
        parts.append(part := _fitting(rest))
    if Dot.current().limits_pairs:
        seconds = _saturating(fitted, joint=2)
        if len(seconds) <= _MOST_CLASHES * len(fitted) / 2:
            found.append(seconds)
            parts.append(fitted[seconds])
            fitted[seconds], joint = 0, 2
    order = np.argsort(places := np.concatenate(found), kind="stable")
    return Excess(places[order], np.concatenate(parts)[order].astype(np.int8).view(np.int32), joint)


def _fitting(quads: Array) -> Array:
    part: Array = quads.clip(-128, 127)
    if Dot.current().limits_pairs:
        part[:, 1::2] = (part[:, ::2] + part[:, 1::2]).clip(-PAIR_LIMIT, PAIR_LIMIT) - part[:, ::2]
    return part


def _saturating(quads: Array, joint: int) -> Array:
    """The last of each `joint` quads that a `joint_dot` cannot take."""
    flags = np.empty(len(quads) + current_target().lanes, np.bool_)
    _mark_saturating()(quads, len(quads), joint, flags)
    return np.flatnonzero(flags[: len(quads)])


@generated
def _mark_saturating(code: Code) -> None:
    quads, count, joint = code.integers(np.int32), code.integer(), code.integer()
    flags, is_last = code.integers(np.uint8), (code.lane_numbers() & (joint - 1)).equals(joint - 1)
    with code.loop(0, count, code.lanes) as at:
        words = (quads + at).load(code.lanes, code.first_lanes(count - at))
        each = [(words << shift) >> 24 for shift in range(0, 32, 8)]
        largest = words.filled(0)
        for a, b in (each[:2], each[2:]):
            raised = a.at_least(0) + b.at_least(0)
            for size in (raised, raised - a - b):  # of the positive weights, and of the negative
                largest = largest.at_least(size + _neighbours(size).where(joint > 1, 0))
        (flags + at).store(words.filled(1).where(is_last & (largest > PAIR_LIMIT), 0))


def _neighbours(vector: Int) -> Int:
    return vector.shuffle(vector, [lane ^ 1 for lane in range(vector.lanes)])
