"""Weights that a model dequantises for float32 inputs, against their definition in float64."""

import ml_dtypes
import numpy as np
import pytest

import ortlite
from tests.support.models import assert_same, make_model, node
from tests.support.twins import whole_numbers

pytestmark = pytest.mark.usefixtures("guard_pages")

RNG = np.random.default_rng(0)
DEPTH, WIDTH = 200, 1313


def weight(dtype, parameter_shape, *, has_zeros=True, density=1.0, **attributes):
    """A model of a product with it, and its values. Scales are powers of two: sums are exact."""
    limits = ml_dtypes.iinfo(dtype)
    codes, zeros = (
        RNG.integers(limits.min, limits.max + 1, shape)
        for shape in ((DEPTH, WIDTH), parameter_shape)
    )
    scales, zeros = RNG.choice([0.25, -0.5, 1], parameter_shape), zeros * has_zeros

    def spread(parameter):
        if size := attributes.get("block_size"):
            axis = attributes["axis"]
            return np.repeat(parameter, size, axis)[:DEPTH, :WIDTH]
        return parameter[:, None] if attributes.get("axis") == 0 else parameter

    codes = np.where(RNG.random(codes.shape) < density, codes, spread(zeros))
    weights = {"w": codes.astype(dtype), "scales": np.asarray(scales, np.float32)}
    weights |= {"zeros": np.asarray(zeros).astype(dtype)} if has_zeros else {}
    nodes = [
        node("DequantizeLinear", list(weights), "values", **attributes),
        node("Neg", "x", "negative"),
        node("MatMul", "negative values"),
    ]
    model = make_model(nodes, {"x": (np.float32, [None, DEPTH])}, weights=weights)
    return model, (codes - spread(zeros)) * spread(scales)


def row_of_product(model, values):
    session = ortlite.InferenceSession(model)
    for count in (1, 3, 70):
        x = whole_numbers(RNG, (count, DEPTH))
        assert_same(session.run(None, {"x": x}), [np.float32(-x @ values)])
    return session.explain()[-1]


@pytest.mark.parametrize("has_zeros", [True, False])
@pytest.mark.parametrize(
    ("dtype", "shape", "attributes", "bits"),
    [
        (np.uint8, (), {}, 8),
        (np.int8, (WIDTH,), {"axis": -1}, 8),
        (np.int8, (2, WIDTH), {"axis": 0, "block_size": 128}, 8),
        (ml_dtypes.int4, (7, WIDTH), {"axis": 0, "block_size": 32}, 4),
        (ml_dtypes.uint4, (WIDTH,), {}, 4),
    ],
)
def test_a_large_weight_stays_in_its_codes(dtype, shape, attributes, bits, has_zeros):
    model, values = weight(dtype, shape, has_zeros=has_zeros, **attributes)
    row = row_of_product(model, values)
    assert (row.reason, row.weights[0]) == (f"its weight stays {bits} bits", "w")
    assert row.weight_bytes < 2 * values.size * bits / 8  # with scales and padding


@pytest.mark.parametrize(
    ("shape", "attributes"),
    [
        ((DEPTH,), {"axis": 0}),
        ((10, WIDTH), {"axis": 0, "block_size": 20}),
        ((DEPTH, 42), {"axis": 1, "block_size": 32}),
    ],
)
def test_scales_that_no_group_of_inputs_shares_are_applied_at_load(shape, attributes):
    row = row_of_product(*weight(np.int8, shape, **attributes))
    assert row.weight_bytes >= 4 * DEPTH * WIDTH


def test_a_thin_weight_is_not_padded():
    weights = {"w": RNG.integers(1, 9, (3, 90000), np.uint8), "scale": np.float32(1)}
    nodes = [node("DequantizeLinear", "w scale", "v"), node("Neg", "x", "n"), node("MatMul", "n v")]
    session = ortlite.InferenceSession(make_model(nodes, {"x": ("f", [1, 3])}, weights=weights))
    assert session.explain()[-1].weight_bytes < 1.1 * 4 * weights["w"].size


def test_a_pruned_weight_is_packed_sparse():
    assert row_of_product(*weight(np.uint8, (WIDTH,), density=0.1)).kind == "sparse"


def test_a_weight_that_is_also_an_output_is_dequantised():
    model, values = weight(np.uint8, ())
    model.graph.output.add(name="values")
    x = whole_numbers(RNG, (2, DEPTH))
    results = ortlite.InferenceSession(model).run(None, {"x": x})
    assert_same(results, [np.float32(-x @ values), np.float32(values)])
