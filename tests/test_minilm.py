"""A real encoder agrees with ONNX Runtime, however its zeros are stored."""

import numpy as np
import pytest

import ortlite
from benchmarks.models import token_feeds

SHAPES = [(1, 1), (1, 37), (1, 128), (5, 64)]


def distance(actual, expected):
    assert actual.shape == expected.shape
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("sparse", [False, True], ids=["stored-dense", "stored-sparse"])
@pytest.mark.parametrize("sparsity", [0.0, 0.9])
def test_agrees_with_onnx_runtime(minilm, sparsity, sparse):
    import onnxruntime

    session = ortlite.InferenceSession(minilm(sparsity, sparse=sparse))
    oracle = onnxruntime.InferenceSession(minilm(sparsity))
    for shape in SHAPES:
        feeds = token_feeds(*shape)
        assert shape == (1, 1) or not feeds["attention_mask"].all()
        (actual,), (expected,) = session.run(None, feeds), oracle.run(None, feeds)
        assert distance(actual, expected) <= 1e-4, shape

    # Agreement would prove little if pruning had made the output ignore the input.
    assert distance(oracle.run(None, token_feeds(5, 64, seed=1))[0], expected) > 0.1
    on_sparse_kernels = {
        name
        for row in session.explain()
        for name in row.weights
        if row.kind == "sparse" and name.startswith("onnx::MatMul")
    }
    assert len(on_sparse_kernels) == (36 if sparsity else 0)
