"""A small pruned network, for tests of whole programs."""

import numpy as np
import onnx

from tests.support.models import make_model, node, prune

_random = np.random.default_rng(7)
WEIGHTS = {
    "hidden.weight": prune(_random.standard_normal((64, 96), np.float32), 0.9),
    "hidden.bias": _random.standard_normal(96, np.float32),
    "head.weight": _random.standard_normal((96, 10), np.float32),
}


def save_perceptron(path):
    """Write a model from float32 "x" [batch, 64] to "y" [batch, 10], and return the path."""
    nodes = [
        node("Gemm", "x hidden.weight hidden.bias", "sum", name="hidden"),
        node("Relu", "sum", "activation", name="relu"),
        node("MatMul", "activation head.weight", "y", name="head"),
    ]
    ends = {"x": (np.float32, ["batch", 64])}, {"y": (np.float32, ["batch", 10])}
    onnx.save(make_model(nodes, *ends, WEIGHTS), path)
    return path


def assert_perceptron_result(actual, x):
    hidden = x.astype(np.float64) @ WEIGHTS["hidden.weight"] + WEIGHTS["hidden.bias"]
    expected = np.maximum(hidden, 0) @ WEIGHTS["head.weight"]
    assert actual.dtype == np.float32
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)
