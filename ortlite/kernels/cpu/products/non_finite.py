"""What a product does about inf and NaN, which a skipped zero would have turned into NaN.

A filler adds up what it copies, and the sum is finite only if every term was. If it is not, a
remedy runs after the tile. A sum that merely overflowed costs time, and changes nothing.
"""

from __future__ import annotations

import enum
from collections.abc import Sequence

from ortlite.codegen.builder import Code
from ortlite.codegen.jit import generated
from ortlite.codegen.memory import Pointer
from ortlite.codegen.values import Float, Int, Mask

_SEEN_TOGETHER = 4  # vectors


class Zeros(enum.Enum):
    """What the zeros of a matrix stand for."""

    PRUNED = enum.auto()  # weights like any other: inf or NaN times one is NaN
    ABSENT = enum.auto()  # no entry, in an operand that is sparse by type: they add nothing
    MIXED = enum.auto()  # some of each, which only the operator's NumPy kernel tells apart


class Witness:
    """The lanewise sum of the vectors that it is shown."""

    def __init__(self, code: Code, lanes: int | None = None) -> None:
        self._code, self._total = code, code.variable(code.vector(0.0, lanes))

    def see(self, vectors: Sequence[Float]) -> None:
        """Added in pairs first, so that a loop waits for only one addition."""
        self._total.set(self._total.get() + _sum(vectors))

    def see_all(self, start: Pointer[Float], count: Int, times: float = 1.0) -> None:
        code, step = self._code, _SEEN_TOGETHER * self._code.lanes
        whole = count & -step
        with code.loop(0, whole, step) as offset:
            places = [start + offset + at for at in range(0, step, code.lanes)]
            self.see([place.load(code.lanes) * times for place in places])
        with code.loop(whole, count, code.lanes) as offset:
            self.see([(start + offset).load(code.lanes, code.first_lanes(count - offset)) * times])

    def report(self, place: Pointer[Float]) -> None:
        place.store(self._total.get())

    def suspects(self) -> Mask:
        return is_suspect(self._total.get())


def is_suspect(report: Float) -> Mask:
    return (~report.is_finite()).bits() > 0


def _sum(vectors: Sequence[Float]) -> Float:
    half = len(vectors) // 2
    return _sum(vectors[:half]) + _sum(vectors[half:]) if half else vectors[0]


@generated
def give_up(code: Code) -> None:
    """The remedy that leaves the node to its NumPy twin."""
    code.integers(name="fault")[0] = 1


@generated
def give_up_unless_finite(code: Code) -> None:
    """The same for values that no filler copies."""
    values, count, fault = code.floats(), code.integer(), code.integers()
    witness = Witness(code)
    witness.see_all(values, count)
    with code.when(witness.suspects()):
        fault[0] = 1
