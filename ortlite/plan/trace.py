"""The record of a binding's arithmetic on sizes, and of the ranges in which its choices hold."""

from __future__ import annotations

import enum
import operator
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

LARGEST = 1 << 61  # of a term and of each part of an operand, so that no sum overflows 64 bits


class Step(enum.IntEnum):
    GIVEN = 0
    ADD = 1
    MULTIPLY = 2
    DIVIDE = 3  # rounding down
    LARGER = 4


_MEANINGS: dict[Step, Callable[[int, int], int]] = {
    Step.ADD: operator.add,
    Step.MULTIPLY: operator.mul,
    Step.DIVIDE: operator.floordiv,
    Step.LARGER: max,
}


class Operand(NamedTuple):
    """`term * scale + shift`, or only the shift."""

    term: Term | None
    scale: int
    shift: int

    @property
    def value(self) -> int:
        return self.shift if self.term is None else self.term.value * self.scale + self.shift

    def narrowed(self) -> Operand:
        """The same, made safe for 64 bits."""
        if self.term is None:
            return self
        most = LARGEST // abs(self.scale)
        if abs(self.term.value) <= most and abs(self.shift) <= LARGEST:
            self.term.limit(-most, most)
        else:
            self.term.fix()
        return Operand(None, 0, self.value) if self.term.is_fixed else self


class Term:
    """One number of a trace. The plan holds while each term is between its `low` and `high`.

    Terms of `round` 0 follow from the variables; later ones, from arrays made in the round before.
    """

    __slots__ = ("high", "low", "number", "operands", "round", "step", "trace", "value")

    def __init__(
        self, trace: Trace, value: int, step: Step, operands: tuple[Operand, ...], round: int
    ) -> None:
        self.trace, self.value, self.step, self.operands = trace, value, step, operands
        self.round, self.number = round, len(trace.terms)
        self.low, self.high = (-LARGEST, LARGEST) if abs(value) <= LARGEST else (value, value)
        trace.terms.append(self)

    @property
    def is_fixed(self) -> bool:
        return self.low == self.high

    def limit(self, low: int, high: int) -> None:
        self.low, self.high = max(self.low, low), min(self.high, high)

    def fix(self) -> None:
        self.low = self.high = self.value


class Trace:
    """Terms in the order of their making. Equal work is done once."""

    def __init__(self) -> None:
        self.terms: list[Term] = []
        self.variables: list[Term] = []
        self.measures: list[Any] = []  # see `pending.measure`
        self.memo: dict[Hashable, Any] = {}

    def given(self, value: int, round: int = 0) -> Term:
        return Term(self, value, Step.GIVEN, (), round)

    def work_out(self, step: Step, a: Operand, b: Operand) -> Operand:
        if (term := self.memo.get((step, a, b))) is None:
            operands = a.narrowed(), b.narrowed()
            value = _MEANINGS[step](a.value, b.value)
            sources = [each.term for each in operands if each.term is not None]
            if not sources or max(abs(value), abs(a.value), abs(b.value)) > LARGEST:
                for source in sources:
                    source.fix()
                return Operand(None, 0, value)
            round = max(source.round for source in sources)
            term = self.memo[step, a, b] = Term(self, value, step, operands, round)
        return Operand(term, 1, 0)
