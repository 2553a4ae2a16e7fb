"""Sparse tensors in model files. The oracle is always the dense twin, built independently."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import ortlite
from ortlite.framework.element_types import DTYPES
from ortlite.graph.load import load_model
from tests.support.models import (
    assert_same,
    make_graph,
    make_model,
    node,
    parse_model,
    public_model,
    sparse_initializer,
    sparse_proto,
    sparse_type,
)

W = np.float32([[0, 1.5, 0], [-2, 0, 7], [0, 0, 0], [0, 4, 0]])
X = np.float32([[1, 2, 3, 4], [5, 6, 7, 8]])


def run(model, feeds=None):
    return ortlite.InferenceSession(model).run(None, feeds or {})


def model_of(sparse):
    return make_model([node("Identity", "w")], weights={"w": sparse})


def loaded(sparse):
    constant = load_model(model_of(sparse)).graph.constants["w"]
    assert isinstance(constant, ortlite.SparseTensor)
    return ortlite.to_dense(constant).numpy()


@pytest.mark.parametrize("linear", [True, False])
@pytest.mark.parametrize("shape", [(), (7,), (3, 5), (2, 3, 5), (2, 1, 3, 2, 2), (0,), (3, 0, 2)])
def test_any_rank_with_either_form_of_indices(shape, linear):
    dense = np.arange(1, np.prod(shape) + 1, dtype=np.float32).reshape(shape)
    dense = np.where(dense % 3 == 1, dense, np.float32(0))
    assert_same(loaded(sparse_initializer(dense, linear=linear)), dense)


@pytest.mark.parametrize("raw", [True, False])
@pytest.mark.parametrize("linear", [True, False])
@pytest.mark.parametrize("dtype", [np.int8, np.int16, np.int32, np.int64])
def test_unsorted_indices_of_each_width(dtype, linear, raw):
    indices = np.array([10, 1, 5, 3] if linear else [[3, 1], [0, 1], [1, 2], [1, 0]], dtype)
    sparse = sparse_proto(np.float32([4, 1.5, 7, -2]), indices, W.shape)
    if not raw:
        code = sparse.indices.data_type
        sparse.indices.CopyFrom(helper.make_tensor("", code, indices.shape, indices.ravel()))
        sparse.values.CopyFrom(helper.make_tensor("w", TensorProto.FLOAT, [4], [4, 1.5, 7, -2]))
    model = make_model([node("MatMul", "x w")], {"x": X}, weights={"w": sparse})
    assert_same(run(model, {"x": X}), [X @ W])


def test_narrow_coordinates_do_not_overflow():
    dense = loaded(sparse_proto(np.float32([3]), np.int8([[120, 99]]), (127, 100)))
    assert np.argwhere(dense).tolist() == [[120, 99]]


@pytest.mark.parametrize("indices", [np.zeros(0, np.int64), np.zeros((0, 2), np.int32), None])
def test_no_entries(indices):
    sparse = sparse_proto(np.float32([]), [] if indices is None else indices, (2, 3))
    if indices is None:
        sparse.ClearField("indices")
    assert_same(loaded(sparse), np.zeros((2, 3), np.float32))


@pytest.mark.parametrize("dtype", DTYPES.values(), ids=str)
def test_every_element_type(dtype):
    values = np.array(["a", "é", "c"], object) if dtype.kind == "O" else np.ones(3).astype(dtype)
    expected = np.full((2, 3), "", object) if dtype.kind == "O" else np.zeros((2, 3), dtype)
    expected[[0, 1, 1], [2, 0, 2]] = values
    weights = {"w": sparse_proto(values, [2, 3, 5], (2, 3))}
    assert_same(run(make_model([], outputs={"w": expected}, weights=weights)), [expected])


@pytest.mark.parametrize("attribute", ["sparse_value", "value"])
def test_constant_node(attribute):
    constant = node("Constant", [], "w", **{attribute: sparse_initializer(W, "")})
    model = make_model([constant, node("MatMul", "x w")], {"x": X})
    assert isinstance(load_model(model).graph.constants["w"], ortlite.SparseTensor)
    assert_same(run(model, {"x": X}), [X @ W])


def test_in_a_branch_captured_and_returned():
    inner = {"v": sparse_initializer(2 * W)}
    product = make_graph([node("Add", "w v", "sum")], outputs=["sum"], weights=inner)
    returned = make_graph([], outputs=["v"], weights=inner)
    model = make_model(
        [node("If", "test", then_branch=product, else_branch=returned)],
        {"test": np.array(True)},
        {"y": W},
        {"w": sparse_initializer(W)},
    )
    assert_same(run(model, {"test": np.array(True)}), [3 * W])
    assert_same(run(model, {"test": np.array(False)}), [2 * W])


def test_in_the_bodies_of_loop_and_scan():
    model = parse_model(
        """g (float[2, 4] x) => (float[2, 2, 3] looped, float[2, 3] scanned) {
            looped = Loop(two, "") <body = a (int64 i, bool c) => (bool c, float[2, 3] p) {
                p = MatMul(x, w) }>
            scanned = Scan(x) <num_scan_inputs=1, body = b (float[4] row) => (float[3] p) {
                p = MatMul(row, own) }> }""",
        {"w": sparse_initializer(W), "two": np.int64(2)},
    )
    [body] = [each.g for each in model.graph.node[1].attribute if each.name == "body"]
    body.sparse_initializer.append(sparse_initializer(-W, "own"))
    assert_same(run(model, {"x": X}), [np.stack([X @ W] * 2), X @ -W])


@pytest.mark.parametrize("declared", [W, sparse_type(np.float32, W.shape)], ids=["dense", "sparse"])
def test_default_of_an_input_is_overridden_and_never_folded(declared):
    nodes = [node("Neg", "w", "v"), node("MatMul", "x v")]
    model = make_model(nodes, {"x": X, "w": declared}, weights={"w": sparse_initializer(W)})
    session = ortlite.InferenceSession(model)
    other = W[::-1].copy()
    assert_same(session.run(None, {"x": X, "w": other}), [X @ -other])
    assert_same(session.run(None, {"x": X, "w": ortlite.to_sparse(other, "csr")}), [X @ -other])
    assert_same(session.run(None, {"x": X}), [X @ -W])


@pytest.mark.parametrize("consumed", [True, False])
@pytest.mark.parametrize("dense", [W, W.reshape(2, 2, 3), W.ravel()], ids=np.ndim)
def test_as_an_output_it_has_the_declared_kind(dense, consumed):
    def output(declared):
        nodes, others = ([node("Neg", "w")], {"y": dense}) if consumed else ([], {})
        weights = {"w": sparse_initializer(dense)}
        return run(make_model(nodes, (), {"w": declared} | others, weights))[0]

    assert type(output(dense)) is np.ndarray
    assert_same(output(dense), dense)
    sparse = output(sparse_type(np.float32, dense.shape))
    assert isinstance(sparse, ortlite.SparseTensor)
    assert_same(ortlite.to_dense(sparse), dense)


def test_operand_of_sparse_to_dense_matmul():
    product = node("SparseToDenseMatMul", "w x", domain="com.microsoft", transA=1, transB=1)
    model = make_model([product], {"x": X}, weights={"w": sparse_initializer(W)})
    assert_same(run(model, {"x": X}), [W.T @ X.T])


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_follows_the_entries(tmp_path):
    side, rng = 100_000, np.random.default_rng(0)
    positions = rng.permutation(np.unique(rng.integers(side * side, size=1_000_000)))
    values = rng.integers(1, 9, len(positions)).astype(np.float32)
    x = rng.integers(-3, 4, (1, side)).astype(np.float32)
    weights = {"w": sparse_proto(values, positions, (side, side))}
    onnx.save(make_model([node("MatMul", "x w")], {"x": x}, weights=weights), tmp_path / "m.onnx")
    np.save(tmp_path / "x.npy", x)
    script = """if True:
        import sys, numpy as np, ortlite
        x = np.load(sys.argv[1] + "/x.npy")
        [y] = ortlite.InferenceSession(sys.argv[1] + "/m.onnx").run(None, {"x": x})
        np.save(sys.argv[1] + "/y.npy", y)
        print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])"""
    peak_kib = int(subprocess.check_output([sys.executable, "-c", script, tmp_path]))
    expected = np.bincount(positions % side, x[0, positions // side] * values, side)
    assert_same(np.load(tmp_path / "y.npy"), expected.astype(np.float32)[None])
    assert peak_kib * 1024 < 500e6


@pytest.mark.parametrize("linear", [True, False])
@pytest.mark.parametrize("seed", range(10))
def test_a_repeated_index_is_an_error_that_names_both_entries(seed, linear):
    random = np.random.default_rng(seed)
    shape = tuple(random.integers(3, 6, random.integers(1, 4)).tolist())
    positions = random.permutation(np.prod(shape))[: random.integers(2, np.prod(shape))]
    first, second = sorted(random.choice(len(positions), 2, replace=False))
    positions[second] = positions[first]
    indices = positions if linear else np.stack(np.unravel_index(positions, shape), axis=1)
    indices = indices.astype(random.choice(["int8", "int16", "int32", "int64"]))
    with pytest.raises(ortlite.Error) as caught:
        loaded(sparse_proto(np.ones(len(indices), np.float32), indices, shape))
    index = indices[first].tolist()
    assert f"'w': entries {first} and {second} both have the index {index}" in str(caught.value)


@pytest.mark.parametrize(
    ("values", "indices", "shape", "message"),
    [
        ([1, 2], [[0, 0], [0, 4]], (2, 3), r"entry 1 has column 4.*shape is \(2, 3\)"),
        ([1, 2], [[-1, 0], [1, 1]], (2, 3), "entry 0 has row -1"),
        ([1], [[0, 0, 2]], (2, 3, 2), "entry 0 has index 2 on axis 2"),
        ([1, 2, 3], [0, 1, 6], (2, 3), "entry 2 has the flat index 6"),
        ([1], np.int8([-1]), (20, 30), "entry 0 has the flat index -1"),
        ([1], [0], (2, 0), "entry 0 has the flat index 0"),
        ([1, 2], [0, 1, 2], (2, 3), r"shape \(3,\), but 2 values"),
        ([1, 2], np.int64([]), (2, 3), r"shape \(0,\), but 2 values"),
        ([], [1], (2, 3), r"shape \(1,\), but 0 values"),
        ([1], [[0, 1, 0]], (2, 3), r"need \(1,\) or \(1, 2\)"),
        ([1], np.uint8([1]), (2, 3), "indices are uint8"),
        ([1], np.float32([1]), (2, 3), "indices are float32"),
        ([[1, 2]], [0, 1], (2, 3), "must be 1-D"),
        ([1], [0], (2, -3), "negative size"),
        ([1], [0], (2**40, 2**40), "too large to index"),
    ],
)
def test_bad_tensor_is_refused_by_name(values, indices, shape, message):
    with pytest.raises(ortlite.Error, match=f"sparse initializer 'w'.*{message}"):
        load_model(model_of(sparse_proto(np.float32(values), indices, shape)))


@pytest.mark.parametrize(("name", "message"), [("", "empty name"), ("w", "'w' is defined twice")])
@pytest.mark.parametrize("first", [W, sparse_initializer(W)], ids=["dense", "sparse"])
def test_bad_name_is_refused(first, name, message):
    model = model_of(first)
    model.graph.sparse_initializer.append(sparse_initializer(W, name))
    with pytest.raises(ortlite.Error, match=message):
        load_model(model)


def test_opset_imports_may_be_unused_or_absent():
    model = model_of(sparse_initializer(W))
    model.opset_import.extend(
        [helper.make_opsetid("unused", 7), helper.make_opsetid("ai.onnx.ml", 99)]
    )
    assert_same(run(model), [W])
    model = make_model([], outputs={"w": W}, weights={"w": sparse_initializer(W)})
    del model.opset_import[:]
    assert_same(run(model), [W])


def test_public_constant_as_output():
    [result] = run(public_model("sparse_initializer_as_output.onnx"))
    expected = np.zeros(9, np.float32)
    expected[[2, 3, 5]] = 1.7640524, 0.4001572, 0.978738
    assert_same(ortlite.to_dense(result), expected.reshape(3, 3), rtol=1e-6)


def test_public_overridable_initializer():
    y = np.arange(60, dtype=np.float32).reshape(3, 4, 5)
    expected = y.copy()
    expected.flat[[9, 30, 50]] += np.float32([13, 17, 19])
    assert_same(run(public_model("sparse_initializer_handling.onnx"), {"y": y}), [expected])
