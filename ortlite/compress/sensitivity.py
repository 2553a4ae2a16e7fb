"""How much the model's outputs suffer when one layer alone is pruned."""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ortlite.compress.agreement import Kind, essence
from ortlite.compress.calibration import Calibration
from ortlite.compress.fit import in_turn, new_weights, rows_wanted, solvers
from ortlite.compress.layers import Layer
from ortlite.compress.network import Network, Weights
from ortlite.compress.samples import Batch
from ortlite.compress.stages import Stages, State
from ortlite.compress.sums import Sums
from ortlite.compress.tokens import divergence
from ortlite.framework.arrays import Array
from ortlite.tools.bench.agreement import relative_error

_LEVELS = (0.5, 0.65, 0.8, 0.9, 0.96)  # shares of zeros at which a layer's own error is measured
_PROBED = 0.8  # and the one at which it is followed to the outputs
_STEPS, _PENALTY = 3, 0.5
_FEWER_ROWS = 4  # than for the fit
_PROBE_SAMPLES, _FEWEST_PROBE_SAMPLES = 64, 16
_LEADING_CLASSES = 5
_PROBE_WORK = 5e10  # multiply-adds of one pass, beyond which fewer samples will do


@dataclass(frozen=True)
class Profile:
    """A layer's rows in one sample, and the outputs' relative squared error at each level."""

    layer: Layer
    rows: float
    errors: Array

    def error(self, zeros: Array) -> Array:
        """Between the levels and beyond them, the logarithm is near a line in the odds' one."""
        known, wanted = (np.log(z / (1 - z)) for z in (np.array(_LEVELS), zeros))
        logs = np.log(np.maximum.accumulate(self.errors) + 1e-30)
        beyond = wanted - wanted.clip(known[0], known[-1])
        error: Array = np.exp(np.interp(wanted, known, logs) + beyond)
        return error


def count_rows(network: Network, original: Stages, batches: Sequence[Batch]) -> list[float]:
    """For each layer, the rows that it multiplies in an average sample."""
    rows = np.zeros(len(network.layers))
    for batch in (some := _first(batches, _FEWEST_PROBE_SAMPLES, 4)):
        state = original.start(batch.feeds)
        for index, layer in enumerate(network.layers):
            state = original.advance(state, index)
            product = layer.by_position(state.values[layer.uses[0].product])
            rows[index] += len(layer.uses) * product.size / product.shape[-1]
    return list(rows / sum(batch.size for batch in some))


def profile(
    network: Network,
    original: Stages,
    batches: Sequence[Batch],
    rows: Sequence[float],
    kinds: dict[str, Kind],
    seed: int,
    report: Callable[[float], None],
) -> list[Profile]:
    work = sum(layer.weight.size * count for layer, count in zip(network.layers, rows, strict=True))
    fewest = 1 if network.decoder else _FEWEST_PROBE_SAMPLES  # Each token is a prediction.
    count = np.clip(_PROBE_WORK // max(work, 1), fewest, _PROBE_SAMPLES)
    probe = _Probe(network, original, _first(batches[::-1], count), kinds)
    enough = max(sum(batch.size for batch in batches) // 2, 1)
    calibration = Calibration(original, None, _first(batches, enough), seed)
    profiles = []
    for index, layer in in_turn(network.layers, report):
        sums = calibration.sums(index, layer, rows_wanted(layer) // _FEWER_ROWS)
        errors, weights = _own_errors(layer, sums, network)
        gain = probe.error(index, weights) / max(errors[_LEVELS.index(_PROBED)], 1e-30)
        profiles.append(Profile(layer, rows[index], gain * errors))
    return profiles


def _first(batches: Sequence[Batch], samples: float, fewest: int = 1) -> Sequence[Batch]:
    totals = itertools.accumulate(batch.size for batch in batches)
    return batches[: max(sum(total < samples for total in totals) + 1, fewest)]


def _own_errors(layer: Layer, sums: Sums, network: Network) -> tuple[Array, Weights]:
    """From a rough fit, which goes from each level on to the next."""
    errors, probed = np.zeros(len(_LEVELS)), []
    for solver in solvers(layer, sums):
        for index, level in enumerate(_LEVELS):
            for _ in range(_STEPS):
                solver.step(level, _PENALTY)
            errors[index] += solver.error()
            if level == _PROBED:
                probed.append(solver.weight)
    return errors, new_weights(network, layer, sums, np.stack(probed))


class _Probe:
    """A few batches, which move through the original model as the layers take their turns."""

    def __init__(
        self, network: Network, original: Stages, batches: Sequence[Batch], kinds: dict[str, Kind]
    ) -> None:
        self._network, self._original = network, original
        self._batches, self._kinds = batches, kinds
        self._states = [original.start(batch.feeds) for batch in batches]
        self._expected = self._ends(original, self._states)

    def error(self, index: int, weights: Weights) -> float:
        """The outputs' relative squared error, with other weights for that layer."""
        changed = self._original.with_constants(weights)
        actual = self._ends(changed, self._states)
        self._states = [self._original.advance(state, index) for state in self._states]
        errors = [
            _error(actual[name], expected, self._kinds.get(name))
            for name, expected in self._expected.items()
        ]
        return float(np.mean(errors)) if errors else 1.0

    @np.errstate(all="ignore")
    def _ends(self, stages: Stages, states: list[State]) -> dict[str, list[Array]]:
        finals = [stages.advance(state, len(self._network.layers)).values for state in states]
        return {
            name: [
                essence(values[name], self._kinds.get(name, "values"), batch)
                for values, batch in zip(finals, self._batches, strict=True)
            ]
            for name in self._network.ends
        }


@np.errstate(all="ignore")
def _error(actual: list[Array], expected: list[Array], kind: Kind | None) -> float:
    """Relative and squared. Of class scores, only the gaps between the leading ones count."""
    if kind == "tokens":
        mean = statistics.fmean(map(divergence, actual, expected))
        return max(mean, 0) if mean < 100 else 100
    if kind == "classes":
        leading = [_leading(scores) for scores in expected]
        if [x.shape for x in actual] == [x.shape for x in expected]:
            actual, expected = (list(map(_gaps, x, leading)) for x in (actual, expected))
    new, old = (np.concat(parts, axis=None) for parts in (actual, expected))
    return min(relative_error(new, old), 10) ** 2


def _leading(scores: Array) -> Array:
    count = min(_LEADING_CLASSES, scores.shape[1])
    return np.argpartition(scores, -count, axis=1)[:, -count:]


def _gaps(scores: Array, classes: Array) -> Array:
    chosen = np.take_along_axis(scores, classes, 1)
    return np.asarray(chosen - chosen.mean(axis=1, keepdims=True))
