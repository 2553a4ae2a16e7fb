"""Declared shapes that are not the real ones, against ONNX Runtime."""

import itertools

import numpy as np
import pytest

import ortlite
from tests.support.models import assert_same, make_model, node, parse_model, run_ort


def reported(ort, given, declared):
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    model = make_model(
        [node("Relu", "x")], {"x": (np.float32, given)}, {"y": (np.float32, declared)}
    )
    return ort.InferenceSession(model.SerializeToString(), options).get_outputs()[0].shape


def test_a_stale_or_vague_output_shape(ort):
    assert reported(ort, [2, 4], [1, 4]) == [None, 4]
    assert reported(ort, [2, 4], ["a", "b"]) == [2, 4]


def test_output_shapes_are_onnxruntimes():
    oracle, random = pytest.importorskip("onnxruntime"), np.random.default_rng(0)
    sizes = [2, 2, 3, "a", "b", None]
    for _ in range(300):
        ranks = random.integers(4, size=2) if random.random() < 0.2 else [3, 3]
        shapes = [[sizes[i] for i in random.integers(len(sizes), size=rank)] for rank in ranks]
        shapes = [None if random.random() < 0.05 else shape for shape in shapes]
        assert reported(ortlite.compat, *shapes) == reported(oracle, *shapes), shapes


SCALARS = parse_model("""
    g (float s, int64 i, float[n, 3] x) => (a, b, c, d, e, f, h) {
        a = Relu(s)
        b = Mul(x, a)
        row = Gather(x, i)
        c = Softmax(row)
        d = Gather<axis = 1>(x, i)
        e = Mul(c, s)
        real = Cast<to = 1>(i)
        f = Add(real, s)
        h = ReduceSum<keepdims = 0>(e)
    }""")


@pytest.mark.parametrize("level", [0, 99])
def test_a_scalar_input_takes_a_vector_of_one(level):
    session = ortlite.InferenceSession(
        SCALARS, ortlite.SessionOptions(graph_optimization_level=level)
    )
    x = np.float32([[1, -2, 3], [4, 5, -7]])
    for first, second in itertools.product([(1,), (), (1,)], repeat=2):
        feeds = {"s": np.full(first, 2.5, np.float32), "i": np.full(second, 1), "x": x}
        expected = run_ort(SCALARS, feeds)
        assert_same(session.run(None, feeds), expected, rtol=1e-6)
        lists = {name: feed.tolist() for name, feed in feeds.items()}
        assert_same(session.run(["f"], lists), [expected[5]])
    with pytest.raises(ortlite.Error, match=r"'s' has shape \(2,\)"):
        session.run(None, feeds | {"s": np.float32([1, 2])})


@pytest.mark.parametrize("level", [0, 99])
@pytest.mark.parametrize("counter", ["", "[1]"])
@pytest.mark.parametrize("condition", ["", "[1]"])
def test_a_loop_gives_its_body_the_ranks_that_it_declares(counter, condition, level):
    model = parse_model(f"""
        g (int64 n, bool{condition} go) => (counts, ranks) {{
            counts, ranks = Loop(n, go) <
                body = b (int64{counter} i, bool{condition} c) => (bool{condition} d, j, r) {{
                    d = Identity(c)
                    j = Neg(i)
                    s = Shape(i)
                    r = Size(s)
                }}>
        }}""")
    feeds = {"n": np.array(3), "go": np.ones((1,) if condition else (), bool)}
    session = ortlite.InferenceSession(
        model, ortlite.SessionOptions(graph_optimization_level=level)
    )
    assert_same(session.run(None, feeds), run_ort(model, feeds))
