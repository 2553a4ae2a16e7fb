import itertools

import numpy as np
import pytest
import scipy.sparse

import ortlite
from tests.support.models import (
    assert_same,
    make_model,
    node,
    parse_model,
    sparse_initializer,
    sparse_type,
)

X = np.float32([[0, 2, 0], [-3, 0, 5]])
LEVELS = ortlite.GraphOptimizationLevel

SHARING = """
g (float[n, 3] x) => (x, same, flat, turned, w, folded, a, a_again, a_flat, shape, wide, list) {
    same = Identity(x)
    flat = Flatten<axis=0>(x)
    turned = Transpose(x)
    folded = Identity(w)
    a = Add(x, w)
    a_again = Identity(a)
    a_flat = Flatten<axis=0>(a)
    shape = Shape(x)
    one = Constant<value_float=1.0>()
    wide = Expand(one, shape)
    list = SequenceConstruct(x, a, a, w)
}"""


def arrays_in(results):
    return [x for result in results for x in (result if isinstance(result, list) else [result])]


@pytest.mark.parametrize("level", [LEVELS.ORT_DISABLE_ALL, LEVELS.ORT_ENABLE_ALL])
def test_results_belong_to_the_caller_alone(level):
    options = ortlite.SessionOptions(graph_optimization_level=level)
    session = ortlite.InferenceSession(parse_model(SHARING, {"w": X[1]}), options)
    x = X.copy()
    first, second = (arrays_in(session.run(None, {"x": x})) for _ in range(2))
    for one, other in itertools.combinations([x, *first, *second], 2):
        assert not np.shares_memory(one, other)
    for array in first:
        assert array.flags.c_contiguous
        array[...] = 99
    assert x.flags.writeable
    assert_same(x, X)
    assert_same(arrays_in(session.run(None, {"x": x})), second)


def test_an_output_asked_for_twice_comes_as_two_arrays():
    session = ortlite.InferenceSession(make_model([node("Neg", "x")], {"x": X}))
    first, second = session.run(["y", "y"], {"x": X})
    assert_same([first, second], [-X, -X])
    assert not np.shares_memory(first, second)


def test_a_small_result_does_not_keep_a_large_intermediate_alive():
    text = """g (int64[n] x) => (y) <int64[1] start = {0}, int64[1] end = {2}> {
        all = Neg(x)
        y = Slice(all, start, end)
    }"""
    (y,) = ortlite.InferenceSession(parse_model(text)).run(None, {"x": np.arange(100_000)})
    assert_same(y, np.array([0, -1]))
    assert y.base is None or y.base.nbytes < 1000


@pytest.mark.parametrize("given", [np.array, scipy.sparse.csr_array, scipy.sparse.coo_array])
def test_outputs_are_dense_or_sparse_as_declared(given):
    sparse = sparse_type(np.float32, X.shape)
    nodes = [node("Identity", "x", "dense"), node("Identity", "x", "sparse")]
    model = make_model(nodes, {"x": X}, {"dense": X, "sparse": sparse})
    feed = given(X)
    dense, sparse = ortlite.InferenceSession(model).run(None, {"x": feed})
    assert type(dense) is np.ndarray
    assert isinstance(sparse, ortlite.SparseTensor)
    assert_same([dense, sparse.to_scipy().toarray()], [X, X])
    sparse.values.numpy()[...] = 99
    assert_same(scipy.sparse.coo_array(feed).toarray(), X)


def test_a_sparse_constant_is_copied_out():
    model = make_model(
        [], {}, {"w": sparse_type(np.float32, X.shape)}, {"w": sparse_initializer(X)}
    )
    session = ortlite.InferenceSession(model)
    session.run(None, {})[0].values.numpy()[...] = 99
    assert_same(session.run(None, {})[0].to_scipy().toarray(), X)


def test_a_dense_output_too_large_to_exist_is_named():
    spec = (np.float32, ["n", "m"])
    session = ortlite.InferenceSession(make_model([], {"x": spec}, {"x": spec}))
    with pytest.raises(ortlite.Error, match=r"output 'x', which the model declares dense.*TiB"):
        session.run(None, {"x": scipy.sparse.coo_array((10**6, 10**6), dtype=np.float32)})
