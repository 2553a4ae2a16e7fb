"""Makes the model for a setting: a share of zeros in each layer, and the layers in int8."""

from __future__ import annotations

import dataclasses
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from ortlite.compress.allocation import LEAST_GAIN, Allocator
from ortlite.compress.calibration import original_stages
from ortlite.compress.cost import other_cost, product_cost
from ortlite.compress.fit import fit, samples_wanted
from ortlite.compress.int8.quantization import quantize
from ortlite.compress.int8.rounding import Integers
from ortlite.compress.judge import Judge
from ortlite.compress.layers import Layer
from ortlite.compress.network import Network, Weights
from ortlite.compress.samples import Samples
from ortlite.compress.search import search
from ortlite.compress.sensitivity import count_rows, profile
from ortlite.compress.storing import Changes
from ortlite.compress.trials import Trials
from ortlite.framework.arrays import Array
from ortlite.tools.decoder import IDS
from ortlite.tools.progress import Progress

Training: TypeAlias = Callable[[Weights, Callable[[float], None]], Weights]

_COUNTED_SAMPLES, _COUNTED_TEXTS = 64, 4
_FEWER_SAMPLES = 4  # for rounding than for the fit


class Attempts:
    """Each attempt goes to `trials`. `rounded` has the weights that the latest one made int8."""

    def __init__(
        self,
        network: Network,
        samples: Samples,
        judge: Judge,
        trials: Trials,
        train: Training | None,
        seed: int,
        report: Progress,
    ) -> None:
        self._network, self._kinds, self._trials = network, judge.kinds, trials
        self._train, self._seed, self._report = train, seed, report
        self._stages = original_stages(network)
        counted = samples[: _COUNTED_TEXTS if network.decoder else _COUNTED_SAMPLES]
        self._rows = self._timed_rows = count_rows(network, self._stages, counted.batches())
        timed = samples.feeds[0]
        if network.decoder:  # Its time goes into steps of one token.
            self._timed_rows = [1.0] * len(self._rows)
            timed = network.decoder.feeds(timed[IDS][0, :1])
        wanted = samples_wanted(network.layers, self._rows)
        self._batches = samples[:wanted].batches()
        self._fewer_batches = samples[: wanted // _FEWER_SAMPLES].batches()
        self._other_cost = other_cost(network, timed)
        self.rounded: set[str] = set()

    def unpruned(self, int8: Sequence[Layer], *, keep: bool = False) -> float:
        """The share of the budget that int8 alone uses."""
        if not (integers := self._quantize(int8, {}, "rounding to int8")):
            return np.inf
        checking = functools.partial(self._report, "checking int8")
        return self._trials.add(Changes({}, integers), checking, keep=keep)

    def with_share(self, zeros: float, int8: Sequence[Layer]) -> None:
        allocator = self._allocator(int8)
        self._pruned(allocator, int8, allocator.for_share(zeros), keep=True)

    def search(self, int8: Sequence[Layer], *, must_round: bool) -> None:
        """Among int8 models, if int8 alone gains and fits the budget; or else in float32."""
        if (must_round or self._gains(int8)) and self.unpruned(int8) <= 1:
            int8 = [layer for layer in int8 if layer.view.stored in self.rounded]
        elif must_round:
            return
        else:
            int8 = []
        allocator = self._allocator(int8)
        search(allocator, functools.partial(self._pruned, allocator, int8))

    def _gains(self, int8: Sequence[Layer]) -> bool:
        layers, rows = self._network.layers, np.array(self._timed_rows)
        sizes = np.array([layer.weight.size for layer in layers], float)
        zeros = np.array([np.mean(layer.weight == 0) for layer in layers])
        before, after = (
            product_cost(sizes, rows, zeros, self._flags(each)).sum() + self._other_cost
            for each in ([], int8)
        )
        return bool(before >= LEAST_GAIN * after)

    def _flags(self, int8: Sequence[Layer]) -> Array:
        return np.array([layer in int8 for layer in self._network.layers])

    def _allocator(self, int8: Sequence[Layer]) -> Allocator:
        measuring = functools.partial(self._report, "measuring the layers")
        profiles = profile(
            self._network,
            self._stages,
            self._batches,
            self._rows,
            self._kinds,
            self._seed,
            measuring,
        )
        timed = [
            dataclasses.replace(each, rows=rows)
            for each, rows in zip(profiles, self._timed_rows, strict=True)
        ]
        return Allocator(timed, self._other_cost, self._flags(int8))

    def _pruned(
        self, allocator: Allocator, int8: Sequence[Layer], shares: Array, *, keep: bool = False
    ) -> float:
        at = f"at {allocator.share(shares):.0%} zeros"

        def doing(activity: str) -> Callable[[float], None]:
            return functools.partial(self._report, f"{activity} {at}")

        weights = fit(
            self._network, self._stages, list(shares), self._batches, self._seed, doing("fitting")
        )
        if self._train:
            trained = self._train(weights, doing("recovering"))
            weights = self._better(weights, trained, doing("checking the recovery"))
        integers = self._quantize(int8, weights, f"rounding to int8 {at}") if int8 else {}
        return self._trials.add(Changes(weights, integers), doing("checking"), keep=keep)

    def _better(
        self, fitted: Weights, trained: Weights, report: Callable[[float], None]
    ) -> Weights:
        """By the report's measure: training can lower its own error while the answers get worse."""
        before = self._trials.budget_used(Changes(fitted, {}), lambda done: report(done / 2))
        after = self._trials.budget_used(Changes(trained, {}), lambda done: report((1 + done) / 2))
        if after <= before:
            return trained
        warnings.warn("recovery did not help, so the fitted weights are kept", stacklevel=1)
        return fitted

    def _quantize(
        self, layers: Sequence[Layer], weights: Weights, activity: str
    ) -> dict[str, Integers]:
        doing = functools.partial(self._report, activity)
        integers = quantize(self._network, layers, weights, self._fewer_batches, doing)
        self.rounded = set(integers)
        return integers
