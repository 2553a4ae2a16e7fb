import itertools

import numpy as np
import pytest
import scipy.sparse

import ortlite
from tests.support.models import make_model, node, sparse_initializer
from tests.support.twins import any_shape, check_twin, kernels, whole_numbers

pytestmark = pytest.mark.usefixtures("guard_pages")

# Just off the vector, panel, block, chunk and task sizes of every target.
TOKENS = [1, 2, 3, 7, 8, 9, 15, 17, 31, 33, 41, 49, 57, 63, 64, 65, 129]
SIZES = [1, 2, 5, 13, 95, 97, 193, 301]


@pytest.mark.parametrize("on_left", [False, True], ids=["right", "left"])
@pytest.mark.parametrize(("density", "kind"), [(0.02, "sparse"), (0.3, "sparse"), (1.0, "dense")])
def test_every_width_and_odd_sizes(target, on_left, density, kind):
    rng = np.random.default_rng(1)
    for number, (depth, rows) in enumerate(
        [*zip(SIZES, rng.permutation(SIZES), strict=True), (7, 1001), (101, 1536)]
    ):
        weight = whole_numbers(rng, (rows, depth) if on_left else (depth, rows), density)
        stored = sparse_initializer(weight) if number % 2 else weight
        feeds = [{"x": whole_numbers(rng, (depth, n) if on_left else (n, depth))} for n in TOKENS]
        product = node("MatMul", "w x" if on_left else "x w")
        model = make_model([product], any_shape(feeds[0]), weights={"w": stored})
        (row,) = check_twin(model, *feeds, threads=1 + number % 3)
        assert row.density == np.count_nonzero(weight) / weight.size
        assert row.kind == kind or weight.size < 30


@pytest.mark.parametrize("density", [0.2, 1.0])
@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_any_layout_with_an_epilogue(target, density, order):
    rng = np.random.default_rng(2)
    nodes = [
        node("MatMul", "x w", "p"),
        node("Add", "p bias", "q"),
        node("Add", "q residual", "r"),
        node("Mul", "r gate", "s"),
        node("Relu", "s", "t"),
        node("MatMul", "t v", "y"),
    ]
    weights = {
        "w": whole_numbers(rng, (101, 37), density),
        "v": whole_numbers(rng, (37, 19), density),
        "bias": whole_numbers(rng, (37,)),
    }
    feeds = []
    for batch, length in [(1, 1), (3, 1), (3, 45), (2, 70), (67, 2)]:
        shape = np.array([batch, length, 101])
        x = whole_numbers(rng, shape[list(order)])
        residual, gate = whole_numbers(rng, (1, length, 37)), whole_numbers(rng, (batch, 1, 1))
        feeds.append({"stored": x, "residual": residual, "gate": gate})
    nodes.insert(0, node("Transpose", "stored", "x", perm=np.argsort(order).tolist()))
    rows = check_twin(make_model(nodes, any_shape(feeds[0]), weights=weights), *feeds, threads=2)
    assert kernels(rows) == ["MatMul", "MatMul"]


@pytest.mark.parametrize("constant", ["a", "b", None])
@pytest.mark.parametrize(("trans_a", "trans_b"), list(itertools.product([0, 1], repeat=2)))
@pytest.mark.parametrize("bias_shape", [(), (11,), (5, 1), (5, 11)])
def test_gemm(constant, trans_a, trans_b, bias_shape):
    rng = np.random.default_rng(3)
    feeds = {
        "a": whole_numbers(rng, (7, 5) if trans_a else (5, 7), 0.4),
        "b": whole_numbers(rng, (11, 7) if trans_b else (7, 11), 0.4),
        "c": whole_numbers(rng, bias_shape),
    }
    weights = {constant: feeds.pop(constant)} if constant else {}
    gemm = node("Gemm", "a b c", alpha=0.5, beta=-2.0, transA=trans_a, transB=trans_b)
    model = make_model([gemm], any_shape(feeds), weights=weights)
    assert kernels(check_twin(model, feeds)) == ["Gemm"]
    fed = "b" if constant == "a" else "a"
    check_twin(model, {**feeds, fed: scipy.sparse.csr_array(feeds[fed])}, falls_back=True)


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((5,), (5,)),
        ((5,), (2, 5, 3)),
        ((2, 3, 5), (5,)),
        ((1, 1), (1, 1)),
        ((70, 200), (200, 1)),
        ((2, 1, 13, 97), (3, 97, 67)),
        ((199, 3), (2, 3, 17)),
    ],
)
def test_two_inputs(target, a, b):
    rng = np.random.default_rng(4)
    feeds = {"a": whole_numbers(rng, a), "b": whole_numbers(rng, b)}
    nodes = [node("MatMul", "a b", "p"), node("Abs", "p")]
    assert kernels(check_twin(make_model(nodes, any_shape(feeds)), feeds, threads=2)) == ["MatMul"]


@pytest.mark.parametrize("inputs", ["x w", "w x"])
def test_a_vector(inputs):
    rng = np.random.default_rng(5)
    feeds = {"x": whole_numbers(rng, (9,))}
    weights = {"w": whole_numbers(rng, (9, 9), 0.3)}
    check_twin(make_model([node("MatMul", inputs)], any_shape(feeds), weights=weights), feeds)


def test_an_epilogue_that_broadcasts_the_product():
    rng = np.random.default_rng(6)
    feeds = {"x": whole_numbers(rng, (1, 6)), "z": whole_numbers(rng, (2, 3, 4))}
    nodes = [node("MatMul", "x w", "p"), node("Sub", "z p")]
    check_twin(
        make_model(nodes, any_shape(feeds), weights={"w": whole_numbers(rng, (6, 4))}), feeds
    )


def test_one_weight_used_both_ways_and_as_an_output():
    rng = np.random.default_rng(7)
    feeds = {"x": whole_numbers(rng, (3, 6))}
    nodes = [node("MatMul", "x w", "p"), node("Gemm", "p w", "q", transB=1), node("MatMul", "q w")]
    weights = {"w": whole_numbers(rng, (6, 4), 0.3)}
    check_twin(make_model(nodes, any_shape(feeds), ["y", "w"], weights), feeds)


@pytest.mark.parametrize("density", [0.1, 1.0])
def test_empty_inputs_and_mismatches_reach_the_twin(density):
    weight = whole_numbers(np.random.default_rng(8), (200, 5), density)
    feeds = {"x": np.zeros((0, 200), np.float32)}
    model = make_model([node("MatMul", "x w", name="fc")], any_shape(feeds), weights={"w": weight})
    check_twin(model, feeds, falls_back=True)
    with pytest.raises(ortlite.Error, match=r"'fc'.*\(2, 7\)"):
        ortlite.InferenceSession(model).run(None, {"x": np.zeros((2, 7), np.float32)})


@pytest.mark.parametrize("stray", [0, 1], ids=["blocks", "one entry outside them"])
def test_block_pruned_weights(target, stray):
    rng = np.random.default_rng(9)
    kept = np.repeat(rng.random((150, 70)) < 0.15, 4, axis=1)
    kept.flat[np.flatnonzero(~kept)[:stray]] = True
    weight = kept * rng.integers(1, 9, kept.shape).astype(np.float32)
    feeds = [{"x": whole_numbers(rng, (n, 150))} for n in TOKENS]
    check_twin(
        make_model([node("MatMul", "x w")], any_shape(feeds[0]), weights={"w": weight}), *feeds
    )


def test_alike_outer_products_and_depths_that_change(target):
    rng = np.random.default_rng(0)
    nodes = [node("MatMul", f"{a} b", f"{a}b") for a in "ac"]
    nodes += [node("Relu", f"{a}b", f"y{a}") for a in "ac"]
    feeds = [
        {
            "a": whole_numbers(rng, (2, rows, depth)),
            "c": whole_numbers(rng, (2, rows, depth)),
            "b": whole_numbers(rng, (1, depth, columns)),
        }
        for rows, depth, columns in [(33, 1, 9), (5, 2, 70), (1, 1, 1), (7, 3, 1), (70, 1, 3)]
    ]
    check_twin(make_model(nodes, any_shape(feeds[0]), ["ya", "yc"]), *feeds)


def test_an_outer_product_has_no_negative_zero():
    feeds = {"a": np.float32([[-1], [2]]), "b": np.float32([[0, -0.0, -3]])}
    model = make_model([node("MatMul", "a b")], any_shape(feeds))
    (y,) = ortlite.InferenceSession(model).run(None, feeds)
    assert y.tobytes() == np.float32([[0, 0, 3], [0, 0, -6]]).tobytes()
