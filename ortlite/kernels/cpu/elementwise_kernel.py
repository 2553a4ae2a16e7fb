"""The loops that compute an expression over a tile.

There is an outer loop and an inner one, and reductions run along the inner. Each level of them is
one more pass, which works out again what it needs. A term that stays the same along a loop is
computed before it.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, Literal, NamedTuple, TypeAlias

from ortlite.codegen.builder import Code
from ortlite.codegen.jit import generated
from ortlite.codegen.memory import Pointer
from ortlite.codegen.target import CACHE_LINE
from ortlite.codegen.values import Float, Int, Mask
from ortlite.kernels.cpu.expression import Term
from ortlite.kernels.cpu.formulas import FORMULAS, REDUCTIONS
from ortlite.kernels.cpu.tiling import PANEL
from ortlite.kernels.cpu.views import ITEM

_ROWS_AHEAD = 4  # in a panel; a wider tile looks along its row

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
    fetches_ahead: bool  # Stores miss the cache one at a time; prefetches overlap.


class _Position(NamedTuple):
    row: Int
    lane: Int
    width: int
    mask: Mask | None = None


@generated
def elementwise_kernel(code: Code, terms: tuple[Term, ...], form: Form) -> None:
    """Takes rows, lanes, the literals, and an address and row stride for the result and operands.

    The result may be an operand too.
    """
    _Loops(code, terms, form).write()


class _Loops:
    def __init__(self, code: Code, terms: tuple[Term, ...], form: Form) -> None:
        self.code, self.terms, self.form = code, terms, form
        self.rows, self.lanes, self.literals = code.integer(), code.integer(), code.floats()
        self.result = (code.floats(), code.integer())
        self.operands = [(code.floats(), code.integer()) for _ in form.operands]
        self.lead = (self.result[1] * _ROWS_AHEAD).where(self.lanes <= PANEL, 2 * PANEL)
        # With one vector at a time, each step of a formula would wait for the one before.
        self.wide = code.lanes * (code.target.registers // 8)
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
        self.saved = self._term_to_save()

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
        if self.form.inner == "lanes":
            known = self._literal_terms(code.lanes)
            with code.loop(0, self.rows) as row:
                yield _Position(row, zero, code.lanes), known
            return
        whole = self.lanes & -self.wide
        with code.loop(0, whole, self.wide) as lane:
            yield _Position(zero, lane, self.wide), self._literal_terms(self.wide)
        with code.loop(whole, self.lanes, code.lanes) as lane:
            mask = code.first_lanes(self.lanes - lane)
            yield _Position(zero, lane, code.lanes, mask), self._literal_terms(code.lanes)

    def _inner_loop(self, start: _Position) -> Iterator[_Position]:
        if self.form.inner == "rows":
            with self.code.loop(0, self.rows) as row:
                yield start._replace(row=row)
            return
        whole = self.code.constant(0)
        if not self.level[self.root]:
            whole = self.lanes & -self.wide
            with self.code.loop(0, whole, self.wide) as lane:
                yield start._replace(lane=lane, width=self.wide)
        for lane, mask in self.code.vectors(self.lanes - whole):
            yield start._replace(lane=whole + lane, mask=mask)

    def _literal_terms(self, width: int) -> _Known:
        known: _Known = {}
        anywhere = _Position(self.code.constant(0), self.code.constant(0), width)
        for index in sorted(self.literal_only):
            self._compute(index, known, anywhere)
        return known

    def _reduce(self, level: int, known: _Known, start: _Position) -> None:
        """Make the pass that gives the reductions of `level`."""
        code, along_lanes = self.code, self.form.inner == "lanes"
        reductions = {
            index: REDUCTIONS[self.terms[index].name]
            for index in self.live
            if self.level[index] == level and self.terms[index].name in REDUCTIONS
        }
        if not reductions:
            return
        totals = {
            i: code.variable(code.vector(r.start, start.width)) for i, r in reductions.items()
        }
        for here in self._inner_loop(start):
            values = self._restored(known, here, level)
            for index, reduction in reductions.items():
                value = self._compute(self.terms[index].arguments[0], values, here)
                if along_lanes and here.mask is not None:
                    value = value.where(here.mask, reduction.start)
                totals[index].set(reduction.combine(totals[index].get(), value))
            if self.saved is not None and self.level[self.saved] + 1 == level:
                self._store(values[self.saved], here)
        for index, reduction in reductions.items():
            total = totals[index].get()
            total = total.across(reduction.combine) if along_lanes else total
            count = self.lanes if along_lanes else self.rows
            known[index] = total / count.to_float() if reduction.averages else total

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
        values = {index: value.repeated(here.width) for index, value in known.items()}
        if self.saved is not None and self.level[self.saved] + 1 < level:
            values[self.saved] = self._at(here).load(here.width, here.mask)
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
                known[index] = self.code.vector(self.literals[number], here.width)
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
            return (row + here.lane).load(here.width, here.mask)
        return self.code.vector(row[0], here.width)

    def _store(self, value: Float, here: _Position) -> None:
        if self.form.fetches_ahead:
            for lane in range(0, here.width, CACHE_LINE // ITEM):
                (self._at(here) + self.lead + lane).prefetch()
        self._at(here).store(value, None if self.form.padded else here.mask)

    def _at(self, here: _Position) -> Pointer[Float]:
        start, row_stride = self.result
        return start + here.row * row_stride + here.lane
