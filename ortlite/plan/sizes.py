"""Sizes that are variables: a Size acts as the int that it is now, and records what is done to it.

So the code that binds is written for ints. Arithmetic keeps a plan general. A comparison limits it
to the sizes that compare alike, and anything else, such as `range` or `hash`, to this one size.
Whatever that code does, the plan is right wherever its limits hold.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Hashable, Iterable
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from ortlite.plan.trace import LARGEST, Operand, Step, Term

# A real subclass of int would let C code read the value without a trace.
if TYPE_CHECKING:
    _Integer = int
else:
    _Integer = object

R = TypeVar("R")

_ORDERS = (operator.lt, operator.le, operator.gt, operator.ge, operator.eq)


def _on_integers(
    fallback: Callable[[Any, Any], Any],
) -> Callable[[Callable[[Size, Any], R]], Callable[[Size, Any], R]]:
    """For a method that takes a Size that varies, and an int or another such Size."""

    def decorate(method: Callable[[Size, Any], R]) -> Callable[[Size, Any], R]:
        def checked(size: Size, other: Any) -> Any:
            if size.term.low == size.term.high:
                return fallback(size.value, other)
            if type(other) is Size:
                return method(size, other.value if other.term.is_fixed else other)
            if isinstance(other, int | np.integer):
                return method(size, int(other))
            if not isinstance(other, float | np.floating | np.ndarray):
                return NotImplemented
            decides_alone = isinstance(other, float) and math.isinf(other) and fallback in _ORDERS
            return fallback(size.value if decides_alone else int(size), other)

        return checked

    return decorate


class Size(_Integer):
    """`term * scale + shift`. Strides and offsets are mostly such multiples, and cost no term."""

    __slots__ = ("scale", "shift", "term", "value")
    __array_priority__ = 1.0  # NumPy's scalars then leave the arithmetic to this class.

    term: Term
    scale: int
    shift: int
    value: int

    def __repr__(self) -> str:
        return repr(self.value)

    def __format__(self, specification: str) -> str:
        return format(self.value, specification)

    def __index__(self) -> int:
        self.term.fix()
        return self.value

    def __float__(self) -> float:
        return float(int(self))

    def __hash__(self) -> int:
        return hash(int(self))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(int(self), dtype)

    def __bool__(self) -> bool:
        return not _is_zero(self)

    def __neg__(self) -> int:
        return of_term(self.term, -self.scale, -self.shift)

    def __abs__(self) -> int:
        return -self if _is_negative(self) else self

    @_on_integers(operator.add)
    def __add__(self, other: int) -> int:
        if type(other) is not Size:
            return of_term(self.term, self.scale, self.shift + other)
        shift = self.shift + other.shift
        if other.term is self.term:
            return of_term(self.term, self.scale + other.scale, shift)
        a, b = (self, other) if self.term.number < other.term.number else (other, self)
        common = math.gcd(a.scale, b.scale) * (1 if a.scale > 0 else -1)
        parts = [Operand(each.term, each.scale // common, 0) for each in (a, b)]
        return _from(self.term.trace.work_out(Step.ADD, *parts)) * common + shift

    @_on_integers(operator.mul)
    def __mul__(self, other: int) -> int:
        if type(other) is not Size:
            return of_term(self.term, self.scale * other, self.shift * other)
        a, b = (self, other) if self.term.number < other.term.number else (other, self)
        (a_factor, a_rest), (b_factor, b_rest) = _factored(a), _factored(b)
        product = self.term.trace.work_out(Step.MULTIPLY, a_rest, b_rest)
        return _from(product) * (a_factor * b_factor)

    @_on_integers(operator.floordiv)
    def __floordiv__(self, other: int) -> int:
        if current(other) == 0:
            raise ZeroDivisionError("a size is divided by zero")
        if type(other) is Size:
            if (quotient := _exact_quotient(self, other)) is not None:
                return quotient
            return _worked_out(Step.DIVIDE, self, other)
        if other < 0:
            return -self // -other
        if self.scale % other == 0:
            return of_term(self.term, self.scale // other, self.shift // other)
        common = math.gcd(self.scale, other)
        reduced = of_term(self.term, self.scale // common, self.shift // common)
        return _worked_out(Step.DIVIDE, reduced, other // common)

    @_on_integers(lambda size, other: other // size)
    def __rfloordiv__(self, other: int) -> int:
        return _worked_out(Step.DIVIDE, other, self)

    @_on_integers(operator.lt)
    def __lt__(self, other: int) -> bool:
        return _is_negative(self - other)

    @_on_integers(operator.le)
    def __le__(self, other: int) -> bool:
        return not _is_negative(other - self)

    @_on_integers(operator.gt)
    def __gt__(self, other: int) -> bool:
        return _is_negative(other - self)

    @_on_integers(operator.ge)
    def __ge__(self, other: int) -> bool:
        return not _is_negative(self - other)

    @_on_integers(operator.eq)
    def __eq__(self, other: Any) -> bool:
        return _is_zero(self - other)

    def __sub__(self, other: int) -> int:
        return self + -other

    def __rsub__(self, other: int) -> int:
        return -self + other

    def __mod__(self, other: int) -> int:
        return self - self // other * other

    def __rmod__(self, other: int) -> int:
        return other - other // self * self

    def __divmod__(self, other: int) -> tuple[int, int]:
        return self // other, self % other

    def __truediv__(self, other: float) -> float:
        return int(self) / other

    def __rtruediv__(self, other: float) -> float:
        return other / int(self)

    __int__, __radd__, __rmul__ = __index__, __add__, __mul__


def of_term(term: Term | None, scale: int = 1, shift: int = 0) -> int:
    """A Size, or a plain int if it cannot vary."""
    if term is None:
        return shift
    value = term.value * scale + shift
    if not scale or term.low == term.high:
        return value
    size = Size()
    size.term, size.scale, size.shift, size.value = term, scale, shift, value
    return size


def varies(size: object) -> bool:
    return type(size) is Size and not size.term.is_fixed


def operand(size: int) -> Operand:
    if type(size) is Size and varies(size):
        return Operand(size.term, size.scale, size.shift)
    return Operand(None, 0, current(size))


def current(size: int) -> int:
    """What it is in this binding, with no limit. Only for choices that are right at any size."""
    return size.value if type(size) is Size else size


def signature(sizes: Iterable[int]) -> Hashable:
    """A key that is equal only for sizes that are equal throughout the plan."""
    return tuple([_identity(size) if type(size) is Size else size for size in sizes])


def larger(a: int, b: int) -> int:
    """`max`, but the plan holds whichever is the larger."""
    if type(a) is int and type(b) is int:
        return max(a, b)
    if not varies(a) and not varies(b):
        return max(current(a), current(b))
    low, high = _span(a - b) if _share_a_term(a, b) else (-1, 1)
    return a if low >= 0 else b if high <= 0 else _worked_out(Step.LARGER, a, b)


def smaller(a: int, b: int) -> int:
    return -larger(-a, -b)


def _identity(size: Size) -> Hashable:
    return size.value if size.term.is_fixed else (size.term, size.scale, size.shift)


def _from(result: Operand) -> int:
    return of_term(*result)


def _worked_out(step: Step, a: int, b: int) -> int:
    operands = operand(a), operand(b)
    term = operands[0].term or operands[1].term
    assert term is not None
    return _from(term.trace.work_out(step, *operands))


def _share_a_term(a: int, b: int) -> bool:
    return len({operand(a).term, operand(b).term} - {None}) == 1


def _factored(size: Size) -> tuple[int, Operand]:
    factor = math.gcd(size.scale, size.shift) * (1 if size.scale > 0 else -1)
    return factor, Operand(size.term, size.scale // factor, size.shift // factor)


def _exact_quotient(dividend: Size, divisor: Size) -> int | None:
    """Undoes a product, as a Reshape does. Layers then have the very same sizes, and bind once."""
    (above, whole), (below, part) = _factored(dividend), _factored(divisor)
    if whole == part and divisor:
        return above // below
    factors = dividend.term.operands
    is_product = dividend.term.step is Step.MULTIPLY and not whole.shift
    if is_product and part in factors and divisor:
        return _from(factors[factors[0] == part]) * above // below
    return None


def _span(size: int) -> tuple[int, int]:
    if type(size) is not Size:
        return size, size
    ends = [end * size.scale + size.shift for end in (size.term.low, size.term.high)]
    return min(ends), max(ends)


def _is_negative(size: int) -> bool:
    if type(size) is not Size:
        return size < 0
    is_negative = size.value < 0
    # The limit is that `term * scale + shift >= 0`.
    scale, shift = (-size.scale, -1 - size.shift) if is_negative else (size.scale, size.shift)
    if scale > 0:
        size.term.limit(-(shift // scale), LARGEST)
    else:
        size.term.limit(-LARGEST, shift // -scale)
    return is_negative


def _is_zero(size: int) -> bool:
    if type(size) is not Size:
        return size == 0
    if size.value == 0:
        size.term.fix()
        return True
    root, remainder = divmod(-size.shift, size.scale)
    if not remainder and size.term.low <= root <= size.term.high:
        distance = of_term(size.term, 1, -root)
        if root in (0, 1):  # A size is seldom on both sides of these, and a range costs no term.
            _is_negative(distance if size.term.value < root else distance - 1)
        else:
            _is_negative(larger(distance, -distance) - 1)
    return False
