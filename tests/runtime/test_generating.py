"""Whole decoders generate ONNX Runtime's tokens, however their caches branch."""

import functools
from unittest import mock

import numpy as np
import pytest

import ortlite
from ortlite.runtime.steps.region import Region
from tests.support import decoders
from tests.support.decoders import step_feeds
from tests.support.models import assert_same, run_ort

CLOSE = {"rtol": 1e-4, "atol": 1e-4}
PROMPT = np.random.default_rng(0).integers(0, decoders.WORDS, (3, 7))


@pytest.fixture(params=["plain", "merged", "fused"])
def model(request):
    with mock.patch.object(Region, "_fall_back", side_effect=AssertionError):
        yield built(request.param)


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


@pytest.mark.usefixtures("guard_pages")
def test_greedy_tokens_are_those_of_ort(model):
    run = functools.partial(ortlite.InferenceSession(model).run, None)
    for prompt in (PROMPT[:1], PROMPT[:, :5], PROMPT[1:2, :1]):
        expected = generate(functools.partial(run_ort, model), model, prompt, 12)
        assert_same(generate(run, model, prompt, 12), expected, **CLOSE)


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
        assert all(each.flags.c_contiguous and each.flags.writeable for each in results)
        assert_same(results, expected, **CLOSE)
