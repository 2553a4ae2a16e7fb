import ml_dtypes
import numpy as np
import pytest
import scipy.sparse
from onnx import TensorProto, helper

import ortlite
from tests.support.models import (
    assert_same,
    make_model,
    node,
    parse_model,
    prune,
    sparse_initializer,
    sparse_type,
)

RANDOM = np.random.default_rng(0)
WEIGHT = prune(RANDOM.integers(-9, 9, (5, 3)).astype(np.float32), 0.5)
X = prune(RANDOM.integers(-9, 9, (4, 5)).astype(np.float32), 0.5)


@pytest.fixture(scope="module")
def product():
    text = "g (float[batch, 5] pixels) => (float[batch, 3] y) { y = MatMul(pixels, w) }"
    return ortlite.InferenceSession(parse_model(text, {"w": WEIGHT}))


def identity(spec):
    return ortlite.InferenceSession(make_model([node("Identity", "x")], {"x": spec}, {"y": spec}))


def unaligned(array):
    shifted = np.zeros(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    shifted[...] = array
    return shifted


class ForeignArray:
    def __init__(self, array):
        self.array = array

    def __array__(self, dtype=None, copy=None):
        return self.array


DISGUISES = {
    "column-major": np.asfortranarray,
    "strided": lambda x: np.repeat(x, 3, axis=1)[:, ::3],
    "backwards": lambda x: x[::-1, ::-1].copy()[::-1, ::-1],
    "unaligned": unaligned,
    "read-only": lambda x: np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape),
    "byte-swapped": lambda x: x.astype(x.dtype.newbyteorder()),
    "subclass": lambda x: x.view(np.recarray),
    "lists": lambda x: x.tolist(),
    "lists of integers": lambda x: x.astype(int).tolist(),
    "foreign": ForeignArray,
    "Tensor": ortlite.Tensor.from_numpy,
    "COO": lambda x: ortlite.to_sparse(x, "coo"),
    "CSR": lambda x: ortlite.to_sparse(x, "csr"),
    "BSR": lambda x: ortlite.to_sparse(x, "bsr", block_shape=(2, 1)),
    "scipy matrix": scipy.sparse.csr_matrix,
} | {
    f"scipy {name}": getattr(scipy.sparse, f"{name}_array")
    for name in ("csr", "csc", "coo", "bsr", "dia", "dok", "lil")
}


@pytest.mark.parametrize("disguise", DISGUISES.values(), ids=DISGUISES)
def test_every_form_of_an_array_gives_the_same_result(product, disguise):
    (y,) = product.run(None, {"pixels": disguise(X)})
    assert type(y) is np.ndarray
    assert_same(y, X @ WEIGHT)


def test_broadcast_and_empty_feeds(product):
    repeated = np.broadcast_to(X[0], (7, 5))
    assert_same(product.run(None, {"pixels": repeated}), [repeated @ WEIGHT])
    assert_same(product.run(None, {"pixels": X[:0]}), [X[:0] @ WEIGHT])


@pytest.mark.parametrize(
    ("feed", "message"),
    [
        (
            X.astype(np.float64),
            "is float64, but the model takes float32; pass pixels.astype(np.float32)",
        ),
        (scipy.sparse.csr_array(X.astype(np.int64)), "is int64, but the model takes float32"),
        (X[0], "has shape (5,), but the model takes ('batch', 5); its rank must be 2, not 1"),
        (X[:, :4], "axis 1 must be 5, not 4"),
        (scipy.sparse.csr_array(X[:, :4]), "axis 1 must be 5, not 4"),
        (None, "is None, but the model takes a tensor"),
        ({"a": 1}, "is a dict, but the model takes a tensor"),
        ([[1, 2, 3, 4, 5], [1]], "cannot become an array"),
        ([["a"] * 5], "not float32 numbers"),
        ([[None] * 5], "not float32 numbers"),
        ([[1j] * 5], "not float32 numbers"),
        (X.astype(object), "is object, but the model takes float32"),
    ],
)
def test_a_bad_feed_is_refused_by_name(product, feed, message):
    with pytest.raises(ortlite.Error) as caught:
        product.run(None, {"pixels": feed})
    assert "input 'pixels'" in str(caught.value)
    assert message in str(caught.value)
    assert caught.value.status.code is ortlite.StatusCode.INVALID_ARGUMENT
    assert_same(product.run(None, {"pixels": X}), [X @ WEIGHT])


def test_a_corrupt_scipy_matrix_is_refused(product):
    matrix = scipy.sparse.csr_array(X)
    matrix.indices[0] = 99
    with pytest.raises(ortlite.Error, match=r"input 'pixels'.*99"):
        product.run(None, {"pixels": matrix})


@pytest.mark.parametrize(
    ("names", "feeds", "message"),
    [
        (None, {}, "lack the model's input 'pixels'; they have none"),
        (None, {"pixel": X}, "lack the model's input 'pixels'; they have 'pixel'"),
        (None, {"pixels": X, "w": WEIGHT}, "no input 'w'; it takes 'pixels'"),
        (None, [X], "pass a dict"),
        (["z"], {"pixels": X}, "no output 'z'; it has 'y'"),
        ([["y"]], {"pixels": X}, "no output"),
        ("y", {"pixels": X}, "pass a list of names"),
        (3, {"pixels": X}, "pass a list of names"),
    ],
)
def test_wrong_names(product, names, feeds, message):
    with pytest.raises(ortlite.Error, match=message):
        product.run(names, feeds)


@pytest.mark.parametrize(
    ("dtype", "feed", "misfit"),
    [(np.int64, [1, 2.5], "2.5"), (np.uint8, [1, -1], "-1"), (np.int32, [2**40], "1099511627776")],
)
def test_python_numbers_are_never_cut_to_fit(dtype, feed, misfit):
    with pytest.raises(ortlite.Error, match=f"holds {misfit}"):
        identity((dtype, ["n"])).run(None, {"x": feed})


def test_scalars():
    session = identity((np.int64, []))
    for feed in (7, np.int64(7), np.array(7)):
        (y,) = session.run(None, {"x": feed})
        assert type(y) is np.ndarray
        assert_same(y, np.array(7))


def test_the_advice_names_the_module_that_has_the_type():
    session = identity((ml_dtypes.bfloat16, ["n"]))
    with pytest.raises(ortlite.Error, match=r"x\.astype\(ml_dtypes\.bfloat16\)"):
        session.run(None, {"x": X[0]})


def test_strings():
    session = identity((object, ["n"]))
    words = ["zéro", ""]
    encoded = [word.encode() for word in words]
    for feed in (words, encoded, np.array(words), np.array(encoded), np.array(words, "T")):
        assert_same(session.run(None, {"x": feed}), [np.array(words, object)])
    for feed, message in [([1], "holds int"), ([b"\xff"], "not UTF-8"), (X[0], "takes strings")]:
        with pytest.raises(ortlite.Error, match=message):
            session.run(None, {"x": feed})


def test_sequences_and_optionals():
    tensor = helper.make_tensor_type_proto(TensorProto.FLOAT, ["n"])
    sequences = identity(helper.make_sequence_type_proto(tensor))
    assert_same(sequences.run(None, {"x": (X[0], [1, 2])}), [[X[0], np.float32([1, 2])]])
    with pytest.raises(ortlite.Error, match="an element of input 'x' has shape"):
        sequences.run(None, {"x": [X]})
    with pytest.raises(ortlite.Error, match="pass a list"):
        sequences.run(None, {"x": X})

    optionals = identity(helper.make_optional_type_proto(tensor))
    assert optionals.run(None, {}) == optionals.run(None, {"x": None}) == [None]
    assert_same(optionals.run(None, {"x": X[0]}), [X[0]])


def test_maps():
    values = helper.make_tensor_type_proto(TensorProto.FLOAT, [])
    spec = helper.make_map_type_proto(TensorProto.STRING, values)
    session = ortlite.InferenceSession(make_model([], {"x": spec}, {"x": spec}))
    assert session.run(None, {"x": {"a": 1, "b": 0.5}}) == [{"a": 1.0, "b": 0.5}]
    with pytest.raises(ortlite.Error, match="a key of input 'x'"):
        session.run(None, {"x": {3: 1.0}})


@pytest.mark.parametrize(
    "declared", [WEIGHT, sparse_type(np.float32, (5, 3))], ids=["dense", "sparse"]
)
@pytest.mark.parametrize("stored", [WEIGHT, sparse_initializer(WEIGHT)], ids=["dense", "sparse"])
def test_a_feed_overrides_an_initializer_for_one_run(declared, stored):
    model = make_model([node("MatMul", "x w")], {"x": X, "w": declared}, weights={"w": stored})
    session = ortlite.InferenceSession(model)
    assert [each.name for each in session.get_inputs()] == ["x"]
    assert [each.name for each in session.get_overridable_initializers()] == ["w"]
    other = WEIGHT[::-1].copy()
    for feed in (other, scipy.sparse.coo_array(other)):
        assert_same(session.run(None, {"x": X, "w": feed}), [X @ other])
        assert_same(session.run(None, {"x": X}), [X @ WEIGHT])
