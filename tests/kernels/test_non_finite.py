"""inf or NaN times a pruned weight is NaN in every kernel; times an absent entry it is nothing."""

import itertools

import numpy as np
import pytest
import scipy.sparse

import ortlite
from ortlite.lowering.cpu import region_binding
from tests.support.models import (
    assert_same,
    make_graph,
    make_model,
    node,
    prune,
    run_ort,
    sparse_initializer,
    sparse_proto,
)
from tests.support.twins import any_shape, whole_numbers

pytestmark = [
    pytest.mark.usefixtures("guard_pages"),
    pytest.mark.filterwarnings("ignore:invalid value:RuntimeWarning"),
]

SPECIALS = [np.inf, -np.inf, np.nan]


def spoiled(rng, shape, count=3):
    x = whole_numbers(rng, shape)
    x.flat[rng.integers(x.size, size=count)] = rng.choice(SPECIALS, count)
    return x


def term_by_term(a, b):
    return (a[..., None].astype(float) * b[..., None, :, :]).sum(-2).astype(a.dtype)


def session_of(model, optimized=True, threads=1):
    options = ortlite.SessionOptions(intra_op_num_threads=threads)
    if not optimized:
        options.graph_optimization_level = ortlite.GraphOptimizationLevel.ORT_DISABLE_ALL
    return ortlite.InferenceSession(model, options)


def check(nodes, feeds, weight, expected=None, **others):
    """Stored either way, optimised or not. By default ONNX Runtime says what is right."""
    models = [
        make_model(nodes, any_shape(feeds), weights={"w": stored, **others})
        for stored in (weight, sparse_initializer(weight))
    ]
    expected = run_ort(models[0], feeds)[0] if expected is None else expected
    for model, optimized in itertools.product(models, [True, False]):
        assert_same(session_of(model, optimized).run(None, feeds)[0], expected)


@pytest.mark.parametrize("special", SPECIALS)
def test_one_value_and_a_weight_with_90_percent_zeros(target, special):
    rng = np.random.default_rng(0)
    weight = prune(rng.integers(1, 999, (64, 96)).astype("f"), 0.9)
    x = whole_numbers(rng, (8, 64))
    x[3, 5] = special
    check([node("MatMul", "x w")], {"x": x}, weight)


@pytest.mark.parametrize("on_left", [False, True], ids=["right", "left"])
@pytest.mark.parametrize("density", [0, 0.02, 0.4, 1])
def test_every_width_and_odd_sizes(target, on_left, density):
    rng = np.random.default_rng(1)
    for number, (depth, rows) in enumerate([(1, 5), (5, 1), (96, 13), (97, 301), (193, 1001)]):
        weight = whole_numbers(rng, (depth, rows), density)
        product = node("MatMul", "w x" if on_left else "x w")
        model = make_model(
            [product], {"x": ("f", [None, None])}, weights={"w": weight.T if on_left else weight}
        )
        session = session_of(model, threads=1 + number % 3)
        for tokens in (1, 2, 9, 17, 33, 49, 64, 65):
            x = spoiled(rng, (tokens, depth), 1 + tokens // 3)
            (y,) = session.run(None, {"x": np.ascontiguousarray(x.T) if on_left else x})
            assert_same(y.T if on_left else y, term_by_term(x, weight))
        assert session.explain()[0].kind != "numpy"


@pytest.mark.parametrize("tokens", [1, 2])
@pytest.mark.parametrize("depth", [95, 96, 192])
def test_infinity_at_any_feature_of_a_block(target, tokens, depth):
    """The padding between rows that advance together must not turn it into NaN."""
    rng = np.random.default_rng(2)
    weight = np.abs(whole_numbers(rng, (depth, 21), 0.2))
    model = make_model(
        [node("MatMul", "x w")], {"x": ("f", [tokens, depth])}, weights={"w": weight}
    )
    session = session_of(model)
    for feature in range(depth):
        x = whole_numbers(rng, (tokens, depth))
        x[-1, feature] = np.inf
        assert_same(session.run(None, {"x": x})[0], term_by_term(x, weight))


def test_an_input_with_gaps(target):
    rng = np.random.default_rng(10)
    x, weight = spoiled(rng, (10, 18), 20)[::2, ::2], whole_numbers(rng, (9, 8), 0.3)
    check([node("MatMul", "x w")], {"x": x}, weight, term_by_term(x, weight))


@pytest.mark.parametrize("tokens", [1, 40])
def test_values_whose_sum_overflows_are_finite(target, tokens):
    x = np.full((tokens, 50), 2.0**127, "f")
    check([node("MatMul", "x w")], {"x": x}, np.eye(50, dtype="f") / 2, x / 2)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("inputs", ["x w", "w x"])
@pytest.mark.parametrize(("trans_a", "trans_b"), list(itertools.product([0, 1], repeat=2)))
def test_gemm(dtype, inputs, trans_a, trans_b):
    rng = np.random.default_rng(3)
    shapes = dict(zip(inputs.split(), [(7, 9), (9, 11)], strict=True))
    values = {"x": spoiled(rng, shapes["x"]), "w": whole_numbers(rng, shapes["w"], 0.4)}
    values = {name: value.astype(dtype) for name, value in values.items()}
    expected = term_by_term(*map(values.get, inputs.split()))
    for name, flipped in zip(inputs.split(), (trans_a, trans_b), strict=True):
        values[name] = values[name].T.copy() if flipped else values[name]
    gemm = node("Gemm", inputs, transA=trans_a, transB=trans_b)
    check([gemm], {"x": values["x"]}, values["w"], expected)


@pytest.mark.parametrize(
    ("nodes", "x", "w"),
    [
        ([node("MatMul", "x w")], (9,), (9, 8)),
        ([node("MatMul", "x w")], (4, 9), (9,)),
        ([node("MatMul", "x w")], (2, 4, 9), (2, 9, 8)),
        ([node("MatMul", "w x")], (2, 9, 4), (3, 1, 8, 9)),
        ([node("Einsum", "x w", equation="bij,kj->bik")], (2, 4, 9), (8, 9)),
        ([node("Transpose", "w", "t"), node("MatMul", "x t")], (4, 9), (8, 9)),
        ([node("Mul", "w gate", "t"), node("MatMul", "x t")], (4, 9), (9, 8)),
    ],
)
def test_other_products(nodes, x, w):
    rng = np.random.default_rng(4)
    feeds = {"x": spoiled(rng, x, 2), "gate": np.float32([2])}
    check(nodes, feeds, whole_numbers(rng, w, 0.4))


def test_a_dequantized_weight():
    rng = np.random.default_rng(5)
    weight, x = whole_numbers(rng, (9, 8), 0.4), spoiled(rng, (4, 9))
    nodes = [node("DequantizeLinear", "w scale", "t"), node("MatMul", "x t")]
    check(
        nodes, {"x": x}, weight.astype(np.int8), term_by_term(x, weight / 2), scale=np.float32(0.5)
    )


def test_a_batch_in_pieces(monkeypatch):
    monkeypatch.setattr(region_binding, "LARGE_BATCH_BYTES", 0)
    monkeypatch.setattr(region_binding, "piece_size", lambda *_: 2)
    rng = np.random.default_rng(6)
    x, weight = spoiled(rng, (8, 3, 20)), whole_numbers(rng, (3, 2, 3), 0.4)
    check([node("ConvTranspose", "x w", strides=[2])], {"x": x}, weight)


def random_convolution(rng, transposed):
    rank, groups = rng.integers(1, 4), int(rng.integers(1, 4))
    inputs, outputs = rng.choice([1, 1, 3, 5], 2)
    filter, strides, dilations = (rng.integers(1, most, rank).tolist() for most in (4, 4, 3))
    pads = [int(rng.integers(size)) for size in filter * 2]
    x = spoiled(rng, (2, groups * inputs, *rng.integers(5, 40 // rank, rank)), 4)
    channels = (groups * inputs, outputs) if transposed else (groups * outputs, inputs)
    weight = whole_numbers(rng, (*channels, *filter), rng.choice([0.2, 0.5, 1]))
    return x, weight, {"group": groups, "strides": strides, "dilations": dilations, "pads": pads}


@pytest.mark.parametrize("op_type", ["Conv", "ConvTranspose"])
def test_convolutions(target, op_type):
    rng = np.random.default_rng(7)
    for _ in range(24):
        x, weight, attributes = random_convolution(rng, op_type == "ConvTranspose")
        check([node(op_type, "x w", **attributes)], {"x": x}, weight)


def test_a_transposed_convolution_has_no_padding_for_an_infinite_weight_to_meet():
    weight = np.float32([[[1, np.inf, 2]]])
    check([node("ConvTranspose", "x w")], {"x": np.ones((1, 1, 9), "f")}, weight)


@pytest.mark.parametrize("groups", [1, 2])
def test_an_infinite_weight_meets_a_convolutions_padding(target, groups):
    feeds, weight = {"x": np.ones((1, 2, 8, 8), "f")}, np.ones((2, 2 // groups, 3, 3), "f")
    weight[0, 0, 0, 0] = np.inf
    nodes = [node("Conv", "x w", pads=[1] * 4, group=groups)]
    check(nodes, feeds, weight)
    feeds["w"] = weight
    model = make_model(nodes, feeds)
    assert_same(session_of(model).run(None, feeds), run_ort(model, feeds))


def test_infinite_weights_in_random_convolutions():
    rng = np.random.default_rng(13)
    for _ in range(24):
        x, weight, attributes = random_convolution(rng, transposed=False)
        weight.flat[rng.integers(weight.size, size=2)] = rng.choice(SPECIALS, 2)
        pads = [(0, 0), (0, 0), *np.reshape(attributes["pads"], (2, -1)).T]
        padded = {"x": np.pad(x, pads), "w": weight}
        unpadded = node("Conv", "x w", **attributes | {"pads": None})
        (expected,) = run_ort(make_model([unpadded], padded), padded)
        nodes, feeds = [node("Conv", "x w", **attributes)], {"x": x, "w": weight}
        check(nodes, {"x": x}, weight, expected)
        assert_same(session_of(make_model(nodes, feeds)).run(None, feeds)[0], expected)


@pytest.mark.parametrize("width", [1, 5, 140])
@pytest.mark.parametrize("unread", [1, 15])
def test_the_unpacked_kernel_notices_rows_that_it_reads_and_those_it_does_not(
    target, width, unread
):
    rng = np.random.default_rng(12)
    weight = np.abs(whole_numbers(rng, (30, 20), 0.3))
    weight[:, :unread] = 0
    declared, stored = {"x": ("f", [20, width])}, {"w": sparse_initializer(weight)}
    session = session_of(make_model([node("MatMul", "w x")], declared, weights=stored), False)
    for row in range(20):
        x = whole_numbers(rng, (20, width))
        x[row, rng.integers(width)] = SPECIALS[row % 3]
        assert_same(session.run(None, {"x": x})[0], term_by_term(weight, x))


def test_a_huge_initializer_stays_sparse():
    size = 200_000
    weight = sparse_proto(np.float32([2, 3]), [5 * size + 7, 9 * size + 1], (size, size))
    x = np.ones((2, size), "f")
    x[1, 5] = np.inf
    session = session_of(make_model([node("MatMul", "x w")], {"x": x}, weights={"w": weight}))
    expected = np.repeat(np.float32([[0], [np.nan]]), size, axis=1)
    expected[0, [7, 1]], expected[1, 7] = (2, 3), np.inf
    assert_same(session.run(None, {"x": x})[0], expected)


@pytest.mark.parametrize("optimized", [True, False])
@pytest.mark.parametrize("inputs", ["x w", "w x"])
@pytest.mark.parametrize("size", [9, 1200], ids=["dense result", "sparse result"])
def test_a_sparse_feed_skips_its_own_zeros_but_not_the_weights(optimized, inputs, size):
    x, weight = np.zeros((2, size, size), "f")
    x[1, 2], x[3, 4], weight[2, 5], weight[4, 6], weight[7, 8] = np.inf, 2, 3, 4, np.inf
    expected = scipy.sparse.csr_array(x) @ weight
    if inputs == "w x":
        x, weight, expected = x.T, weight.T, expected.T
    for stored in (weight, sparse_initializer(weight)):
        model = make_model([node("MatMul", inputs)], {"x": x}, weights={"w": stored})
        (y,) = session_of(model, optimized).run(None, {"x": scipy.sparse.csr_array(x)})
        assert_same(y, expected)


@pytest.mark.parametrize("optimized", [True, False])
def test_a_weight_that_a_branch_returns(optimized):
    rng = np.random.default_rng(11)
    x, weight = spoiled(rng, (4, 9)), whole_numbers(rng, (9, 8), 0.3)
    branch = make_graph([], outputs={"w": weight}, weights={"w": sparse_initializer(weight)})
    nodes = [node("If", "c", "v", then_branch=branch, else_branch=branch), node("MatMul", "x v")]
    feeds = {"x": x, "c": np.array(True)}
    (y,) = session_of(make_model(nodes, feeds), optimized).run(None, feeds)
    assert_same(y, term_by_term(x, weight))


def test_a_default_is_a_weight_and_the_feed_that_overrides_it_is_not():
    rng = np.random.default_rng(8)
    x, weight = spoiled(rng, (4, 9)), whole_numbers(rng, (9, 8), 0.3)
    stored, fed = sparse_initializer(weight), scipy.sparse.csr_array(weight)
    model = make_model([node("MatMul", "x w")], {"x": x, "w": weight}, weights={"w": stored})
    session = session_of(model)
    assert_same(session.run(None, {"x": x})[0], term_by_term(x, weight))
    assert_same(session.run(None, {"x": x, "w": fed})[0], x @ fed)


@pytest.mark.parametrize("density", [0.2, 0.9])
def test_operators_for_sparse_matrices_skip_absent_entries(target, density):
    rng = np.random.default_rng(9)
    x, weight = spoiled(rng, (6, 9)), whole_numbers(rng, (8, 9), density)
    expected = x @ scipy.sparse.csr_array(weight).T
    image = x.reshape(1, 2, 3, 9)
    for product, fed, result in [
        (node("sparse_dense", "x w", domain="ai.ortlite"), x, expected),
        (node("sparse_dense", "x w", domain="ai.ortlite"), x[:1], expected[:1]),
        (node("sparse_conv2d", "x w", domain="ai.ortlite"), image, expected.reshape(1, 2, 3, 8)),
        (node("SparseToDenseMatMul", "w x", domain="com.microsoft", transB=1), x, expected.T),
    ]:
        model = make_model([product], {"x": fed}, weights={"w": sparse_initializer(weight)})
        for optimized in (True, False):
            assert_same(session_of(model, optimized).run(None, {"x": fed})[0], result)
    filters = ortlite.to_sparse(weight.reshape(8, 1, 1, 9), "coo")
    y = ortlite.ops.convolve("ConvolutionForward_NHWC_KYXC_NHWC", image, filters)
    assert_same(y, expected.reshape(1, 2, 3, 8))
