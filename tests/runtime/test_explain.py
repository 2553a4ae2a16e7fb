import json

import numpy as np
import pytest
import scipy.sparse

import ortlite
from tests.support.models import make_model, node, prune, sparse_initializer

WEIGHT = prune(np.random.default_rng(2).normal(size=(100, 60)).astype(np.float32), 0.9)
X = np.ones((3, 100), np.float32)
AS_WRITTEN = {"graph_optimization_level": ortlite.GraphOptimizationLevel.ORT_DISABLE_ALL}


def session_of(nodes, weights=(), x=X, **options):
    model = make_model(nodes, {"x": x}, weights=weights)
    return ortlite.InferenceSession(model, ortlite.SessionOptions(**options))


def row_named(session, name):
    (row,) = (row for row in session.explain() if row.name == name)
    return row


@pytest.mark.parametrize("stored", [WEIGHT, sparse_initializer(WEIGHT)], ids=["dense", "sparse"])
def test_a_pruned_product(stored):
    session = session_of([node("MatMul", "x w", name="layer")], {"w": stored})
    row = row_named(session, "layer")
    assert (row.op_type, row.kind, row.device, row.weights) == ("MatMul", "sparse", "cpu", ("w",))
    assert row.density == pytest.approx(0.1)
    assert 0 < row.weight_bytes < WEIGHT.nbytes / 2
    (line,) = (line for line in str(session.explain()).splitlines() if line.startswith("layer"))
    assert line.split()[:6] == ["layer", "MatMul", "sparse", "cpu", "w", "10.0%"]
    assert line.endswith(row.reason)


def test_the_reason_names_what_stands_in_the_way():
    product = [node("MatMul", "x w", name="layer")]
    row = row_named(session_of(product, {"w": WEIGHT}, **AS_WRITTEN), "layer")
    assert (row.kind, row.weight_bytes) == ("numpy", WEIGHT.nbytes)
    assert "ORT_DISABLE_ALL" in row.reason

    integers = session_of(product, {"w": np.ones((100, 2), np.int64)}, X.astype(np.int64))
    assert "int64" in row_named(integers, "layer").reason

    model = make_model(product, {"x": X, "w": WEIGHT}, weights={"w": WEIGHT})
    row = row_named(ortlite.InferenceSession(model), "layer")
    assert row.kind != "sparse"
    assert "also a graph input" in row.reason


def test_shapes_and_scalars_are_not_weights():
    nodes = [node("Reshape", "x shape", "flat"), node("Mul", "flat zero")]
    session = session_of(nodes, {"shape": np.array([0, -1]), "zero": np.float32(0)}, **AS_WRITTEN)
    assert [(row.weights, row.density) for row in session.explain()] == [((), None)] * 2


def test_a_dense_copy_of_a_sparse_weight_is_reported():
    nodes = [node("CumSum", "w x", name="sums")]
    session = session_of(nodes, {"w": sparse_initializer(WEIGHT)}, np.array(0))
    assert "dense copy of 'w'" in row_named(session, "sums").reason


def test_what_became_of_a_sparse_feed_shows_after_the_run():
    nodes = [node("Transpose", "x", "t", name="turn"), node("CumSum", "t axis", name="sums")]
    session = session_of(nodes, {"axis": np.array(0)}, **AS_WRITTEN)
    assert [row.kind for row in session.explain()] == ["numpy", "numpy"]
    session.run(None, {"x": scipy.sparse.csr_array(X)})
    assert [row.kind for row in session.explain()] == ["sparse", "numpy"]
    assert "dense copy" in row_named(session, "sums").reason


def test_names_stay_text(tmp_path):
    name = '[bold]\x1b[31m"\n\u202e../x'
    options = {"enable_profiling": True, "profile_file_prefix": str(tmp_path / "trace")}
    session = session_of([node("Mul", ["x", name], name=name)], {name: X[0] * 2}, **options)
    assert row_named(session, name).weights == (name,)
    table = str(session.explain())
    assert r'[bold]\x1b[31m"\n\u202e../x' in table
    assert all(line.isprintable() for line in table.split("\n"))
    session.run(None, {"x": X})
    with open(session.end_profiling()) as file:
        assert name in [event["name"] for event in json.load(file)]
