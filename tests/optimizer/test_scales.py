"""A scale that a rewrite moves or folds must not overflow or vanish on the way."""

import numpy as np
import pytest
from scipy import special

import ortlite
from tests.support.models import assert_same, make_model, node, sparse_initializer
from tests.support.twins import any_shape, check_twin, kernels, whole_numbers

pytestmark = pytest.mark.usefixtures("guard_pages")

f32 = np.float32


def run(nodes, feeds, **weights):
    model = make_model(nodes, any_shape(feeds), weights=weights)
    return ortlite.InferenceSession(model).run(None, feeds)[0]


def test_a_small_scale_before_a_large_product(target):
    feeds = {"a": f32([[1e20, 1e20]]), "b": f32([[1e20], [1e20]])}
    y = run([node("Mul", "a s", "p"), node("MatMul", "p b")], feeds, s=f32(1e-20))
    assert_same(y, f32([[2e20]]), rtol=1e-6)


@pytest.mark.parametrize("op_type", ["Mul", "Div"])
@pytest.mark.parametrize("inputs", ["p b", "b p"])
@pytest.mark.parametrize("fed_scale", [False, True])
def test_scaled_operands_of_any_size(op_type, inputs, fed_scale):
    rng = np.random.default_rng(0)
    nodes = [node("Transpose", "a", "t"), node(op_type, "t s", "p"), node("MatMul", inputs)]
    for exponent in rng.integers(66, 100, 6) * np.resize([1, -1], 6):
        feeds = {name: whole_numbers(rng, (5, 5)) * f32(2.0**exponent) for name in "ab"}
        scale = {"s": np.array(2.0 ** (exponent if op_type == "Div" else -exponent), f32)}
        p, b = feeds["a"].T * f32(2.0**-exponent), feeds["b"]
        y = run(nodes, feeds | scale) if fed_scale else run(nodes, feeds, **scale)
        assert_same(y, p @ b if inputs == "p b" else b @ p)


@pytest.mark.parametrize(("outputs", "steps"), [(["y", "size", "other"], 2), (["y", "r"], 3)])
def test_a_scale_joins_the_product_that_made_its_operand(outputs, steps):
    """Unless something else reads the values on the way."""
    rng = np.random.default_rng(1)
    nodes = [
        node("MatMul", "x w", "q"),
        node("Reshape", "q heads", "r"),
        node("Shape", "r", "size"),
        node("Transpose", "r", "t", perm=[1, 0, 2]),
        node("Mul", "s t", "p"),
        node("Shape", "p", "other"),
        node("MatMul", "p z"),
    ]
    feeds = {"x": whole_numbers(rng, (5, 7)), "z": whole_numbers(rng, (3, 4))}
    weights = {"w": whole_numbers(rng, (7, 6)), "heads": np.array([-1, 2, 3]), "s": f32(0.5)}
    rows = check_twin(make_model(nodes, any_shape(feeds), outputs, weights), feeds)
    assert len(kernels(rows)) == steps


@pytest.mark.parametrize("store", [np.asarray, sparse_initializer])
@pytest.mark.parametrize(
    ("x", "w", "op_type", "scale", "expected"),
    [
        ([1e30, 1e30], [1e-30, 2e-30], "Mul", 1e-20, 3e-20),  # The weight would vanish,
        ([1e30, 1e30], [1e-30, 2e-30], "Div", 1e12, 3e-12),  # or lose its digits,
        ([1e-37, 1e-37], [1e37, 2e37], "Mul", 100, 300),  # or overflow.
        ([2.0**100, 2.0**100], [1, -1], "Mul", 1e10, 0),  # The terms would.
    ],
)
def test_scales_after_a_convolution(store, x, w, op_type, scale, expected):
    nodes = [node("Conv", "x w", "c"), node(op_type, "c s")]
    y = run(nodes, {"x": f32(x).reshape(1, 2, 1)}, w=store(f32(w).reshape(1, 2, 1)), s=f32(scale))
    assert_same(y, f32([[[expected]]]), rtol=1e-6)


def test_a_scaled_bias_that_would_overflow():
    nodes = [node("Conv", "x w b", "c"), node("Mul", "c s")]
    y = run(nodes, {"x": f32([[[-3e38]]])}, w=f32([[[1]]]), b=f32([3e38]), s=f32(4))
    assert_same(y, f32([[[0]]]))


def test_batch_normalization_far_from_zero():
    x = f32([[30000.25], [29999.5]])
    statistics = {"g": f32([1.1]), "b": f32([0.5]), "m": f32([30000]), "v": f32([0.09])}
    model = make_model([node("BatchNormalization", "x g b m v")], {"x": x}, weights=statistics)
    assert kernels(check_twin(model, {"x": x}, rtol=1e-6))


@pytest.mark.parametrize("fed", [False, True])
def test_a_divisor_without_a_reciprocal_before_a_softmax(fed):
    feeds, divisor = {"x": f32([[0, 2.0**-140, 2.0**-139]])}, {"d": np.array(2.0**-140, f32)}
    nodes = [node("Div", "x d", "q"), node("Softmax", "q")]
    y = run(nodes, feeds | divisor) if fed else run(nodes, feeds, **divisor)
    assert_same(y, f32(special.softmax([[0, 1, 2]])), rtol=1e-6)
