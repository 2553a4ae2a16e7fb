"""Sparse feeds and very large sparse weights, through whole models."""

import numpy as np
import pytest
import scipy.sparse

import ortlite
from tests.support.devices import small_integers
from tests.support.memory import traced_memory
from tests.support.models import (
    assert_same,
    make_model,
    node,
    public_model,
    sparse_initializer,
    sparse_proto,
    sparse_type,
)

RNG = np.random.default_rng(2)


def random_csr(rows, columns, entries):
    points = RNG.integers(0, rows, entries), RNG.integers(0, columns, entries)
    return scipy.sparse.csr_array((small_integers(RNG, entries), points), (rows, columns))


@pytest.mark.parametrize("form", ["csr", "csc", "coo", "bsr", "lil", "dok", "dia"])
@pytest.mark.parametrize("sparse_weight", [False, True])
def test_any_scipy_format_feeds_a_dense_input(form, sparse_weight):
    x, w = small_integers(RNG, (7, 40), 0.2), small_integers(RNG, (40, 24), 0.1)
    weights = {
        "w": sparse_initializer(w) if sparse_weight else w,
        "b": w[0] + 1,
        "two": np.float32(2),
    }
    steps = [node("Mul", "x two", "s"), node("Gemm", "s w b", "h"), node("Relu", "h")]
    session = ortlite.InferenceSession(make_model(steps, {"x": ("f", ["n", 40])}, weights=weights))
    for feed in (scipy.sparse.csr_array(x).asformat(form), x):
        assert_same(session.run(None, {"x": feed})[0], np.maximum(2 * x @ w + w[0] + 1, 0))


def test_a_batch_too_large_to_be_dense_goes_through_a_network():
    x, w = random_csr(100_000, 200_000, 50_000), small_integers(RNG, (200_000, 4))
    steps = [
        node("Abs", "x", "a"),
        node("Mul", "a idf", "s"),
        node("MatMul", "s w", "h"),
        node("Relu", "h"),
    ]
    weights = {"w": w, "idf": w[:, 0].copy()}
    session = ortlite.InferenceSession(
        make_model(steps, {"x": ("f", ["n", 200_000])}, weights=weights)
    )
    assert_same(session.run(None, {"x": x})[0], np.maximum((abs(x) * w[:, 0]) @ w, 0))


def test_sparse_typed_input_and_output():
    x = random_csr(10**5, 10**6, 1000)
    types = [sparse_type("f", shape) for shape in (x.shape, x.shape[::-1])]
    steps = [node("Transpose", "x", "t"), node("Neg", "t")]
    session = ortlite.InferenceSession(make_model(steps, {"x": types[0]}, {"y": types[1]}))
    (y,) = session.run(None, {"x": x})
    assert y.nnz == x.nnz
    assert (y.to_scipy() != -x.T).nnz == 0


def test_a_text_classifier_scores_a_large_batch_in_little_memory():
    x, w = random_csr(267_712, 14_525, 2_700_000), small_integers(RNG, (3, 14_525))
    step = node(
        "LinearClassifier",
        "x",
        "label scores",
        domain="ai.onnx.ml",
        coefficients=w.ravel().tolist(),
        intercepts=[0.0, 0.25, 0.5],
        classlabels_ints=[0, 1, 2],
    )
    model = make_model([step], {"x": ("f", ["n", 14_525])}, ["label", "scores"])
    session = ortlite.InferenceSession(model)
    with traced_memory() as memory:
        label, scores = session.run(None, {"x": x})
    assert_same(scores, x @ w.T + np.float32([0, 0.25, 0.5]))
    assert_same(label, scores.argmax(1))
    assert memory.peak < 200e6


@pytest.mark.parametrize("operands", ["w x", "x w"])
@pytest.mark.parametrize("width", [1, 8])
def test_a_very_large_thin_weight_on_either_side(operands, width):
    w = random_csr(100_000, 100_000, 200_000).tocoo()
    x = small_integers(RNG, (100_000, width) if operands == "w x" else (width, 100_000))
    weights = {"w": sparse_proto(w.data, np.stack(w.coords, 1).astype(np.int64), w.shape)}
    session = ortlite.InferenceSession(
        make_model([node("MatMul", operands)], {"x": x}, weights=weights)
    )
    assert_same(session.run(None, {"x": x})[0], w @ x if operands == "w x" else x @ w)
    (row,) = session.explain()
    assert (row.op_type, row.kind, row.weights) == ("MatMul", "sparse", ("w",))
    assert row.weight_bytes < 20 * w.nnz


def test_one_thin_weight_serves_products_of_every_orientation():
    w, x = random_csr(40_000, 40_000, 30_000).tocoo(), small_integers(RNG, (40_000, 3))
    steps = [
        node("MatMul", "w x", "a"),
        node("Gemm", "w a", "b", transA=1),
        node("Transpose", "b", "t"),
        node("MatMul", "t w", "c"),
        node("Unsqueeze", "t axes", "stack"),
        node("MatMul", "stack w", "d"),
    ]
    stored = sparse_proto(w.data, np.stack(w.coords, 1).astype(np.int64), w.shape)
    model = make_model(steps, {"x": x}, ["c", "d"], {"w": stored, "axes": [0]})
    expected = (w.T @ (w @ x)).T @ w
    assert_same(ortlite.InferenceSession(model).run(None, {"x": x}), [expected, expected[None]])


def test_an_operator_with_no_sparse_kernel_gets_a_dense_copy_if_that_fits():
    model = make_model([node("CumSum", "x axis")], {"x": ("f", ["m", "n"])}, weights={"axis": 1})
    session, x = ortlite.InferenceSession(model), random_csr(3, 5, 6)
    assert_same(session.run(None, {"x": x})[0], x.toarray().cumsum(1))
    assert "dense copy" in next(iter(session.explain())).reason
    with pytest.raises(ortlite.Error, match=r"CumSum node.*'x'.*\(1000000, 1000000\)"):
        session.run(None, {"x": random_csr(10**6, 10**6, 5)})


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("sparse_to_dense_matmul.onnx", (9, 9, 9)),
        ("generic_sparse_to_dense_matmul.onnx", (4, 7, 3)),
    ],
)
def test_public_products(name, shape):
    a, b = random_csr(*shape[:2], 11), small_integers(RNG, shape[1:])
    session = ortlite.InferenceSession(public_model(name))
    for feed in (a, ortlite.to_sparse(a, "coo"), a.toarray()):
        assert_same(session.run(None, {"sparse_A": feed, "dense_B": b}), [a @ b])


def test_public_sparse_default():
    session = ortlite.InferenceSession(public_model("sparse_initializer_handling.onnx"))
    y = small_integers(RNG, (3, 4, 5))
    expected = y.copy()
    expected.flat[[9, 30, 50]] += [13, 17, 19]
    assert_same(session.run(None, {"y": y}), [expected])


def test_public_sparse_output():
    (values,) = ortlite.InferenceSession(public_model("sparse_initializer_as_output.onnx")).run(
        None, {}
    )
    expected = np.float32([[0, 0, 1.7640524], [0.4001572, 0, 0.978738], [0, 0, 0]])
    assert_same(ortlite.to_dense(values).numpy(), expected)
