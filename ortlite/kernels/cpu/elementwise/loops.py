"""The loops that compute an expression over a tile.

There is an outer loop and an inner one, and reductions run along the inner. Each level of them is
one more pass, which works out again what it needs. A term that stays the same along a loop is
computed before it. A value is up to four vectors, and the ends of rows have loops of their own.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from ortlite.codegen.builder import Code
from ortlite.codegen.jit import generated
from ortlite.codegen.memory import Pointer
from ortlite.codegen.target import CACHE_LINE
from ortlite.codegen.values import Float, Int, Mask
from ortlite.kernels.cpu.elementwise.formulas import FORMULAS, REDUCTIONS
from ortlite.kernels.cpu.elementwise.totals import LongSum, Total, in_runs
from ortlite.kernels.cpu.tiling import PANEL
from ortlite.plan.expression import Term
from ortlite.plan.views import FLOAT32

_LONG_FORMULA = 48  # terms; several vectors at a time would take too long to compile
_LONG_CHAINS = ("Erf", "Gelu", "Tanh")  # of steps that each wait for the one before
_ROWS_AHEAD = 8  # in a panel; a wider tile looks along its row

Inner: TypeAlias = Literal["lanes", "rows"]
_Known: TypeAlias = dict[int, Any]  # a Float or a Mask for some terms


class Variation(NamedTuple):
    """Along which axes of a tile an operand's elements differ."""

    rows: bool
    lanes: bool


class Form(NamedTuple):
    """What a kernel is compiled for, besides its terms."""

    operands: tuple[Variation, ...]
    inner: Inner
    collapsed: bool  # The result has length 1 along the inner axis.
    padded: bool  # Its rows have room for whole vectors. A masked store is slow with AVX2.
    types: tuple[np.dtype[Any], ...] = ()  # as the result and the operands are stored; or float32


class _Position(NamedTuple):
    """Some vectors of a row, computed as one value. Only the last one has a `mask`."""

    row: Int
    lane: Int
    vectors: int
    mask: Mask | None = None


@generated
def elementwise_kernel(code: Code, terms: tuple[Term, ...], form: Form) -> None:
    """Takes rows, lanes, the literals, and an address and row stride for the result and operands.

    The result may be an operand too.
    """
    code.align_stack()
    _Loops(code, terms, form).write()


class _Loops:
    def __init__(self, code: Code, terms: tuple[Term, ...], form: Form) -> None:
        self.code, self.terms, self.form = code, terms, form
        self.rows, self.lanes, self.literals = code.integer(), code.integer(), code.floats()
        types = form.types or (FLOAT32,) * (1 + len(form.operands))
        self.result, *self.operands = [(code.elements(dtype), code.integer()) for dtype in types]
        self.lead = (self.result[1] * _ROWS_AHEAD).where(self.lanes <= PANEL, 2 * PANEL)
        self.most_vectors = _vectors_together(terms, code.target.registers)
        self.whole = self.lanes & -(self.most_vectors * code.lanes)
        self.root = len(terms) - 1
        self.live = sorted(self._sources([self.root], through_reductions=True))
        self.literal_only: set[int] = set()
        self.moving: set[int] = set()  # along the inner loop
        self.level: dict[int, int] = {}  # the passes that must come first
        for index in self.live:
            name, arguments, _, number = terms[index]
            self.level[index] = max((self.level[a] for a in arguments), default=0)
            if name in REDUCTIONS:
                self.level[index] += 1
            elif name == "operand":
                if getattr(form.operands[number], form.inner):
                    self.moving.add(index)
            elif self.literal_only.issuperset(arguments):
                self.literal_only.add(index)
            elif not self.moving.isdisjoint(arguments):
                self.moving.add(index)
        self.saved = self._term_to_save() if types[0] == FLOAT32 else None

    def write(self) -> None:
        for start, known in self._outer_loop():
            for level in range(self.level[self.root] + 1):
                self._reduce(level, known, start)
                for index in self.live:
                    if self.level[index] == level and index not in self.moving:
                        self._compute(index, known, start)
            if not self.form.collapsed:
                for here in self._inner_loop(start):
                    values = self._restored(known, here, self.level[self.root] + 1)
                    self._store(self._compute(self.root, values, here), here)
            elif self.form.inner == "rows":
                self._store(known[self.root], start)
            else:
                self._at(start)[0] = known[self.root].lane(0)

    def _outer_loop(self) -> Iterator[tuple[_Position, _Known]]:
        code, zero = self.code, self.code.constant(0)
        if self.form.inner == "rows":
            with code.loop(0, self.whole, self.most_vectors * code.lanes) as lane:
                start = _Position(zero, lane, self.most_vectors)
                yield start, self._literal_terms(start)
            yield from ((start, self._literal_terms(start)) for start in self._ends())
        elif self.level[self.root]:
            yield from self._rows(_Position(zero, zero, 1))
        else:
            with code.when(self.whole > 0):
                yield from self._rows(_Position(zero, zero, self.most_vectors))
            for start in self._ends():
                yield from self._rows(start)

    def _ends(self) -> Iterator[_Position]:
        """What is left of a row after its whole values, which for a short input is all of it."""
        for vectors, mask in self.code.vector_counts(self.lanes - self.whole, self.most_vectors):
            yield _Position(self.code.constant(0), self.whole, vectors, mask)

    def _rows(self, start: _Position) -> Iterator[tuple[_Position, _Known]]:
        known = self._literal_terms(start)
        with self.code.loop(0, self.rows) as row:
            yield start._replace(row=row), known

    def _inner_loop(self, start: _Position, totals: Iterable[Total] = ()) -> Iterator[_Position]:
        code = self.code
        if self.form.inner == "rows":
            yield from (start._replace(row=row) for row in in_runs(code, totals, self.rows))
        elif self.level[self.root]:
            whole = self.lanes & -code.lanes
            yield from (start._replace(lane=at) for at in in_runs(code, totals, whole, code.lanes))
            with code.when(whole < self.lanes):
                yield start._replace(lane=whole, mask=code.first_lanes(self.lanes - whole))
        elif start.mask is None:
            with code.loop(0, self.whole, start.vectors * code.lanes) as lane:
                yield start._replace(lane=lane)
        else:
            yield start

    def _literal_terms(self, start: _Position) -> _Known:
        known: _Known = {}
        for index in sorted(self.literal_only):
            self._compute(index, known, start)
        return known

    def _reduce(self, level: int, known: _Known, start: _Position) -> None:
        """Make the pass that gives the reductions of `level`."""
        along_lanes = self.form.inner == "lanes"
        reductions = {
            index: REDUCTIONS[self.terms[index].name]
            for index in self.live
            if self.level[index] == level and self.terms[index].name in REDUCTIONS
        }
        if not reductions:
            return
        totals = {index: self._total(index, start) for index in reductions}
        for here in self._inner_loop(start, totals.values()):
            values = self._restored(known, here, level)
            for index, reduction in reductions.items():
                value = self._compute(self.terms[index].arguments[0], values, here)
                if along_lanes and here.mask is not None:
                    value = value.where(here.mask, reduction.start)
                totals[index].add(value)
            if self.saved is not None and self.level[self.saved] + 1 == level:
                self._store(values[self.saved], here)
        for index, reduction in reductions.items():
            total = totals[index].result()
            total = total.across(reduction.combine) if along_lanes else total
            if reduction.averages:
                total *= 1.0 / (self.lanes if along_lanes else self.rows).to_float64()
            known[index] = total.narrowed()

    def _total(self, index: int, start: _Position) -> Total:
        name, (argument,), _, _ = self.terms[index]
        reduction = REDUCTIONS[name]
        initial = self._filled(reduction.start, start)
        if not reduction.is_sum:
            return Total(self.code, reduction, initial)
        return LongSum(self.code, reduction, initial, exact=not _is_magnitude(self.terms[argument]))

    def _term_to_save(self) -> int | None:
        """An exponential that the last reduction computes, and from which the result follows.

        Its pass leaves it in the result's memory, so that a Softmax computes it only once.
        """
        top = self.level[self.root]
        last = [self.terms[i] for i in self.live if self.level[i] == top]
        summed = [term.arguments[0] for term in last if term.name in REDUCTIONS]
        for index in summed:
            if self.terms[index].name == "Exp" and index in self.moving:
                needed = self._sources([self.root], stop=index) & self.moving
                if index in needed and all(self.terms[i].name != "operand" for i in needed):
                    return index
        return None

    def _restored(self, known: _Known, here: _Position, level: int) -> _Known:
        values = dict(known)
        if self.saved is not None and self.level[self.saved] + 1 < level:
            values[self.saved] = self._load_vectors(self._at(here), here)
        return values

    def _sources(
        self, roots: Iterable[int], *, through_reductions: bool = False, stop: int = -1
    ) -> set[int]:
        found = set(roots)
        for index in reversed(range(len(self.terms))):
            term = self.terms[index]
            if (
                index in found
                and index != stop
                and (through_reductions or term.name not in REDUCTIONS)
            ):
                found.update(term.arguments)
        return found

    def _compute(self, index: int, known: _Known, here: _Position) -> Any:
        if index not in known:
            name, arguments, attributes, number = self.terms[index]
            if name == "literal":
                known[index] = self._filled(self.literals[number], here)
            elif name == "operand":
                known[index] = self._load(number, here)
            else:
                values = [self._compute(argument, known, here) for argument in arguments]
                known[index] = FORMULAS[name](*values, **dict(attributes))
        return known[index]

    def _load(self, number: int, here: _Position) -> Float:
        start, row_stride = self.operands[number]
        row = start + here.row * row_stride
        if self.form.operands[number].lanes:
            return self._load_vectors(row + here.lane, here)
        value = row[0]
        return self._filled(value.to_float() if isinstance(value, Int) else value, here)

    def _filled(self, value: Float | float, here: _Position) -> Float:
        return self.code.vector(value, self.code.lanes << (here.vectors - 1).bit_length())

    def _load_vectors(self, start: Pointer[Float], here: _Position) -> Float:
        lanes, vectors = self.code.lanes, self._vectors(here)
        if start.dtype.itemsize == 1:  # A mask would be slow, and such buffers have room to spare.
            vectors = [(at, None) for at, _ in vectors]
        return Float.joined([(start + at).load_floats(lanes, mask) for at, mask in vectors])

    def _store(self, value: Float, here: _Position) -> None:
        start, lanes = self._at(here), self.code.lanes
        vectors = self._vectors(here)
        is_whole = value.lanes == here.vectors * lanes and (self.form.padded or here.mask is None)
        if start.dtype.itemsize == 1 and is_whole:  # Narrowed together, they need fewer shuffles.
            vectors, lanes = [(0, None)], value.lanes
        for at, mask in vectors:
            if at * start.dtype.itemsize % CACHE_LINE == 0:
                self._fetch_ahead(start + at, here)
            vector = value.shuffle(value, range(at, at + lanes))
            (start + at).store(vector, None if self.form.padded else mask)

    def _fetch_ahead(self, result: Pointer[Float], here: _Position) -> None:
        """Stores miss the cache one at a time; prefetches overlap."""
        if not self.level[self.root]:
            (result + self.lead).prefetch()
        elif self.form.inner == "rows":  # The next columns, which are often the operand's too.
            (result + here.vectors * self.code.lanes).prefetch(level=2)

    def _vectors(self, here: _Position) -> list[tuple[int, Mask | None]]:
        *whole, last = range(0, here.vectors * self.code.lanes, self.code.lanes)
        return [*((at, None) for at in whole), (last, here.mask)]

    def _at(self, here: _Position) -> Pointer[Float]:
        start, row_stride = self.result
        return start + here.row * row_stride + here.lane


def _vectors_together(terms: tuple[Term, ...], registers: int) -> int:
    """With one vector at a time, each step of a formula would wait for the one before."""
    if len(terms) > _LONG_FORMULA or any(term.name in ("Sin", "Cos") for term in terms):
        return 1
    return 4 if has_long_chain(terms) else registers // 8


def has_long_chain(terms: tuple[Term, ...]) -> bool:
    return any(term.name in _LONG_CHAINS for term in terms)


def _is_magnitude(term: Term) -> bool:
    """Whether it is never negative, as what a Softmax, a variance or a norm adds up."""
    if term.name in ("Mul", "product"):
        return term.arguments[0] == term.arguments[1]
    return term.name in ("Exp", "Abs", "to_float") or term.attributes == (("exponent", 2.0),)
