"""Relay's operators, each as a function and as a node."""

import inspect
import math

import numpy as np
import pytest
import scipy.signal
import scipy.sparse
import scipy.special

import ortlite
from ortlite import SparseTensor, ops, sparse
from ortlite.framework.element_types import code_of
from ortlite.kernels.registry import operators
from tests.support.devices import device, fetch, small_integers  # noqa: F401
from tests.support.models import assert_same, make_model, node, sparse_initializer

RNG = np.random.default_rng(11)


def as_function(name, *inputs, **attributes):
    return getattr(ops, name)(*inputs, **attributes)


def session_for(name, inputs, attributes, fed):
    values = {f"x{position}": np.asarray(value) for position, value in enumerate(inputs)}
    feeds = dict(list(values.items())[:fed])
    weights = {name: value for name, value in values.items() if name not in feeds}
    if "dtype" in attributes:
        attributes = attributes | {"dtype": code_of(attributes["dtype"])}
    outputs = ["a", "b", "c"] if name == "sparse_transpose" else ["y"]
    step = node(name, list(values), outputs, domain="ai.ortlite", **attributes)
    return ortlite.InferenceSession(make_model([step], feeds, outputs, weights)), feeds


def as_node(name, *inputs, fed=None, **attributes):
    session, feeds = session_for(name, inputs, attributes, fed)
    results = session.run(None, feeds)
    return results if len(results) > 1 else results[0]


def as_node_with_constants(name, *inputs, **attributes):
    return as_node(name, *inputs, fed=1, **attributes)


@pytest.fixture(params=[as_function, as_node, as_node_with_constants])
def run(request):
    return request.param


def f32(values):
    return np.array(values, np.float32)


def i32(values):
    return np.array(values, np.int32)


def triple(matrix, block=None):
    held = (
        scipy.sparse.bsr_array(matrix, blocksize=block) if block else scipy.sparse.csr_array(matrix)
    )
    return held.data, held.indices, held.indptr


def test_functions_and_nodes_are_the_same_set():
    nodes = {op_type for domain, op_type in operators("numpy") if domain == "ai.ortlite"}
    assert nodes == set(ops.__all__) - {"ConvolutionProblem", "convolve"}
    assert all(inspect.getdoc(getattr(ops, name)) for name in nodes)


S = (f32([1, 2, 3]), i32([0, 2, 1]), i32([0, 2, 3]))
D = f32([[1, 2, 3], [4, 5, 6], [0, 1, 0]])


def test_sparse_dense_example(run):
    expected = f32([[7, 6], [16, 15], [0, 3]])
    assert_same(run("sparse_dense", D, *S), expected)
    assert_same(run("sparse_dense", D, *S, sparse_lhs=True), expected.T)
    assert_same(run("sparse_dense_padded", D, *sparse.pad_rows(*S)), expected)


@pytest.mark.parametrize("block", [None, (2, 3), (4, 1)])
@pytest.mark.parametrize("dtype", ["f4", "f8", "i4"])
def test_sparse_dense(run, block, dtype):
    s = small_integers(RNG, (8, 15), 0.3, dtype)
    for leading in [(), (5,), (2, 35), (0,)]:
        d = small_integers(RNG, (*leading, 15), dtype=dtype)
        assert_same(run("sparse_dense", d, *triple(s, block)), d @ s.T)
    d = small_integers(RNG, (3, 15), dtype=dtype)
    assert_same(run("sparse_dense", d, *triple(s, block), sparse_lhs=True), s @ d.T)
    assert_same(run("sparse_dense_padded", d, *sparse.pad_rows(*triple(s, block))), d @ s.T)


def test_order_is_free_and_duplicates_add(run):
    shuffled = f32([0.5, 1, 1.5, 3]), i32([2, 0, 2, 1]), i32([0, 3, 4])
    assert_same(run("sparse_dense", D, *shuffled), run("sparse_dense", D, *S))
    assert_same(run("sparse_add", D[:2], *shuffled), f32([[2, 2, 5], [4, 8, 6]]))


def test_padding_is_not_multiplied(run):
    d = f32([[np.inf, 2, 3]])
    assert_same(run("sparse_dense_padded", d, *sparse.pad_rows(*S)), f32([[np.inf, 6]]))


def test_sparse_transpose(run):
    result = run("sparse_transpose", f32([1, 2, 3]), i32([0, 2, 1]), i32([0, 2, 3, 3]))
    assert_same(result, (f32([1, 3, 2]), i32([0, 1, 0]), i32([0, 1, 2, 3])))
    s = small_integers(RNG, (4, 9), 0.4)
    assert_same(run("sparse_transpose", *triple(s), columns=9), triple(s.T))
    assert_same(run("sparse_transpose", *triple(s, (2, 3)), columns=9), triple(s.T))


def test_sparse_add(run):
    d = f32([[3, 4, 4], [4, 2, 5]])
    result = run("sparse_add", d, f32([4, 8]), i32([0, 2]), i32([0, 1, 2]))
    assert_same(result, f32([[7, 4, 4], [4, 2, 13]]))
    assert d[0, 0] == 3
    assert_same(run("sparse_add", 0 * d, *triple(d, (2, 1))), d)


def conv_case(layout, size):
    x, w = small_integers(RNG, (2, 4, 5, 7)), small_integers(RNG, (6, 4, size, size), 0.4)
    y = f32(
        [
            [sum(map(lambda a, b: scipy.signal.correlate2d(a, b, "same"), n, k)) for k in w]
            for n in x
        ]
    )
    if layout == "NHWC":
        x, w, y = (array.transpose(0, 2, 3, 1) for array in (x, w, y))
    return x, w.reshape(6, -1), y


@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
@pytest.mark.parametrize("size", [1, 3])
def test_sparse_conv2d(run, layout, size):
    x, s, expected = conv_case(layout, size)
    data, *structure = triple(s, (3, 1))
    for matrix in (triple(s), triple(s, (2, 2)), (data[:, :, 0], *structure)):
        assert_same(run("sparse_conv2d", x, *matrix, layout=layout, kernel_size=size), expected)


@pytest.mark.parametrize("form", ["csr", "coo", "csc", "bsr", "lil", "dok", "dia"])
@pytest.mark.parametrize("wrap", [lambda matrix: matrix, SparseTensor.from_scipy])
def test_one_matrix_stands_for_the_three_arrays(form, wrap):
    s, d = small_integers(RNG, (4, 6), 0.4), small_integers(RNG, (4, 6))
    matrix = wrap(scipy.sparse.csr_array(s).asformat(form))
    assert_same(ops.sparse_dense(d, matrix), d @ s.T)
    assert_same(ops.sparse_dense_padded(d, matrix), d @ s.T)
    assert_same(ops.sparse_add(d, matrix), d + s)
    assert_same(ops.sparse_transpose(matrix), triple(s.T))
    assert_same(ops.sparse_conv2d(d.reshape(1, 2, 2, 6), matrix), (d @ s.T).reshape(1, 2, 2, 4))


def test_sparse_operators_run_where_their_operands_are(device):  # noqa: F811
    s, d = small_integers(RNG, (4, 6), 0.4), small_integers(RNG, (4, 6))
    there, matrix = ortlite.to_device(d, device), ortlite.to_device(ortlite.to_sparse(s), device)
    loose = [ortlite.to_device(part, device) for part in triple(s)]
    assert_same(fetch(ops.sparse_dense(there, *triple(s, (2, 2)))), d @ s.T)
    assert_same(fetch(ops.sparse_dense(d, matrix, sparse_lhs=True)), s @ d.T)
    assert_same(fetch(ops.sparse_dense_padded(there, *sparse.pad_rows(s))), d @ s.T)
    assert_same(fetch(ops.sparse_add(d, *loose)), d + s)
    assert_same([fetch(part) for part in ops.sparse_transpose(matrix)], triple(s.T))
    assert_same(fetch(ops.negative(there)), -d)
    assert_same(ops.shape_of(there), i32([4, 6]))
    x, s, expected = conv_case("NHWC", 3)
    result = ops.sparse_conv2d(ortlite.to_device(x, device), *triple(s), kernel_size=3)
    assert_same(fetch(result), expected)
    with pytest.raises(ortlite.Error, match="needs 5"):
        ops.sparse_dense(d[:, :5], matrix)


def test_constant_layers_become_sparse_products():
    first, second = small_integers(RNG, (48, 64), 0.05), small_integers(RNG, (32, 48), 0.05)
    x = small_integers(RNG, (9, 64))
    weights = dict(zip("abcdef", (*triple(first), *triple(second, (4, 1))), strict=True))
    steps = [
        node("sparse_dense", "x a b c", "h", domain="ai.ortlite"),
        node("abs", "h", "r", domain="ai.ortlite"),
        node("sparse_dense", "r d e f", domain="ai.ortlite"),
    ]
    session = ortlite.InferenceSession(make_model(steps, {"x": ("f", ["n", 64])}, weights=weights))
    assert_same(session.run(None, {"x": x})[0], abs(x @ first.T) @ second.T)
    rows = [row for row in session.explain() if "MatMul" in row.op_type]
    assert [(row.kind, row.weights) for row in rows] == [("sparse", ("a",)), ("sparse", ("d",))]


@pytest.mark.parametrize("sparse_kernels", ["auto", "off"])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_a_sparse_initializer_stands_for_the_three_arrays(sparse_kernels, dtype):
    s, x = small_integers(RNG, (5, 8), 0.3, dtype), small_integers(RNG, (3, 8), dtype=dtype)
    step = node("sparse_dense", "x s", domain="ai.ortlite")
    options = ortlite.SessionOptions()
    options.sparse_kernels = sparse_kernels
    model = make_model([step], {"x": x}, weights={"s": sparse_initializer(s)})
    assert_same(ortlite.InferenceSession(model, options).run(None, {"x": x}), [x @ s.T])


IN_MATH = "log log2 log10 exp erf sqrt sin cos tan sinh cosh tanh asin acos atan asinh atanh"
REAL = {name: getattr(math, name) for name in IN_MATH.split()}
REAL |= {"rsqrt": lambda x: x**-0.5, "sigmoid": scipy.special.expit, "negative": lambda x: -x}


@pytest.mark.parametrize("name", REAL)
def test_real_functions(run, name):
    points = [0.125, 0.5, 0.875]
    for dtype, rtol in (("f2", 1e-3), ("f4", 2e-6), ("f8", 1e-14)):
        expected = np.array([REAL[name](point) for point in points], dtype)
        assert_same(run(name, np.array(points, dtype)), expected, rtol=rtol)


SPECIAL = f32([-1.5, -0.0, 2.5, np.inf, np.nan])
X234 = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
X343 = np.arange(36, dtype=np.float32).reshape(3, 4, 3)
NONE = i32([])

EXAMPLES = [
    ("acosh", [f32([1])], {}, f32([0])),
    ("sigmoid", [np.array([-800.0, 800])], {}, np.array([0.0, 1])),
    ("floor", [SPECIAL], {}, f32([-2, 0, 2, np.inf, np.nan])),
    ("ceil", [SPECIAL], {}, f32([-1, 0, 3, np.inf, np.nan])),
    ("trunc", [SPECIAL], {}, f32([-1, 0, 2, np.inf, np.nan])),
    ("abs", [i32([-3, 4])], {}, i32([3, 4])),
    ("logical_not", [[True, False]], {}, [False, True]),
    ("bitwise_not", [np.uint8([0, 5])], {}, np.uint8([255, 250])),
    ("isnan", [SPECIAL], {}, [False] * 4 + [True]),
    ("isfinite", [SPECIAL], {}, [True] * 3 + [False] * 2),
    ("isinf", [SPECIAL], {}, [False] * 3 + [True, False]),
    ("copy", [SPECIAL], {}, SPECIAL),
    ("zeros_like", [SPECIAL], {}, f32([0] * 5)),
    ("zeros_like", [np.array(["a"], object)], {}, np.array([""], object)),
    ("zeros", [[1]], {"dtype": "object"}, np.array([""], object)),
    ("sparse_to_dense", [NONE, f32([]), f32(2), [1, 2]], {}, f32([[2, 2]])),
    ("ones_like", [i32([[7, 8]])], {}, i32([[1, 1]])),
    ("round", [f32([0.5, 2.5, -0.5, 0.49999997])], {}, f32([1, 3, -1, 0])),
    ("round", [f32([2**23 + 1, np.inf, np.nan])], {}, f32([2**23 + 1, np.inf, np.nan])),
    ("round", [np.array([2**60 + 1])], {}, np.array([2**60 + 1])),
    ("sign", [SPECIAL], {}, f32([-1, 0, 1, 1, 0])),
    ("sign", [i32(-4)], {}, i32(-1)),
    ("clip", [SPECIAL, -1, 2.0], {}, f32([-1, 0, 2, 2, np.nan])),
    ("clip", [i32([0, 5, 9]), 1.9, 7.9], {}, i32([1, 5, 7])),
    ("clip", [i32([0, 9]), 6, 3], {}, i32([6, 6])),
    ("clip", [np.uint8([0, 255]), -1, np.inf], {}, np.uint8([0, 255])),
    (
        "fixed_point_multiply",
        [i32([23, 24, -24])],
        {"multiplier": 2**30, "shift": -3},
        i32([1, 2, -1]),
    ),
    (
        "fixed_point_multiply",
        [i32([10, -10, 96])],
        {"multiplier": 1395864320, "shift": 1},
        i32([13, -13, 125]),
    ),
    ("fixed_point_multiply", [i32([2**30])], {"multiplier": 2**30, "shift": 2}, i32([-(2**31)])),
    ("shape_of", [X234], {}, i32([2, 3, 4])),
    ("shape_of", [f32(1)], {"dtype": "int64"}, np.int64([])),
    ("ndarray_size", [X234], {}, i32(24)),
    ("reshape", [np.zeros((2, 3, 4, 5)), [-3, 0, 0]], {}, np.zeros((6, 4, 5))),
    ("reshape", [X234, [0, -3]], {}, X234.reshape(2, 12)),
    ("reshape", [X234, [-1, 0, 2]], {}, X234.reshape(4, 3, 2)),
    ("reshape", [f32([5]), NONE], {}, f32(5)),
    ("tile", [X234, [2]], {}, np.tile(X234, 2)),
    ("tile", [f32([1, 2]), [2, 1, 2]], {}, np.tile(f32([1, 2]), (2, 1, 2))),
    ("tile", [f32([1, 2]), [3, 0]], {}, np.zeros((3, 0), "f")),
    ("broadcast_to", [f32([[1], [2]]), [1, 2, 2]], {}, f32([[[1, 1], [2, 2]]])),
    ("zeros", [[2, 1]], {"dtype": "int32"}, i32([[0], [0]])),
    ("ones", [[2]], {"dtype": "bool"}, [True, True]),
    ("full", [f32(2.5), [2]], {}, f32([2.5, 2.5])),
    ("full", [2.5, NONE], {"dtype": "int32"}, i32(2)),
    (
        "one_hot",
        [[0, 2, 3, -1], f32(5), f32(1), 3],
        {},
        f32([[5, 1, 1], [1, 1, 5], [1] * 3, [1] * 3]),
    ),
    ("one_hot", [[[1, 0]], 1, 0, 2], {"axis": 0, "dtype": "int32"}, i32([[[0, 1]], [[1, 0]]])),
    ("one_hot", [1, 1, 0, 3], {}, [0, 1, 0]),
    ("one_hot", [3, 1, 0, 3], {}, [0, 0, 0]),
    ("strided_slice", [X343, [1, -1], [99, -99], [1, -2]], {}, X343[1:, ::-2]),
    (
        "strided_slice",
        [X343, [1, 0, 0], [-1, 2, 3], [1, 1, 2]],
        {"slice_mode": "size"},
        X343[1:, :2],
    ),
    ("strided_slice", [X343, [-2, -1], [2, 9], [0, 0]], {"slice_mode": "size"}, X343[1:, 3:]),
    ("sparse_to_dense", [1, f32(3), f32(0), [3]], {}, f32([0, 3, 0])),
    ("sparse_to_dense", [[0, 2], f32(3), f32(-1), [3]], {}, f32([3, -1, 3])),
    (
        "sparse_to_dense",
        [[[0, 2], [1, 0], [0, 2]], [7, 8, 9], 0, [2, 3]],
        {},
        [[0, 0, 9], [8, 0, 0]],
    ),
    ("expand_dims", [D[:2, :2], 1], {"num_newaxis": 3}, D[:2, :2].reshape(2, 1, 1, 1, 2)),
    ("expand_dims", [D, -1], {}, D[:, :, None]),
    ("squeeze", [D[None, :, None, :1], [0, -1]], {}, D[:, :1]),
    ("squeeze", [D[None], NONE], {}, D[None]),
]


@pytest.mark.parametrize(("name", "inputs", "attributes", "expected"), EXAMPLES)
def test_examples(run, name, inputs, attributes, expected):
    assert_same(run(name, *inputs, **attributes), np.asarray(expected))


@pytest.mark.parametrize(
    ("name", "exact"), [("exp", np.exp), ("erf", scipy.special.erf), ("tanh", np.tanh)]
)
def test_fast_functions(run, name, exact):
    x = np.linspace(-80, 80, 4001, dtype=np.float32)[::-1] * f32([[1], [0.05]])
    assert_same(run(f"fast_{name}", x), exact(x), rtol=1e-5, atol=1e-5)


KEEP_ZERO = """erf sqrt sin tan sinh tanh asin atan asinh atanh floor ceil
trunc abs negative round sign isnan isinf copy zeros_like fast_erf fast_tanh"""


@pytest.mark.parametrize("name", [*KEEP_ZERO.split(), "exp", "cos", "log", "isfinite", "ones_like"])
def test_sparse_operand_stays_sparse_if_zero_is_kept(name):
    x = f32([[0, 0.75, 0], [0.5, 0, 0]])
    result = as_function(name, ortlite.to_sparse(x))
    assert isinstance(result, SparseTensor) == (name in KEEP_ZERO.split())
    assert_same(ortlite.to_dense(result).numpy(), as_function(name, x))


def test_other_operators_of_a_sparse_tensor():
    x = SparseTensor.from_coo(i32([24, -9]), [3, 10**10], (10**6, 10**6))
    assert ops.clip(x, -2, 5).values.numpy().tolist() == [5, -2]
    assert ops.fixed_point_multiply(x, multiplier=2**30, shift=-3).values.numpy().tolist() == [
        2,
        -1,
    ]
    assert ops.reshape(x, [-3]).shape == (10**12,)
    assert_same(ops.shape_of(x), i32([10**6, 10**6]))
    assert ops.ndarray_size(x, dtype="int64") == 10**12
    with pytest.raises(ortlite.Error, match="does not fit int32"):
        ops.ndarray_size(x)


FAULTS = [
    ("sparse_dense", [D[:, :2], *S], {}, "column 2"),
    ("sparse_dense", [D, S[0], i32([0, -1, 1]), S[2]], {}, "column -1"),
    ("sparse_dense", [D, S[0][:2], *S[1:]], {}, "2 values"),
    ("sparse_dense", [D, *S[:2], i32([0, 4, 3])], {}, "row pointer"),
    ("sparse_dense", [D, *S[:2], NONE], {}, "indptr must be"),
    ("sparse_dense", [D, *S[:2]], {}, "data, indices and indptr"),
    ("sparse_dense", [D, S[0][:, None], *S[1:]], {}, "data must be"),
    ("sparse_dense", [D, *triple(np.ones((2, 2), "f"), (2, 2))], {}, "block"),
    ("sparse_dense", [D.astype(float), *S], {}, "one numeric type"),
    ("sparse_dense", [f32(1), *S], {}, "scalar"),
    ("sparse_dense", [D[None], *S], {"sparse_lhs": True}, "must be a matrix"),
    ("sparse_dense_padded", [D, *S], {}, "row 0 has 2 entries.*pad_rows"),
    ("sparse_transpose", S, {}, "column 2"),
    ("sparse_add", [D, *S], {}, r"\(2, 3\), but the dense one \(3, 3\)"),
    ("sparse_add", [D[0], *S], {}, "must be a matrix"),
    ("sparse_conv2d", [D, *S], {}, "rank 4"),
    ("sparse_conv2d", [X234[None], *S], {"layout": "NCHW"}, "column 2"),
    ("sparse_conv2d", [X234[None], *S], {"kernel_size": 5}, "kernel_size=5"),
    ("sparse_conv2d", [X234[None], *S], {"layout": "CHWN"}, "layout='CHWN'"),
    ("bitwise_not", [D], {}, "not defined for float32"),
    ("ones_like", [np.array(["a"], object)], {}, "not defined for strings"),
    ("ones", [[2]], {"dtype": "object"}, "both be strings"),
    ("one_hot", [[0], 1, 0.5, 2], {}, "off is 0.5, which a result of int64 cannot hold"),
    ("sparse_to_dense", [[0], 1, 0.5, [2]], {}, "default is 0.5"),
    ("clip", [D, [0, 1], 2], {}, "a_min must hold one value"),
    ("fixed_point_multiply", [D], {"multiplier": 1, "shift": 0}, "must be int32"),
    ("fixed_point_multiply", [NONE], {"multiplier": 1, "shift": 40}, "shift is 40"),
    ("reshape", [X234, [-2]], {}, "only -1 and -3"),
    ("reshape", [X234, [-4, 1, 2, -3]], {}, "only -1 and -3"),
    ("reshape", [X234, [-1, -1]], {}, "only one"),
    ("reshape", [X234, [0, 0, -3]], {}, "no dimension 3"),
    ("reshape", [X234, [5, -1]], {}, "24 elements"),
    ("reshape", [X234, [24.0]], {}, "must hold integers"),
    ("tile", [D, [-1]], {}, "negative"),
    ("tile", [D, [2**30, 2**30]], {}, "the result"),
    ("broadcast_to", [D, [3, 2]], {}, "does not broadcast"),
    ("zeros", [[-1]], {"dtype": "int32"}, "negative"),
    ("full", [[1, 2], [2]], {}, "value must be a scalar"),
    ("one_hot", [[0], 1, 0, 2], {"axis": 2}, "axis 2"),
    ("strided_slice", [D, [0], [1], [0]], {}, r"strides\[0\] is 0"),
    ("strided_slice", [D, [0, 0], [1], [1]], {}, "one length"),
    ("sparse_to_dense", [[[0, 4]], 1, 0, [2, 3]], {}, r"\[0, 4\], out of range"),
    ("sparse_to_dense", [[-1], 1, 0, [3]], {}, "out of range"),
    ("sparse_to_dense", [[0, 1], [1, 2, 3], 0, [3]], {}, "each of the 2 indices"),
    ("sparse_to_dense", [[0, 1], 1, 0, [2, 2]], {}, r"\[n, 2\]"),
    ("expand_dims", [D, 3], {}, "axis 3"),
    ("squeeze", [D, [1]], {}, "axis 1 has size 3"),
]


@pytest.mark.parametrize(("name", "inputs", "attributes", "message"), FAULTS)
def test_faults_are_named(run, name, inputs, attributes, message):
    with pytest.raises(ortlite.Error, match=message) as caught:
        run(name, *inputs, **attributes)
    assert name in str(caught.value)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.exp(None), "ops.exp"),
        (lambda: ops.exp([[1], [1, 2]]), "array"),
        (lambda: ops.exp(["a"]), "ops.exp"),
        (lambda: ops.zeros([1], "real"), "not an element type"),
        (lambda: ops.expand_dims(D, 0, 1.5), "num_newaxis must be an integer"),
    ],
)
def test_bad_arguments_of_functions(call, message):
    with pytest.raises(ortlite.Error, match=message):
        call()
