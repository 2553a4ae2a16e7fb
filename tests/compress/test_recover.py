"""Recovery, on a GPU if PyTorch has one."""

import numpy as np
import pytest

import ortlite
from ortlite.compress import compress
from tests.support.compression import (
    classifier,
    correlated,
    encoder,
    error_in_ort,
    normal,
    stored,
    token_samples,
)
from tests.support.models import assert_same, parse_model

pytest.importorskip("torch")


def convolutional():
    text = """g (float[n, 8, 6, 6] x) => (float[n, 5] logits) {
        a = Conv<pads = [1, 1, 1, 1]>(x, first, bias)
        b = Relu(a)
        c = Conv(b, second)
        d = Add(c, b)
        e = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(d)
        f = Flatten(e)
        logits = Gemm(f, head)
    }"""
    shapes = {"first": (16, 8, 3, 3), "bias": (16,), "second": (16, 16, 1, 1), "head": (144, 5)}
    weights = {name: normal(seed, *shapes[name], scale=0.2) for seed, name in enumerate(shapes)}
    return parse_model(text, weights)


CASES = {
    "encoder": (encoder(), token_samples(1, 400), token_samples(2, 200)),
    "convolutional": (
        convolutional(),
        *({"x": np.moveaxis(correlated(seed, 400, 6, 6, 8, rank=2), -1, 1)} for seed in (1, 5)),
    ),
}


@pytest.mark.parametrize(("model", "samples", "unseen"), CASES.values(), ids=CASES)
def test_recovery_lowers_the_error_and_keeps_the_zeros(model, samples, unseen, tmp_path):
    fitted, recovered = tmp_path / "fitted.onnx", tmp_path / "recovered.onnx"
    report = compress(model, fitted, [samples], zeros=0.85)
    compress(model, recovered, [samples], zeros=0.85, recover=True, epochs=10)
    assert error_in_ort(model, recovered, unseen) < error_in_ort(model, fitted, unseen)
    before, after = stored(fitted), stored(recovered)
    for name in report.layers:
        assert_same(after[name] == 0, before[name] == 0)
    for name in {"table", "gain"} & before.keys():
        assert_same(after[name], before[name])


@pytest.mark.parametrize(("model", "samples", "unseen"), CASES.values(), ids=CASES)
def test_the_same_seed_gives_the_same_file(model, samples, unseen, tmp_path):
    for name in "ab":
        compress(model, tmp_path / name, [samples], zeros=0.85, recover=True, epochs=2)
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()


def test_scores_that_are_masked_with_minus_infinity(tmp_path):
    text = """g (float[n, 48] x, float[n, 8] mask) => (float[n, 8] logits) {
        a = MatMul(x, first) b = Relu(a) c = MatMul(b, head) logits = Add(c, mask)
    }"""
    model = parse_model(text, {"first": normal(1, 48, 64), "head": normal(2, 64, 8)})
    mask = np.where(normal(3, 400, 8) > 1, np.float32(-np.inf), 0)
    data = [{"x": correlated(1, 400, 48), "mask": mask}]
    fitted, recovered = (
        compress(model, tmp_path / "a", data, zeros=0.9, **options).agreements[0].figures
        for options in ({}, {"recover": True, "epochs": 10})
    )
    assert recovered["relative_error"] < fitted["relative_error"] < 0.5


@pytest.mark.parametrize("rate", [100.0, 1e30], ids=["harms", "overflows"])
def test_training_that_does_harm_is_undone(rate, tmp_path, monkeypatch):
    monkeypatch.setattr("ortlite.compress.recovery.training.RATE", rate)
    data = [{"x": correlated(1, 200, 48)}]
    compress(classifier(), tmp_path / "a", data, zeros=0.8)
    with pytest.warns(UserWarning, match="did not help"):
        compress(classifier(), tmp_path / "b", data, zeros=0.8, recover=True, epochs=1)
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()


def test_training_is_undone_if_its_own_error_falls_but_the_judged_loss_rises(tmp_path):
    model, samples, unseen = CASES["encoder"]
    compress(model, tmp_path / "a", [samples], zeros=0.85)
    (fitted,) = ortlite.InferenceSession(tmp_path / "a").run(None, unseen)

    def likeness_to_the_fit(session):
        return -np.abs(session.run(None, unseen)[0] - fitted).mean()

    options = {"recover": True, "epochs": 10, "metric": likeness_to_the_fit, "budget": 1}
    with pytest.warns(UserWarning, match="did not help"):
        compress(model, tmp_path / "b", [samples], zeros=0.85, **options)
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()


def test_an_operator_without_a_gradient_is_named_before_any_sample_is_read(tmp_path):
    text = "g (float[n, 8] x) => (float[n, 8] y) { a = Round(x) p = MatMul(a, w) y = Hardmax(p) }"
    samples = iter([{"x": normal(1, 100, 8)}])
    with pytest.raises(ortlite.Error, match="cannot differentiate the Hardmax node"):
        compress(parse_model(text, {"w": normal(2, 8, 8)}), tmp_path / "a", samples, recover=True)
    assert len(list(samples)) == 1
