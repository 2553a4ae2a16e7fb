"""A gain or a bias may not enlarge the result, however its operator is spelled out and fused."""

import itertools

import numpy as np
import pytest

import ortlite
from tests.support.models import make_model, node
from tests.support.twins import any_shape, check_twin, whole_numbers

MICROSOFT = {"domain": "com.microsoft"}
SPELLINGS = {
    "Gemm": [node("Gemm", "x w c")],
    "scaled Gemm": [node("Gemm", "x w c", alpha=2.0, beta=3.0)],
    "Gemm of inputs": [node("Abs", "z", "v"), node("Gemm", "x v c")],
    "Gemm in a larger sum": [node("Gemm", "x w c", "p"), node("Add", "p c")],
    "gain": [node("LayerNormalization", "x c")],
    "shift": [node("LayerNormalization", "x g c")],
    "RMS": [node("RMSNormalization", "x c")],
    "BiasGelu": [node("BiasGelu", "x c", **MICROSOFT)],
    "FastGelu": [node("FastGelu", "x c", **MICROSOFT)],
    "skip": [node("SkipLayerNormalization", "x c g", **MICROSOFT)],
    "skip's bias": [node("SkipLayerNormalization", "x x g g c", **MICROSOFT)],
}


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("is_constant", [True, False])
def test_an_operand_fits_or_is_refused(spelling, is_constant):
    rng = np.random.default_rng(0)
    for rows, shape in itertools.product([1, 3], [(8,), (1, 8), (3, 8), (1, 1, 8), (1, 1, 1)]):
        feeds = {"x": whole_numbers(rng, (rows, 8)), "z": whole_numbers(rng, (8, 8))}
        weights = {"w": whole_numbers(rng, (8, 8), 0.3), "g": whole_numbers(rng, (8,))}
        (weights if is_constant else feeds)["c"] = whole_numbers(rng, shape)
        model = make_model(SPELLINGS[spelling], any_shape(feeds), weights=weights, opset=23)
        if shape in [(8,), (1, 8), (rows, 8)]:
            check_twin(model, feeds, rtol=1e-5, atol=1e-5)
            continue
        with pytest.raises(ortlite.Error, match=rf"does not broadcast to \({rows}, 8\)"):
            ortlite.InferenceSession(model).run(None, feeds)


def test_a_bias_of_three_rows_for_one():
    x, weights = np.ones((1, 2), "f"), {"w": np.ones((2, 4), "f"), "c": np.ones((3, 4), "f")}
    model = make_model([node("Gemm", "x w c", name="fc")], {"x": x}, weights=weights)
    with pytest.raises(ortlite.Error, match=r"fc.*'c' does not broadcast to \(1, 4\).*\(3, 4\)"):
        ortlite.InferenceSession(model).run(None, {"x": x})
