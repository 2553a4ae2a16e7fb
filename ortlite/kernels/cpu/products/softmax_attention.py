"""Attention's usual case, a Softmax, in one pass over the keys.

Keys come a block at a time, so that their scores stay in the first cache level. Each query keeps
its highest score so far, and its sums are scaled down when that rises. They are divided last.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, Literal, TypeAlias

import numpy as np

from ortlite.codegen.builder import Code
from ortlite.codegen.functions import EXP_IS_ZERO, exp_of_negative
from ortlite.codegen.jit import Kernel, generated
from ortlite.codegen.memory import Pointer
from ortlite.codegen.values import Float, Int, Mask
from ortlite.kernels.cpu.elementwise.formulas import FORMULAS
from ortlite.kernels.cpu.products.non_finite import Witness
from ortlite.kernels.cpu.products.tiles import BLOCK, SPARE_ROWS, call_strided_tile
from ortlite.kernels.cpu.tiling import PANEL
from ortlite.plan.expression import Term

_TOGETHER = 4  # exponentials, so that no step of one waits for the step before
OWN_ROWS = 3 + BLOCK + SPARE_ROWS  # of scratch: see _Task
LOWEST = float(np.finfo(np.float32).min)

SoftmaxKind: TypeAlias = Literal["plain", "guarded"]

_SOFTMAX = (
    Term("operand"),
    Term("peak", (0,)),
    Term("Sub", (0, 1)),
    Term("Exp", (2,)),
    Term("ReduceSum", (3,)),
    Term("Reciprocal", (4,)),
    Term("product", (3, 5)),
)
_GUARD = (Term("IsNaN", (6,)), Term("literal"), Term("Where", (7, 8, 6)))


def softmax_kind(terms: tuple[Term, ...]) -> SoftmaxKind | None:
    """A "guarded" one puts a literal in the place of NaN, as PyTorch does for a masked query."""
    return "plain" if terms == _SOFTMAX else "guarded" if terms == _SOFTMAX + _GUARD else None


class _Matrix:
    """The arguments for keys or values, which have a row for each key."""

    def __init__(self, code: Code, name: str) -> None:
        self.start, self.width = code.floats(name=name), code.integer(f"{name}_width")
        self.key_stride = code.integer(f"{name}_key_stride")
        self.stride = code.integer(f"{name}_stride")


class _Task:
    """One panel of queries. They, and the sums that are the result, lie in scratch memory."""

    def __init__(self, code: Code) -> None:
        self.code, self.lanes = code, code.integer("lanes")
        self.keys, self.values = _Matrix(code, "keys"), _Matrix(code, "values")
        self.queries, self.sums = code.floats(name="queries"), code.floats(name="sums")
        own = code.floats(name="own")
        self.peaks, self.earlier_peaks, self.totals = (own + row * PANEL for row in range(3))
        self.scores = own + 3 * PANEL

    def vectors(self) -> Iterator[Int]:
        with self.code.loop(0, self.lanes, self.code.lanes) as lane:
            yield lane

    def load(self, start: Pointer[Float]) -> Float:
        return start.load(self.code.lanes)

    def any_query(self, condition: Mask, lane: Int) -> Mask:
        return (condition & self.code.first_lanes(self.lanes - lane)).bits() > 0

    def scale_sums(self, lane: Int, factor: Float) -> None:
        with self.code.loop(0, self.values.width) as row:
            sums = self.sums + row * PANEL + lane
            sums.store(self.load(sums) * factor)


@generated
def softmax_attention(code: Code, adjust: Kernel, kind: SoftmaxKind) -> None:
    """`adjust` is an `adjust_scores`, whose own arguments this takes too."""
    task, key_count = _Task(code), code.integer("key_count")
    keys, values = task.keys, task.values

    for lane in task.vectors():
        (task.peaks + lane).store(code.vector(LOWEST))  # -inf less itself would be NaN
        (task.totals + lane).store(code.vector(0.0))
        with code.loop(0, values.width) as row:
            (task.sums + row * PANEL + lane).store(code.vector(0.0))
    with code.loop(0, key_count, BLOCK) as first:
        count = (key_count - first).at_most(BLOCK)
        with code.loop(0, keys.width, BLOCK) as feature:
            call_strided_tile(
                code,
                lanes=task.lanes,
                block_number=feature,
                features=(keys.width - feature).at_most(BLOCK),
                slice=task.queries + feature * PANEL,
                sums=task.scores,
                rows=count,
                values=keys.start + (first * keys.key_stride + feature * keys.stride),
                row_stride=keys.key_stride,
                depth_stride=keys.stride,
            )
        for lane in task.vectors():
            (task.earlier_peaks + lane).store(task.load(task.peaks + lane))
        places = {"scores": task.scores, "peaks": task.peaks}
        code.call_by_name(adjust, {**places, "first": first, "count": count})
        count = _keys_that_count(task, first, count)
        with code.when(count > 0):
            _exponentiate(task, count)
            call_strided_tile(
                code,
                lanes=task.lanes,
                block_number=1,
                features=count,
                slice=task.scores,
                sums=task.sums,
                rows=values.width,
                values=values.start + first * values.key_stride,
                row_stride=values.stride,
                depth_stride=values.key_stride,
            )
    for lane in task.vectors():
        total = task.load(task.totals + lane)
        task.scale_sums(lane, 1.0 / total)
        if kind == "guarded":
            _replace_undefined(task, lane, ~(total > 0.0), key_count)


def _keys_that_count(task: _Task, first: Int, count: Int) -> Int:
    """`count`, less the last keys if their weights are all 0, as under a padding or causal mask.

    They do count if a value of theirs is inf or NaN, since 0 times that is NaN.
    """
    code, values = task.code, task.values
    kept = code.variable(count)
    with code.repeat() as leave:
        leave(kept.get().equals(0))
        for lane in task.vectors():
            score = task.load(task.scores + (kept.get() - 1) * PANEL + lane)
            leave(task.any_query(~(score - task.load(task.peaks + lane) < EXP_IS_ZERO), lane))
        kept.set(kept.get() - 1)

    dropped, along_keys = count - kept.get(), values.key_stride.equals(1)
    with code.when(~along_keys & ~values.stride.equals(1)):
        kept.set(count)
    with code.when(kept.get() < count):
        start, witness = values.start + (first + kept.get()) * values.key_stride, Witness(code)
        step = values.stride.where(along_keys, values.key_stride)
        with code.loop(0, values.width.where(along_keys, dropped)) as line:
            witness.see_all(start + line * step, dropped.where(along_keys, values.width))
        kept.set(count.where(witness.suspects(), kept.get()))
    return kept.get()


def _exponentiate(task: _Task, count: Int) -> None:
    """Turn scores into weights, and bring the earlier sums to their scale."""
    code = task.code
    for lane in task.vectors():
        peak, scores = task.load(task.peaks + lane), task.scores + lane
        for spare in range(_TOGETHER - 1):
            (scores + (count + spare) * PANEL).store(code.vector(-math.inf))
        total, witness = task.totals + lane, Witness(code)
        with code.loop(0, count, _TOGETHER) as first:
            rows = [scores + (first + n) * PANEL for n in range(_TOGETHER)]
            joined = exp_of_negative(Float.joined([task.load(row) - peak for row in rows]))
            weights = [
                joined.shuffle(joined, range(at, at + code.lanes))
                for at in range(0, joined.lanes, code.lanes)
            ]
            for row, weight in zip(rows, weights, strict=True):
                row.store(weight)
            witness.see(weights)
        drop, earlier = task.load(task.earlier_peaks + lane) - peak, task.load(total)
        witness.report(total)
        shrinks = (drop < 0.0) & (earlier > 0.0)
        factor = exp_of_negative(drop).where(shrinks, 1.0)
        total.store(task.load(total) + earlier * factor)
        with code.when(shrinks.bits() > 0):
            task.scale_sums(lane, factor)


def _replace_undefined(task: _Task, lane: Int, undefined: Mask, key_count: Int) -> None:
    """A Softmax is NaN for all keys of a query or for none, so each weight is then the literal."""
    code, values = task.code, task.values
    weight = code.floats(name="guard")[0]
    with code.when(task.any_query(undefined, lane)), code.loop(0, values.width) as row:
        total = code.variable(weight.widened().filled(0.0))
        with code.loop(0, key_count) as key:
            value = values.start[row * values.stride + key * values.key_stride]
            total.set(total.get() + (weight * value).widened())
        sums = task.sums + row * PANEL + lane
        sums.store(code.vector(total.get().narrowed()).where(undefined, task.load(sums)))


@generated
def adjust_scores(code: Code, terms: tuple[Term, ...], along_lanes: tuple[bool, ...]) -> None:
    """Apply an expression to the scores of a block of keys, and raise the peaks to them.

    Its other operands, the masks, each vary `along_lanes` or do not.
    """
    scores, peaks = code.floats(name="scores"), code.floats(name="peaks")
    first, count, lanes = code.integer("first"), code.integer("count"), code.integer("lanes")
    table = code.floats(name="literals")
    literals = {t.number: code.vector(table[t.number]) for t in terms if t.name == "literal"}
    masks = [
        (code.floats(name=f"mask_{n}"), code.integer(f"mask_{n}_stride"), varies)
        for n, varies in enumerate(along_lanes)
    ]
    most = code.target.registers // 8 if len(terms) <= 16 else 1

    with code.loop(0, lanes, most * code.lanes) as lane:
        for vectors, last in code.vector_counts((lanes - lane).at_most(most * code.lanes), most):
            starts = [lane + n * code.lanes for n in range(vectors)]
            highest = [code.variable((peaks + at).load(code.lanes)) for at in starts]
            with code.loop(0, count) as row:
                rows = [(start + (first + row) * stride, varies) for start, stride, varies in masks]
                same = [None if varies else code.vector(start[0]) for start, varies in rows]
                for at, peak in zip(starts, highest, strict=True):
                    place, edge = scores + row * PANEL + at, last if at is starts[-1] else None
                    operands = [place.load(code.lanes)]
                    for (start, _), value in zip(rows, same, strict=True):
                        operands += [
                            (start + at).load(code.lanes, edge) if value is None else value
                        ]
                    score = evaluate(terms, operands, literals)
                    if len(terms) > 1:
                        place.store(score)
                    peak.set(peak.get().at_least(score))
            for at, peak in zip(starts, highest, strict=True):
                (peaks + at).store(peak.get())


def evaluate(terms: tuple[Term, ...], operands: list[Float], literals: dict[int, Float]) -> Any:
    known: list[Any] = []
    for name, arguments, attributes, number in terms:
        if name in ("operand", "literal"):
            known.append(operands[number] if name == "operand" else literals[number])
        else:
            known.append(FORMULAS[name](*[known[each] for each in arguments], **dict(attributes)))
    return known[-1]
