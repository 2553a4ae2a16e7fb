"""Takes samples through a model, and rounds each layer to int8 unless that would harm it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from ortlite.compress.calibration import Calibration, changed_stages
from ortlite.compress.fit import in_turn
from ortlite.compress.int8.rounding import Integers, outlier_damping, round_rows, round_weight
from ortlite.compress.layers import Layer
from ortlite.compress.network import Network, Weights
from ortlite.compress.samples import Batch
from ortlite.framework.arrays import Array

_ROWS_PER_FEATURE, _FEWEST_ROWS = 3, 4096
_CHECKED_ROWS, _CHECKED_RESULTS = 512, 1024
_HARMLESS, _TOO_MUCH = 0.035, 0.1  # relative errors of a product's results
_WORTH_DAMPING = 0.8  # of the error without it


def quantize(
    network: Network,
    layers: Sequence[Layer],
    weights: Weights,
    batches: Sequence[Batch],
    report: Callable[[float], None],
) -> dict[str, Integers]:
    """By stored weight, for the model that has `weights`. A layer that is left out is float32."""
    network = dataclasses.replace(network, graph=network.with_weights(weights), layers=[*layers])
    calibration = Calibration(changed_stages(network), None, batches, 0)
    dampings: dict[str, Array | None] = {}  # Products of one input share its rounding.
    integers = {}
    for index, layer in in_turn(layers, report):
        weight, source = weights.get(layer.name, layer.weight), layer.uses[0].input
        x = calibration.inputs(index, layer, max(_ROWS_PER_FEATURE * layer.features, _FEWEST_ROWS))
        if not len(x) or not np.isfinite(x).all():
            continue
        some = x[:: len(x) // _CHECKED_ROWS + 1]
        if source not in dampings:
            dampings[source] = _damping(x, some, weight)
        rounded = round_weight(weight, x, dampings[source])
        results = slice(None, None, weight.shape[1] // _CHECKED_RESULTS + 1)
        part = Integers(rounded.codes[:, results], rounded.scales[results], rounded.damping)
        if _error(part.product(some), some @ weight[:, results]) <= _TOO_MUCH:
            integers[layer.view.stored] = rounded
    return integers


def _damping(x: Array, some: Array, weight: Array) -> Array | None:
    """It costs a multiplication, so it is only for inputs that need it."""
    weight = weight[:, :: weight.shape[1] // _CHECKED_RESULTS + 1]

    def error(damping: Array | float) -> float:
        rows = np.multiply(*round_rows(some * damping))
        columns = np.multiply(*round_rows(weight.T / damping))
        return _error(rows @ columns.T, some @ weight)

    if (plain := error(1.0)) <= _HARMLESS:
        return None
    damping = outlier_damping(x)
    return damping if error(damping) < _WORTH_DAMPING * plain else None


def _error(actual: Array, expected: Array) -> float:
    """Relative to how far each row is from the usual one. Huge rows do not hide the others."""
    errors = np.square(actual - expected, dtype=float).sum(axis=1)
    spreads = np.square(expected - np.median(expected, axis=0), dtype=float).sum(axis=1)
    sizes = np.square(expected, dtype=float).sum(axis=1)
    floor = np.maximum(np.median(spreads) + 1e-3 * sizes, 1e-60)
    return float(np.sqrt(np.mean(errors / np.maximum(spreads, floor))))
