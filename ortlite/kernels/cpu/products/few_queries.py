"""Attention for a few queries, as in a decoder's step, which is bound by reading the cache.

So few would leave most lanes idle. Here a key's features lie along the lanes instead, as they do in
a cache, and then the scores of consecutive keys. Keys and values are each read as one stream.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from ortlite.codegen.builder import Code
from ortlite.codegen.functions import exp_of_negative
from ortlite.codegen.jit import generated
from ortlite.codegen.memory import Pointer
from ortlite.codegen.values import Float, Int, Mask
from ortlite.framework.rounding import round_up
from ortlite.kernels.cpu.products.scores import evaluate, query_scale
from ortlite.kernels.cpu.products.softmax_attention import LOWEST, SoftmaxKind
from ortlite.kernels.cpu.products.tiles import lane_totals
from ortlite.kernels.cpu.tiling import ITEM, LINE
from ortlite.plan.expression import Term
from ortlite.plan.views import View

_MOST_QUERIES = 8
_MOST_FEATURES = 256  # The loops over them are unrolled.
_KEYS_AT_ONCE = 16  # Their values stay in the first cache level for every query.
_KEYS_AHEAD = 32
_SUMS_AT_ONCE = 8  # vectors


def are_few_queries(queries: View, keys: View, values: View) -> bool:
    """`keys` has a column for each key, and `values` a row."""
    return (
        keys.strides[-2] == 1
        and values.strides[-1] == 1
        and queries.shape[-2] <= _MOST_QUERIES
        and max(queries.shape[-1], values.shape[-1]) <= _MOST_FEATURES
    )


def few_queries_scratch(query_count: int, key_count: int) -> int:
    """In bytes."""
    return ITEM * query_count * (_MOST_FEATURES + round_up(key_count, LINE))


class _Rows:
    """The arguments for a matrix whose rows have `width` adjacent elements."""

    def __init__(self, code: Code, name: str, width: int) -> None:
        self._code, self._width = code, width
        self._start, self._stride = code.floats(name=name), code.integer(f"{name}_stride")

    def __getitem__(self, row: Int) -> Pointer[Float]:
        return self._start + row * self._stride

    def parts(self) -> list[tuple[int, Mask | None]]:
        """Where each vector of a row starts, and its mask."""
        code, width = self._code, self._width
        return [
            (at, code.first_lanes(code.constant(width - at)) if at + code.lanes > width else None)
            for at in range(0, width, code.lanes)
        ]

    def fetch_ahead(self, first: Int, count: int, query: Int, query_count: Int) -> None:
        """Each query asks for its share of `count` later rows, so that memory is never idle."""
        with self._code.loop(query, count, query_count) as row:
            for line in range(0, self._width, LINE):
                (self[first + row + _KEYS_AHEAD] + line).prefetch()


class _Task:
    """One head. Scratch has a row for each query: its features, and then its scores."""

    def __init__(self, code: Code) -> None:
        self.code, self._scratch = code, code.floats(name="scratch")
        self.query_count, self.key_count = code.integer("query_count"), code.integer("key_count")
        self._pitch = ((self.key_count + (LINE - 1)) & -LINE) + _MOST_FEATURES

    def queries(self) -> Iterator[tuple[Int, Pointer[Float], Pointer[Float]]]:
        with self.code.loop(0, self.query_count) as query:
            features = self._scratch + query * self._pitch
            yield query, features, features + _MOST_FEATURES

    def vectors(self, scores: Pointer[Float]) -> Iterator[tuple[Int, Pointer[Float]]]:
        with self.code.loop(0, self.key_count, self.code.lanes) as first:
            yield first, scores + first


@generated
def attend_few_queries(
    code: Code,
    depth: int,
    width: int,
    terms: tuple[Term, ...],
    along_keys: tuple[bool, ...],
    kind: SoftmaxKind,
) -> None:
    """`terms` adjust the scores. Their other operands, the masks, vary `along_keys` or do not."""
    task = _Task(code)
    _score(task, depth)
    for query, _, scores in task.queries():
        _normalize(task, scores, _adjust(task, query, scores, terms, along_keys), kind)
    _weigh_values(task, width)


def _score(task: _Task, depth: int) -> None:
    code, lanes = task.code, task.code.lanes
    keys, given = _Rows(code, "keys", depth), _Rows(code, "queries", depth)
    stride, scale = code.integer("queries_feature_stride"), query_scale(code).lane(0)
    for query, features, _ in task.queries():
        (features + (depth - 1) // lanes * lanes).store(code.vector(0.0))
        with code.loop(0, depth) as feature:
            features[feature] = given[query][feature * stride] * scale
    with code.loop(0, task.key_count, lanes) as first:
        # Lanes past the last key repeat it.
        rows = [keys[(first + n).at_most(task.key_count - 1)] for n in range(lanes)]
        for query, features, scores in task.queries():
            keys.fetch_ahead(first, lanes, query, task.query_count)
            totals = [code.vector(0.0)] * lanes
            for at, mask in keys.parts():
                part = (features + at).load(lanes)
                totals = [
                    total + (row + at).load(lanes, mask) * part
                    for total, row in zip(totals, rows, strict=True)
                ]
            (scores + first).store(lane_totals(totals))


def _adjust(
    task: _Task,
    query: Int,
    scores: Pointer[Float],
    terms: tuple[Term, ...],
    along_keys: Sequence[bool],
) -> Float:
    """Returns the highest score, in every lane."""
    code, table = task.code, task.code.floats(name="literals")
    literals = {t.number: code.vector(table[t.number]) for t in terms if t.name == "literal"}
    masks = [
        code.floats(name=f"mask_{n}") + query * code.integer(f"mask_{n}_stride")
        for n in range(len(along_keys))
    ]
    peak = code.variable(code.vector(LOWEST))  # -inf less itself would be NaN
    for first, place in task.vectors(scores):
        is_key = code.first_lanes(task.key_count - first)
        operands = [place.load(code.lanes)] + [
            (mask + first).load(code.lanes, is_key) if varies else code.vector(mask[0])
            for mask, varies in zip(masks, along_keys, strict=True)
        ]
        score = evaluate(terms, operands, literals).where(is_key, -math.inf)
        place.store(score)
        peak.set(peak.get().at_least(score))
    return peak.get().across(Float.at_least)


def _normalize(task: _Task, scores: Pointer[Float], peak: Float, kind: SoftmaxKind) -> None:
    code = task.code
    sums = code.variable(code.vector(0.0))
    for _, place in task.vectors(scores):
        weights = exp_of_negative(place.load(code.lanes) - peak)
        place.store(weights)
        sums.set(sums.get() + weights)
    total = sums.get().across(Float.__add__)
    factor = 1.0 / total
    for _, place in task.vectors(scores):
        weights = place.load(code.lanes) * factor
        if kind == "guarded":
            weights = weights.where(total > 0.0, code.floats(name="guard")[0])
        place.store(weights)


def _weigh_values(task: _Task, width: int) -> None:
    """The sums take the place of the queries' features."""
    code, lanes = task.code, task.code.lanes
    values, result = _Rows(code, "values", width), _Rows(code, "result", width)
    parts = values.parts()
    for _, sums, _ in task.queries():
        for at, _ in parts:
            (sums + at).store(code.vector(0.0))
    with code.loop(0, task.key_count, _KEYS_AT_ONCE) as first:
        for query, sums, weights in task.queries():
            values.fetch_ahead(first, _KEYS_AT_ONCE, query, task.query_count)
            for start in range(0, len(parts), _SUMS_AT_ONCE):
                some = parts[start : start + _SUMS_AT_ONCE]
                totals = [code.variable(code.vector(0.0)) for _ in some]
                with code.loop(first, (first + _KEYS_AT_ONCE).at_most(task.key_count)) as key:
                    weight, row = code.vector(weights[key]), values[key]
                    for total, (at, mask) in zip(totals, some, strict=True):
                        total.set(total.get() + (row + at).load(lanes, mask) * weight)
                for total, (at, _) in zip(totals, some, strict=True):
                    (sums + at).store((sums + at).load(lanes) + total.get())
    for query, sums, _ in task.queries():
        for at, mask in parts:
            (result[query] + at).store((sums + at).load(lanes), mask)
