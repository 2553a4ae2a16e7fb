"""A finished trace: it checks that sizes are in range, and fills in what follows from them."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

import numpy as np

from ortlite.codegen.builder import Code
from ortlite.codegen.jit import generated
from ortlite.codegen.memory import Pointer
from ortlite.codegen.values import Int
from ortlite.framework.arrays import Array, address_of
from ortlite.plan.pending import Pending, SizeArray, parts_of, rebuilt
from ortlite.plan.sizes import Size, operand, varies
from ortlite.plan.trace import LARGEST, Operand, Step, Term, Trace

T = TypeVar("T")

_ROW = 10  # words for a term: its number, step, low and high, and two operands
_PATCH = 4  # words for an element of an array: its place, and an operand
_NO_OPERAND = Operand(None, 0, 0)

# Takes the terms' values and the pending values that have been made.
_Maker: TypeAlias = Callable[[memoryview, list[Any]], Any]


class _Round(NamedTuple):
    rows: Array
    makers: list[tuple[int, _Maker]]  # each pending value's place in the list of them
    measures: list[tuple[int, Callable[[Any], Sequence[int]], slice]]


class Template(Generic[T]):
    """Makes `result` for other sizes. It never changes, so threads can share it.

    Sizes and pending values may lie in the tuples, lists and dicts of `result`.
    """

    def __init__(self, trace: Trace, result: T, given: Sequence[Pending] = ()) -> None:
        self._evaluate, self._patch = _evaluate(), _patch()
        self._term_count = len(trace.terms) + 1  # The last says whether all were in range.
        self._variables = _stretch(trace.variables)
        rounds = range(max((term.round for term in trace.terms), default=0) + 1)
        self._rounds = [_Round(np.empty(0), [], []) for _ in rounds]

        places = {pending: place for place, pending in enumerate(given)}
        for source, describe, terms in trace.measures:
            measure = self._place(source, places), describe, _stretch(terms)
            self._rounds[source.round].measures.append(measure)
        self._result = self._maker(result, places) or functools.partial(_constant, result)
        self._unmade = [None] * (len(places) - len(given))
        for number in rounds:  # Last, since each use of a term may have limited it.
            rows = [_row(term) for term in trace.terms if term.round == number]
            self._rounds[number] = self._rounds[number]._replace(rows=np.array(rows, np.int64))

    def fill(self, variables: Array, given: Sequence[Any] = ()) -> T | None:
        """None if the sizes are outside the plan's range. `variables` is a vector of int64."""
        array = np.empty(self._term_count, np.int64)
        array[self._variables] = variables
        values, address, made = array.data, address_of(array), [*given, *self._unmade]
        verdict = address + array.nbytes - array.itemsize
        for rows, makers, measures in self._rounds:
            self._evaluate.call(address_of(rows), len(rows), address, verdict)
            if not values[-1]:
                return None
            for place, make in makers:
                made[place] = make(values, made)
            for place, describe, terms in measures:
                if len(numbers := describe(made[place])) != terms.stop - terms.start:
                    return None
                array[terms] = numbers
        result: T = self._result(values, made)
        return result

    def _place(self, pending: Pending, places: dict[Pending, int]) -> int:
        if pending not in places:
            maker = self._pending_maker(pending, places)
            places[pending] = len(places)
            self._rounds[pending.round].makers.append((places[pending], maker))
        return places[pending]

    def _pending_maker(self, pending: Pending, places: dict[Pending, int]) -> _Maker:
        if isinstance(pending, SizeArray):
            return self._array_maker(pending)
        function = pending.function
        assert function is not None
        fixed, varying = self._sorted(pending.arguments, places)
        if not varying:
            return functools.partial(_constant, pending.value)
        return lambda values, made: function(*_filled(fixed, varying, values, made))

    def _array_maker(self, sizes: SizeArray) -> _Maker:
        fixed: Array = sizes.value.astype(np.int64)
        dtype, patch = sizes.dtype, self._patch
        varying = [(n, item) for n, item in enumerate(sizes.items) if type(item) is Size]
        patches = np.array(
            [(n, *_words(operand(item).narrowed())) for n, item in varying], np.int64
        )

        def make(values: memoryview, _: list[Any]) -> Array:
            array, terms = fixed.copy(), address_of(values.obj)  # type: ignore[arg-type]
            patch.call(address_of(patches), len(patches), terms, address_of(array))
            return array.astype(dtype, copy=False)

        return make

    def _maker(self, value: Any, places: dict[Pending, int]) -> _Maker | None:
        """None for a value that holds nothing to fill in."""
        if type(value) is Size and not varies(value):
            return functools.partial(_constant, value.value)
        if type(value) is Size:
            number, scale, shift = value.term.number, value.scale, value.shift
            return lambda values, _: values[number] * scale + shift
        if isinstance(value, Pending):
            place = self._place(value, places)
            return lambda _, made: made[place]
        fixed, varying = self._sorted(parts_of(value), places)
        if not varying:
            return None
        like = rebuilt(value, fixed)  # It does not keep the traced arrays alive.
        return lambda values, made: rebuilt(like, _filled(fixed, varying, values, made))

    def _sorted(
        self, parts: Sequence[Any], places: dict[Pending, int]
    ) -> tuple[list[Any], dict[int, _Maker]]:
        """The parts that stay as they are, with None for the others; and makers for those."""
        makers = {n: self._maker(part, places) for n, part in enumerate(parts)}
        fixed = [None if makers[n] else part for n, part in enumerate(parts)]
        return fixed, {n: maker for n, maker in makers.items() if maker}


def _filled(
    fixed: list[Any], varying: dict[int, _Maker], values: memoryview, made: list[Any]
) -> list[Any]:
    parts = fixed.copy()
    for position, maker in varying.items():
        parts[position] = maker(values, made)
    return parts


def _constant(value: Any, *_: object) -> Any:
    return value


def _stretch(terms: Sequence[Term]) -> slice:
    """The places of terms that were made one after another."""
    assert all(a.number + 1 == b.number for a, b in itertools.pairwise(terms))
    return slice(terms[0].number, terms[-1].number + 1) if terms else slice(0, 0)


def _words(each: Operand) -> tuple[int, int, int]:
    return each.term.number if each.term else 0, each.scale, each.shift


def _row(term: Term) -> tuple[int, ...]:
    a, b = term.operands or (_NO_OPERAND, _NO_OPERAND)
    return term.number, term.step, term.low, term.high, *_words(a), *_words(b)


def _read(words: Pointer[Int], values: Pointer[Int]) -> Int:
    return values[words[0]] * words[1] + words[2]


@generated
def _evaluate(code: Code) -> None:
    """Work out each term, up to the first that is out of its range."""
    rows, count, values, verdict = code.integers(), code.integer(), code.integers(), code.integers()
    verdict[0] = 0
    index = code.variable(code.constant(0))
    with code.repeat() as leave:
        with code.when(index.get().equals(count)):
            verdict[0] = 1
        leave(index.get().equals(count))
        row = rows + index.get() * _ROW
        step, a, b = row[1], _read(row + 4, values), _read(row + 7, values)
        result = code.variable(values[row[0]])
        with code.when(step.equals(int(Step.ADD))):
            result.set(a + b)
        with code.when(step.equals(int(Step.MULTIPLY))):
            leave(abs(a.to_float64() * b.to_float64()) > 2.0 * LARGEST)
            result.set(a * b)
        with code.when(step.equals(int(Step.DIVIDE))):
            leave(b.equals(0))
            result.set(_divided_down(a.where(b > 0, 0 - a), b.at_least(0 - b)))
        with code.when(step.equals(int(Step.LARGER))):
            result.set(a.at_least(b))
        leave((result.get() < row[2]) | (result.get() > row[3]))
        values[row[0]] = result.get()
        index.set(index.get() + 1)


def _divided_down(a: Int, positive: Int) -> Int:
    quotient = a.where(a >= 0, -1 - a) // positive
    return quotient.where(a >= 0, -1 - quotient)


@generated
def _patch(code: Code) -> None:
    patches, count, values, array = (
        code.integers(),
        code.integer(),
        code.integers(),
        code.integers(),
    )
    with code.loop(0, count * _PATCH, _PATCH) as start:
        array[patches[start]] = _read(patches + start + 1, values)
