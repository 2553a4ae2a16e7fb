import threading

import numpy as np
import pytest
from onnx import helper

import ortlite
from tests.support.models import assert_same, parse_model, prune, run_ort, sparse_initializer

RANDOM = np.random.default_rng(1)
X = RANDOM.integers(-9, 9, (3, 4)).astype(np.float32)
CUBE = RANDOM.integers(-9, 9, (2, 5, 3)).astype(np.float32)
LEVELS = ortlite.GraphOptimizationLevel


def run(model, feeds, level=LEVELS.ORT_ENABLE_ALL):
    options = ortlite.SessionOptions(graph_optimization_level=level)
    return ortlite.InferenceSession(model, options).run(None, feeds)


def check(model, feeds):
    for level in (LEVELS.ORT_DISABLE_ALL, LEVELS.ORT_ENABLE_ALL):
        assert_same(run(model, feeds, level), run_ort(model, feeds))


IF = """g (bool c, float[n, m] x) => (float[n, k] y) {
    doubled = Add(x, x)
    y = If(c) <
        then_branch = yes () => (float[n, k] a) { a = MatMul(doubled, w) },
        else_branch = no () => (float[n, k] b) { b = Neg(x) }
    >
}"""

LOOP = """g (int64 count, bool go, float[n, 4] x) => (float[n, 4] y, float[t, n, 4] all) {
    y, all = Loop(count, go, x) <
        body = step (int64 i, bool on, float[n, 4] s) => (bool more, float[n, 4] t, float[n, 4] u) {
            three = Constant<value_int=3>()
            more = Less(i, three)
            t = Add(s, x)
            u = Neg(s)
        }
    >
}"""

SCAN = """
g (float[a, b] s, float[p, q, r] x, float[p, q, r] z) => (float[a, b] y, float[e, f, h] all) {
    y, all = Scan(s, x, z) <
        num_scan_inputs = 2, ATTRIBUTES
        body = step (float[a, b] t, float[a, b] u, float[a, b] v)
            => (float[a, b] n, float[a, b] o) {
            o = Sub(t, u)
            n = Add(o, v)
        }
    >
}"""

BATCHED_SCAN = """
g (int64[2] n, float[2, 3] s, float[2, 5, 3] x) => (float[2, 3] y, float[2, 5, 3] all) {
    y, all = Scan(LENGTHS, s, x) <
        num_scan_inputs = 1, directions = [DIRECTION],
        body = step (float[3] t, float[3] u) => (float[3] next, float[3] o) {
            next = Sub(u, t)
            o = Neg(next)
        }
    >
}"""

MAP = """g (seq(float[n]) a, seq(float[n]) b, float[1] x) => (seq(float[n]) y, seq(float[n]) z) {
    y, z = SequenceMap(a, b, x) <
        body = each (float[n] p, float[n] q, float[1] r) => (float[n] s, float[n] t) {
            s = Sub(p, q)
            t = Mul(s, r)
        }
    >
}"""


@pytest.mark.parametrize("opset", [9, 13, 21])
@pytest.mark.parametrize("condition", [True, False])
def test_if(condition, opset):
    check(parse_model(IF, {"w": X.T.copy()}, opset=opset), {"c": np.array(condition), "x": X})


@pytest.mark.parametrize("where", ["captured", "captured dense", "inside"])
def test_a_pruned_weight_in_a_branch_reaches_a_sparse_kernel(where):
    weight = prune(RANDOM.integers(-99, 99, (96, 80)).astype(np.float32), 0.95)
    stored = weight if where == "captured dense" else sparse_initializer(weight)
    model = parse_model(IF, {} if where == "inside" else {"w": stored})
    if where == "inside":
        model.graph.node[1].attribute[0].g.sparse_initializer.append(stored)
    session = ortlite.InferenceSession(model)
    x = RANDOM.integers(-9, 9, (5, 96)).astype(np.float32)
    assert_same(session.run(None, {"c": True, "x": x}), [2 * x @ weight])
    assert [row.kind for row in session.explain() if "w" in row.weights] == ["sparse"]


def test_a_branch_may_return_a_sparse_constant():
    text = """g (bool c) => (float[3, 4] y) {
        y = If(c) <then_branch = yes () => (w) {}, else_branch = no () => (b) { b = Neg(w) }>
    }"""
    model = parse_model(text, {"w": sparse_initializer(X)})
    assert_same(run(model, {"c": True}) + run(model, {"c": False}), [X, -X])


@pytest.mark.parametrize(("count", "go"), [(2, True), (9, True), (1, True)])
def test_loop(count, go):
    check(parse_model(LOOP), {"count": np.array(count), "go": np.array(go), "x": X})


@pytest.mark.parametrize("operands", ['"", go, x', 'count, "", x'])
def test_loop_with_an_omitted_operand(operands):
    model = parse_model(LOOP.replace("count, go, x", operands))
    check(model, {"count": np.array(9), "go": np.array(True), "x": X})


@pytest.mark.parametrize(("count", "go"), [(0, True), (-1, True), (5, False)])
def test_a_loop_that_never_runs(count, go):
    check(parse_model(LOOP), {"count": np.array(count), "go": np.array(go), "x": X})


def test_nested_bodies_capture_from_every_level():
    text = """g (int64 count, float[3, 4] x) => (float[3, 4] y) {
        y = Loop(count, "", x) <body = outer (int64 i, bool on, float[3, 4] s) => (on, next) {
            one = Constant<value_int=1>()
            second = Equal(i, one)
            next = If(second) <
                then_branch = yes () => (float[3, 4] a) { a = Mul(s, w) },
                else_branch = no () => (float[3, 4] b) { b = Add(s, x) }
            >
        }>
    }"""
    (y,) = run(parse_model(text, {"w": X[0]}), {"count": 3, "x": X})
    assert_same(y, 2 * X * X[0] + X)


@pytest.mark.parametrize(
    ("attributes", "state"),
    [
        ("", CUBE[0]),
        ("scan_input_directions = [1, 0], scan_output_directions = [1],", CUBE[0]),
        ("scan_input_axes = [1, -2], scan_output_axes = [-1],", CUBE[:, 0]),
    ],
)
def test_scan(attributes, state):
    model = parse_model(SCAN.replace("ATTRIBUTES", attributes))
    check(model, {"s": state.copy(), "x": CUBE, "z": CUBE * CUBE})


@pytest.mark.parametrize("lengths", ['""', "n"])
@pytest.mark.parametrize("direction", ["0", "1"])
def test_scan_of_opset_8(lengths, direction):
    text = BATCHED_SCAN.replace("LENGTHS", lengths).replace("DIRECTION", direction)
    check(parse_model(text, opset=8), {"n": np.array([5, 2]), "s": CUBE[:, 0].copy(), "x": CUBE})


@pytest.mark.parametrize("length", [1, 3])
def test_sequence_map(length):
    a = [X[i, : i + 1] for i in range(length)]
    check(parse_model(MAP), {"a": a, "b": [x * x for x in a], "x": np.float32([3])})


def test_operands_that_do_not_fit_are_refused_by_node():
    scan = parse_model(SCAN.replace("ATTRIBUTES", ""))
    with pytest.raises(ortlite.Error, match=r"Scan node.*lengths \[2, 1\]"):
        run(scan, {"s": CUBE[0], "x": CUBE, "z": CUBE[:1]})
    with pytest.raises(ortlite.Error, match=r"SequenceMap node.*lengths \[1, 0\]"):
        run(parse_model(MAP), {"a": [X[0]], "b": [], "x": [1]})
    with pytest.raises(ortlite.Error, match=r"If node.*one boolean"):
        run(parse_model(IF.replace("bool c", "bool[2] c"), {"w": X.T}), {"c": [1, 0], "x": X})
    growing = LOOP.replace("Add(s, x)", "Concat<axis=0>(s, x)")
    with pytest.raises(ortlite.Error, match=r"Loop node.*changed from float32 \(3, 4\)"):
        run(parse_model(growing), {"count": 2, "go": True, "x": X})


def test_a_body_that_disagrees_with_its_node_is_refused_at_load():
    with pytest.raises(ortlite.Error, match="Loop node"):
        ortlite.InferenceSession(parse_model(LOOP.replace("count, go, x)", "count, go, x, x)")))
    scan = parse_model(SCAN.replace("ATTRIBUTES", ""))
    scan.graph.node[0].attribute.append(helper.make_attribute("scan_input_axes", [0]))
    with pytest.raises(ortlite.Error, match="scan_input_axes"):
        ortlite.InferenceSession(scan)


def test_terminate_stops_an_endless_loop():
    text = """g (float[3, 4] x) => (float[3, 4] y) {
        y = Loop("", "", x) <body = step (int64 i, bool on, float[3, 4] s) => (on, s) {}>
    }"""
    session = ortlite.InferenceSession(parse_model(text))
    options = ortlite.RunOptions()
    threading.Timer(0.05, setattr, (options, "terminate", True)).start()
    with pytest.raises(ortlite.Error, match="terminate") as caught:
        session.run(None, {"x": X}, options)
    assert caught.value.status.code is ortlite.StatusCode.CANCELLED
