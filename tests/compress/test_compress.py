"""The whole of `compress`, with ONNX Runtime as the judge of what it writes."""

import itertools
import os
import shutil
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

import ortlite
from ortlite import tools
from ortlite.compress import compress
from tests.support.compression import (
    classifier,
    clustered,
    correlated,
    encoder,
    error_in_ort,
    normal,
    stored,
    token_samples,
)
from tests.support.models import assert_same, parse_model, run_ort

SAMPLES, UNSEEN = {"x": correlated(10, 600, 48)}, {"x": correlated(20, 2000, 48)}


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.onnx"


@pytest.mark.parametrize(
    ("model", "samples", "unseen"),
    [(classifier(), SAMPLES, UNSEEN), (encoder(), token_samples(1, 200), token_samples(2, 100))],
    ids=["classifier", "encoder"],
)
def test_it_beats_magnitude_pruning(model, samples, unseen, out, tmp_path):
    report = compress(model, out, [samples], zeros=0.8)
    with pytest.warns(UserWarning, match="pruned"):
        tools.sparsify(model, tmp_path / "magnitude.onnx", prune=0.8)
    by_magnitude = error_in_ort(model, tmp_path / "magnitude.onnx", unseen)
    assert error_in_ort(model, out, unseen) < by_magnitude / 3
    weights = np.concat([stored(out)[name].ravel() for name in report.layers])
    assert np.mean(weights == 0) == pytest.approx(0.8, abs=1e-3) == report.zeros
    assert report.weight_bytes[1] < report.weight_bytes[0]
    onnx.checker.check_model(out)


def test_the_default_stays_within_its_budget_on_unseen_samples(out):
    report = compress(classifier(), out, [{"x": clustered(1, 600)}])
    assert report.zeros == max(trial.zeros for trial in report.trials if trial.within_budget) > 0.5
    before, after = (run_ort(x, {"x": clustered(2, 2000)})[0] for x in (classifier(), out))
    assert np.mean(before.argmax(axis=1) != after.argmax(axis=1)) < 0.05


def test_nothing_is_written_if_nothing_is_gained(out):
    out.write_bytes(b"an older file")
    report = compress(classifier("y"), out, [{"x": normal(1, 300, 48)}], budget=0.005)
    assert not report.written
    assert [trial.within_budget for trial in report.trials] == [False] * len(report.trials) != []
    assert out.read_bytes() == b"an older file"


def test_a_metric_of_ones_own_decides(out):
    labels = run_ort(classifier(), UNSEEN)[0].argmax(axis=1)

    def accuracy(session):
        return 100 * np.mean(session.run(None, UNSEEN)[0].argmax(axis=1) == labels)

    report = compress(classifier("y"), out, [SAMPLES], metric=accuracy, budget=16)
    (chosen,) = (trial for trial in report.trials if trial.zeros == report.zeros)
    assert 0 < 100 - accuracy(ortlite.InferenceSession(out)) == pytest.approx(chosen.loss)
    assert chosen.loss <= 16


def test_the_seed_decides_the_file_and_batching_does_not(out):
    class Reader:
        rows = iter(SAMPLES["x"])

        def get_next(self):
            return next(({"x": row[None]} for row in self.rows), None)

    files = []
    for data, seed in [([SAMPLES], 3), (Reader(), 3), ([SAMPLES], 4)]:
        compress(classifier(), out, data, zeros=0.7, seed=seed)
        files.append(out.read_bytes())
    assert files[0] == files[1] != files[2]


def test_what_lies_under_the_padding_changes_nothing(out):
    clean = token_samples(1, 100)
    noisy = clean | {"input_ids": np.where(clean["attention_mask"], clean["input_ids"], 17)}
    results = []
    for samples in (clean, noisy):
        report = compress(encoder(), out, [samples], zeros=0.7)
        results.append([stored(out), report.agreements[0].loss])
    assert_same(*results, atol=1e-5)


def test_an_excluded_weight_and_its_bias_stay(out):
    report = compress(classifier(), out, [SAMPLES], zeros=0.7, exclude=["sec*"])
    assert report.left_alone == {"second": "it is excluded"}
    assert list(report.layers) == ["first", "head"]
    for name in ("second", "second_bias"):
        assert_same(stored(out)[name], stored(classifier())[name])


def test_a_pruned_model_can_be_pruned_further(out, tmp_path):
    first = compress(classifier(), out, [SAMPLES], zeros=0.75)
    with pytest.raises(ortlite.Error, match=r"75\.0% zeros already"):
        compress(out, tmp_path / "more.onnx", [SAMPLES], zeros=0.7)
    second = compress(out, tmp_path / "more.onnx", [SAMPLES], zeros=0.8)
    assert second.zeros == pytest.approx(0.8, abs=1e-3)
    assert all(second.layers[name] >= share - 1e-3 for name, share in first.layers.items())
    assert error_in_ort(classifier(), tmp_path / "more.onnx", UNSEEN) < 0.2


def test_an_interruption_or_a_full_disk_leaves_no_output(out, monkeypatch):
    def interrupt(activity, finished):
        if activity.startswith("fitting") and finished > 0:
            raise KeyboardInterrupt

    def full(descriptor):
        raise OSError(28, "No space left on device")

    with pytest.raises(KeyboardInterrupt):
        compress(classifier(), out, [SAMPLES], zeros=0.7, progress=interrupt)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(ortlite.Error, match="No space left"):
        compress(classifier(), out, [SAMPLES], zeros=0.7)
    assert list(out.parent.iterdir()) == []


def test_the_original_is_never_overwritten(out):
    onnx.save(classifier(), out)
    with pytest.raises(ortlite.Error, match="it is the original"):
        compress(out, out.parent / "." / out.name, [SAMPLES])


def test_nor_is_the_file_that_holds_its_weights(out):
    onnx.save(classifier(), out, save_as_external_data=True, location="weights")
    with pytest.raises(ortlite.Error, match="holds its weights"):
        compress(out, out.parent / "weights", [SAMPLES])


def test_a_disk_without_room_is_named_before_any_sample_is_read(out, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2048))
    samples = iter([SAMPLES])
    with pytest.raises(ortlite.Error, match=r"may take 51\.\d KiB, but its disk has 2\.0 KiB"):
        compress(classifier(), out, samples)
    assert len(list(samples)) == 1


def test_a_token_past_the_table_is_refused_in_any_sample(out):
    samples = token_samples(1, 200)
    samples["input_ids"][149, 0] = 60
    with pytest.raises(ortlite.Error, match=r"refuses sample 150: .*60"):
        compress(encoder(), out, [samples])


def test_minus_infinity_may_mask_scores_but_not_make_nan(out):
    text = """g (float[n, 48] x, float[n, 8] bias) => (float[n, 8] y) {
        p = MatMul(x, w) s = Add(p, bias) y = Softmax(s)
    }"""
    model, bias = parse_model(text, {"w": normal(1, 48, 8)}), np.zeros((600, 8), np.float32)
    bias[::20, 5:] = -np.inf
    assert compress(model, out, [SAMPLES | {"bias": bias}], zeros=0.6).agreements[0].loss < 0.05
    bias[301] = -np.inf
    with pytest.raises(ortlite.Error, match="in sample 302, 'bias' holds -inf"):
        compress(model, out, [SAMPLES | {"bias": bias}], zeros=0.6)


def test_a_weight_that_is_split_reports_the_zeros_of_all_its_parts(out):
    text = """g (float[n, 48] x) => (float[n, 24] y) {
        a, b = Split<axis=1, num_outputs=2>(w) p = MatMul(x, a) q = MatMul(x, b)
        r = Mul(q, small) y = Add(p, r)
    }"""
    model = parse_model(text, {"w": normal(1, 48, 48), "small": np.float32(0.01)})
    report = compress(model, out, [SAMPLES], zeros=0.7)
    assert report.layers == {"w": np.mean(stored(out)["w"] == 0)}


def with_nan():
    x = SAMPLES["x"].copy()
    x[76, 5] = np.nan
    return [{"x": x}]


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ([], {}, "too few samples: 0"),
        ([{"x": SAMPLES["x"][:63]}], {}, "too few samples: 63 distinct, but 64"),
        (itertools.repeat({"x": SAMPLES["x"][:5]}), {}, "too few samples: 5 distinct"),
        ([{"z": SAMPLES["x"]}], {}, "feed 1 has 'z', but the model takes 'x'"),
        ([{"x": SAMPLES["x"][:, :47]}], {}, "refuses sample 1: .*47"),
        ([SAMPLES, {"x": SAMPLES["x"].astype(float)}], {}, "refuses sample 601: .*float64"),
        (with_nan(), {}, "in sample 77, 'x' holds NaN"),
        ([SAMPLES["x"]], {}, "feed 1 is a ndarray"),
        ("samples.npz", {}, "data is a str"),
        ([SAMPLES], {"zeros": 80}, "zeros is 80"),
        ([SAMPLES], {"budget": 1}, "0.01 for one point"),
        ([SAMPLES], {"zeros": 0.8, "budget": 0.1}, "not both"),
        ([SAMPLES], {"metric": len}, "budget say how far"),
        ([SAMPLES], {"epochs": 3}, "needs recover"),
        ([SAMPLES], {"outputs": "boxes"}, "outputs is 'boxes'"),
        ([SAMPLES], {"exclude": ["*"]}, "nothing to prune.*excluded"),
    ],
)
def test_bad_input_is_refused_before_the_long_work(data, options, message, out):
    activities = set()
    with pytest.raises(ortlite.Error, match=message):
        compress(classifier(), out, data, progress=lambda now, _: activities.add(now), **options)
    assert activities <= {"reading"}


def test_an_overflow_inside_the_model_is_named(out):
    text = "g (float[n, 48] x) => (float[n, 8] y) { a = Exp(x) y = MatMul(a, w) }"
    model = parse_model(text, {"w": normal(1, 48, 8)})
    with pytest.raises(ortlite.Error, match="'w' meets NaN or overflows"):
        compress(model, out, [{"x": SAMPLES["x"] * 100}], zeros=0.7)


def test_nothing_is_tried_if_the_products_take_little_of_the_time(out):
    text = """g (float[n, 48] x) => (float[n, 8] y) {
        p = MatMul(x, w) u = Unsqueeze(p, last) m = Mul(u, wide) y = ReduceMax<keepdims=0>(m, last)
    }"""
    weights = {"w": normal(1, 48, 8), "last": np.array([2]), "wide": normal(2, 5000)}
    report = compress(parse_model(text, weights), out, [SAMPLES], budget=0.4)
    assert (report.written, report.trials) == (False, [])


def test_shapes_that_change_with_the_weights(out):
    text = """g (float[t, 48] x) => (float[1, 8] y) {
        p = MatMul(x, first) s = ReduceSum<keepdims=0>(p, one) c = Greater(s, zero)
        kept = Compress<axis=0>(p, c) q = MatMul(kept, second) y = ReduceSum(q, none)
    }"""
    weights = {"first": normal(1, 48, 40), "second": normal(2, 40, 8), "zero": np.float32(0)}
    model = parse_model(text, weights | {"one": np.array([1]), "none": np.array([0])})
    *feeds, unseen = ({"x": x} for x in correlated(1, 71, 200, 48))
    compress(model, out, feeds, zeros=0.6)
    assert error_in_ort(model, out, unseen) < 0.05
