"""A real language model that is fed its own key-value cache."""

import numpy as np
import pytest

import ortlite
from benchmarks import decoder
from benchmarks.cache import UnavailableError
from ortlite.tools.bench.agreement import relative_error
from tests.support.models import run_ort


def test_distilgpt2_agrees_with_ort_without_reference_kernels():
    try:
        path = decoder.distilgpt2()
    except UnavailableError as error:
        pytest.skip(str(error))
    session = ortlite.InferenceSession(path)
    prompts = np.array([[464, 3139, 286, 4881, 318], [7454, 2402, 257, 640, 11]], np.int64)

    tokens, cache = prompts, None
    for _ in range(2):  # the prompts on an empty cache, then one token each
        feeds = decoder.step_feeds(tokens, cache)
        logits, *cache = session.run(None, feeds)
        assert relative_error([logits, *cache], run_ort(path, feeds)) <= 1e-4
        previous, tokens = tokens, logits[:, -1:].argmax(-1)

    # The cache stands for the prompts: reading everything afresh gives the same.
    (afresh,) = session.run(["logits"], decoder.step_feeds(np.hstack([prompts, previous])))
    assert relative_error([logits], [afresh[:, -1:]]) <= 1e-4
    assert "reference" not in {row.kind for row in session.explain()}
