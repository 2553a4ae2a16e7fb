"""Whole decoders generate ONNX Runtime's tokens, however their caches branch."""

import functools
from unittest import mock

import numpy as np
import pytest

import ortlite
from ortlite.kernels.cpu.workspace import Workspaces
from ortlite.runtime.snapshots import snapshot_of, snapshots_work
from ortlite.runtime.steps import growing_caches
from ortlite.runtime.steps.region import Region
from tests.support import decoders
from tests.support.decoders import step_feeds
from tests.support.models import assert_same, make_model, node, run_ort
from tests.support.twins import any_shape

CLOSE = {"rtol": 1e-4, "atol": 1e-4}
PROMPT = np.random.default_rng(0).integers(0, decoders.WORDS, (3, 7))


@pytest.fixture(params=["plain", "merged", "fused"])
def model(request):
    with mock.patch.object(Region, "_fall_back", side_effect=AssertionError):
        yield built(request.param)


@pytest.fixture(params=[False, True], ids=["copied", "growing"])
def grows(request, monkeypatch):
    if request.param:
        monkeypatch.setattr(growing_caches, "LEAST_BYTES", 0)
    return request.param and snapshots_work()


@functools.cache
def built(kind):
    return getattr(decoders, f"{kind}_decoder")()


def generate(run, model, tokens, count):
    cache, steps = None, []
    for _ in range(count):
        logits, *cache = results = run(step_feeds(model, tokens, cache))
        tokens = logits[:, -1:].argmax(-1)
        steps.append([tokens, *results])
    return steps


def test_greedy_tokens_are_those_of_ort(model, grows, request):
    if not grows:  # Guarded memory is the test's own, so it never grows.
        request.getfixturevalue("guard_pages")
    run = functools.partial(ortlite.InferenceSession(model).run, None)
    for prompt in (PROMPT[:1], PROMPT[:, :5], PROMPT[1:2, :1]):
        expected = generate(functools.partial(run_ort, model), model, prompt, 12)
        assert_same(steps := generate(run, model, prompt, 12), expected, **CLOSE)
        assert bool(snapshot_of(steps[-1][-1])) == grows


def test_a_step_reads_shared_heads_where_they_are(model):
    """So its workspace has no room for the keys of even one layer."""
    cache = [np.ones((1, decoders.SHARED, 200, decoders.SIZE), np.float32)] * len(decoders.CACHE)
    with mock.patch.object(Workspaces, "run", autospec=True, side_effect=Workspaces.run) as spy:
        ortlite.InferenceSession(model).run(None, step_feeds(model, PROMPT[:1, :1], cache))
    assert max(call.args[1].workspace_bytes for call in spy.call_args_list) < cache[0].nbytes


@pytest.mark.usefixtures("grows")
def test_a_past_may_be_fed_twice_edited_sliced_or_reordered(model):
    session, tokens = ortlite.InferenceSession(model), PROMPT[:, :1]
    _, _, *cache = generate(functools.partial(session.run, None), model, PROMPT, 3)[-1]
    returned = []

    def step(past):
        feeds = step_feeds(model, tokens, past)
        returned.append((session.run(None, feeds), run_ort(model, feeds)))
        return returned[-1][0][1:]

    step(step(cache))
    step(step([each[[2, 0, 0]] for each in cache]))
    step([each[:, :, :4] for each in cache])
    step([each[::-1] for each in step(cache)])
    for each in cache:
        each[:, :, 2] = 0.5
    step(cache)
    for results, expected in returned:
        assert all(each.flags.writeable for each in results)
        assert_same(results, expected, **CLOSE)


def test_a_step_is_one_native_call():
    """Its mask comes from the embedding's shape, and its rotations from the positions."""
    nodes = [
        node("Gather", "table ids", "x"),
        node("Shape", "x", "shape"),
        node("Expand", "mask shape", "wide"),
        node("Xor", "wide mask_0", "seen"),
        node("Cast", "ids", "angle", to=1),
        node("Cos", "angle", "cos"),
        node("Unsqueeze", "cos last", "turn"),
        node("Where", "seen x turn", "y"),
    ]
    feeds = {"ids": PROMPT, "mask": PROMPT[..., None] > 20}
    table = np.random.default_rng(0).standard_normal((decoders.WORDS, 2), np.float32)
    weights = {"table": table, "last": np.array([2]), "mask_0": np.array([True, False])}
    model = make_model(nodes, any_shape(feeds), ["y"], weights)
    with mock.patch.object(Workspaces, "run", autospec=True, side_effect=Workspaces.run) as spy:
        results = ortlite.InferenceSession(model).run(None, feeds)
    assert spy.call_count == 1
    assert_same(results, run_ort(model, feeds), **CLOSE)


def test_attention_weights_that_nobody_asks_for_are_not_handed_over():
    nodes = [node("MatMul", "x x", "scores"), node("Softmax", "scores", "p"), node("MatMul", "p x")]
    feeds = {"x": np.random.default_rng(0).standard_normal((2, 5, 5), np.float32)}
    model = make_model(nodes, any_shape(feeds), ["y", "p"])
    session, expected = ortlite.InferenceSession(model), run_ort(model, feeds)
    with mock.patch.object(Workspaces, "run", autospec=True, side_effect=Workspaces.run) as spy:
        assert_same(session.run(["y"], feeds), expected[:1], **CLOSE)
        assert_same(session.run(None, feeds), expected, **CLOSE)
        assert_same(session.run(["p"], feeds), expected[1:], **CLOSE)
    assert [len(call.args[1].outputs) for call in spy.call_args_list] == [1, 2, 1]


@pytest.mark.usefixtures("grows")
def test_a_batch_that_is_padded_on_the_right_is_copied():
    """GroupQueryAttention then writes each sequence's new rows at another place."""
    model, cache, mask = built("fused"), None, np.ones((3, 12), np.int64)
    session, mask[1, 4:7] = ortlite.InferenceSession(model), 0
    for tokens in PROMPT, *[PROMPT[:, :1]] * 3:
        feeds = step_feeds(model, tokens, cache)
        feeds["attention_mask"] = mask[:, : feeds["attention_mask"].shape[1]]
        logits, *cache = session.run(None, feeds)
        if tokens is not PROMPT:
            assert_same([logits], run_ort(model, feeds)[:1], **CLOSE)
