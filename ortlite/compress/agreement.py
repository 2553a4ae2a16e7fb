"""How far one model's outputs are from another's, in terms that suit what they stand for."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, get_args

import numpy as np
import scipy.special

from ortlite.compress.samples import Batch
from ortlite.framework.arrays import Array
from ortlite.framework.status import invalid_argument
from ortlite.graph.ir import Graph
from ortlite.tools.bench.agreement import relative_error

Kind: TypeAlias = Literal["classes", "embeddings", "values", "labels", "tokens"]

FLOAT_KINDS = get_args(Kind)[:3]
DEFAULT_BUDGETS = {
    "classes": 0.01,
    "embeddings": 0.08,
    "values": 0.02,
    "labels": 0.01,
    "tokens": 0.05,
}

_NAMES: dict[Kind, str] = {
    "classes": "logit|prob|class",
    "embeddings": "embed|hidden|pool",
}
# After a Sigmoid, each score is read by itself, and not only the top one.
_OPERATORS: dict[str, Kind] = {"Softmax": "classes", "LogSoftmax": "classes", "Sigmoid": "values"}
# Scores that lie close together need not mean doubt, so a changed top class is never free.
_LEAST_PER_CHANGE = 0.25
_BALANCED = 1 / 3  # the share of answers other than the commonest, from which they are not rare
_MOST_EMBEDDINGS = 1000  # whose pairs are ranked


@dataclass(frozen=True)
class Agreement:
    """One output of two models, on the same samples. `loss` is what a budget limits."""

    output: str
    kind: Kind
    loss: float
    loss_error: float  # its standard error, where that is known
    figures: dict[str, float]


def output_kinds(
    graph: Graph, runs: Sequence[Sequence[Any]], forced: str | None
) -> dict[str, Kind]:
    """What each output stands for. If its name or its operator does not tell, it is just values.

    `runs` are the results for inputs of different shapes.
    """
    if forced not in (None, *FLOAT_KINDS):
        raise invalid_argument(f"outputs is {forced!r}; use one of {', '.join(FLOAT_KINDS)}")
    kinds: dict[str, Kind] = {}
    producers = graph.producers()
    for name, value, *others in zip(graph.outputs, *runs, strict=True):
        if not isinstance(value, np.ndarray) or value.dtype.kind != "f":
            is_discrete = isinstance(value, np.ndarray) and value.dtype.kind in "biuOU"
            kinds[name] = "labels" if is_discrete else "values"
            continue
        hints = [kind for kind, pattern in _NAMES.items() if re.search(pattern, name.lower())]
        if name in producers and producers[name].op_type in _OPERATORS:
            hints = [_OPERATORS[producers[name].op_type]]
        kind: Any = forced or (hints[0] if len(hints) == 1 else "values")
        has_vectors = value.ndim in (2, 3) and value.shape[-1] > 1
        if kind == "embeddings":  # A last axis that varies is one of positions, not of features.
            has_vectors &= all(other.shape[-1:] == value.shape[-1:] for other in others)
        kinds[name] = kind if has_vectors else "values"
    return kinds


def essence(value: Array, kind: Kind, batch: Batch) -> Array:
    """The part of an output that counts: no padding, and one embedding for a whole sequence."""
    if kind in ("labels", "values") and not (real := batch.real_positions(value.shape)).all():
        chosen: Array = value[real]
        return chosen
    if value.ndim < 2:
        return value
    real = batch.real_positions(value.shape[:-1])
    if kind == "embeddings" and value.ndim == 3:
        total = value.sum(axis=1, where=real[..., None])
        return np.asarray(total / np.maximum(real.sum(axis=1, keepdims=True), 1))
    return np.asarray(value[real])


class Tally:
    """Compares one output batch by batch, and keeps only a few numbers of each."""

    def __init__(self, output: str, kind: Kind) -> None:
        self._output, self._kind = output, kind
        self._seen: defaultdict[str, list[Array]] = defaultdict(list)
        self._difference = self._size = 0.0
        self._embeddings = 0
        self._broken = False

    @np.errstate(all="ignore")
    def add(self, expected: Any, actual: Any, batch: Batch) -> None:
        if self._kind == "labels":
            self._add_labels(expected, actual, batch)
        elif not isinstance(expected, np.ndarray):
            self._difference += batch.size * relative_error(actual, expected) ** 2
            self._size += batch.size
        elif np.shape(actual) != expected.shape:
            self._broken = True
        else:
            old, new = (essence(x, self._kind, batch).astype(float) for x in (expected, actual))
            finite = np.isfinite(old)
            self._broken |= not np.array_equal(finite, np.isfinite(new))
            self._difference += np.square(new - old).sum(where=finite)
            self._size += np.square(old).sum(where=finite)
            if self._kind == "classes":
                self._add_classes(old, new)
            elif self._kind == "embeddings":
                self._add_embeddings(old, new)

    def result(self) -> Agreement:
        seen = {name: np.concat(parts) for name, parts in self._seen.items()}
        figures = {name: float(np.mean(seen[name])) for name in seen.keys() & _MEANS}
        loss, error = math.sqrt(self._difference / (self._size or 1)), 0.0
        if self._kind != "labels":
            figures["relative_error"] = loss
        if "loss" in seen:
            losses = seen["loss"]
            if "same_top_class" in seen:
                losses = max(losses, _LEAST_PER_CHANGE * ~seen["same_top_class"], key=np.mean)
            losses = losses * _rarity(seen["answer"])
            loss, error = float(losses.mean()), float(losses.std() / math.sqrt(len(losses)))
        if "old" in seen:
            figures["rank_correlation"] = _rank_correlation(seen["old"], seen["new"])
            loss = 1 - figures["rank_correlation"]
        loss = math.inf if self._broken or math.isnan(loss) else loss
        return Agreement(self._output, self._kind, loss, error, dict(sorted(figures.items())))

    def _add_labels(self, expected: Array, actual: Any, batch: Batch) -> None:
        answers = essence(expected, "labels", batch).ravel()
        same = np.zeros(max(answers.size, 1), bool)
        if np.shape(actual) == expected.shape:
            same = essence(actual, "labels", batch).ravel() == answers
        if same.size:
            self._seen["answer"].append(answers)
            self._seen["same_value"].append(same)
            self._seen["loss"].append(~same)

    def _add_classes(self, old: Array, new: Array) -> None:
        """If the original's probabilities are right, the loss is the accuracy that is lost."""
        are_probabilities = (old >= 0).all() and np.allclose(old.sum(axis=1), 1, atol=1e-3)
        chances = old if are_probabilities else scipy.special.softmax(old, axis=1)
        chosen = new.argmax(axis=1)
        self._seen["answer"].append(old.argmax(axis=1))
        self._seen["same_top_class"].append(chosen == old.argmax(axis=1))
        self._seen["loss"].append(chances.max(axis=1) - chances[np.arange(len(old)), chosen])

    def _add_embeddings(self, old: Array, new: Array) -> None:
        old, new = (x / np.maximum(np.linalg.norm(x, axis=1)[:, None], 1e-30) for x in (old, new))
        self._seen["cosine"].append(np.vecdot(old, new))
        if (room := _MOST_EMBEDDINGS - self._embeddings) > 0:
            self._seen["old"].append(old[:room])
            self._seen["new"].append(new[:room])
            self._embeddings += len(old)


_MEANS = ("cosine", "same_top_class", "same_value")


def _rarity(answers: Array) -> float:
    """How many times a loss counts. If 1% of answers are "yes", always "no" loses only 1%."""
    commonest = np.unique(answers, return_counts=True)[1].max(initial=0)
    return max(_BALANCED * answers.size / max(answers.size - int(commonest), 1), 1)


def _rank_correlation(old: Array, new: Array) -> float:
    """Spearman's, between the two models' similarities of all pairs."""
    from scipy.stats import rankdata

    pairs = np.triu_indices(len(old), 1)
    before, after = (rankdata((x @ x.T)[pairs]) for x in (old, new))
    if np.array_equal(before, after):
        return 1.0
    return float(np.corrcoef(before, after)[0, 1]) if before.std() and after.std() else 0.0
