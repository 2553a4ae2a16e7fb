"""Each sparse kernel, in every format, against NumPy on the dense twin."""

import ml_dtypes
import numpy as np
import pytest
import scipy.sparse
import scipy.special

import ortlite
from ortlite import SparseTensor
from ortlite.graph.ir import Node
from ortlite.kernels.dispatch import prepare
from tests.support.devices import small_integers
from tests.support.models import assert_same

FORMATS = ["coo", "coordinates", "csr", "bsr"]
RNG = np.random.default_rng(7)
X = small_integers(RNG, (6, 10), 0.3)
X[[0, 4]] = 0
Y = small_integers(RNG, (6, 10), 0.3)
FULL = small_integers(RNG, (6, 10))
CUBE = small_integers(RNG, (2, 3, 5), 0.4)


def stored(array, form="coo"):
    if form == "bsr" and array.ndim == 2:
        return ortlite.to_sparse(array, "bsr", block_shape=(array.shape[0] // 2, 1))
    if form == "csr" and array.ndim == 2:
        return ortlite.to_sparse(array, "csr")
    return ortlite.to_sparse(array, "coo", linear_index=form != "coordinates")


def run(op_type, *inputs, version=21, domain="", outputs=1, **attributes):
    names = [f"x{position}" for position in range(len(inputs))]
    results = [f"y{position}" for position in range(outputs)]
    prepared = prepare(Node(op_type, names, results, attributes, domain, version, "n"))
    values = prepared(*inputs)
    assert prepared.kept_sparse, "it made a dense copy"
    return values if outputs > 1 else values[0]


def assert_sparse(result, expected, **tolerance):
    assert isinstance(result, SparseTensor)
    if result.format == "coo" and result.indices.ndim == 1:
        assert (np.diff(result.indices.numpy()) > 0).all()
    assert_same(ortlite.to_dense(result).numpy(), expected, **tolerance)


def ints(*values):
    return np.array(values, np.int64)


def huge(values=(2.0, -3.0, 5.0)):
    """4 TB if it were dense."""
    points = [[0, 7], [5, 999_999], [999_999, 0]]
    return SparseTensor.from_coo(np.float32(values), points, (10**6, 10**6))


KEEPS_ZEROS = [
    ("Identity", (), {}, X),
    ("Transpose", (), {}, X.T),
    ("Reshape", (ints(0, -1, 2),), {}, X.reshape(6, 5, 2)),
    ("Flatten", (), {"axis": 0}, X.reshape(1, 60)),
    ("Unsqueeze", (ints(-1, 0),), {}, X[None, :, :, None]),
    ("Unsqueeze", (), {"axes": [1], "version": 11}, X[:, None]),
    ("Slice", (ints(1, 8), ints(99, 0), ints(0, 1), ints(2, -3)), {}, X[1::2, 8:0:-3]),
    ("Slice", (ints(3), ints(3)), {}, X[3:3]),
    ("Concat", (FULL[:, :3],), {"axis": -1}, np.hstack([X, FULL[:, :3]])),
    ("Concat", (stored(Y),), {"axis": 0}, np.vstack([X, Y])),
    ("Cast", (), {"to": 7}, X.astype(np.int64)),
    ("Cast", (), {"to": 9}, X != 0),
    ("CastLike", (stored(Y.astype(np.float16)),), {}, X.astype(np.float16)),
    ("Neg", (), {}, -X),
    ("GreaterOrEqual", (np.float32([1]),), {}, X >= 1),
    ("LessOrEqual", (np.float32([-1]),), {}, X <= -1),
    ("Abs", (), {}, abs(X)),
    ("Relu", (), {}, np.maximum(X, 0)),
    ("Tanh", (), {}, np.tanh(X)),
    ("Erf", (), {}, scipy.special.erf(X)),
    ("LeakyRelu", (), {"alpha": 0.5}, np.where(X < 0, X / 2, X)),
    ("Clip", (np.array(-2, "f"), np.array(3, "f")), {}, X.clip(-2, 3)),
    ("Mul", (np.array(2.5, "f"),), {}, X * 2.5),
    ("Mul", (FULL[0],), {}, X * FULL[0]),
    ("Mul", (FULL[None],), {}, X * FULL[None]),
    ("Mul", (stored(Y),), {}, X * Y),
    ("Div", (FULL[:, :1],), {}, X / FULL[:, :1]),
    ("Pow", (np.array(2),), {}, X * X),
    ("Add", (stored(Y),), {}, X + Y),
    ("Sub", (stored(X),), {}, X - X),
    ("Sum", (stored(Y), stored(Y, "csr")), {}, X + 2 * Y),
    ("Max", (stored(Y),), {}, np.maximum(X, Y)),
    ("Greater", (np.array(2, "f"),), {}, X > 2),
]
GIVES_DENSE = [
    ("Shape", (), {"start": 1}, ints(10)),
    ("Size", (), {}, np.array(60)),
    ("Add", (FULL,), {}, X + FULL),
    ("Add", (np.array(1, "f"),), {}, X + 1),
    ("Sub", (FULL[0],), {}, X - FULL[0]),
    ("Clip", (np.array(1, "f"),), {}, X.clip(1)),
    ("Div", (np.zeros(10, "f"),), {}, np.where(X == 0, np.nan, np.copysign(np.inf, X))),
    ("Equal", (stored(Y),), {}, X == Y),
    ("ReduceSum", (ints(1),), {}, X.sum(1, keepdims=True)),
    ("ReduceSum", (), {"keepdims": 0}, X.sum()),
    ("ReduceSum", (), {"axes": [-2], "keepdims": 0, "version": 11}, X.sum(0)),
    ("ReduceMean", (ints(0),), {}, X.mean(0, keepdims=True)),
    ("ReduceL1", (ints(0, 1),), {}, abs(X).sum(keepdims=True)),
    ("ReduceL2", (ints(1),), {"keepdims": 0}, np.linalg.norm(X, axis=1)),
    ("ReduceSumSquare", (ints(1),), {"keepdims": 0}, (X * X).sum(1)),
    ("Gather", (ints(5, 0, -1, 2).reshape(2, 2),), {}, X[[[5, 0], [5, 2]]]),
    ("Gather", (np.array(3, np.int32),), {}, X[3]),
    ("Gather", (ints(9, 2, 2, -10),), {"axis": 1}, X[:, [9, 2, 2, 0]]),
    ("Gather", (ints(),), {}, X[:0]),
]


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize(("op_type", "others", "attributes", "expected"), KEEPS_ZEROS)
def test_stays_sparse(form, op_type, others, attributes, expected):
    assert_sparse(run(op_type, stored(X, form), *others, **attributes), expected, rtol=1e-6)


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize(("op_type", "others", "attributes", "expected"), GIVES_DENSE)
def test_dense_result_needs_no_dense_copy(form, op_type, others, attributes, expected):
    assert_same(run(op_type, stored(X, form), *others, **attributes), expected, rtol=1e-6)


def test_sparse_operand_on_the_right():
    kept = FULL.copy()
    assert_same(run("Sub", kept, stored(X)), FULL - X)
    assert_sparse(run("Mul", kept, stored(X)), FULL * X)
    assert_same(run("Add", kept, stored(X[1])), FULL + X[1])
    assert_same(kept, FULL)


def test_other_ranks():
    assert_sparse(run("Transpose", stored(CUBE), perm=[2, 0, 1]), CUBE.transpose(2, 0, 1))
    assert_sparse(run("Squeeze", stored(CUBE[:1])), CUBE[0])
    assert_same(run("Gather", stored(CUBE), ints(2, 0, 2), axis=1), CUBE[:, [2, 0, 2]])
    assert_same(run("ReduceSum", stored(CUBE), ints(0, 2)), CUBE.sum((0, 2), keepdims=True))
    parts = run("Split", stored(CUBE), ints(1, 4), axis=2, outputs=2)
    for part, expected in zip(parts, np.split(CUBE, [1], 2), strict=True):
        assert_sparse(part, expected)
    scalar, empty = np.array(3, "f"), np.zeros((0, 4), "f")
    assert_sparse(run("Mul", stored(scalar), scalar), scalar * scalar)
    assert_sparse(run("Transpose", stored(empty)), empty.T)
    assert_sparse(run("Mul", stored(empty), FULL[0, :4]), empty)


@pytest.mark.parametrize("op_type", ["Expm1", "Log1p"])
def test_functions_that_are_exact_near_zero(op_type):
    expected = getattr(np, op_type.lower())(abs(X))
    assert_sparse(run(op_type, stored(abs(X)), version=29), expected, rtol=1e-6)


@pytest.mark.parametrize(("axis", "p"), [(-1, 2), (0, 1)])
def test_lp_normalization_leaves_empty_rows_empty(axis, p):
    norms = np.linalg.norm(X, p, axis, keepdims=True)
    result = run("LpNormalization", stored(X, "csr"), axis=axis, p=p)
    assert_sparse(result, X / np.maximum(norms, 1e-9), rtol=1e-6)


def test_strings():
    words = np.array([["a", ""], ["", "bc"], ["", ""]], object)
    assert_sparse(run("Transpose", stored(words)), words.T)
    assert_same(run("Gather", stored(words), ints(1, 2)), words[1:])
    assert_same(run("Cast", stored(ints(0, 4)), to=8), np.array(["0", "4"], object))
    assert_sparse(
        run("Cast", stored(np.array(["7", "8"], object)), to=8), np.array(["7", "8"], object)
    )


def test_memory_follows_the_entries():
    assert run("Transpose", huge()).indices.numpy().tolist() == [
        999_999,
        7_000_000,
        999_999_000_005,
    ]
    assert run("Reshape", huge(), ints(-1)).shape == (10**12,)
    assert run("Size", huge()) == 10**12
    assert run("Mul", huge(), np.full(10**6, 2, "f")).values.numpy().tolist() == [4, -6, 10]
    assert run("Add", huge(), huge((1, 3, 1))).values.numpy().tolist() == [3, 6]
    assert run("ReduceSum", huge(), ints(1), keepdims=0)[[0, 5, -1]].tolist() == [2, -3, 5]
    assert run("Gather", huge(), np.arange(10**5)).nnz == 2
    assert run("MatMul", huge(), run("Transpose", huge())).values.numpy().tolist() == [4, 9, 25]
    with pytest.raises(ortlite.Error, match=r"Add node 'n'.*TiB|Add node 'n'.*TB"):
        run("Add", huge(), np.array(1, "f"))


@pytest.mark.parametrize(
    ("op_type", "others", "attributes", "message"),
    [
        ("Gather", (ints(6),), {}, "index 6 is out of bounds for axis 0"),
        ("Gather", (ints(-11),), {"axis": 1}, "index -11"),
        ("Gather", (ints(0),), {"axis": 2}, "axis 2"),
        ("Reshape", (ints(7, -1),), {}, "Reshape node 'n'"),
        ("Transpose", (), {"perm": [0, 0]}, "Transpose node 'n'"),
        ("Concat", (FULL[:2],), {"axis": 1}, "Concat node 'n'"),
        ("Mul", (FULL.T,), {}, "Mul node 'n'"),
        ("MatMul", (FULL,), {}, "a 6×10 matrix cannot multiply a 6×10"),
        ("MatMul", (FULL.T.astype(float),), {}, "one numeric type"),
        ("Gemm", (FULL.T, np.ones((2, 6, 6), "f")), {}, "does not broadcast"),
    ],
)
def test_bad_operands(op_type, others, attributes, message):
    with pytest.raises(ortlite.Error, match=message):
        run(op_type, stored(X), *others, **attributes)


def as_dense(value):
    return ortlite.to_dense(value).numpy()


SIDES = [(True, False), (False, True), (True, True)]


@pytest.mark.parametrize(("left", "right"), SIDES)
@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [
        ((6, 10), (10, 4)),
        ((10,), (10, 4)),
        ((6, 10), (10,)),
        ((10,), (10,)),
        ((2, 3, 10), (10, 4)),
        ((6, 10), (3, 10, 4)),
        ((10,), (3, 10, 4)),
        ((2, 1, 6, 10), (3, 10, 4)),
        ((260, 10), (10, 4)),
        ((0, 10), (10, 4)),
        ((6, 0), (0, 4)),
    ],
)
def test_matmul(left, right, a_shape, b_shape):
    rng = np.random.default_rng(len(a_shape))
    a, b = small_integers(rng, a_shape, 0.4), small_integers(rng, b_shape, 0.4)
    result = run("MatMul", stored(a, "csr") if left else a, stored(b) if right else b)
    assert_same(as_dense(result), a @ b)


@pytest.mark.parametrize(("left", "right"), SIDES)
@pytest.mark.parametrize(("trans_a", "trans_b"), [(0, 0), (0, 1), (1, 0), (1, 1)])
@pytest.mark.parametrize("form", FORMATS)
def test_gemm(left, right, trans_a, trans_b, form):
    a, b, c = X.T if trans_a else X, Y[:4] if trans_b else Y[:4].T, FULL[0, :4]
    operands = stored(a, form) if left else a, stored(b, form) if right else b
    result = run("Gemm", *operands, c, alpha=0.5, beta=2.0, transA=trans_a, transB=trans_b)
    assert_same(as_dense(result), 0.5 * X @ Y[:4].T + 2 * c)


@pytest.mark.parametrize("dtype", ["f2", ml_dtypes.bfloat16, "f4", "f8", "i4", "i8", "u4", "u8"])
@pytest.mark.parametrize(("trans_a", "trans_b"), [(0, 0), (1, 1)])
def test_sparse_to_dense_matmul_applies_alpha_in_every_type(dtype, trans_a, trans_b):
    a, b = abs(X).astype(dtype), abs(FULL[:4].T).astype(dtype)
    result = run(
        "SparseToDenseMatMul",
        stored(a.T if trans_a else a),
        b.T if trans_b else b,
        domain="com.microsoft",
        alpha=2.0,
        transA=trans_a,
        transB=trans_b,
    )
    assert_same(result, (2 * abs(X) @ abs(FULL[:4].T)).astype(dtype))


def test_attributes_of_sparse_to_dense_matmul_are_checked():
    with pytest.raises(ortlite.Error, match="transA='0'; use an integer"):
        run("SparseToDenseMatMul", stored(X), FULL, domain="com.microsoft", transA="0")


def test_large_integers_stay_exact():
    a, b = np.array([[2**60 + 1, 0]]), np.array([[1], [5]])
    assert run("Gemm", stored(a), b, alpha=3.0).item() == 3 * (2**60 + 1)
    assert run("ReduceSum", stored(a)).item() == 2**60 + 1


def test_a_product_skips_absent_entries_as_scipy_does():
    b = np.full((10, 3), np.inf, "f")
    assert_same(run("MatMul", stored(X), b), scipy.sparse.csr_array(X) @ b)
