"""Attention's usual case, a Softmax, in one pass over the keys.

Keys come a block at a time, and meet the queries strip by strip. Each query keeps its highest score
so far, and its sums are scaled down when that rises. They are divided last.
"""

from __future__ import annotations

import math
from typing import Literal, TypeAlias

import numpy as np

from ortlite.codegen.builder import Code
from ortlite.codegen.functions import EXP_IS_ZERO
from ortlite.codegen.jit import generated
from ortlite.codegen.values import Int, Mask
from ortlite.kernels.cpu.products.attention_task import AttentionTask, keys_in_block
from ortlite.kernels.cpu.products.attention_tiles import multiply_strip, score_keys
from ortlite.kernels.cpu.products.attention_weights import exponentiate
from ortlite.kernels.cpu.products.non_finite import Witness
from ortlite.kernels.cpu.products.scores import Adjuster, Adjustment, query_scale
from ortlite.kernels.cpu.products.tiles import Lookahead
from ortlite.kernels.cpu.tiling import PANEL
from ortlite.plan.expression import Term

_ROWS_AHEAD = 8  # of the next queries and of the result, for each strip and block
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


@generated
def softmax_attention(code: Code, adjustment: Adjustment, kind: SoftmaxKind) -> None:
    """It takes the arguments of an `Adjuster` and a `Lookahead` too."""
    code.align_stack()
    task, key_count = AttentionTask(code), code.integer("key_count")
    scale, lookahead = query_scale(code), Lookahead(code)
    for lane in task.vectors():
        (task.peaks + lane).store(code.vector(LOWEST))  # -inf less itself would be NaN
        (task.totals + lane).store(code.vector(0.0))
        for row, queries in task.queries.column(lane):
            queries.store(task.load(task.panel + row * PANEL + lane) * scale)
    done, scanned = code.variable(code.constant(0)), code.variable(code.constant(0))
    with code.repeat() as leave:
        first = done.get()
        leave(first >= key_count)
        count = scored = (key_count - first).at_most(keys_in_block(code.target))
        if adjustment.along_lanes and adjustment.is_monotonic:
            known = scanned.get() - first
            scanned.set(first + count)
            count, scored = _next_keys(task, adjustment, first, count, known)
        with code.when(scored > 0), code.loop(0, task.lanes, task.pitch) as strip:
            lookahead.fetch_rows(_ROWS_AHEAD)
            _attend(task, adjustment, strip, first, scored)
        done.set(first + count)
    for lane in task.vectors():
        total = task.load(task.totals + lane)
        factor = 1.0 / total
        for row, sums in task.sums.column(lane):
            (task.panel + row * PANEL + lane).store(task.load(sums) * factor)
        if kind == "guarded":
            _replace_undefined(task, lane, ~(total > 0.0), key_count)


def _attend(
    task: AttentionTask, adjustment: Adjustment, strip: Int, first: Int, count: Int
) -> None:
    code, keys, values = task.code, task.keys, task.values
    lanes = (task.lanes - strip).at_most(task.pitch)
    for lane, _ in task.of_strip(strip):
        (task.earlier_peaks + lane).store(task.load(task.peaks + lane))
    code.call_by_name(
        score_keys(adjustment),
        {
            "matrix": keys.start + first * keys.key_stride,
            "rows": count,
            "row_stride": keys.key_stride,
            "depth": keys.width,
            "depth_stride": keys.stride,
            "strip": task.queries.at(strip),
            "lanes": lanes,
            "result": task.scores,
            "peaks": task.peaks + strip,
            "first": first,
            "lane": strip,
        },
    )
    # The first block must write the sums.
    count = _keys_that_count(task, strip, first, count).at_least(1 - first)
    with code.when(count > 0):
        exponentiate(task, strip, count)
        code.call_by_name(
            multiply_strip(),
            {
                "matrix": values.start + first * values.key_stride,
                "rows": values.width,
                "row_stride": values.stride,
                "depth": count,
                "depth_stride": values.key_stride,
                "strip": task.scores,
                "lanes": lanes,
                "result": task.sums.at(strip),
                "adds": first,
            },
        )


def _next_keys(
    task: AttentionTask, adjustment: Adjustment, first: Int, most: Int, known: Int
) -> tuple[Int, Int]:
    """How many keys to take, and how many of those need scores: all, or none.

    Last keys that a mask buries are left for a block of their own. That needs no scores once every
    query has met a key which is not buried, if no operand is huge, inf or NaN. The first keys
    may be `known` to be buried, since the block before left them.
    """
    code, adjuster = task.code, Adjuster(task.code, adjustment)
    shown = code.variable(most)
    with code.repeat() as leave:
        leave(shown.get() <= known)
        masks = adjuster.rows_of(first + shown.get() - 1)
        for lane in task.vectors(task.lanes if any(adjustment.along_lanes) else code.lanes):
            edge = code.first_lanes(task.lanes - lane)
            low, high = (
                adjuster.adjusted(code.vector(x), masks, lane, edge) for x in _MODERATE_SCORES
            )
            leave(task.any_query(~((low < _BURIED) & (high < _BURIED)), lane))
        shown.set(shown.get() - 1)
    shown.set(shown.get().where(shown.get() > known, 0))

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
            witness.see_all(task.panel + row * PANEL, task.lanes, times=_IMMODERATE)
        scored.set(count.where(witness.suspects(), 0))
    return count, scored.get()


def _keys_that_count(task: AttentionTask, strip: Int, first: Int, count: Int) -> Int:
    """`count`, less the last keys if their weights are all 0, as under a milder mask.

    They do count if a value of theirs is inf or NaN, since 0 times that is NaN.
    """
    code = task.code
    kept = code.variable(count)
    with code.repeat() as leave:
        leave(kept.get().equals(0))
        for lane, scores in task.of_strip(strip):
            score = task.load(scores + (kept.get() - 1) * task.pitch)
            leave(task.any_query(~(score - task.load(task.peaks + lane) < EXP_IS_ZERO), lane))
        kept.set(kept.get() - 1)
    with code.when(kept.get() < count):
        task.values.show(witness := Witness(code), first + kept.get(), count - kept.get())
        kept.set(count.where(witness.suspects(), kept.get()))
    return kept.get()


def _replace_undefined(task: AttentionTask, lane: Int, undefined: Mask, key_count: Int) -> None:
    """A Softmax is NaN for all keys of a query or for none, so each weight is then the literal."""
    code, values = task.code, task.values
    weight = code.floats(name="guard")[0]
    with code.when(task.any_query(undefined, lane)), code.loop(0, values.width) as row:
        total = code.variable(weight.widened().filled(0.0))
        with code.loop(0, key_count) as key:
            value = values.start[row * values.stride + key * values.key_stride]
            total.set(total.get() + (weight * value).widened())
        sums = task.panel + row * PANEL + lane
        sums.store(code.vector(total.get().narrowed()).where(undefined, task.load(sums)))
