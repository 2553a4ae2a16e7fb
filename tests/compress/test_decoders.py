"""Decoders in each form that Optimum exports, with ONNX Runtime and float64 as the judges."""

from pathlib import Path

import numpy as np
import onnx
import pytest
import scipy.special

import ortlite
from ortlite.compress import compare, compress
from ortlite.compress.network import read_network
from ortlite.graph.load import load_model
from ortlite.tools.bench.generation import race
from ortlite.tools.bench.worker import generate
from ortlite.tools.decoder import find_decoder
from tests.compress.test_commands import save_tokenizer
from tests.support.compression import WORDS, correlated, normal, stored
from tests.support.models import assert_same, parse_model, run_ort

FORMS = ["without past", "with past", "merged"]
TOKENS = np.random.default_rng(0).integers(2, 60, (80, 20))
WEIGHTS = {
    "table": correlated(1, 60, 32) - np.float32(0.5),
    "places": correlated(2, 300, 32) / 4,
    "mix": normal(3, 32, 32, scale=0.1),
    "up": normal(4, 32, 64, scale=0.1),
    "up_bias": normal(5, 64, scale=0.1),
    "down": normal(6, 64, 32, scale=0.1),
    "tenth": np.float32(0.1),
    "one": np.array([1]),
    "axis": np.array(1),
    "far": np.array([999]),
}


def body(end, past, *, causal=True, down="down"):
    """Each token sees the sum of those so far. `end` keeps the names of two branches apart."""
    return f"""
        words = Gather(table, input_ids) where = Gather(places, position_ids) x = Add(words, where)
        new = MatMul(x, mix)
        present{end} = {"Concat<axis = 1>(past_key_values, new)" if past else "Identity(new)"}
        sums = CumSum<reverse = {int(not causal)}>(present{end}, axis)
        length = Shape<start = 1>(input_ids) back = Neg(length)
        seen = Slice(sums, back, far, one) bent = Tanh(seen) stream = Add(x, bent)
        a = MatMul(stream, up) b = Add(a, up_bias) c = Relu(b) d = MatMul(c, {down})
        e = Add(d, stream) f = Mul(e, tenth) head = Transpose(table) logits{end} = MatMul(f, head)
    """


def decoder(form, weights=WEIGHTS, length="t", **options):
    inputs = f"int64[n, {length}] input_ids, int64[n, {length}] position_ids"
    if form != "without past":
        inputs += ", float[n, p, 32] past_key_values"
    nodes = body("", form == "with past", **options)
    if form == "merged":
        inputs += ", bool[1] use_cache_branch"
        ends = "() => (float[n, t, 60] logits{0}, float[n, q, 32] present{0})"
        nodes = f"""logits, present = If(use_cache_branch) <
            then_branch = later {ends.format(1)} {{ {body(1, True, **options)} }},
            else_branch = first {ends.format(2)} {{ {body(2, False)} }}
        >"""
    outputs = "float[n, t, 60] logits, float[n, q, 32] present"
    return parse_model(f"g ({inputs}) => ({outputs}) {{ {nodes} }}", weights)


def step(model, form, tokens, past=None):
    seen = 0 if past is None else past.shape[1]
    feeds = {"input_ids": tokens, "position_ids": np.indices(tokens.shape)[1] + seen}
    if form != "without past":
        feeds["past_key_values"] = past if seen else np.zeros((len(tokens), 0, 32), np.float32)
    if form == "merged":
        feeds["use_cache_branch"] = np.array([seen > 0])
    return run_ort(model, feeds)


def found(model):
    return find_decoder(load_model(model).graph, lambda: ortlite.InferenceSession(model))


@pytest.mark.parametrize("form", FORMS)
def test_every_form_is_compressed_for_prompts_and_for_steps(form, tmp_path):
    model, out = decoder(form), tmp_path / "out.onnx"
    report = compress(model, out, [{"input_ids": TOKENS}], zeros=0.6, int8=True)
    assert report.zeros == pytest.approx(0.6, abs=0.02)
    assert report.int8_weights == (0, 4)
    assert min(*report.tokens_per_second, *report.first_token_seconds) > 0
    assert_same(stored(out)["table"], WEIGHTS["table"])
    onnx.checker.check_model(out)

    unseen = np.random.default_rng(1).integers(2, 60, (9, 12))
    expected, (actual, _) = step(model, form, unseen)[0], step(out, form, unseen)
    assert np.linalg.norm(actual - expected) < 0.05 * np.linalg.norm(expected)
    if form != "without past":
        _, past = step(out, form, unseen[:, :-1])
        assert_same(step(out, form, unseen[:, -1:], past)[0], actual[:, -1:], atol=1e-5)


def test_the_figures_are_those_of_the_text_without_its_padding():
    models = [decoder("with past", WEIGHTS | {"down": WEIGHTS["down"] * x}) for x in (1, -3)]
    padded = {"input_ids": np.pad(TOKENS[:9], [(0, 0), (3, 0)], constant_values=-1)}
    (result,) = compare(*models, [padded | {"attention_mask": padded["input_ids"] > 0}]).agreements
    old, new = (
        scipy.special.log_softmax(step(x, "with past", TOKENS[:9])[0][:, :-1].astype(float), -1)
        for x in models
    )
    before, after = (np.take_along_axis(x, TOKENS[:9, 1:, None], -1).mean() for x in (old, new))
    same = np.mean(old.argmax(-1) == new.argmax(-1))
    assert 0 < same < 1
    assert result.figures == pytest.approx(
        {
            "original_perplexity": np.exp(-before),
            "perplexity": np.exp(-after),
            "same_next_token": same,
        },
        rel=1e-5,
    )
    divergence = (np.exp(old) * (old - new)).sum(-1).mean()
    assert result.loss == pytest.approx(np.expm1(divergence), rel=1e-4)


def test_nan_is_within_no_budget():
    broken = decoder("with past", WEIGHTS | {"down": WEIGHTS["down"] * np.nan})
    report = compare(decoder("with past"), broken, [{"input_ids": TOKENS[:5]}])
    assert report.agreements[0].loss == np.inf


def test_a_model_that_looks_ahead_is_no_decoder():
    assert found(decoder("without past")).vocabulary == 60
    assert found(decoder("without past", causal=False)) is None


def test_a_weight_that_one_branch_reads_alone_is_not_changed():
    model = decoder("merged", WEIGHTS | {"other": WEIGHTS["down"]}, down="other")
    assert [layer.name for layer in read_network(model, (), found(model)).layers] == ["mix", "up"]


@pytest.mark.parametrize("form", FORMS)
def test_generation_is_greedy_and_a_follower_gets_the_same_text(form):
    def contender(model):
        def run(request):
            seconds, tokens = generate(ortlite.InferenceSession(model), request)
            made.append(tokens)
            return seconds, tokens

        return run

    def likeliest(model, text):
        return step(model, form, np.array([text]))[0][0].argmax(-1)[4:].tolist()

    made, other = [], decoder(form, WEIGHTS | {"down": WEIGHTS["down"] * -9})
    contenders = [contender(other), contender(decoder(form))]
    pace, _ = race(found(other), contenders, TOKENS[:2, :5], 7, 1)
    text = [*TOKENS[1, :5], *made[-2][:-1]]
    assert made[-2:] == [likeliest(decoder(form), text), likeliest(other, text)]
    assert pace.same_tokens == np.mean(np.equal(*made[-2:])) < 1


@pytest.mark.parametrize(
    ("model", "feeds", "message"),
    [
        (decoder("with past", length=1), {"input_ids": TOKENS}, "one token at a time"),
        (decoder("merged"), {"ids": TOKENS}, "no dict with 'input_ids'"),
        (decoder("merged"), {"input_ids": TOKENS[0]}, "must be integers of shape"),
        (decoder("merged"), {"input_ids": TOKENS + 9}, "but the model knows 60"),
    ],
)
def test_bad_input(model, feeds, message, tmp_path):
    with pytest.raises(ortlite.Error, match=message):
        compress(model, tmp_path / "out.onnx", [feeds])


def test_the_commands(cli):
    onnx.save(decoder("merged"), "model.onnx")
    save_tokenizer("tokenizer.json")
    words = np.random.default_rng(0).choice(WORDS[2:], (3300, 5))
    Path("book.txt").write_text("\n".join(map(" ".join, words)))
    Path("page.txt").write_text("\n".join(map(" ".join, words[:400])))
    error = cli("compress model.onnx out.onnx --text page.txt").error
    assert "has 2,000 tokens, but a decoder needs 16,384" in error
    printed = cli("compress model.onnx out.onnx --text book.txt --int8").out
    assert "same next token" in printed
    assert "tokens a second" in printed
    assert cli("compare model.onnx out.onnx --text page.txt --json").json["samples"] == 7
    np.savez("ids.npz", input_ids=TOKENS)
    assert cli("compare model.onnx out.onnx --data ids.npz --json").json["samples"] == 32


def test_bench_generates_beside_onnx_runtime(cli):
    onnx.save(decoder("merged"), "generator.onnx")
    result = cli("bench generator.onnx --tokens 5 --seconds 0.01 --threads 1 --json").json
    assert result["same_next_token"] == 1
    assert all(engine["tokens_per_second"] > 0 for engine in result["engines"])
    assert "are for a decoder" in cli("bench model.onnx --tokens 5").error


def test_recovery_lowers_the_divergence(tmp_path):
    pytest.importorskip("torch")
    common = {"zeros": 0.9, "exclude": ["mix"]}
    fitted, recovered = (
        compress(decoder("merged"), tmp_path / "o", [{"input_ids": TOKENS}], **common, **options)
        for options in ({}, {"recover": True, "epochs": 3})
    )
    assert recovered.agreements[0].loss < fitted.agreements[0].loss
