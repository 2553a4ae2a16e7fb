"""The settings that were tried, and whether each stayed within the budget."""

from __future__ import annotations

import dataclasses
import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from ortlite.compress.agreement import DEFAULT_BUDGETS, Agreement
from ortlite.compress.judge import Judge, int8_weights, open_session, weight_bytes
from ortlite.compress.network import Network
from ortlite.compress.report import Report, Trial
from ortlite.compress.storing import Changes, model_with
from ortlite.framework.status import invalid_argument
from ortlite.graph.file import Source
from ortlite.runtime.session import InferenceSession

Metric: TypeAlias = Callable[[InferenceSession], float]


class Budget:
    def __init__(self, limit: float | None, metric: Metric | None, original: InferenceSession):
        self._limit, self._metric = limit, metric
        self._score = float(metric(original)) if metric else 0.0
        if not math.isfinite(self._score):
            raise invalid_argument(f"the metric gives {self._score} for the original model")

    def worst(
        self, session: InferenceSession, agreements: Sequence[Agreement]
    ) -> tuple[float, float, float]:
        """The share of the budget that is used, the loss, and the budget.

        A loss counts with its standard error, so that few samples lead to a cautious choice.
        """
        if self._metric and self._limit:
            loss = self._score - float(self._metric(session))
            loss = math.inf if math.isnan(loss) else loss
            return loss / self._limit, loss, self._limit
        limits = [self._limit or DEFAULT_BUDGETS[each.kind] for each in agreements]
        return max(
            ((each.loss + each.loss_error) / limit, each.loss, limit)
            for each, limit in zip(agreements, limits, strict=True)
        )


class Trials:
    """Judges each try as the model that would be written, and keeps the latest that will do."""

    def __init__(
        self, source: Source, network: Network, judge: Judge, budget: Budget, samples: int
    ) -> None:
        self._source, self._network, self._judge, self._budget = source, network, judge, budget
        self._size = weight_bytes(source)
        self._int8 = int8_weights(source)
        self._report = Report(samples, [], (1.0, 1.0), (self._size, self._size))
        self._trials: list[Trial] = []
        self.kept: Changes | None = None

    def budget_used(self, changes: Changes, progress: Callable[[float], None]) -> float:
        """As `add` gives it, but this does not count as a try."""
        session = open_session(model_with(self._source, self._network, changes))
        return self._budget.worst(session, self._judge.agreements(session, progress))[0]

    def add(self, changes: Changes, progress: Callable[[float], None], *, keep: bool) -> float:
        """The share of the budget that the model with these changes uses."""
        model = model_with(self._source, self._network, changes)
        session, size, int8 = open_session(model), weight_bytes(model), int8_weights(model)
        del model
        agreements = self._judge.agreements(session, progress)
        used, loss, budget = self._budget.worst(session, agreements)
        zeros, stored = _shares_of_zeros(self._network, changes)
        report = dataclasses.replace(
            self._report,
            agreements=agreements,
            weight_bytes=(self._size, size),
            zeros=zeros,
            layers=stored,
            int8_weights=(self._int8, int8),
            **self._judge.speeds(session),
        )
        trial = Trial(zeros, loss, budget, used <= 1, report.speedup, bool(changes.integers))
        self._trials.append(trial)
        if keep or used <= 1:
            self.kept = changes
        if self.kept is changes or self.kept is None:
            self._report = report
        return used

    def report(self) -> Report:
        """Of the changes that were kept, or else of the mildest try."""
        written, left = self.kept is not None, self._network.left
        return dataclasses.replace(
            self._report, written=written, left_alone=left, trials=self._trials
        )


def _shares_of_zeros(network: Network, changes: Changes) -> tuple[float, dict[str, float]]:
    """In all, and in each stored weight, which may be split into several layers."""
    zeros, sizes = Counter[str](), Counter[str]()
    for layer in network.layers:
        integers = changes.integers.get(layer.view.stored)
        weight = integers.codes if integers else changes.weights.get(layer.name, layer.weight)
        zeros[layer.view.stored] += int(np.sum(weight == 0))
        sizes[layer.view.stored] += layer.weight.size
    return zeros.total() / sizes.total(), {name: zeros[name] / sizes[name] for name in sizes}
