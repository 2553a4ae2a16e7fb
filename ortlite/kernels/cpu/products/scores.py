"""What attention does to its scores before the Softmax: it scales and masks them."""

from __future__ import annotations

from typing import Any, NamedTuple, TypeAlias

from ortlite.codegen.builder import Code
from ortlite.codegen.memory import Pointer
from ortlite.codegen.values import Float, Int, Mask
from ortlite.kernels.cpu.elementwise.formulas import FORMULAS
from ortlite.plan.expression import Term

# One key's row of each mask, or its value if all queries share it.
_Rows: TypeAlias = list[Pointer[Float] | Float]

# For each function, the arguments in which it only rises or only falls.
_MONOTONIC = dict.fromkeys(["Add", "Sub", "Mul", "product"], (0, 1)) | {
    "Div": (0,),
    "Neg": (0,),
    "Where": (1, 2),
}


class Adjustment(NamedTuple):
    """An expression of the score and of masks, each of which varies `along_lanes` or does not."""

    terms: tuple[Term, ...]
    along_lanes: tuple[bool, ...]

    @property
    def is_monotonic(self) -> bool:
        """Whether the results for two scores enclose those for all scores between them."""
        follows: list[bool] = []
        for name, arguments, _, number in self.terms:
            places = [place for place, argument in enumerate(arguments) if follows[argument]]
            if len(places) > 1 or not set(places) <= set(_MONOTONIC.get(name, ())):
                return False
            follows.append(bool(places) or (name, number) == ("operand", 0))
        return True


class Adjuster:
    """The arguments of an Adjustment, with queries along the lanes."""

    def __init__(self, code: Code, adjustment: Adjustment) -> None:
        self._code, self._terms = code, adjustment.terms
        table = code.floats(name="literals")
        numbers = (term.number for term in self._terms if term.name == "literal")
        self._literals = {number: code.vector(table[number]) for number in numbers}
        self._masks = [
            (code.floats(name=f"mask_{n}"), code.integer(f"mask_{n}_stride"), varies)
            for n, varies in enumerate(adjustment.along_lanes)
        ]

    def rows_of(self, key: Int) -> _Rows:
        rows = [(start + key * stride, varies) for start, stride, varies in self._masks]
        return [row if varies else self._code.vector(row[0]) for row, varies in rows]

    def adjusted(self, score: Float, rows: _Rows, lane: Int, edge: Mask | None) -> Float:
        """For the key that has these `rows`, and the queries from `lane` on."""
        masks = [
            row if isinstance(row, Float) else (row + lane).load(self._code.lanes, edge)
            for row in rows
        ]
        result: Float = evaluate(self._terms, [score, *masks], self._literals)
        return result


def evaluate(terms: tuple[Term, ...], operands: list[Float], literals: dict[int, Float]) -> Any:
    known: list[Any] = []
    for name, arguments, attributes, number in terms:
        if name in ("operand", "literal"):
            known.append(operands[number] if name == "operand" else literals[number])
        else:
            known.append(FORMULAS[name](*[known[each] for each in arguments], **dict(attributes)))
    return known[-1]
