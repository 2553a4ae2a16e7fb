"""Prunes layer after layer, so that each mends the errors of those before it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from ortlite.compress.calibration import Calibration, changed_stages
from ortlite.compress.layers import Layer
from ortlite.compress.network import Network, Weights, downstream
from ortlite.compress.samples import Batch
from ortlite.compress.solver import Solver, pull_of
from ortlite.compress.stages import Stages
from ortlite.compress.sums import Sums
from ortlite.framework.arrays import Array

ROWS_PER_FEATURE = 12
FEWEST_ROWS = 32768
_FEWEST_SAMPLES = 256


def rows_wanted(layer: Layer) -> int:
    return max(ROWS_PER_FEATURE * layer.features, FEWEST_ROWS)


def samples_wanted(layers: Sequence[Layer], rows: Sequence[float]) -> int:
    """Enough for the layers that do most of the work. A small head does not decide."""
    work = np.array([layer.weight.size * count for layer, count in zip(layers, rows, strict=True)])
    needs = np.array(
        [rows_wanted(x) / max(count, 1) for x, count in zip(layers, rows, strict=True)]
    )
    most = np.quantile(needs, 0.95, weights=work + 1, method="inverted_cdf")
    return max(math.ceil(most), _FEWEST_SAMPLES)


def fit(
    network: Network,
    original: Stages,
    zeros: Sequence[float],
    batches: Sequence[Batch],
    seed: int,
    report: Callable[[float], None],
) -> Weights:
    """New weights and biases, with the given share of zeros in each layer."""
    changed = changed_stages(network)
    calibration = Calibration(original, changed, batches, seed)
    pruned = [
        layer.name
        for layer, share in zip(network.layers, zeros, strict=True)
        if share > np.mean(layer.weight == 0) + 1e-9
    ]
    affected = downstream(network.graph, pruned)
    weights: Weights = {}
    for index, layer in in_turn(network.layers, report):
        if layer.uses[0].sum not in affected:
            continue
        sums = calibration.sums(index, layer, rows_wanted(layer))
        matrices = np.stack([solver.solve(zeros[index]) for solver in solvers(layer, sums)])
        weights |= new_weights(network, layer, sums, matrices)
        changed.graph.constants.update(weights)
    return weights


def solvers(layer: Layer, sums: Sums) -> Iterator[Solver]:
    """One for each group of a convolution."""
    for group in zip(sums.gram, sums.cross, layer.matrices(layer.weight), strict=True):
        yield Solver(*group, sums.rows)


def new_weights(network: Network, layer: Layer, sums: Sums, matrices: Array) -> Weights:
    """The weight, and a bias that gives the targets' mean, as far as the rows can be trusted."""
    weights = {layer.name: layer.from_matrices(matrices)}
    if layer.bias:
        bias = np.asarray(network.graph.constants[layer.bias])
        old, new = (
            np.vecdot(each, sums.input_mean[:, None])
            for each in (layer.matrices(layer.weight), matrices)
        )
        change = old - new + (sums.target_mean - old) * (1 - pull_of(layer.features, sums.rows))
        weights[layer.bias] = bias + change.reshape(bias.shape)
    return weights


def in_turn(
    layers: Sequence[Layer], report: Callable[[float], None]
) -> Iterator[tuple[int, Layer]]:
    """Numbers the layers, and reports progress by an estimate of their work."""
    solving = np.array([layer.weight.size * math.sqrt(layer.features) for layer in layers])
    work = np.cumsum([0, *(solving + solving.mean())])  # Running the samples takes about as long.
    for index, layer in enumerate(layers):
        report(float(work[index] / work[-1]))
        yield index, layer
