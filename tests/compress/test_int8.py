"""Int8, with ONNX Runtime and float64 NumPy as the judges of what is written."""

import numpy as np
import onnx
import pytest

import ortlite
from ortlite.compress import compare, compress
from ortlite.compress.int8.rounding import round_weight
from tests.support.compression import (
    classifier,
    clustered,
    correlated,
    encoder,
    error_in_ort,
    normal,
    stored,
    token_samples,
)
from tests.support.models import assert_same, parse_model, run_ort

W, WT, BIAS = normal(1, 40, 24), normal(2, 24, 40), normal(3, 24)
SAMPLES, UNSEEN = {"x": correlated(1, 200, 40)}, {"x": correlated(5, 50, 40)}


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.onnx"


def product(body="y = MatMul(x, w)", weights=None, **options):
    text = f"g (float[n, 40] x) => (float[n, 24] y) {{ {body} }}"
    return parse_model(text, weights or {"w": W}, **options)


def operators(path):
    return [node.op_type for node in onnx.load(path).graph.node]


@pytest.mark.parametrize("opset", [11, 18])
def test_the_file_computes_with_a_scale_for_each_token_and_channel(opset, out):
    weight = W * np.geomspace(1e-3, 1e3, 24, dtype=np.float32)
    weight[:, 7] = 0
    report = compress(product(weights={"w": weight}, opset=opset), out, [SAMPLES], int8=True)
    assert report.int8_weights == (0, 1)
    onnx.checker.check_model(out, full_check=True)
    codes, scales = stored(out)["w_int8"], stored(out)["w_scale"]
    assert codes.dtype == np.int8
    assert "w" not in stored(out)

    x = UNSEEN["x"] * np.geomspace(1e-6, 1e6, 50, dtype=np.float32)[:, None]
    x[3] = 0
    steps = np.maximum(np.abs(x).max(axis=1, keepdims=True) / 127, np.float32(1e-30))
    expected = np.rint(x / steps).astype(np.int64) @ codes * steps * scales
    for (actual,) in (run_ort(out, {"x": x}), ortlite.InferenceSession(out).run(None, {"x": x})):
        assert_same(actual, expected.astype(np.float32), rtol=1e-5)
    sizes = np.linalg.norm(x, axis=1)[:, None] * np.linalg.norm(weight, axis=0)
    assert (np.abs(expected - x.astype(float) @ weight) <= 0.01 * sizes).all()


@pytest.mark.parametrize(
    ("body", "weights"),
    [
        (
            "t = Transpose(x) y = Gemm<transA = 1, transB = 1, alpha = 0.5, beta = 2.0>(t, w, b)",
            {"w": WT, "b": BIAS},
        ),
        ("c = Cast<to = 1>(w) t = Transpose(c) y = MatMul(x, t)", {"w": WT.astype(np.float16)}),
        ("p = MatMul(x, w) a = Abs(x) q = Gemm<alpha = 3.0>(a, w) y = Sub(p, q)", {"w": W}),
        ("w_int8 = Abs(x) steps = MatMul(w_int8, w) y = Neg(steps)", {"w": W}),
    ],
    ids=["Gemm with everything", "behind moves", "shared", "names that are taken"],
)
def test_spellings(body, weights, out):
    model = product(body, weights)
    compress(model, out, [SAMPLES], int8=True)
    onnx.checker.check_model(out, full_check=True)
    assert {"MatMul", "Gemm"}.isdisjoint(operators(out))
    assert [x.dtype for x in stored(out).values() if x.ndim == 2] == [np.int8]
    assert error_in_ort(model, out, UNSEEN) < 0.015


@pytest.mark.parametrize(("zeros", "most"), [(0, 0.5), (0.6, 0.8)])
def test_error_feedback_beats_the_nearest_integer_and_keeps_zeros(zeros, most):
    weight = normal(1, 150, 30)
    weight[np.abs(weight) < np.quantile(np.abs(weight), zeros)] = 0
    rounded = round_weight(weight, correlated(1, 2000, 150))
    assert not rounded.codes[weight == 0].any()
    x, scales = correlated(7, 500, 150).astype(float), np.abs(weight).max(axis=0) / 127
    ours, nearest = rounded.codes * rounded.scales, np.rint(weight / scales) * scales
    assert np.linalg.norm(x @ (ours - weight)) < most * np.linalg.norm(x @ (nearest - weight))


def test_with_zeros_and_one_rounding_for_the_products_of_one_input(out):
    report = compress(encoder(), out, [token_samples(1, 200)], zeros=0.7, int8=True)
    assert (operators(out).count("MatMulInteger"), operators(out).count("Round")) == (5, 3)
    codes = np.concat([x.ravel() for x in stored(out).values() if x.dtype == np.int8])
    assert np.mean(codes == 0) == report.zeros == pytest.approx(0.7, abs=0.01)
    error = error_in_ort(encoder(), out, token_samples(2, 100))
    compress(encoder(), out, [token_samples(1, 200)], zeros=0.7)
    assert error < 1.2 * error_in_ort(encoder(), out, token_samples(2, 100))


def test_a_weight_of_mostly_zeros_is_stored_sparse(out):
    model = product(weights={"w": W * (np.abs(W) > 1.9)})
    compress(model, out, [SAMPLES], int8=True)
    assert len(onnx.load(out).graph.sparse_initializer) == 1
    assert error_in_ort(model, out, UNSEEN) < 0.015


def with_outlier(size):
    """A feature that is that many times as large, and matters no more."""
    factors = np.where(np.arange(40) == 9, size, 1).astype(np.float32)
    body = "z = Mul(x, factors) p = MatMul(z, w) q = MatMul(x, plain) y = Add(p, q)"
    return product(
        body, {"factors": factors, "w": W / factors[:, None], "plain": normal(4, 40, 24)}
    )


def test_an_outlier_does_not_take_the_whole_range(out):
    assert compress(with_outlier(100), out, [SAMPLES], int8=True).left_in_float32 == {}
    assert error_in_ort(with_outlier(100), out, UNSEEN) < 0.05


def test_a_product_that_int8_would_ruin_stays_float32(out):
    report = compress(with_outlier(1e6), out, [SAMPLES], int8=True)
    assert report.left_in_float32 == {"w": "int8 would change its results too much"}
    assert error_in_ort(with_outlier(1e6), out, UNSEEN) < 0.015


def test_a_tied_embedding_keeps_its_table(out):
    text = """g (int64[n] i) => (float[n, 300] y) {
        x = Gather(table, i) h = MatMul(x, w) t = Transpose(table) y = MatMul(h, t)
    }"""
    weights = {"table": correlated(1, 300, 40), "w": normal(2, 40, 40)}
    model, feeds = parse_model(text, weights), {"i": np.arange(300)}
    assert compress(model, out, [feeds], int8=True).int8_weights == (0, 2)
    assert_same(stored(out)["table"], weights["table"])
    assert error_in_ort(model, out, feeds) < 0.02


def test_the_search_takes_int8_only_within_the_budget(out):
    samples = [{"x": clustered(1, 300)}]
    assert compress(classifier(), out, samples, int8=True, budget=0.01).int8_weights == (0, 3)
    assert compress(classifier(), out, samples).int8_weights == (0, 3)
    assert compress(classifier(), out, samples, zeros=0.6).int8_weights == (0, 0)
    assert compress(classifier(), out, samples, int8=False).int8_weights == (0, 0)
    # Ten features carry everything, so pruning loses less than rounding does.
    model = product(weights={"w": W * np.where(np.arange(40) < 10, 1, 1e-6).astype("f")[:, None]})
    assert not compress(model, out, [SAMPLES], budget=0.001, int8=True).written


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (product(opset=10), "opset is 10, and int8 needs 11"),
        (product('y = Einsum<equation = "ni,oi->no">(x, w)', {"w": WT}), "not simply the right"),
    ],
)
def test_what_cannot_be_quantised_is_refused_before_any_sample_is_read(model, reason, out):
    with pytest.raises(ortlite.Error, match=f"nothing to quantise; 'w': .*{reason}"):
        compress(model, out, None, int8=True)


@pytest.fixture
def theirs(tmp_path):
    """After ONNX Runtime's own quantiser, with zero points."""
    quantization = pytest.importorskip("onnxruntime.quantization")
    model, path = product(weights={"w": W * (np.abs(W) > 1)}), tmp_path / "theirs.onnx"
    quantization.quantize_dynamic(
        onnx.load_from_string(model.SerializeToString()),
        path,
        weight_type=quantization.QuantType.QUInt8,
        per_channel=True,
    )
    return model, path


def test_compare_takes_a_file_with_one_scale_for_all_rows(theirs):
    report = compare(*theirs, [UNSEEN])
    assert (report.samples, report.int8_weights) == (50, (0, 1))
    rows = [{"x": row[None]} for row in UNSEEN["x"]]
    old, new = (np.concat([run_ort(model, row)[0] for row in rows[:50]]) for model in theirs)
    error = np.linalg.norm(new - old) / np.linalg.norm(old)
    assert report.agreements[0].loss == pytest.approx(error, rel=0.01)


def test_inspect_counts_zeros_at_the_zero_point(theirs, cli):
    (weight,) = cli(f"inspect {theirs[1]} --json").json["weights"]
    assert (weight["dtype"], weight["nonzeros"]) == ("uint8", np.sum(np.abs(W) > 1))


def test_the_command(cli):
    onnx.save(with_outlier(1e6), "model.onnx")
    np.savez("x.npz", **SAMPLES)
    printed = cli("compress model.onnx out.onnx --data x.npz --int8").out
    assert "Left 'w' in float32: int8 would change" in printed
    assert "int8 weights" in printed
