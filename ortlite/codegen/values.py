"""Values of generated code. Applying an operator to one emits the instruction."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Self

from llvmlite import ir

I1, I32, I64, F32 = ir.IntType(1), ir.IntType(32), ir.IntType(64), ir.FloatType()
F64, POINTER, VOID = ir.DoubleType(), ir.PointerType(), ir.VoidType()

# A product and a sum may become one FMA. Nothing looser is allowed: masks hold -inf.
_FLOAT_FLAGS = ("contract",)


class Module(ir.Module):  # type: ignore[misc]
    """Its text has a name for each address, so that it is the same in every process."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.addresses: dict[str, int] = {}

    def pointer_to(self, address: int) -> Any:
        name = f"ortlite.address.{len(self.addresses)}"
        self.addresses[name] = address
        symbol = ir.GlobalVariable(self, ir.ArrayType(I1, 0), name)
        symbol.type = POINTER
        return symbol


def intrinsic(builder: ir.IRBuilder, name: str, result: ir.Type, operands: Sequence[Any]) -> Any:
    """Call `llvm.<name>`, declaring it at its first use."""
    name = f"llvm.{name}"
    if name not in builder.module.globals:
        signature = ir.FunctionType(result, [operand.type for operand in operands])
        ir.Function(builder.module, signature, name)
    return builder.call(builder.module.globals[name], operands)


def type_suffix(kind: ir.Type) -> str:
    """How a type is spelled in the name of an overloaded intrinsic."""
    if isinstance(kind, ir.VectorType):
        return f"v{kind.count}{kind.element.intrinsic_name}"
    return str(kind.intrinsic_name)


@functools.cache
def _integers(values: tuple[int, ...]) -> ir.Constant:
    """llvmlite is slow to make a vector constant, and to print it the first time."""
    return ir.Constant(ir.VectorType(I32, len(values)), list(values))


def splat(builder: ir.IRBuilder, scalar: Any, lanes: int) -> Any:
    kind = ir.VectorType(scalar.type, lanes)
    if isinstance(scalar, ir.Constant):
        vector = ir.FormattedConstant(scalar.type, f"splat ({scalar})")
        vector.type = kind  # Given this at once, llvmlite would repeat the text in each lane.
        return vector
    single = builder.insert_element(ir.Constant(kind, ir.Undefined), scalar, I32(0))
    return builder.shuffle_vector(single, single, _integers((0,) * lanes))


class Value:
    """A scalar or a vector. In an operation with a vector, a scalar stands for every lane."""

    def __init__(self, builder: ir.IRBuilder, raw: Any) -> None:
        self.builder = builder
        self.raw = raw

    def __bool__(self) -> bool:
        raise TypeError("a generated value is not known until it runs; use Code.when or select")

    @property
    def lanes(self) -> int:
        """The length of a vector; 0 for a scalar."""
        return int(self.raw.type.count) if isinstance(self.raw.type, ir.VectorType) else 0

    def like(self, raw: Any) -> Self:
        return type(self)(self.builder, raw)

    def in_register(self, *, here: bool = False) -> Self:
        """This scalar or address, as it is. LLVM would repeat its arithmetic at each use.

        With `here`, no load or store moves past this point.
        """
        identity = ir.FunctionType(self.raw.type, [self.raw.type])
        return self.like(self.builder.asm(identity, "", "=r,0", [self.raw], side_effect=here))

    def coerce(self, other: Value | float) -> Any:
        """`other` as an LLVM value of this one's type."""
        kind = self.raw.type
        if not isinstance(other, Value):
            if not self.lanes:
                return ir.Constant(kind, other)
            return splat(self.builder, ir.Constant(kind.element, other), self.lanes)
        if other.lanes or not self.lanes:
            return other.raw
        narrow = isinstance(other, Int) and other.raw.type != kind.element
        scalar = self.builder.trunc(other.raw, kind.element) if narrow else other.raw
        return splat(self.builder, scalar, self.lanes)

    def filled(self, other: Value | float) -> Self:
        """`other` as a value of this one's type."""
        return self.like(self.coerce(other))

    def broadcast(self, lanes: int) -> Self:
        return self.like(splat(self.builder, self.raw, lanes))

    def shuffle(self, other: Self, picks: Sequence[int]) -> Self:
        """The lanes numbered in `picks`, where those of `other` follow this vector's."""
        order = _integers(tuple(picks))
        return self.like(self.builder.shuffle_vector(self.raw, other.raw, order))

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
        return self.like(self.builder.extract_element(self.raw, I32(index)))

    def with_lane(self, index: int, scalar: Self) -> Self:
        return self.like(self.builder.insert_element(self.raw, scalar.raw, I32(index)))

    def retyped(self, element: ir.Type) -> Any:
        """The LLVM type of this many `element`s."""
        return ir.VectorType(element, self.lanes) if self.lanes else element

    def _call(self, name: str, *others: Value | float) -> Self:
        operands = [self.raw, *map(self.coerce, others)]
        name = f"{name}.{type_suffix(self.raw.type)}"
        return self.like(intrinsic(self.builder, name, self.raw.type, operands))


class Mask(Value):
    """A truth value, or one for each lane."""

    def __and__(self, other: Mask) -> Mask:
        return self.like(self.builder.and_(self.raw, self.coerce(other)))

    def __or__(self, other: Mask) -> Mask:
        return self.like(self.builder.or_(self.raw, self.coerce(other)))

    def __invert__(self) -> Mask:
        return self.like(self.builder.xor(self.raw, self.coerce(1)))

    def bits(self) -> Int:
        """The lanes as the bits of a scalar, the first lane lowest."""
        packed = self.builder.bitcast(self.raw, ir.IntType(self.lanes))
        return Int(self.builder, self.builder.zext(packed, I64))


class Number(Value):
    """What integers and floats have in common."""

    def _arithmetic(self, operation: str, other: Self | float) -> Self:
        raise NotImplementedError

    def _compare(self, relation: str, other: Self | float) -> Mask:
        raise NotImplementedError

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
        return self._compare("<", other)

    def __le__(self, other: Self | float) -> Mask:
        return self._compare("<=", other)

    def __gt__(self, other: Self | float) -> Mask:
        return self._compare(">", other)

    def __ge__(self, other: Self | float) -> Mask:
        return self._compare(">=", other)

    def equals(self, other: Self | float) -> Mask:
        return self._compare("==", other)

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

    def _arithmetic(self, operation: str, other: Int | float) -> Self:
        return self.like(getattr(self.builder, operation)(self.raw, self.coerce(other)))

    def _compare(self, relation: str, other: Int | float) -> Mask:
        return Mask(self.builder, self.builder.icmp_signed(relation, self.raw, self.coerce(other)))

    def __floordiv__(self, other: Int | int) -> Int:
        """Neither side may be negative."""
        return self._arithmetic("udiv", other)

    def __mod__(self, other: Int | int) -> Int:
        """Neither side may be negative."""
        return self._arithmetic("urem", other)

    def __and__(self, other: Int | int) -> Int:
        return self._arithmetic("and_", other)

    def __or__(self, other: Int | int) -> Int:
        return self._arithmetic("or_", other)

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
        return self.like(intrinsic(self.builder, "cttz.i64", I64, [self.raw, I1(0)]))

    def to_float(self) -> Float:
        return Float(self.builder, self.builder.sitofp(self.raw, self.retyped(F32)))

    def to_float64(self) -> Float:
        return Float(self.builder, self.builder.sitofp(self.raw, self.retyped(F64)))

    def as_float(self) -> Float:
        """The float32 vector that has these bits."""
        return Float(self.builder, self.builder.bitcast(self.raw, self.retyped(F32)))


class Float(Number):
    """A float32 unless `widened`, or a vector of them. Comparisons with NaN are false."""

    def _arithmetic(self, operation: str, other: Float | float) -> Self:
        emit = getattr(self.builder, f"f{operation}")
        return self.like(emit(self.raw, self.coerce(other), flags=_FLOAT_FLAGS))

    def _compare(self, relation: str, other: Float | float) -> Mask:
        return Mask(self.builder, self.builder.fcmp_ordered(relation, self.raw, self.coerce(other)))

    def __truediv__(self, other: Float | float) -> Float:
        return self._arithmetic("div", other)

    def __rtruediv__(self, other: float) -> Float:
        return self.filled(other) / self

    def __neg__(self) -> Float:
        return self.like(self.builder.fneg(self.raw))

    def __abs__(self) -> Float:
        return self._call("fabs")

    def rounded_product(self, other: Float) -> Float:
        """Unlike `*`, it never becomes part of an FMA."""
        return self.like(self.builder.fmul(self.raw, other.raw))

    def widened(self) -> Float:
        """As float64, which mixes only with float64 and with Python's numbers."""
        return self.like(self.builder.fpext(self.raw, self.retyped(F64)))

    def narrowed(self) -> Float:
        """As float32, which it may be already."""
        kind = self.retyped(F32)
        return self if self.raw.type == kind else self.like(self.builder.fptrunc(self.raw, kind))

    def opaque(self) -> Float:
        """This value, with its origin hidden. LLVM would make a load of each shuffle of a load."""
        return self._call("arithmetic.fence")

    def look_up(self, upper: Float, picks: Int) -> Float:
        """The lanes that `picks` number, modulo 32, of this vector and `upper`. AVX-512 only."""
        operands = [self.raw, picks.raw, upper.raw]
        name = "x86.avx512.vpermi2var.ps.512"
        return self.like(intrinsic(self.builder, name, self.raw.type, operands))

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
        return Int(self.builder, self.builder.fptosi(self.raw, self.retyped(I32)))

    def as_bits(self) -> Int:
        """The 32-bit integer vector that has these bits."""
        return Int(self.builder, self.builder.bitcast(self.raw, self.retyped(I32)))
