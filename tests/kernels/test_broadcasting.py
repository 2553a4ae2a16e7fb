"""A gain or a bias may not enlarge the result, however its operator is spelled out and fused."""

import itertools

import numpy as np
import pytest

import ortlite
from tests.support.models import make_model, node
from tests.support.operator_cases import case, floats, ints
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


QUERY, KEYS, TABLE = floats(1, 1, 8), floats(1, 4, 8), floats(4, 8)
HEADS = {"q_num_heads": 2, "kv_num_heads": 2}
FUSED = {"num_heads": 2, **MICROSOFT}
BAD_SCORES = [(3, 2, 1, 4), (1, 5, 1, 4), (1, 2, 3, 4), (1, 2, 1, 6), (1, 1, 1, 1, 4)]


@pytest.mark.parametrize("is_static", [True, False])
@pytest.mark.parametrize(
    "each",
    [
        *(case("Attention", QUERY, KEYS, KEYS, floats(*shape), **HEADS) for shape in BAD_SCORES),
        *(
            case("MultiHeadAttention", QUERY, KEYS, KEYS, None, None, floats(*shape), **FUSED)
            for shape in [*BAD_SCORES, (1, 2, 1, 3)]
        ),
        *(
            case("MultiHeadAttention", QUERY, KEYS, KEYS, None, np.ones(shape, np.int32), **FUSED)
            for shape in [(3, 4), (1, 3, 4), (1, 5), (3,)]
        ),
        case(
            "MultiHeadAttention", floats(1, 3, 8), KEYS, KEYS, None, np.ones((3, 4), "i4"), **FUSED
        ),
        case("Attention", QUERY, floats(8, 24), floats(3, 24), **FUSED),
        case("Attention", QUERY, floats(3, 4, 8), floats(3, 4, 8), **HEADS),
        case("Attention", floats(1, 2, 1, 4), floats(1, 2, 5, 4), floats(3, 2, 5, 4)),
        case("RotaryEmbedding", floats(1, 2, 1, 4), floats(3, 5, 2), floats(3, 5, 2)),
        case(
            "EmbedLayerNormalization",
            *(ints([[1, 2]], np.int32), None, TABLE, TABLE, None, floats(8), floats(8), None),
            np.ones((3, 2), np.int32),
            **MICROSOFT,
        ),
    ],
    ids=str,
)
def test_attention_refuses_an_operand_of_another_size(each, is_static):
    model, feeds = each.model(1 if each.domain else 23)
    model = model if is_static else make_model(model.graph.node, any_shape(feeds), ["y0"], opset=23)
    levels = ortlite.GraphOptimizationLevel
    for level in (levels.ORT_DISABLE_ALL, levels.ORT_ENABLE_ALL):
        options = ortlite.SessionOptions(graph_optimization_level=level)
        with pytest.raises(
            ortlite.Error, match=r"not broadcast to|cannot reshape|must hold|not fit"
        ):
            ortlite.InferenceSession(model, options).run(None, feeds)
