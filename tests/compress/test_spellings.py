"""However a product is written, the fit finds its weight and puts it back in the right order.

The inputs have few causes, so half the elements of a weight can do the work of all. Only a fit that
pairs the right elements with the right features gets a small error.
"""

import numpy as np
import pytest

from ortlite.compress import compress
from ortlite.compress.network import read_network
from tests.support.compression import correlated, error_in_ort, normal, stored
from tests.support.models import assert_same, parse_model, sparse_initializer

W, WT, BIAS = normal(1, 40, 24), normal(2, 24, 40), normal(3, 24)
PRODUCTS = {
    "Gemm with everything": (
        "t = Transpose(x) y = Gemm<transA = 1, transB = 1, alpha = 0.5, beta = 2.0>(t, w, b)",
        {"w": WT, "b": BIAS},
    ),
    "weight on the left": (
        "t = Transpose(x) p = MatMul(w, t) s = Add(p, b) y = Transpose(s)",
        {"w": WT, "b": BIAS[:, None]},
    ),
    "transposed and reshaped": (
        "t = Transpose<perm = [2, 0, 1]>(w) r = Reshape(t, shape) y = MatMul(x, r)",
        {"w": normal(4, 4, 6, 40), "shape": np.array([40, 24])},
    ),
    "halves of one weight": (
        "a, b = Split<axis=1, num_outputs=2>(w) p = MatMul(x, a) q = MatMul(x, b) y = Sub(p, q)",
        {"w": normal(5, 40, 48)},
    ),
    "float16 in the file": ("c = Cast<to = 1>(w) y = MatMul(x, c)", {"w": W.astype(np.float16)}),
    "stored sparse": ("y = MatMul(x, w)", {"w": sparse_initializer(W * (np.abs(W) > 0.1))}),
    "Einsum": ('y = Einsum<equation = "ni,oi->no">(x, w)', {"w": WT}),
    "shared by two products": (
        "p = MatMul(x, w) n = Neg(x) i = Identity(w) q = MatMul(n, i) y = Sub(p, q)",
        {"w": W},
    ),
    "a bias that is shared": ("p = MatMul(x, w) s = Add(p, b) y = Mul(s, b)", {"w": W, "b": BIAS}),
}


def check(model, inputs, tmp_path, most_error=0.03):
    report = compress(model, tmp_path / "out.onnx", inputs[:-1], zeros=0.5)
    assert report.left_alone == {}
    assert np.mean(stored(tmp_path / "out.onnx")["w"] == 0) == pytest.approx(0.5, abs=0.01)
    assert error_in_ort(model, tmp_path / "out.onnx", inputs[-1]) < most_error


@pytest.mark.parametrize(("body", "weights"), PRODUCTS.values(), ids=PRODUCTS)
def test_products(body, weights, tmp_path):
    model = parse_model(f"g (float[n, 40] x) => (float[n, 24] y) {{ {body} }}", weights)
    check(model, [{"x": correlated(seed, 300, 40)} for seed in (1, 5)], tmp_path)


def test_a_model_without_a_batch_axis(tmp_path):
    model = parse_model("g (float[40] x) => (float[24] y) { y = MatMul(x, w) }", {"w": W})
    check(model, [{"x": x} for x in correlated(1, 200, 40)], tmp_path)


def test_a_first_axis_whose_rows_mix_is_not_cut(tmp_path):
    text = "g (float[t, 40] x) => (float[t, 24] y) { s = CumSum(x, axis) y = MatMul(s, w) }"
    model = parse_model(text, {"w": W, "axis": np.array(0)})
    feeds = [{"x": x} for x in correlated(1, 80, 5, 40)]
    assert compress(model, tmp_path / "out.onnx", feeds, zeros=0.5).samples == 20


@pytest.mark.parametrize(
    ("attributes", "weight", "size"),
    [
        ("<strides = [2, 1], pads = [1, 0, 2, 1], dilations = [1, 2]>", (10, 24, 3, 2), (7, 6)),
        ('<group = 2, auto_pad = "SAME_LOWER">', (10, 12, 2), (9,)),
    ],
)
def test_convolutions(attributes, weight, size, tmp_path):
    axes = ", ".join("hw"[: len(size)])
    ends = f"(float[n, 24, {axes}] x) => (float[n, 10, {axes.upper()}] y)"
    weights = {"w": normal(1, *weight), "b": normal(2, 10)}
    model = parse_model(f"g {ends} {{ y = Conv{attributes}(x, w, b) }}", weights)
    images = (np.moveaxis(correlated(seed, 70, *size, 24, rank=2), -1, 1) for seed in (1, 5))
    check(model, [{"x": x} for x in images], tmp_path)


def test_a_tied_embedding_stays_whole(tmp_path):
    text = """g (int64[n] i) => (float[n, 300] y) {
        x = Gather(table, i) h = MatMul(x, w) t = Transpose(table) y = MatMul(h, t)
    }"""
    weights = {"table": correlated(1, 300, 40), "w": normal(2, 40, 40)}
    feeds = {"i": np.arange(300)}
    report = compress(parse_model(text, weights), tmp_path / "out.onnx", [feeds], zeros=0.5)
    assert "tied embedding" in report.left_alone["table"]
    assert_same(stored(tmp_path / "out.onnx")["table"], weights["table"])


BRANCH = "() => (float[n, 40] z) { z = MatMul(x, w) }"


@pytest.mark.parametrize(
    ("inputs", "body", "reason"),
    [
        ("", "p = MatMul(x, w) t = Transpose(w) y = MatMul(p, t)", "used in another way"),
        ("", "p = MatMul(x, w) s = ReduceSum(w) y = Mul(p, s)", "used in another way"),
        (", float[40, 40] w", "y = MatMul(x, w)", "also a graph input"),
        (", bool c", f"y = If(c) <then_branch = a {BRANCH}, else_branch = b {BRANCH}>", "main"),
    ],
)
def test_a_weight_that_cannot_be_fitted_is_left_with_a_reason(inputs, body, reason):
    text = f"g (float[n, 40] x{inputs}) => (float[n, 40] y) {{ {body} }}"
    network = read_network(parse_model(text, {"w": normal(1, 40, 40)}))
    assert network.layers == []
    assert reason in network.left["w"]


def test_control_flow_and_a_function_between_the_layers(tmp_path):
    text = """<ir_version: 10, opset_import: ["": 21, "mine": 1]>
    g (float[n, 40] x) => (float[n, 24] y) {
        p = mine.Dense(x, first) size = Size(x) many = Greater(size, one)
        r = If(many) <
            then_branch = a () => (float[n, 40] t) { t = Neg(p) },
            else_branch = b () => (float[n, 40] e) { e = Abs(p) }
        >
        y = mine.Dense(r, w)
    }
    <domain: "mine", opset_import: ["": 21]> Dense (a, b) => (c) { c = MatMul(a, b) }"""
    model = parse_model(text, {"first": normal(4, 40, 40), "w": W, "one": np.array(1)})
    compress(model, tmp_path / "out.onnx", [{"x": correlated(1, 300, 40)}], zeros=0.6)
    assert error_in_ort(model, tmp_path / "out.onnx", {"x": correlated(5, 300, 40)}) < 0.03
