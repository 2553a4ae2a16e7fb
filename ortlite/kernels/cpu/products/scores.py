"""What attention does to its scores before the Softmax: it scales and masks them."""

from __future__ import annotations

from typing import Any, NamedTuple, TypeAlias

from ortlite.codegen.builder import Code
from ortlite.codegen.memory import Pointer
from ortlite.codegen.values import Float, Int, Mask
from ortlite.kernels.cpu.elementwise.formulas import FORMULAS
from ortlite.plan.expression import Expression, Term, is_mild_scale

# One key's row of each mask, or its value if all queries share it.
_Rows: TypeAlias = list[Pointer[Float] | Float]

# For each function, the arguments in which it only rises or only falls.
_MONOTONIC = dict.fromkeys(["Add", "Sub", "Mul", "product"], (0, 1)) | {
    "Div": (0,),
    "Neg": (0,),
    "Where": (1, 2),
}

# The terms that scale a score by the first literal, and that literal's exponent.
_START = Term("operand"), Term("literal")
_SCALINGS = {
    (*_START, Term("Mul", (0, 1))): 1,
    (*_START, Term("Mul", (1, 0))): 1,
    (*_START, Term("Div", (0, 1)), Term("Reciprocal", (1,)), Term("product", (0, 3))): -1,
}


def split_scale(expression: Expression) -> tuple[float, tuple[Term, ...]]:
    """A factor that the queries can take in the scores' place, and the terms that are left."""
    for scaling, exponent in _SCALINGS.items():
        scaled = len(scaling) - 1
        rest = [
            term._replace(arguments=tuple([each - scaled for each in term.arguments]))
            for term in expression.terms[len(scaling) :]
        ]
        reads_earlier = any(each < 0 for term in rest for each in term.arguments)
        if expression.terms[: len(scaling)] == scaling and not reads_earlier:
            factor = float(expression.literals[0]) ** exponent
            if is_mild_scale(factor):
                return factor, (Term("operand"), *rest)
    return 1.0, expression.terms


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


def query_scale(code: Code) -> Float:
    """The argument for the factor from `split_scale`, which is given as its bits."""
    return code.integer_vector(code.integer("scale")).as_float()


def evaluate(terms: tuple[Term, ...], operands: list[Float], literals: dict[int, Float]) -> Any:
    known: list[Any] = []
    for name, arguments, attributes, number in terms:
        if name in ("operand", "literal"):
            known.append(operands[number] if name == "operand" else literals[number])
        else:
            known.append(FORMULAS[name](*[known[each] for each in arguments], **dict(attributes)))
    return known[-1]
