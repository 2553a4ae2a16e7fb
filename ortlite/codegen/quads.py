"""Vectors of bytes. An integer vector holds four in each lane, a quad, with the first lowest."""

from __future__ import annotations

import enum
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ortlite.codegen.builder import Code
from ortlite.codegen.ir import I8, I16, I32, Operand, Type
from ortlite.codegen.memory import Pointer
from ortlite.codegen.target import current_target
from ortlite.codegen.values import Int, Mask

QUAD = 4
PAIR_LIMIT = 128  # 255 times this fits in 16 bits
_ONES, _TOP_BITS = 0x00010001, 0x80808080 - 2**32  # of each pair, and of each byte
SEGMENT = 16  # bytes; the quick shuffles stay within one


class Dot(enum.Enum):
    """How the current target multiplies quads. The values are for explain()."""

    VNNI = "VNNI"  # of AVX-512, or AVX-VNNI
    PAIRS = "16-bit pairs"  # AVX2 or AVX-512BW
    NEON = "NEON's dot product"
    PORTABLE = "portable arithmetic"

    @classmethod
    def current(cls) -> Dot:
        has, lanes = current_target().has, current_target().lanes
        if lanes == 4:
            return cls.NEON if has("dotprod") else cls.PORTABLE
        if has("avx512vnni") or (lanes == 8 and has("avxvnni")):
            return cls.VNNI
        return cls.PAIRS if has("avx512bw" if lanes == 16 else "avx2") else cls.PORTABLE

    @property
    def feature_type(self) -> np.dtype[Any]:
        """Of one side's bytes. The other side, the weights, is signed."""
        return np.dtype(np.uint8 if self in (Dot.VNNI, Dot.PAIRS) else np.int8)

    @property
    def sorted_feature_type(self) -> np.dtype[Any]:
        return np.dtype(np.int8) if self.limits_pairs else self.feature_type

    @property
    def limits_pairs(self) -> bool:
        """If so, the first two weights of a quad, and the last two, may add up to ±PAIR_LIMIT."""
        return self is Dot.PAIRS


def dot(total: Int, features: Int, weights: Int) -> Int:
    """`total` plus, in each lane, the four products of two quads. It is exact modulo 2**32."""
    builder, lanes, kind = total.builder, total.lanes, total.raw.type
    operands = [_as(features, I8), _as(weights, I8)]
    match Dot.current():
        case Dot.VNNI:
            name = f"x86.avx512.vpdpbusd.{32 * lanes}"
        case Dot.NEON:
            name = "aarch64.neon.sdot.v4i32.v16i8"
        case Dot.PAIRS:
            return total + _by_pairs([features], [weights], total.filled(_ONES))
        case Dot.PORTABLE:
            even, odd = (
                _like(total, (a * b).raw)
                for a, b in zip(_widened(features), _widened(weights), strict=True)
            )
            return total + ((even << 16) >> 16) + (even >> 16) + ((odd << 16) >> 16) + (odd >> 16)
    return total.like(builder.intrinsic(name, kind, [total.raw, *operands]))


def joint_dot(total: Int, features: Sequence[Int], weights: Sequence[Int]) -> Int:
    """Several of `dot`, in fewer instructions if pairs are limited.

    The limit is then on the weights of one sign in all their first pairs, and in all their second.
    """
    if Dot.current().limits_pairs:
        return total + _by_pairs(features, weights, total.filled(_ONES))
    for operands in zip(features, weights, strict=True):
        total = dot(total, *operands)
    return total


def sorted_parts(weights: Int) -> list[Int]:
    """Quads as `sorted_dot` takes them.

    If pairs are limited, a pair's weights must have one sign, and a lone negative one come second.
    Their magnitudes are then the unsigned side, with which no pair can saturate.
    """
    if not Dot.current().limits_pairs:
        return [weights]
    each, pairs = (weights.like(_as(weights, element)) for element in (I8, I16))
    sizes = (0 - each).where(each < 0, each)
    return [_like(weights, sizes.raw), _like(weights, (pairs >> 15 | 1).raw)]


def sorted_dot(total: Int, features: Int, parts: Sequence[Int]) -> Int:
    """As `dot`, for weights of any size, and features of `Dot.sorted_feature_type`."""
    if Dot.current().limits_pairs:
        return total + _by_pairs(parts[:1], [features], parts[1])
    return dot(total, features, parts[0])


def _by_pairs(unsigned: Sequence[Int], signed: Sequence[Int], factors: Int) -> Int:
    """Pairs' sums are added up in 16 bits, which must hold them, and meet their 16-bit factors."""
    builder, lanes = factors.builder, factors.lanes
    first, second = (
        ("x86.avx2.pmadd.ub.sw", "x86.avx2.pmadd.wd")
        if lanes == 8
        else ("x86.avx512.pmaddubs.w.512", "x86.avx512.pmaddw.d.512")
    )
    words = _as(factors, I16)
    products = (
        builder.intrinsic(first, words.type, [_as(a, I8), _as(b, I8)])
        for a, b in zip(unsigned, signed, strict=True)
    )
    pairs = functools.reduce(functools.partial(builder.binary, "add"), products)
    return factors.like(builder.intrinsic(second, factors.raw.type, [pairs, words]))


class Recoding(NamedTuple):
    """From the type that codes are stored in to the one that a dot product takes."""

    stored: np.dtype[Any]
    wanted: np.dtype[Any]

    @property
    def offset(self) -> int:
        """What is added to each byte."""
        return int(np.iinfo(self.wanted).min - np.iinfo(self.stored).min)

    def __call__(self, quads: Int) -> Int:
        return quads ^ _TOP_BITS if self.offset else quads


def dealt(row: Int) -> Int:
    """The quads in the order from which `interleaved` gives them back in theirs."""
    segments = row.lanes // QUAD
    return row.shuffle(row, [lane % QUAD * segments + lane // QUAD for lane in range(row.lanes)])


def interleaved(rows: Sequence[Int]) -> list[Int]:
    """Four `dealt` rows of bytes as four vectors of quads, each quad with a byte of every row."""
    front, back = _zipped(rows[0], rows[1], I8), _zipped(rows[2], rows[3], I8)
    return [*_zipped(front[0], back[0], I16), *_zipped(front[1], back[1], I16)]


def widened_bytes(quads: Int, factor: int) -> Int:
    """Unsigned bytes times `factor`, in 16 bits each: a vector of twice the length."""
    words = quads.like(quads.like(_as(quads, I8)).cast("zext", I16)) * factor
    return quads.like(_as(words, I32))


def has_bit(quads: Int, bit: Int) -> Mask:
    """For each byte, whether it has the one bit that every byte of `bit` has."""
    builder, masked = quads.builder, _as(quads & bit, I8)
    return Mask(builder, builder.compare("icmp ne", masked, masked.type(0)))


def select_bytes(mask: Mask, chosen: Int, otherwise: Int) -> Int:
    return _like(chosen, chosen.builder.select(mask.raw, _as(chosen, I8), _as(otherwise, I8)))


def looks_up_bytes() -> bool:
    return current_target().has("avx512vbmi") and Dot.current() is Dot.VNNI


def look_up_bytes(code: Code, table: Pointer[Int], picks: Int) -> Int:
    """The bytes of the vector at `table` that `picks` number. Slow unless `looks_up_bytes`."""
    if looks_up_bytes():
        operands = [_as(table.load(picks.lanes), I8), _as(picks, I8)]
        name = "x86.avx512.permvar.qi.512"
        return _like(picks, picks.builder.intrinsic(name, operands[0].type, operands))
    found = code.local(picks.lanes // 2).as_integers(np.int32)
    found.store(picks)
    each = found.as_integers(np.uint8)
    with code.loop(0, QUAD * picks.lanes) as place:
        each[place] = table.as_integers(np.uint8)[each[place]]
    return found.load(picks.lanes)


def looks_up_in_segments() -> bool:
    return current_target().lanes == 8 and current_target().has("avx2")


def look_up_in_segment(table: Pointer[Int], picks: Int) -> Int:
    """The same for the SEGMENT bytes at `table`. Only if `looks_up_in_segments`."""
    operands = [_as(Int.joined([table.load(SEGMENT // QUAD)] * 2), I8), _as(picks, I8)]
    return _like(picks, picks.builder.intrinsic("x86.avx2.pshuf.b", operands[0].type, operands))


def zipped_bytes(rows: Sequence[Int]) -> Int:
    """Four short rows of bytes as one vector of quads, each quad with a byte of every row."""
    whole = Int.joined(rows)
    each, length = whole.like(_as(whole, I8)), whole.lanes
    picks = [n % QUAD * length + n // QUAD for n in range(QUAD * length)]
    return _like(whole, each.shuffle(each, picks).raw)


def _as(quads: Int, element: Type) -> Operand:
    lanes = quads.raw.type.bits * quads.lanes // element.bits
    return quads.builder.cast("bitcast", quads.raw, element.times(lanes))


def _like(model: Int, raw: Operand) -> Int:
    return model.like(model.builder.cast("bitcast", raw, model.raw.type))


def _widened(quads: Int) -> tuple[Int, Int]:
    """The even bytes and the odd ones, with their signs, in 16 bits."""
    words = quads.like(_as(quads, I16))
    return (words << 8) >> 8, words >> 8


def _zipped(a: Int, b: Int, element: Type) -> list[Int]:
    """Elements of each in turn: from the lower half of every segment, and from the upper."""
    first, second = (a.like(_as(each, element)) for each in (a, b))
    count, length = first.lanes, 8 * SEGMENT // element.bits
    lower = [n - n % length + n % length // 2 + n % 2 * count for n in range(count)]
    return [
        _like(a, first.shuffle(second, [pick + half for pick in lower]).raw)
        for half in (0, length // 2)
    ]
