"""The spellings of quantised layers reach the integer kernels, and round as ONNX says."""

import numpy as np
import pytest
from onnx import TensorProto

import ortlite
from tests.support.integers import check_exactly, codes
from tests.support.models import assert_same, make_model, node, run_ort, sparse_initializer
from tests.support.twins import any_shape, check_twin

pytestmark = pytest.mark.usefixtures("guard_pages")

DEPTH, ROWS = 70, 37
SHAPES = [(1, 9), (1, 17), (1, 1), (2, 33), (1, 30), (3, 1)]


def floats(rng, shape):
    return rng.normal(size=shape).astype(np.float32)


def scales(rng, shape=()):
    return np.asarray(rng.uniform(0.01, 0.03, shape), np.float32)


def layer(rng, pruned):
    w = codes(rng, (DEPTH, ROWS), np.int8, 0, pruned)
    return {"w": w, "ws": scales(rng, ROWS), "b": floats(rng, ROWS)}


def tokens(rng):
    return [{"x": floats(rng, (*shape, DEPTH)) + 0.5} for shape in SHAPES]


def integer_rows(rows):
    assert all(row.kind != "numpy" or "shape arithmetic" in row.reason for row in rows)
    return [row for row in rows if row.reason.startswith("int8")]


DYNAMIC = [
    node("DynamicQuantizeLinear", "x", "q s z"),
    node("MatMulInteger", "q w z", "sums"),
    node("Cast", "sums", "real", to=TensorProto.FLOAT),
    node("Mul", "s ws", "factors"),
    node("Mul", "real factors", "scaled"),
    node("Add", "scaled b", "biased"),
    node("Relu", "biased"),
]


def dynamically(x, w, ws, b):
    low, high = x.min(initial=0), x.max(initial=0)
    scale = (high - low) / np.float32(255)
    zero = np.rint(-low / scale)
    steps = (np.rint(x / scale) + zero).clip(0, 255) - zero
    return np.maximum((steps.astype(np.int64) @ w).astype(np.float32) * (scale * ws) + b, 0)


@pytest.mark.parametrize("pruned", [0.0, 0.85])
def test_a_dynamic_layer(pruned):
    weights, feeds = layer(rng := np.random.default_rng(0), pruned), tokens(rng)
    model = make_model(DYNAMIC, any_shape(feeds[0]), weights=weights)
    expected = [dynamically(each["x"], **weights) for each in feeds]
    (row,) = integer_rows(check_exactly(model, feeds, expected))
    assert row.kind == ("sparse" if pruned else "dense")
    assert "Relu" in row.reason


def test_inputs_that_the_kernels_leave_to_numpy():
    weights = layer(np.random.default_rng(1), 0.8)
    feeds = {"x": np.zeros((0, 3, DEPTH), np.float32)}
    model = make_model(DYNAMIC, any_shape(feeds), weights=weights)
    check_twin(model, feeds, falls_back=True)
    with pytest.raises(ortlite.Error, match="MatMulInteger"):
        ortlite.InferenceSession(model).run(None, {"x": np.ones((1, 2, DEPTH + 1), np.float32)})


@pytest.mark.parametrize("special", [np.nan, np.inf])
def test_a_dynamic_layer_does_not_hide_what_is_not_finite(special):
    weights, feeds = layer(rng := np.random.default_rng(2), 0.8), tokens(rng)[0]
    feeds["x"][0, 3, 5] = special
    model = make_model([*DYNAMIC[:-2], node("Add", "scaled b")], feeds, weights=weights)
    assert not np.isfinite(ortlite.InferenceSession(model).run(None, feeds)[0]).any()


@pytest.mark.parametrize(("pruned", "factors"), [(0.0, "s ws"), (0.8, "ws s")])
def test_a_scale_for_each_token(pruned, factors):
    weights, feeds = layer(rng := np.random.default_rng(3), pruned), tokens(rng)
    feeds[0]["x"][0, 2] = 0
    w, other, (first, second) = weights["w"], layer(rng, pruned)["w"], factors.split()
    steps = [
        node("Abs", "x", "sizes"),
        node("ReduceMax", "sizes last", "peak"),
        node("Div", "peak steps", "step"),
        node("Max", "step tiny", "s"),
        node("Div", "x s", "ratio"),
        node("Round", "ratio", "whole"),
        node("Cast", "whole", "q", to=TensorProto.INT8),
    ]
    for name in ("w", "v"):
        steps += [
            node("MatMulInteger", f"q {name}", f"{name}1"),
            node("Cast", f"{name}1", f"{name}2", to=TensorProto.FLOAT),
            node("Mul", f"{name}2 {first}", f"{name}3"),
            node("Mul", f"{name}3 {second}", f"{name}4"),
        ]
    steps += [node("Add", "w4 b", "biased"), node("Sub", "biased v4")]
    constants = {"last": [-1], "steps": np.float32(127), "tiny": np.float32(1e-30), "v": other}
    stored = weights | constants | {"w": sparse_initializer(w)}

    def expected(x):
        known = {"s": np.maximum(abs(x).max(-1, keepdims=True) / 127, constants["tiny"])} | weights
        q = np.rint(x / known["s"]).astype(np.int64)
        a, b = (np.float32(q @ each) * known[first] * known[second] for each in (w, other))
        return a + weights["b"] - b

    model = make_model(steps, any_shape(feeds[0]), weights=stored)
    rows = check_exactly(model, feeds, [expected(each["x"]) for each in feeds])
    assert len(integer_rows(rows)) == 2
    assert len(rows) <= 4


def quantized(name, result, parameters="s z"):
    return [
        node("QuantizeLinear", f"{name} {parameters}", f"{result}_codes"),
        node("DequantizeLinear", f"{result}_codes {parameters}", result),
    ]


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize("outputs", [["y"], ["y", "c_codes", "a"]], ids=["inside", "leaving"])
def test_a_residual_block_in_qdq(dtype, outputs):
    """Scales are powers of two, so that float32 is exact too, and half of all values are ties."""
    rng = np.random.default_rng(4)
    weights = {"s": np.float32(0.25), "z": dtype(9), "ws": np.float32(rng.choice([2, 4], 8) / 1024)}
    weights |= {"w": codes(rng, (8, 8, 3, 3), np.int8, 0, 0.8), "b": np.float32(range(8)) / 8}
    weights |= {
        "v": codes(rng, (8, 8, 1, 1), np.uint8),
        "vs": np.float32(2**-8),
        "vz": np.uint8(99),
    }
    steps = [
        *quantized("x", "a"),
        node("DequantizeLinear", "w ws", "real_w", axis=0),
        node("Conv", "a real_w b", "first", pads=[1, 1, 1, 1]),
        *quantized("first", "c"),
        node("DequantizeLinear", "v vs vz", "real_v"),
        node("Conv", "c real_v", "second"),
        *quantized("second", "d"),
        node("Add", "d a", "total"),
        *quantized("total", "y"),
    ]
    feeds = [
        {"x": np.float32(rng.integers(-99, 99, shape) / 8)}
        for shape in [(1, 8, 9, 9), (3, 8, 2, 5)]
    ]
    model = make_model(steps, any_shape(feeds[0]), outputs, weights)
    session = ortlite.InferenceSession(model)
    for each in feeds:
        assert_same(session.run(None, each), run_ort(model, each))
    assert sum(row.reason.startswith("int8") for row in session.explain()) == 2


@pytest.mark.parametrize(
    ("attributes", "axis", "is_integer"),
    [
        ({}, 1, True),
        ({"transB": 1, "alpha": 0.5, "beta": 2.0}, 0, True),
        ({"transA": 1}, -1, True),
        ({}, 0, False),  # A scale for each input cannot wait until after the sum.
    ],
)
def test_gemm_in_qdq(attributes, axis, is_integer):
    rng = np.random.default_rng(5)
    weights = {"s": scales(rng), "z": np.uint8(120), "w": codes(rng, (20, 20), np.int8)}
    weights |= {"ws": scales(rng, 20), "wz": codes(rng, 20, np.int8), "b": floats(rng, 20)}
    steps = [*quantized("x", "a"), node("DequantizeLinear", "w ws wz", "real", axis=axis)]
    feeds = {"x": floats(rng, (20, 20))}
    model = make_model([*steps, node("Gemm", "a real b", **attributes)], feeds, weights=weights)
    session = ortlite.InferenceSession(model)
    assert_same(session.run(None, feeds), run_ort(model, feeds), rtol=1e-5, atol=1e-4)
    assert any(row.reason.startswith("int8") for row in session.explain()) == is_integer


@pytest.mark.parametrize(
    ("order", "product", "axis", "is_integer"),
    [
        ({"perm": [1, 0]}, node("MatMul", "a flipped"), 0, True),
        ({}, node("Gemm", "a flipped"), -2, True),
        ({}, node("Gemm", "a flipped", transB=1), 1, True),
        ({}, node("MatMul", "a flipped"), 1, False),
        ({"perm": [0, 1]}, node("MatMul", "a flipped"), 0, False),
    ],
)
def test_a_weight_that_is_transposed_after_it_is_dequantised(order, product, axis, is_integer):
    rng = np.random.default_rng(9)
    weights = {"s": scales(rng), "z": np.uint8(120), "w": codes(rng, (20, 20), np.int8)}
    weights |= {"ws": scales(rng, 20), "wz": codes(rng, 20, np.int8)}
    steps = [*quantized("x", "a"), node("DequantizeLinear", "w ws wz", "real", axis=axis)]
    steps += [node("Transpose", "real", "flipped", **order), product]
    feeds = {"x": floats(rng, (3, 20))}
    rows = check_twin(make_model(steps, feeds, weights=weights), feeds, rtol=1e-5, atol=1e-4)
    assert any(row.reason.startswith("int8") for row in rows) == is_integer


@pytest.mark.parametrize("gathers_first", [True, False])
def test_an_embedding_stays_8_bits(gathers_first):
    rng = np.random.default_rng(6)
    weights = {"table": codes(rng, (50, 21), np.uint8), "s": scales(rng), "z": np.uint8(77)}
    feeds = {"ids": np.array([[0, 49, -1, 7]])}
    steps = [node("Gather", "table ids", "rows"), node("DequantizeLinear", "rows s z", "real")]
    if not gathers_first:
        steps = [node("DequantizeLinear", "table s z", "all"), node("Gather", "all ids", "real")]
    model = make_model([*steps, node("Neg", "real")], feeds, weights=weights)
    expected = (77 - weights["table"][feeds["ids"]].astype(np.float32)) * weights["s"]
    rows = check_exactly(model, [feeds], [expected])
    assert [row.weight_bytes for row in rows if row.weights] == [50 * 21]


def test_an_epilogue_that_enlarges_the_result():
    weights, feeds = layer(rng := np.random.default_rng(7), 0.8), tokens(rng)[0]
    weights["b"] = floats(rng, (4, 1, 1, ROWS))
    model = make_model(DYNAMIC, feeds, weights=weights)
    check_exactly(model, [feeds], [dynamically(feeds["x"], **weights)])


def test_with_sparse_kernels_off():
    weights, feeds = layer(rng := np.random.default_rng(8), 0.9), tokens(rng)[0]
    rows = check_twin(make_model(DYNAMIC, feeds, weights=weights), feeds, sparse_kernels="off")
    assert [row.kind for row in integer_rows(rows)] == ["dense"]
