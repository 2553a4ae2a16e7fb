"""The exponentials of Softmax attention, which turn a strip's scores into weights.

A query's weights may share any factor, since they are divided by their sum. So its peak need not be
taken off each score: a power of two comes off each weight's exponent, for nothing.
"""

from __future__ import annotations

import math

from ortlite.codegen.functions import MOST_HALVINGS, exp_of_negative, scaled_exp
from ortlite.codegen.memory import Pointer
from ortlite.codegen.values import Float, Int
from ortlite.kernels.cpu.products.attention_task import AttentionTask

_TOGETHER = 4  # exponentials, so that no step of one waits for the step before


class _Level:
    """Weights follow `exp(score - base) / 2**halvings`. Only a peak far from 0 is a base."""

    def __init__(self, peak: Float) -> None:
        self.is_far = abs(peak) > MOST_HALVINGS * math.log(2)
        self.base = peak.where(self.is_far, 0.0)
        self.halvings = ((peak - self.base) * math.log2(math.e)).ceil()  # No weight is over 1.

    def __sub__(self, other: _Level) -> Float:
        return (self.base - other.base) + (self.halvings - other.halvings) * math.log(2)


def exponentiate(task: AttentionTask, strip: Int, count: Int) -> None:
    """Weigh `count` keys, and bring the earlier sums to their level."""
    code = task.code
    for lane, scores in task.of_strip(strip):
        level, total = _Level(task.load(task.peaks + lane)), task.totals + lane
        added = _weigh(task, scores, count, level)
        drop, earlier = _Level(task.load(task.earlier_peaks + lane)) - level, task.load(total)
        moves = ~drop.equals(0.0) & (earlier > 0.0)
        factor = exp_of_negative(drop).where(moves, 1.0)
        total.store(added + earlier * factor)
        with code.when(moves.bits() > 0):
            for _, sums in task.sums.column(lane):
                sums.store(task.load(sums) * factor)


def _weigh(task: AttentionTask, scores: Pointer[Float], count: Int, level: _Level) -> Float:
    """One vector of queries, in place. Returns the sum of each one's weights."""
    code, pitch = task.code, task.pitch
    with code.when(level.is_far.bits() > 0), code.loop(0, count) as key:
        row = scores + key * pitch
        row.store(task.load(row) - level.base)
    for spare in range(_TOGETHER - 1):
        (scores + (count + spare) * pitch).store(code.vector(-math.inf))
    weight_of = scaled_exp(Float.joined([level.halvings] * _TOGETHER))
    totals = [code.variable(code.vector(0.0)) for _ in range(2)]  # More would spill.
    with code.loop(0, count, _TOGETHER) as first:
        rows = [scores + (first + n) * pitch for n in range(_TOGETHER)]
        joined = weight_of(Float.joined([task.load(row) for row in rows]))
        for n, row in enumerate(rows):
            weights = joined.shuffle(joined, range(n * code.lanes, (n + 1) * code.lanes))
            row.store(weights)
            totals[n % 2].set(totals[n % 2].get() + weights)
    return totals[0].get() + totals[1].get()
