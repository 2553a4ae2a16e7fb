"""Long sums, and the means and norms that are made of them, against float64."""

import numpy as np
import pytest
from scipy import special

import ortlite
from tests.support.models import assert_same, make_model, node, parse_model
from tests.support.twins import any_shape

pytestmark = pytest.mark.usefixtures("guard_pages", "target")


def generated(model, x):
    session = ortlite.InferenceSession(model)
    (y,) = session.run(None, {"x": x})
    assert {row.kind for row in session.explain()} <= {"dense", "sparse"}
    return y


def run(nodes, x, **weights):
    return generated(make_model(nodes, any_shape({"x": x}), weights=weights), x)


def close(actual, expected, **tolerance):
    assert_same(actual, np.asarray(expected, np.float32), **tolerance)


def standardized(x, axes, epsilon=1e-5):
    x = x.astype(np.float64)
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + epsilon)


def layer_norm(x, after_product, **attributes):
    """A product leaves its result feature-major, so the sums then run down columns."""
    width = x.shape[1]
    nodes = [node("MatMul", "x w", "p")] * after_product
    nodes.append(node("LayerNormalization", "p g" if after_product else "x g", **attributes))
    return run(nodes, x, w=np.eye(width, dtype="f"), g=np.ones(width, "f"))


@pytest.mark.parametrize("after_product", [True, False])
def test_layer_norm_of_constant_rows_is_zero(after_product):
    assert not layer_norm(np.full((40, 768), 100.1, "f"), after_product).any()
    rng = np.random.default_rng(0)
    for rows, width in [(1, 384), (7, 31), (70, 33), (130, 1025)]:
        x = np.repeat(10 ** rng.uniform(-3, 6, (rows, 1)), width, axis=1).astype("f")
        assert not layer_norm(x, after_product, epsilon=1e-12).any()


@pytest.mark.parametrize("after_product", [True, False])
def test_layer_norm_far_from_zero(after_product):
    ramp = np.arange(40 * 768).reshape(40, 768)
    noise = np.random.default_rng(1).standard_normal(ramp.shape)
    for offsets in (ramp, ramp % 4, ramp % 7, noise):
        x = (30000 + offsets).astype("f")
        close(layer_norm(x, after_product), standardized(x, 1), atol=5e-3)


def test_layer_norm_spelled_out():
    model = parse_model(
        """g (float[n, 768] x) => (float[n, 768] y) <float two = {2}, float tiny = {1e-12}> {
            p = MatMul(x, w)
            mean = ReduceMean<axes = [-1]>(p)
            centered = Sub(p, mean)
            squares = Pow(centered, two)
            variance = ReduceMean<axes = [-1]>(squares)
            padded = Add(variance, tiny)
            deviation = Sqrt(padded)
            y = Div(centered, deviation)
        }""",
        {"w": np.eye(768, dtype="f")},
        opset=14,
    )
    assert not generated(model, np.full((40, 768), 100.1, "f")).any()


@pytest.mark.parametrize(("shape", "axis"), [((1, 4_000_000), 1), ((4_000_000, 2), 0)])
def test_four_million_tenths(shape, axis):
    y = run([node("ReduceSum", "x axes")], np.full(shape, 0.1, "f"), axes=np.array([axis]))
    close(y.ravel(), [400_000] * shape[1 - axis], rtol=1e-7)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize(
    ("op_type", "oracle"),
    [("ReduceSum", np.sum), ("ReduceMean", np.mean), ("ReduceL2", np.linalg.norm)],
)
def test_reductions_of_any_length(op_type, oracle, axis):
    rng = np.random.default_rng(2)
    for length in (2, 31, 32, 33, 129, 511, 513, 300_001):
        shape = (3, length) if axis else (length, 3)
        x = (rng.uniform(0.1, 9) + 1e-4 * rng.random(shape)).astype("f")
        y = run([node(op_type, "x axes")], x, axes=np.array([axis]))
        close(y, oracle(x.astype(float), axis=axis, keepdims=True), rtol=1e-6)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_long_softmax(axis):
    x = np.full((500_000, 2), -2.3, "f")
    x[0] = 0
    x = np.ascontiguousarray(x.T) if axis else x
    y = run([node("Softmax", "x", axis=axis)], x)
    close(y, special.softmax(x.astype(float), axis), rtol=2e-6)


@pytest.mark.parametrize("axis", [0, 1])
def test_softmax_stays_within_one(axis):
    rng = np.random.default_rng(3)
    x = (rng.standard_normal((300, 301)) * 10 ** rng.uniform(0, 4, (300, 301))).astype("f")
    y = run([node("Softmax", "x", axis=axis)], x)
    assert (y.min(), y.max()) == (0, 1)


def test_a_large_plane():
    x = np.resize(np.float32([30.25, 30]), (1, 1, 2048, 2048))
    y = run([node("InstanceNormalization", "x g b")], x, g=np.ones(1, "f"), b=np.zeros(1, "f"))
    close(y, np.resize([1, -1], x.shape), atol=1e-3)
    close(run([node("GlobalAveragePool", "x")], x), [[[[30.125]]]])


@pytest.mark.parametrize("window", [(16000,), (4, 3000)])
def test_long_windows(window):
    x = np.full((1, 2, *(size + 4 for size in window)), 0.1, "f")
    expected = np.full((1, 2, *[5] * len(window)), 0.1)
    attributes = {"kernel_shape": window}
    if len(window) == 2:  # Padding keeps the rows as long as they are, which the kernel needs.
        attributes["pads"] = [0, 1499, 0, 1500]
        expected = np.full((1, 2, 5, 3004), 0.1)
    close(run([node("AveragePool", "x", **attributes)], x), expected, rtol=1e-6)


@pytest.mark.parametrize("axis", [0, 1])
def test_log_softmax_keeps_tiny_results_and_counts_ties(axis):
    x = np.random.default_rng(0).standard_normal((6, 3001), np.float32)
    x[1, 7], x[2, :3], x[3, 5:], x[4, 9], x[5] = 30, 9, -np.inf, np.nan, -np.inf
    with np.errstate(invalid="ignore"):
        expected = special.log_softmax(x.astype(float), 1)
    expected[1, 7] = -np.exp(np.delete(x[1], 7) - 30.0, dtype=float).sum()
    y = run([node("LogSoftmax", "x", axis=axis)], x if axis else x.T.copy())
    close(y if axis else y.T, expected, rtol=2e-6)
