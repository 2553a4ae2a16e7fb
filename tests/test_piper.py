"""A real text-to-speech model: 1-D, dilated, depthwise and transposed convolutions."""

import pytest

import ortlite
from benchmarks import convolutional
from benchmarks.cache import UnavailableError
from ortlite.tools.bench.agreement import relative_error
from tests.support.models import run_ort


@pytest.mark.parametrize("sparsity", [0.0, 0.9])
def test_piper_agrees_with_ort_without_reference_kernels(sparsity):
    try:
        path = convolutional.piper(sparsity)
    except UnavailableError as error:
        pytest.skip(str(error))
    session = ortlite.InferenceSession(path)
    feeds = convolutional.piper_feeds(phonemes=7)
    # The vocoder amplifies rounding: ONNX Runtime itself can be 1.3e-4 from the float64 result.
    assert relative_error(session.run(None, feeds), run_ort(path, feeds)) <= 5e-4
    assert "reference" not in {row.kind for row in session.explain()}
