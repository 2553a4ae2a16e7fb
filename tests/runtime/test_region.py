import numpy as np
import pytest
import scipy.sparse

import ortlite
from ortlite.codegen.team import Team
from ortlite.lowering.cpu import region_binding
from tests.support.memory import traced_memory
from tests.support.models import parse_model
from tests.support.twins import check_twin, kernels, whole_numbers

WEIGHT = whole_numbers(np.random.default_rng(0), (500, 500))
X = np.ones((3, 500), np.float32)
LAYER = parse_model("g (float[n, d] x) => (float[n, 500] y) { y = MatMul(x, w) }", {"w": WEIGHT})


def test_a_weight_may_multiply_a_value_that_shapes_decide():
    model = parse_model(
        """g (float[n, 500] x) => (float[n, 500] y) {
            shape = Shape(x)
            ones = ConstantOfShape<value=float[1]{1}>(shape)
            sums = MatMul(ones, w)
            y = Relu(sums)
        }""",
        {"w": WEIGHT},
    )
    assert kernels(check_twin(model, {"x": X}, {"x": X[:1]})) == ["MatMul"]


def test_a_table_of_positions_is_stretched_once_for_each_shape():
    model = parse_model(
        """g (float[n, d] x) => (float[n, d] y) {
            shape = Shape(x)
            positions = Resize<mode="cubic">(table, , , shape)
            y = Add(x, positions)
        }""",
        {"table": WEIGHT},
    )
    rows = check_twin(model, {"x": X}, {"x": X[:2, :9]}, {"x": X})
    assert [row.op_type for row in rows] == ["Shape", "Add"]


@pytest.mark.parametrize("large", ["Resize(table, , , shape)", "ConstantOfShape(shape)"])
def test_the_limit_on_bindings_counts_all_that_a_slice_holds(large):
    model = parse_model(
        f"""g (float[1, d] x) => (float[1, d] y)
        <int64[1] rows = {{500}}, int64[1] first = {{0}}, int64[1] second = {{1}}> {{
            width = Shape<start=1>(x)
            shape = Concat<axis=0>(rows, width)
            large = {large}
            row = Slice(large, first, second)
            y = Add(x, row)
        }}""",
        {"table": WEIGHT},
    )
    session = ortlite.InferenceSession(model)
    session.run(None, {"x": X[:1]})
    with traced_memory() as memory:
        for width in range(460, 500):  # a megabyte each
            session.run(None, {"x": X[:1, :width]})
    assert memory.kept < 12 << 20


def test_a_failed_rearrangement_describes_its_real_operand():
    model = parse_model("""g (float[n] x) => (float[4, 4] y) <int64[2] square = {4, 4}> {
        negated = Neg(x)
        y = Reshape(negated, square)
    }""")
    with pytest.raises(ortlite.Error, match=r"given 'negated' float32 \(6,\)"):
        ortlite.InferenceSession(model).run(None, {"x": X[0, :6]})


def test_explain_follows_the_latest_run():
    session = ortlite.InferenceSession(LAYER)
    turns = [(X[:0], "numpy"), (X, "dense"), (scipy.sparse.csr_array(X), "sparse"), (X, "dense")]
    for x, kind in turns:
        np.testing.assert_array_equal(session.run(None, {"x": x})[0], x @ WEIGHT)
        (row,) = session.explain()
        assert (row.kind, row.weights, "empty" in row.reason) == (kind, ("w",), kind == "numpy")


def test_explain_tells_of_operands_that_generated_kernels_cannot_take():
    model = parse_model("""g (float[n] x, float[m] z) => (float[n] y) <int64[1] axes = {0}> {
        total = ReduceSum(z, axes)
        y = Add(x, total)
    }""")
    rows = check_twin(model, {"x": X[0], "z": X[0, :1]}, falls_back=True)
    assert [(row.kind, "could not take" in row.reason) for row in rows] == [("numpy", True)] * 2


def test_neither_an_empty_nor_a_bad_feed_leaves_a_copy_of_the_weight():
    session = ortlite.InferenceSession(LAYER)
    with traced_memory() as memory:
        assert session.run(None, {"x": X[:0]})[0].shape == (0, 500)
        with pytest.raises(ortlite.Error, match="MatMul"):
            session.run(None, {"x": X[:, :7]})
    assert memory.kept < WEIGHT.nbytes / 4


def test_a_long_run_stops_between_its_kernels(monkeypatch):
    text = "g (float[n, 500] x) => (float[n, 500] y) { h = MatMul(x, w) y = MatMul(h, w) }"
    session = ortlite.InferenceSession(parse_model(text, {"w": WEIGHT}))
    monkeypatch.setattr(region_binding, "LONG_RUN_BYTES", 1)
    np.testing.assert_array_equal(session.run(None, {"x": X})[0], X @ WEIGHT @ WEIGHT)

    options, calls, run = ortlite.RunOptions(), [], Team.run

    def run_and_terminate(*arguments):
        calls.append(run(*arguments))
        options.terminate = True

    monkeypatch.setattr(Team, "run", run_and_terminate)
    with pytest.raises(ortlite.Error, match="terminate"):
        session.run(None, {"x": X}, options)
    assert len(calls) == 1
