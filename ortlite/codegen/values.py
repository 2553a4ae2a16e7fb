"""Values of generated code. Applying an operator to one emits the instruction."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import ClassVar, Self

from ortlite.codegen.ir import F32, F64, I1, I32, I64, INTEGERS, Builder, Operand, Type


class Value:
    """A scalar or a vector. In an operation with a vector, a scalar stands for every lane."""

    def __init__(self, builder: Builder, raw: Operand) -> None:
        self.builder = builder
        self.raw = raw

    def __bool__(self) -> bool:
        raise TypeError("a generated value is not known until it runs; use Code.when or select")

    @property
    def lanes(self) -> int:
        """The length of a vector; 0 for a scalar."""
        return self.raw.type.lanes

    def like(self, raw: Operand) -> Self:
        return type(self)(self.builder, raw)

    def in_register(self, *, here: bool = False) -> Self:
        """This scalar or address, as it is. LLVM would repeat its arithmetic at each use.

        With `here`, no load or store moves past this point.
        """
        kind, effect = self.raw.type, "sideeffect" if here else ""
        line = f'call {kind.text} asm {effect} "", "=r,0"({self.raw})'
        return self.like(self.builder.compute(kind, line))

    def coerce(self, other: Value | float) -> Operand:
        """`other` as an LLVM value of this one's type."""
        kind = self.raw.type
        if not isinstance(other, Value):
            return kind(other)
        if not kind.lanes or other.lanes:
            return other.raw
        scalar = other.cast("trunc", kind.element) if isinstance(other, Int) else other.raw
        return self.builder.splat(scalar, kind.lanes)

    def filled(self, other: Value | float) -> Self:
        """`other` as a value of this one's type."""
        return self.like(self.coerce(other))

    def broadcast(self, lanes: int) -> Self:
        return self.like(self.builder.splat(self.raw, lanes))

    def shuffle(self, other: Self, picks: Sequence[int]) -> Self:
        """The lanes numbered in `picks`, where those of `other` follow this vector's."""
        return self.like(self.builder.shuffle(self.raw, other.raw, picks))

    @classmethod
    def joined(cls, vectors: Sequence[Self]) -> Self:
        """The vectors end to end. The last is repeated until their count is a power of two."""
        while len(vectors) > 1:
            pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]], strict=False)
            vectors = [low.shuffle(high, range(2 * low.lanes)) for low, high in pairs]
        return vectors[0]

    def across(self, combine: Callable[[Self, Self], Self], apart: int = 1) -> Self:
        """In every lane, the combination of all that are a multiple of `apart` from it."""
        total, distance = self, self.lanes // 2
        while distance >= apart:
            swapped = total.shuffle(total, [lane ^ distance for lane in range(self.lanes)])
            total, distance = combine(total, swapped), distance // 2
        return total

    def lane(self, index: int) -> Self:
        element = self.raw.type.element
        return self.like(self.builder.apply(element, "extractelement", self.raw, I32(index)))

    def with_lane(self, index: int, scalar: Self) -> Self:
        operands = self.raw, scalar.raw, I32(index)
        return self.like(self.builder.apply(self.raw.type, "insertelement", *operands))

    def cast(self, operation: str, element: Type) -> Operand:
        """Each lane as an `element`, by one of LLVM's conversions."""
        return self.builder.cast(operation, self.raw, element.times(self.lanes))

    def _binary(self, operation: str, other: Value | float) -> Self:
        return self.like(self.builder.binary(operation, self.raw, self.coerce(other)))

    def _call(self, name: str, *others: Value | float) -> Self:
        operands = [self.raw, *map(self.coerce, others)]
        kind = self.raw.type
        return self.like(self.builder.intrinsic(f"{name}.{kind.suffix}", kind, operands))


class Mask(Value):
    """A truth value, or one for each lane."""

    def __and__(self, other: Mask) -> Mask:
        return self._binary("and", other)

    def __or__(self, other: Mask) -> Mask:
        return self._binary("or", other)

    def __invert__(self) -> Mask:
        return self._binary("xor", 1)

    def bits(self) -> Int:
        """The lanes as the bits of a scalar, the first lane lowest."""
        packed = self.builder.cast("bitcast", self.raw, INTEGERS[self.lanes])
        return Int(self.builder, self.builder.cast("zext", packed, I64))


class Number(Value):
    """What integers and floats have in common."""

    # How LLVM spells an operation and a relation for this kind of number.
    _OPERATION: ClassVar[str]
    _ORDER: ClassVar[str]
    _EQUALITY: ClassVar[str]

    def _arithmetic(self, operation: str, other: Self | float) -> Self:
        return self._binary(self._OPERATION.format(operation), other)

    def _compare(self, relation: str, other: Self | float) -> Mask:
        return Mask(self.builder, self.builder.compare(relation, self.raw, self.coerce(other)))

    def __add__(self, other: Self | float) -> Self:
        return self._arithmetic("add", other)

    def __sub__(self, other: Self | float) -> Self:
        return self._arithmetic("sub", other)

    def __mul__(self, other: Self | float) -> Self:
        return self._arithmetic("mul", other)

    def __radd__(self, other: float) -> Self:
        return self + other

    def __rmul__(self, other: float) -> Self:
        return self * other

    def __rsub__(self, other: float) -> Self:
        return self.filled(other) - self

    def __lt__(self, other: Self | float) -> Mask:
        return self._compare(self._ORDER + "lt", other)

    def __le__(self, other: Self | float) -> Mask:
        return self._compare(self._ORDER + "le", other)

    def __gt__(self, other: Self | float) -> Mask:
        return self._compare(self._ORDER + "gt", other)

    def __ge__(self, other: Self | float) -> Mask:
        return self._compare(self._ORDER + "ge", other)

    def equals(self, other: Self | float) -> Mask:
        return self._compare(self._EQUALITY, other)

    def where(self, condition: Mask, otherwise: Self | float) -> Self:
        """This value where `condition` holds, and `otherwise` elsewhere."""
        return self.like(self.builder.select(condition.raw, self.raw, self.coerce(otherwise)))

    def at_least(self, bound: Self | float) -> Self:
        """The larger of the two. A NaN in this value stays; one in `bound` is ignored."""
        return self.filled(bound).where(self < bound, self)

    def at_most(self, bound: Self | float) -> Self:
        """The smaller of the two. A NaN in this value stays; one in `bound` is ignored."""
        return self.filled(bound).where(self > bound, self)


class Int(Number):
    """A signed integer: 64 bits as a scalar, 32 bits in a vector."""

    _OPERATION, _ORDER, _EQUALITY = "{}", "icmp s", "icmp eq"

    def __floordiv__(self, other: Int | int) -> Int:
        """Neither side may be negative."""
        return self._arithmetic("udiv", other)

    def __mod__(self, other: Int | int) -> Int:
        """Neither side may be negative."""
        return self._arithmetic("urem", other)

    def __and__(self, other: Int | int) -> Int:
        return self._arithmetic("and", other)

    def __or__(self, other: Int | int) -> Int:
        return self._arithmetic("or", other)

    def __xor__(self, other: Int | int) -> Int:
        return self._arithmetic("xor", other)

    def __lshift__(self, other: Int | int) -> Int:
        return self._arithmetic("shl", other)

    def __rshift__(self, other: Int | int) -> Int:
        return self._arithmetic("ashr", other)

    def count_bits(self) -> Int:
        return self._call("ctpop")

    def lowest_bit(self) -> Int:
        """The number of a scalar's lowest set bit; 64 if it has none."""
        return self.like(self.builder.intrinsic("cttz.i64", I64, [self.raw, I1(0)]))

    def to_float(self) -> Float:
        return Float(self.builder, self.cast("sitofp", F32))

    def to_float64(self) -> Float:
        return Float(self.builder, self.cast("sitofp", F64))

    def as_float(self) -> Float:
        """The float32 vector that has these bits."""
        return Float(self.builder, self.cast("bitcast", F32))


class Float(Number):
    """A float32 unless `widened`, or a vector of them. Comparisons with NaN are false."""

    # A product and a sum may become one FMA. Nothing looser is allowed: masks hold -inf.
    _OPERATION, _ORDER, _EQUALITY = "f{} contract", "fcmp o", "fcmp oeq"

    def __truediv__(self, other: Float | float) -> Float:
        return self._arithmetic("div", other)

    def __rtruediv__(self, other: float) -> Float:
        return self.filled(other) / self

    def __neg__(self) -> Float:
        return self.like(self.builder.apply(self.raw.type, "fneg", self.raw))

    def __abs__(self) -> Float:
        return self._call("fabs")

    def rounded_product(self, other: Float) -> Float:
        """Unlike `*`, it never becomes part of an FMA."""
        return self._binary("fmul", other)

    def widened(self) -> Float:
        """As float64, which mixes only with float64 and with Python's numbers."""
        return self.like(self.cast("fpext", F64))

    def narrowed(self) -> Float:
        """As float32, which it may be already."""
        return self.like(self.cast("fptrunc", F32))

    def opaque(self) -> Float:
        """This value, with its origin hidden. LLVM would make a load of each shuffle of a load."""
        return self._call("arithmetic.fence")

    def look_up(self, upper: Float, picks: Int) -> Float:
        """The lanes that `picks` number, modulo 32, of this vector and `upper`. AVX-512 only."""
        operands = [self.raw, picks.raw, upper.raw]
        name = "x86.avx512.vpermi2var.ps.512"
        return self.like(self.builder.intrinsic(name, self.raw.type, operands))

    def is_nan(self) -> Mask:
        return ~self.equals(self)

    def is_finite(self) -> Mask:
        return abs(self) < math.inf

    def sqrt(self) -> Float:
        return self._call("sqrt")

    def floor(self) -> Float:
        return self._call("floor")

    def ceil(self) -> Float:
        return self._call("ceil")

    def round(self) -> Float:
        """To the nearest integer, ties to even."""
        return self._call("rint")

    def to_int(self) -> Int:
        """Toward zero, in 32 bits. What does not fit gives any value."""
        return Int(self.builder, self.cast("fptosi", I32))

    def as_bits(self) -> Int:
        """The 32-bit integer vector that has these bits."""
        return Int(self.builder, self.cast("bitcast", I32))
