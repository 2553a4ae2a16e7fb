"""Attention's usual case, a Softmax, in one pass over the keys.

Keys come a block at a time, so that their scores stay in the first cache level. Each query keeps
its highest score so far, and its sums are scaled down when that rises. They are divided last.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Literal, TypeAlias

import numpy as np

from ortlite.codegen.builder import Code
from ortlite.codegen.functions import EXP_IS_ZERO, exp_of_negative
from ortlite.codegen.jit import generated
from ortlite.codegen.memory import Pointer
from ortlite.codegen.values import Float, Int, Mask
from ortlite.kernels.cpu.products.non_finite import Witness
from ortlite.kernels.cpu.products.scores import Adjuster, Adjustment, adjust_scores
from ortlite.kernels.cpu.products.tiles import BLOCK, SPARE_ROWS, call_strided_tile
from ortlite.kernels.cpu.tiling import PANEL
from ortlite.plan.expression import Term

_TOGETHER = 4  # exponentials, so that no step of one waits for the step before
OWN_ROWS = 3 + BLOCK + SPARE_ROWS  # of scratch: see _Task
LOWEST = float(np.finfo(np.float32).min)

# An element that does not overflow when multiplied by this is under 2**29. Any score of such
# elements is moderate, and a mask buries a key if it takes every such score below _BURIED.
_IMMODERATE, _MODERATE_SCORES, _BURIED = 2.0**100, (-(2.0**90), 2.0**90), -(2.0**100)
_FEWEST_BURIED = 6  # To score fewer is quicker than to check them.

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
        self.stride, self._code = code.integer(f"{name}_stride"), code

    def show(self, witness: Witness, first: Int, count: Int, times: float = 1.0) -> None:
        """Some keys' elements. If none are adjacent, it sees NaN: to read them would not pay."""
        code, along_keys = self._code, self.key_stride.equals(1)
        is_adjacent = along_keys | self.stride.equals(1)
        witness.see([code.vector(0.0).where(is_adjacent, math.nan)])
        start = self.start + first * self.key_stride
        step = self.stride.where(along_keys, self.key_stride)
        with code.when(is_adjacent), code.loop(0, self.width.where(along_keys, count)) as line:
            witness.see_all(start + line * step, count.where(along_keys, self.width), times)


class _Task:
    """One panel of queries. They, and the sums that are the result, lie in scratch memory."""

    def __init__(self, code: Code) -> None:
        self.code, self.lanes = code, code.integer("lanes")
        self.keys, self.values = _Matrix(code, "keys"), _Matrix(code, "values")
        self.queries, self.sums = code.floats(name="queries"), code.floats(name="sums")
        own = code.floats(name="own")
        self.peaks, self.earlier_peaks, self.totals = (own + row * PANEL for row in range(3))
        self.scores = own + 3 * PANEL

    def vectors(self, lanes: Int | int | None = None) -> Iterator[Int]:
        with self.code.loop(0, self.lanes if lanes is None else lanes, self.code.lanes) as lane:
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
def softmax_attention(code: Code, adjustment: Adjustment, kind: SoftmaxKind) -> None:
    """It takes the arguments of an `Adjuster` too."""
    task, key_count = _Task(code), code.integer("key_count")
    for lane in task.vectors():
        (task.peaks + lane).store(code.vector(LOWEST))  # -inf less itself would be NaN
        (task.totals + lane).store(code.vector(0.0))
        with code.loop(0, task.values.width) as row:
            (task.sums + row * PANEL + lane).store(code.vector(0.0))
    done = code.variable(code.constant(0))
    with code.repeat() as leave:
        first = done.get()
        leave(first >= key_count)
        count = scored = (key_count - first).at_most(BLOCK)
        if adjustment.along_lanes and adjustment.is_monotonic:
            count, scored = _next_keys(task, adjustment, first, count)
        with code.when(scored > 0):
            _attend(task, adjustment, first, scored)
        done.set(first + count)
    for lane in task.vectors():
        total = task.load(task.totals + lane)
        task.scale_sums(lane, 1.0 / total)
        if kind == "guarded":
            _replace_undefined(task, lane, ~(total > 0.0), key_count)


def _attend(task: _Task, adjustment: Adjustment, first: Int, count: Int) -> None:
    code, keys, values = task.code, task.keys, task.values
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
    code.call_by_name(adjust_scores(adjustment), {**places, "first": first, "count": count})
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


def _next_keys(task: _Task, adjustment: Adjustment, first: Int, most: Int) -> tuple[Int, Int]:
    """How many keys to take, and how many of those need scores: all, or none.

    Last keys that a mask buries are left for a block of their own. That needs no scores once every
    query has met a key which is not buried, if no operand is huge, inf or NaN.
    """
    code, adjuster = task.code, Adjuster(task.code, adjustment)
    shown = code.variable(most)
    with code.repeat() as leave:
        leave(shown.get().equals(0))
        masks = adjuster.rows_of(first + shown.get() - 1)
        for lane in task.vectors(task.lanes if any(adjustment.along_lanes) else 1):
            edge = code.first_lanes(task.lanes - lane)
            low, high = (
                adjuster.adjusted(code.vector(x), masks, lane, edge) for x in _MODERATE_SCORES
            )
            leave(task.any_query(~((low < _BURIED) & (high < _BURIED)), lane))
        shown.set(shown.get() - 1)

    is_cut = (shown.get() > 0) & (most - shown.get() >= _FEWEST_BURIED)
    count = shown.get().where(is_cut, most)
    scored = code.variable(count)
    with code.when(shown.get().equals(0)):
        witness = Witness(code)
        for matrix in (task.keys, task.values):
            matrix.show(witness, first, count, times=_IMMODERATE)
        for lane in task.vectors():
            edge = code.first_lanes(task.lanes - lane)
            has_no_peak = edge & (task.load(task.peaks + lane) < _BURIED / 2)
            witness.see([code.vector(math.nan).where(has_no_peak, 0.0)])
        with code.loop(0, task.keys.width) as row:
            witness.see_all(task.queries + row * PANEL, task.lanes, times=_IMMODERATE)
        scored.set(count.where(witness.suspects(), 0))
    return count, scored.get()


def _keys_that_count(task: _Task, first: Int, count: Int) -> Int:
    """`count`, less the last keys if their weights are all 0, as under a milder mask.

    They do count if a value of theirs is inf or NaN, since 0 times that is NaN.
    """
    code = task.code
    kept = code.variable(count)
    with code.repeat() as leave:
        leave(kept.get().equals(0))
        for lane in task.vectors():
            score = task.load(task.scores + (kept.get() - 1) * PANEL + lane)
            leave(task.any_query(~(score - task.load(task.peaks + lane) < EXP_IS_ZERO), lane))
        kept.set(kept.get() - 1)
    with code.when(kept.get() < count):
        task.values.show(witness := Witness(code), first + kept.get(), count - kept.get())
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
