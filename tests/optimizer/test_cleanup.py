import numpy as np
import pytest

import ortlite
from ortlite.graph.load import load_model
from ortlite.optimizer.simplify.cleanup import clean_up
from ortlite.sparse.host import densify
from tests.support.models import assert_same, parse_model, sparse_initializer, sparse_proto

X = np.float32([[1, -2, 3], [4, 5, -6]])
W = np.float32([[0, 2, 0], [-3, 0, 5]])


def ints(*items):
    return np.array(items, np.int64)


def model_of(body, outputs="y", inputs="float[n, 3] x", **weights):
    return parse_model(f"g ({inputs}) => ({outputs}) {{ {body} }}", weights)


def cleaned(model):
    graph = load_model(model).graph
    clean_up(graph)
    return graph


def operators(model):
    return " ".join(node.op_type for node in cleaned(model).nodes)


def run(model, **feeds):
    return ortlite.InferenceSession(model).run(None, {"x": X} | feeds)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("v = Transpose(w)", W.T),
        ("v = Identity(w)", W),
        ("h = Cast<to=11>(w)  v = CastLike(h, x)", W),
        ("v = Reshape(w, shape)", W.reshape(3, 2)),
        ("u = Unsqueeze(w, axes)  v = Flatten<axis=2>(u)", W),
        ("v = Mul(mask, w)", W * (X > 0)),
        ("v = Mul(w, w)", W * W),
        ("v, a, b = Split<axis=1, num_outputs=3>(w)", W[:, :1]),
        ("c = Concat<axis=1>(w, w)  v = Slice(c, axes, five, axes)", np.hstack([W, W])[:, 1:5]),
        ("n = ReduceL1(w, axes)  v = Div(w, n)", W / np.float32([[2], [8]])),
    ],
)
def test_a_sparse_weight_stays_sparse_and_keeps_its_name(body, expected):
    weights = {"shape": ints(3, -1), "axes": ints(1), "five": ints(5), "mask": np.float32(X > 0)}
    graph = cleaned(model_of(body + " y = MatMul(x, v)", w=sparse_initializer(W), **weights))
    [(name, weight)] = graph.constants.items()
    assert name == "w"
    assert isinstance(weight, ortlite.SparseTensor)
    assert_same(densify(weight), expected)


def test_a_weight_too_large_to_be_dense_is_folded():
    huge = sparse_proto(np.float16([2, 3]), [[0, 7], [999_999, 1]], (10**6, 10**6))
    body = "t = Transpose(w)  c = Cast<to=1>(t)  y = Mul(c, two)"
    result = cleaned(model_of(body, w=huge, two=np.float32(2))).constants["y"].to_scipy().todok()
    assert dict(result) == {(7, 0): 4, (1, 999_999): 6}


@pytest.mark.parametrize(
    "body",
    ["y = Exp(w)", "y = Add(w, one)", "y = Div(w, zero)", "y = Softmax(w)", "y = Mul(w, taller)"],
)
def test_what_would_be_dense_is_left_for_the_run(body):
    weights = {"one": np.float32(1), "zero": np.float32(0), "taller": np.stack([X, X])}
    graph = cleaned(model_of(body, w=sparse_initializer(W), **weights))
    assert len(graph.nodes) == 1
    assert isinstance(graph.constants["w"], ortlite.SparseTensor)


@pytest.mark.parametrize(
    "body",
    [
        "y = Expand(one, huge)",
        "y = ConstantOfShape(huge)",
        "y = Tile(w, huge)",
        "y = Range(one, far, one)",
        "y = Pad(w, pads)",
        "y = Add(column, row)",
        "y = MatMul(column, row)",
        "y = RandomUniformLike(w)",
        "y = RandomNormal<shape=[2]>()",
        "y = Bernoulli(w)",
        "y = Dropout(w, , yes)",
        "y = DequantizeLinear(bytes, one)",
        "y = Reshape(w, huge)",
    ],
)
def test_not_folded(body):
    row = np.ones((1, 3000), np.float32)
    weights = {"w": W, "one": np.float32(1), "far": np.float32(1e8), "huge": ints(5000, 5000)}
    weights |= {"pads": ints(0, 0, 5000, 5000), "row": row, "column": row.T, "yes": np.True_}
    assert "y" not in cleaned(model_of(body, bytes=np.int8(W), **weights)).constants


def test_growth_is_bounded_over_the_whole_graph():
    names = [f"v{i}" for i in range(30)]
    body = " ".join(f"v{i} = ConstantOfShape<value=int8[1] {{{i}}}>(size)" for i in range(30))
    graph = cleaned(model_of(body, ", ".join(names), size=ints(1000, 1000)))
    assert 0 < len(graph.constants.keys() & names) < 10


def test_a_slice_does_not_keep_its_source_alive():
    model = model_of("y = Slice(w, start, end)", w=np.ones((99, 4)), start=ints(1), end=ints(2))
    [result] = cleaned(model).constants.values()
    assert result.shape == (1, 4)
    assert result.base is None


def test_a_weight_with_another_reader_survives_folding():
    model = model_of("t = Transpose(w)  y = MatMul(x, t)  z = Add(x, w)", "y, z", w=W)
    assert operators(model) == "MatMul Add"
    assert_same(run(model), [X @ W.T, X + W])


def test_a_default_is_not_a_constant():
    model = model_of(
        "y = Reshape(x, s)  z = Neg(s)", "y, z", "float[2, 3] x, int64[2] s", s=ints(2, 3)
    )
    assert_same(run(model, s=ints(3, 2)), [X.reshape(3, 2), ints(-3, -2)])


def test_only_fixed_sizes_are_folded():
    body = "s = Shape(x)  y = Gather(s, zero)  z = Gather(s, one)"
    model = model_of(body, "y, z", zero=np.int64(0), one=np.int64(1))
    assert operators(model) == "Shape Gather"
    assert_same(run(model, x=X[:1]), [np.int64(1), np.int64(3)])


def test_a_size_is_computed_once_unless_only_its_name_is_shared():
    body = "a = Relu(x)  s = Shape(x)  t = Shape(a)  u = Shape(other)  y = Concat<axis=0>(s, t, u)"
    model = model_of(body, inputs="float[n, 3] x, float[n, 3] other")
    assert operators(model) == "Shape Shape Concat"
    assert_same(run(model, other=X[:1]), [ints(2, 3, 2, 3, 1, 3)])


def test_a_size_of_zero_in_reshape_copies_the_dimension():
    body = "s = Shape(empty)  t = Concat<axis=0>(s, rest)  r = Reshape(x, t)  y = Shape(r)"
    model = model_of(body, inputs="float[n, 3] x, float[m] empty", rest=ints(3))
    assert_same(run(model, empty=np.float32([])), [ints(2, 3)])


@pytest.mark.parametrize(
    ("body", "outputs", "left"),
    [
        ("a = Identity(x)  b = Neg(a)  c = Dropout(b)  y = Cast<to=1>(c)", "y", "Neg"),
        ("a = Neg(x)  y, mask = Dropout(a)", "y", "Neg"),
        ("y, mask = Dropout(x)", "y, mask", "Dropout"),
        ("y = Identity(x)", "y", "Identity"),
        ("a = Neg(x)  y = Identity(a)  z = Identity(a)  b = Abs(a)", "y, z, b", "Neg Identity Abs"),
        ("a = Neg(x)  y = Identity(a)", "a, y", "Neg Identity"),
        ("s = Shape(x)  a = Expand(x, s)  y = Neg(a)  unused = Exp(y)", "y", "Neg"),
        ("a = Neg(x)  b = Neg(x)  y = Abs(a)  z = Abs(b)", "y, z", "Neg Abs Identity"),
        ("y = Elu<alpha=0.0>(x)  z = Elu<alpha=-0.0>(x)", "y, z", "Elu Elu"),
        (
            """a = Constant<value_float=2.0>()  b = Constant<value_float=2.0>()
               c = Mul(x, a)  d = Mul(x, b)  y = Add(c, d)""",
            "y",
            "Mul Add",
        ),
        (
            """a = Constant<value_float=0.0>()  b = Constant<value_float=-0.0>()
               y = Div(x, a)  z = Div(x, b)""",
            "y, z",
            "Div Div",
        ),
    ],
)
def test_what_is_left(body, outputs, left):
    model = model_of(body, outputs)
    assert operators(model) == left
    options = ortlite.SessionOptions(
        graph_optimization_level=ortlite.GraphOptimizationLevel.ORT_DISABLE_ALL
    )
    assert_same(run(model), ortlite.InferenceSession(model, options).run(None, {"x": X}))


def test_random_nodes_are_not_merged():
    first, second = run(model_of("y = RandomNormalLike(x)  z = RandomNormalLike(x)", "y, z"))
    assert not np.array_equal(first, second)


def test_subgraphs_follow_renamed_and_folded_values():
    body = """a = Neg(x)  b = Identity(a)  t = Transpose(w)  z = Identity(a)
        y = If(test) <then_branch = p () => (r) { r = MatMul(b, t) },
                      else_branch = q () => (b) {}>"""
    model = model_of(body, "y, z", "float[n, 3] x, bool test", w=sparse_initializer(W))
    assert operators(model) == "Neg If"
    assert_same(run(model, test=np.array(True)), [-X @ W.T, -X])
    assert_same(run(model, test=np.array(False)), [-X, -X])


def test_a_branch_on_a_fixed_size_is_inlined():
    body = """s = Shape<start=1>(x)  test = Equal(s, one)
        a = If(test) <then_branch = p () => (r) { r = Squeeze(x, one) },
                      else_branch = q () => (r) { t = Transpose(w)  r = MatMul(x, t) }>
        y = Neg(a)"""
    model = model_of(body, one=ints(1), w=W)
    assert operators(model) == "MatMul Neg"
    assert cleaned(model).types["y"].shape == ("n", 2)
    assert_same(run(model), [-X @ W.T])


@pytest.mark.parametrize(
    ("body", "left", "expected"),
    [
        ("n = Neg(f) y = Exp(n)", "", np.exp(np.float32(-2))),
        ("y = Cast<to = 9>(f)", "", True),
        ("y = Sub(half, f)", "", np.float32(-1.5)),
        ("y = Mul(f, f)", "", np.float32(4)),
        ("y = Add(f, x)", " Add", X + 2),
        ("y = Add(f, row)", " Add", X[0] + 2),
        ("y = Softmax(f)", " Softmax", np.float32(1 / 3)),
    ],
)
def test_elementwise_work_on_a_fill_changes_its_value(body, left, expected):
    fill = "s = Shape(x) f = ConstantOfShape<value = float[1] {2}>(s)"
    model = model_of(f"{fill} {body}", half=np.float32(0.5), row=X[0])
    assert operators(model) == "Shape ConstantOfShape" + left
    assert_same(run(model), [np.broadcast_to(expected, X.shape)], rtol=1e-6)


def test_a_concat_of_one_goes_unless_its_axis_is_wrong():
    assert operators(model_of("c = Concat<axis = -2>(x) y = Neg(c)")) == "Neg"
    with pytest.raises(ortlite.Error, match="Concat"):
        run(model_of("c = Concat<axis = 2>(x) y = Neg(c)"))
