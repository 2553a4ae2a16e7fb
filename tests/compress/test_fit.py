"""The parts of the fit, each against a direct computation in float64."""

import itertools

import numpy as np
import pytest

from ortlite.compress import calibration, sums
from ortlite.compress.allocation import Allocator
from ortlite.compress.fit import fit
from ortlite.compress.network import read_network
from ortlite.compress.samples import Batch, Samples
from ortlite.compress.search import search
from ortlite.compress.sensitivity import Profile
from ortlite.compress.solver import Solver
from tests.support.compression import classifier, correlated, encoder, normal, token_samples


def test_sums_in_pieces_are_those_of_all_rows_about_their_means(monkeypatch):
    monkeypatch.setattr(sums, "_ROWS_AT_ONCE", 50)
    layer = read_network(classifier()).layers[0]
    x = normal(1, 230, 48) + np.linspace(1000, 1010, 230, dtype=np.float32)[:, None]
    y = normal(2, 230, 96) + 2 * x[:, :1]
    total = sums.Sums(layer, np.random.default_rng(0))
    for start, stop in itertools.pairwise([0, 7, 70, 71, 200, 230]):
        total.add(layer.uses[0], x[start:stop], y[start:stop], Batch({}, stop - start), 1)
    total.flush()
    xs, ys = (rows - rows.mean(axis=0, dtype=float) for rows in (x, y))
    np.testing.assert_allclose(total.gram[0], xs.T @ xs, rtol=1e-3)
    np.testing.assert_allclose(total.cross[0], ys.T @ xs, rtol=1e-3)
    np.testing.assert_allclose(total.target_mean[0], y.mean(axis=0, dtype=float), rtol=1e-6)


def test_the_solver_is_near_the_best_for_its_mask_whatever_the_features_scales():
    scales = np.geomspace(0.3, 300, 40, dtype=np.float32)
    x = (correlated(1, 4000, 40) + normal(3, 4000, 40, scale=0.5)) * scales
    original = normal(2, 24, 40) / scales
    y = x @ original.T
    weight = Solver(x.T @ x, y.T @ x, original, len(x)).solve(0.7)
    assert np.count_nonzero(weight == 0) == 0.7 * weight.size
    best = sum(
        np.linalg.lstsq(x[:, row != 0].astype(float), target)[1].sum()
        for row, target in zip(weight, y.T, strict=True)
    )
    assert best < np.square(x @ weight.T - y).sum() < 1.03 * best


def test_with_fewer_rows_than_features_the_weight_stays_near_the_original():
    x, original = normal(1, 20, 100), normal(2, 8, 100)
    y = normal(3, 20, 8, scale=10)
    weight = Solver(x.T @ x, y.T @ x, original, len(x)).solve(0)
    assert np.linalg.norm(weight - original) < 0.05 * np.linalg.norm(original)


def test_activations_are_kept_only_up_to_a_limit(monkeypatch):
    network = read_network(encoder())
    feeds = token_samples(1, 320)
    batches = [Batch({k: v[i : i + 32] for k, v in feeds.items()}, 32) for i in range(0, 320, 32)]
    monkeypatch.setattr(calibration, "_MOST_BYTES", 250_000)
    walk = calibration.Calibration(calibration.original_stages(network), None, batches, 0)
    for index, layer in enumerate(network.layers):
        assert 0 < walk.sums(index, layer, 10**6).rows < feeds["attention_mask"].sum() / 2


def test_a_dense_layer_mends_the_pruned_one_before_it_and_earlier_ones_stay():
    network = read_network(classifier())
    x = correlated(1, 640, 48)
    batches = Samples([{"x": row[None]} for row in x], True).batches()
    stages = calibration.original_stages(network)
    weights = fit(network, stages, [0, 0.9, 0], batches, 0, lambda _: None)
    first, second, head = network.layers
    assert weights.keys() == {second.name, second.bias, head.name}
    old = network.graph.constants
    hidden = np.tanh(x.astype(float) @ first.weight + old[first.bias])
    before, after = (
        np.maximum(hidden @ each[second.name] + each[second.bias], 0) for each in (old, weights)
    )
    mended, plain = (
        np.linalg.norm(after @ weight - before @ head.weight)
        for weight in (weights[head.name], head.weight)
    )
    assert mended < 0.8 * plain


def allocator(*layers):
    """Of layers of one size, each given by its rows and its sensitivity."""
    layer = read_network(classifier()).layers[1]
    curve = np.array([1, 3, 9, 25, 70]) * 1e-3
    return Allocator([Profile(layer, rows, gain * curve) for rows, gain in layers])


@pytest.mark.parametrize("share", [0.1, 0.3, 0.5, 0.8, 0.99])
def test_the_share_of_zeros_is_met_and_the_sensitive_layer_gets_fewest(share):
    zeros = allocator((100, 1), (100, 5), (100, 25)).for_share(share)
    assert zeros.mean() == pytest.approx(share)
    assert zeros[0] >= zeros[1] >= zeros[2]
    assert zeros[0] > zeros[2] or share == 0.99


def test_zeros_go_where_they_save_time():
    layers = allocator((1000, 1), (50, 1), (1, 1))
    slow, quick, one_row = layers.for_speedup(2)
    assert slow > 0.6 > quick
    assert one_row == 0
    assert all(share == 0 or share > 0.45 for share in layers.for_share(0.4))


def test_a_share_is_about_as_fast_as_an_even_spread_though_the_slow_layer_is_sensitive():
    layers = allocator((1000, 30), (10, 1), (10, 1))
    assert layers.speedup(layers.for_share(0.7)) > layers.speedup(np.full(3, 0.7)) / 1.06


@pytest.mark.parametrize("limit", [0.004, 0.02, 0.2])
def test_the_search_ends_near_the_budget(limit):
    layers, used = allocator((100, 1), (100, 2), (100, 4)), []

    def attempt(zeros):
        used.append(layers.error(zeros) / limit)
        return used[-1]

    search(layers, attempt)
    within = [share for share in used if share <= 1]
    assert within == sorted(within)
    assert within[-1] > 0.6
    assert len(used) <= 4
