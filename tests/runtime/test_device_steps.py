import concurrent.futures
import gc
import pathlib

import numpy as np
import pytest
import scipy.sparse

import ortlite
from ortlite.allocators import get_allocator
from ortlite.devices.discovery import get_driver
from tests.support.devices import fetch, load, small_integers
from tests.support.models import (
    assert_same,
    make_graph,
    make_model,
    node,
    prune,
    run_ort,
    sparse_initializer,
    sparse_proto,
    sparse_type,
)

BATCH = (np.float32, ["batch", 64])
COPIES = ("MemcpyFromHost", "MemcpyToHost")


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def pruned(*shape):
    return prune(normal(*shape), 0.9)


def mlp(store=lambda weight: weight):
    nodes = [
        node("Gemm", "x w1 b1", "h1", transB=1),
        node("Relu", "h1", "r1"),
        node("MatMul", "r1 w2", "p2"),
        node("Add", "p2 b2", "h2"),
        node("Tanh", "h2", "r2"),
        node("Gemm", "r2 w3", "h3", alpha=0.5),
        node("Softmax", "h3"),
    ]
    weights = {"w1": pruned(96, 64), "w2": pruned(96, 50), "w3": pruned(50, 10)}
    biases = {"b1": normal(96), "b2": normal(50)}
    return make_model(
        nodes, {"x": BATCH}, weights={n: store(w) for n, w in weights.items()} | biases
    )


@pytest.mark.parametrize("store", [np.asarray, sparse_initializer])
def test_a_pruned_mlp_has_one_upload_and_one_download(device, traffic, store):
    session = load(mlp(store), device)
    rows = session.explain()
    assert {row.device for row in rows} == {str(device)}
    assert [row.op_type for row in rows if row.op_type in COPIES] == list(COPIES)
    sparse = [row for row in rows if row.kind == "sparse"]
    assert [row.weights[0] for row in sparse] == ["w1", "w2", "w3"]
    assert sparse[1].density == pytest.approx(0.1)
    assert 480 * 5 < sparse[1].weight_bytes < 96 * 50 * 4 / 3
    for batch in 1, 7:
        feeds = {"x": normal(batch, 64)}
        traffic.clear()
        assert_same(session.run(None, feeds), run_ort(mlp(), feeds), atol=1e-5)
        assert traffic == ["upload", "download"]


@pytest.mark.parametrize("level", ["ORT_DISABLE_ALL", "ORT_ENABLE_ALL"])
def test_a_profile_has_each_step_with_or_without_fusion(device, level, tmp_path):
    options, feeds = ortlite.SessionOptions(), {"x": normal(5, 64)}
    options.graph_optimization_level = ortlite.GraphOptimizationLevel[level]
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    session = load(mlp(), device, options)
    assert_same(session.run(None, feeds), run_ort(mlp(), feeds), atol=1e-5)
    assert {row.device for row in session.explain()} == {str(device)}
    trace = pathlib.Path(session.end_profiling()).read_text("utf-8")
    assert all(row.name in trace for row in session.explain())


def test_feeds_and_outputs_can_stay_on_the_device(device, traffic):
    session, x = load(mlp(), device), normal(5, 64)
    there = ortlite.to_device(x, device)
    traffic.clear()
    (y,) = session.run(None, {"x": there}, output_device=device)
    assert traffic == []
    assert_same([fetch(y)], run_ort(mlp(), {"x": x}), atol=1e-5)


def test_an_output_on_the_device_shares_no_memory(device):
    model = make_model([node("Sum", "x"), node("Flatten", "y", "z")], {"x": BATCH}, ["y", "z"])
    x = ortlite.to_device(normal(2, 64), device)
    y, z = load(model, device).run(None, {"x": x}, output_device=device)
    assert len({(id(each.buffer.memory), each.buffer.offset) for each in (x, y, z)}) == 3


def test_copies_are_made_only_at_the_borders(device):
    nodes = [
        node("MatMul", "x w", "h"),
        node("Shape", "h", "shape"),
        node("CumSum", "h axis", "c"),
        node("Neg", "c", "n"),
        node("Add", "n h", "s"),
        node("Reshape", "s shape"),
    ]
    model = make_model(nodes, {"x": BATCH}, ["y", "h"], {"w": pruned(64, 9), "axis": np.array(0)})
    session, feeds = load(model, device), {"x": normal(6, 64)}
    rows = session.explain()
    assert [row.name for row in rows if row.op_type in COPIES] == [
        *("upload x", "download h", "upload c", "download y")
    ]
    assert "CumSum" in [row.op_type for row in rows if row.device == "cpu"]
    expected = run_ort(model, feeds)
    assert_same(session.run(None, feeds), expected, atol=1e-5)
    assert_same(
        list(map(fetch, session.run(None, feeds, output_device=device))), expected, atol=1e-5
    )


def test_a_device_feed_reaches_nodes_on_the_cpu(device):
    x = np.arange(6).reshape(2, 3)
    session = load(make_model([node("Add", "x x")], {"x": x}), device)
    assert [row.device for row in session.explain()] == ["cpu"]
    assert_same(session.run(None, {"x": ortlite.to_device(x, device)}), [2 * x])


def test_a_branch_reads_a_device_value_and_runs_there_too(device):
    branches = {
        f"{name}_branch": make_graph([node(op_type, inputs, name)], outputs={name: BATCH})
        for name, op_type, inputs in [("then", "MatMul", "h w"), ("else", "Neg", "h")]
    }
    nodes = [node("Relu", "x", "h"), node("If", "flag", **branches)]
    model = make_model(nodes, {"x": BATCH, "flag": np.array(True)}, weights={"w": pruned(64, 64)})
    session = load(model, device)
    for flag in True, False:
        feeds = {"x": normal(3, 64), "flag": np.array(flag)}
        assert_same(session.run(None, feeds), run_ort(model, feeds), atol=1e-5)


@pytest.mark.parametrize("weight", [normal(64, 9), pruned(64, 9), pruned(64, 200)])
def test_a_sparse_feed_stays_sparse_through_a_product(device, weight):
    x = pruned(30, 64)
    session = load(make_model([node("MatMul", "x w")], {"x": BATCH}, weights={"w": weight}), device)
    for feed in scipy.sparse.csr_array(x), ortlite.to_device(ortlite.to_sparse(x), device):
        assert_same(session.run(None, {"x": feed}), [x @ weight], atol=1e-5)
    assert [row.kind for row in session.explain() if row.op_type == "MatMul"] == ["sparse"]


def test_a_sparse_feed_stays_sparse_on_its_way_to_a_product(device):
    """The batch would take 40 GB if it were dense."""
    x = scipy.sparse.random_array((100_000, 100_000), density=1e-7, dtype=np.float32, rng=0)
    weights = {"scale": normal(100_000), "w": normal(100_000, 2)}
    nodes = [
        node("Mul", "x scale", "scaled"),
        node("Abs", "scaled", "sizes"),
        node("MatMul", "sizes w", "product"),
        node("ReduceSum", "sizes", "total"),
        node("Add", "product total"),
        node("Shape", "sizes", "shape"),
    ]
    outputs = {"y": None, "shape": None, "sizes": sparse_type(np.float32, x.shape)}
    session = load(make_model(nodes, {"x": (np.float32, ["n", "m"])}, outputs, weights), device)
    y, shape, sizes = session.run(None, {"x": x})
    expected = abs(x * weights["scale"])
    assert_same(y, expected @ weights["w"] + expected.sum(), rtol=1e-5)
    assert shape.tolist() == [100_000, 100_000]
    assert (sizes.to_scipy() != expected).nnz == 0
    where = {row.op_type: (row.kind, row.device) for row in session.explain()}
    assert (where["Abs"], where["MatMul"]) == (("sparse", "cpu"), ("sparse", str(device)))


def test_a_huge_sparse_weight_is_never_made_dense(device):
    weight = scipy.sparse.random_array((100_000, 100_000), density=1e-6, dtype=np.float32, rng=0)
    stored = sparse_proto(weight.data, np.stack(weight.coords, 1), weight.shape)
    x = normal(2, 100_000)
    session = load(make_model([node("MatMul", "x w")], {"x": x}, weights={"w": stored}), device)
    assert_same(session.run(None, {"x": x}), [x @ weight], atol=1e-5)


@pytest.mark.parametrize("flags", [(0, 0), (0, 1), (1, 0), (1, 1)])
@pytest.mark.parametrize("constant", ["a", "b"])
def test_gemm_with_the_weight_on_either_side(device, constant, flags):
    rng = np.random.default_rng(0)
    shapes = {"a": (7, 11)[:: 1 - 2 * flags[0]], "b": (11, 6)[:: 1 - 2 * flags[1]], "c": (6,)}
    feeds = {name: small_integers(rng, shape, 0.1) for name, shape in shapes.items()}
    weights = {constant: feeds.pop(constant)}
    gemm = node("Gemm", "a b c", transA=flags[0], transB=flags[1], alpha=2.0, beta=0.5)
    model = make_model([gemm], feeds, weights=weights)
    session = load(model, device)
    assert [row.weights for row in session.explain() if row.kind == "sparse"] == [(constant,)]
    assert_same(session.run(None, feeds), run_ort(model, feeds))


def test_with_sparse_kernels_off_a_weight_is_dense(device):
    options = ortlite.SessionOptions()
    options.sparse_kernels = "off"
    assert {row.kind for row in load(mlp(), device, options).explain()} == {"dense"}


@pytest.mark.parametrize("zeros", [0.9, 0.998, 1.0])
@pytest.mark.parametrize("count", [1, 6, 40])
@pytest.mark.parametrize("wild", [np.inf, np.nan])
def test_inf_or_nan_times_a_pruned_weight_is_nan(device, zeros, count, wild):
    weight, x = prune(normal(64, 96), zeros), normal(count, 64)
    x[-1, np.abs(weight).max(1).argmax()] = wild
    for nodes, w, feed in [("x w", weight, x), ("w x", weight.T, x.T)]:
        model = make_model([node("MatMul", nodes)], {"x": feed}, weights={"w": w})
        session = load(model, device)
        assert "sparse" in {row.kind for row in session.explain()}
        assert_same(session.run(None, {"x": feed}), run_ort(model, {"x": feed}), atol=1e-5)


@pytest.mark.parametrize("size", [2, 13])
@pytest.mark.parametrize("groups", [1, 3])
def test_inf_times_a_pruned_filter_is_nan(device, size, groups):
    x, weights = normal(1, 27, size, size), {"w": pruned(45, 27 // groups, 3, 3), "b": normal(45)}
    conv = node("Conv", "x w b", pads=[1, 1, 1, 1], group=groups)
    model = make_model([conv], {"x": x}, weights=weights)
    session = load(model, device)
    assert "sparse" in {row.kind for row in session.explain()}
    for wild in 1.0, np.inf, np.nan:
        x[0, 20, 1, 0] = wild
        assert_same(session.run(None, {"x": x}), run_ort(model, {"x": x}), atol=1e-4)


def test_a_device_with_little_shared_memory_gets_no_slices(device, monkeypatch):
    monkeypatch.setattr(get_driver(device), "shared_bytes", 32 << 10)
    x, weights = normal(1, 8, 20, 64), {"w": pruned(64, 9), "filters": pruned(16, 8, 1, 1)}
    x[0, 0, 0, 0] = np.inf
    nodes = [node("MatMul", "x w", "h"), node("Conv", "h filters")]
    model = make_model(nodes, {"x": x}, weights=weights)
    session = load(model, device)
    assert not any("slices" in row.reason for row in session.explain())
    assert_same(session.run(None, {"x": x}), run_ort(model, {"x": x}), atol=1e-4)


def test_a_sparse_default_is_a_weight_and_relays_operand_is_not(device):
    weight, x = pruned(64, 9), np.full((20, 64), np.inf, np.float32)
    stored = {"w": sparse_initializer(weight)}
    default = make_model([node("MatMul", "x w")], {"x": x, "w": weight}, weights=stored)
    assert np.isnan(load(default, device).run(None, {"x": x})[0]).all()
    csr = scipy.sparse.csr_array(abs(weight.T))
    parts = {"data": csr.data, "indices": csr.indices, "indptr": csr.indptr}
    product = node("sparse_dense", "x data indices indptr", domain="ai.ortlite")
    session = load(make_model([product], {"x": x}, weights=parts), device)
    assert_same(session.run(None, {"x": x}), [x @ csr.T])


def test_a_sparse_feeds_absent_entries_skip_an_inf(device):
    x, weight = np.float32([[0, 2, 0, 0], [1, 0, 0, 0]]), np.zeros((4, 9), np.float32)
    weight[0, 0], weight[1, 1] = np.inf, 3
    fed = {"x": scipy.sparse.csr_array(x), "w": scipy.sparse.csr_array(weight)}
    expected = [(fed["x"] @ fed["w"]).toarray()]
    constant = make_model([node("MatMul", "x w")], {"x": x}, weights={"w": weight})
    assert_same(load(constant, device).run(None, {"x": fed["x"]}), expected)
    both = make_model([node("MatMul", "x w")], {"x": x, "w": weight})
    assert_same(load(both, device).run(None, fed), expected)


def test_operands_that_do_not_fit_name_the_node(device):
    product = node("MatMul", "x w", name="layer")
    model = make_model([product], {"x": (np.float32, ["n", "k"])}, weights={"w": pruned(64, 5)})
    message = r"MatMul node 'layer': the inner dimensions differ: 3 and 64; .* 'w' \(64, 5\)"
    with pytest.raises(ortlite.Error, match=message):
        load(model, device).run(None, {"x": normal(2, 3)})


def test_a_shared_weight_goes_up_once_and_all_memory_comes_back(device):
    arena = get_allocator(device)
    gc.collect()
    before = arena.stats().bytes_in_use
    weight = normal(64, 64)
    nodes = [node("MatMul", "x w", "h"), node("MatMul", "h w")]
    session = load(make_model(nodes, {"x": BATCH}, weights={"w": weight}), device)
    session.run(None, {"x": normal(100, 64)[::2]})
    arena.allocate(64 << 20)
    reserved = arena.stats().bytes_reserved
    session.release_memory()
    assert arena.stats().bytes_reserved <= reserved - (64 << 20)
    assert arena.stats().bytes_in_use - before == weight.nbytes
    del session
    gc.collect()
    assert arena.stats().bytes_in_use == before


def test_threads_share_a_session(device):
    session = load(mlp(), device)
    feeds = [{"x": normal(1 + n % 8, 64) + n} for n in range(32)]
    expected = [session.run(None, each) for each in feeds]
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert_same(list(pool.map(lambda each: session.run(None, each), feeds)), expected)


def test_a_pruned_cnn_has_every_convolution_on_the_device(device):
    statistics = {name: np.abs(normal(24)) + len(name) for name in ("s", "bb", "mmm", "vvvv")}
    weights = statistics | {
        "stem": normal(24, 3, 3, 3),
        "depthwise": normal(24, 1, 3, 3),
        "wide": pruned(24, 24, 3, 3),
        "point": pruned(10, 24, 1, 1),
        "bias": normal(10),
    }
    nodes = [
        node("Conv", "x stem", "a", strides=[2, 2], pads=[1, 1, 1, 1]),
        node("MaxPool", "a", "b", kernel_shape=[2, 2]),
        node("Conv", "b depthwise", "c", group=24, auto_pad="SAME_UPPER"),
        node("Conv", "c wide", "d", pads=[1, 1, 1, 1]),
        node("BatchNormalization", ["d", *statistics], "e"),
        node("Add", "e b", "f"),
        node("Relu", "f", "g"),
        node("Conv", "g point bias", "h"),
        node("GlobalAveragePool", "h"),
    ]
    inputs = {"x": (np.float32, ["n", 3, "height", "width"])}
    model = make_model(nodes, inputs, weights=weights)
    stored = make_model(
        nodes, inputs, weights=weights | {"wide": sparse_initializer(weights["wide"])}
    )
    session = load(stored, device)
    rows = [(row.kind, row.device) for row in session.explain() if row.op_type == "Conv"]
    assert rows == [(kind, str(device)) for kind in ("dense", "dense", "sparse", "sparse")]
    for x in normal(2, 3, 21, 18), normal(1, 3, 8, 31):
        assert_same(session.run(None, {"x": x}), run_ort(model, {"x": x}), rtol=1e-4, atol=1e-4)
