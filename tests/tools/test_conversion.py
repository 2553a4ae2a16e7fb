import copy
import errno
import os
import signal
import subprocess
import sys

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import ortlite
from ortlite.tools import densify, model_file, sparsify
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

RANDOM = np.random.default_rng(0)
FULL = RANDOM.standard_normal((24, 40), np.float32)
PRUNED = FULL * (prune(FULL, 0.9) != 0)  # with -0.0, as a mask leaves
X = RANDOM.standard_normal((3, 24), np.float32)
ENDS = {"x": X}, {"y": (np.float32, (3, 40))}


def product(weight=PRUNED, **options):
    return make_model([node("MatMul", "x w", name="layer")], *ENDS, {"w": weight}, **options)


def dense_weights(path):
    return {t.name: numpy_helper.to_array(t) for t in onnx.load(path).graph.initializer}


def sparse_names(graph):
    return [tensor.values.name for tensor in graph.sparse_initializer]


def assert_runs_as(model, reference):
    expected = run_ort(reference, {"x": X})
    assert_same(run_ort(model, {"x": X}), expected, atol=1e-5)
    assert_same(ortlite.InferenceSession(model).run(None, {"x": X}), expected, atol=1e-5)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.onnx"


def test_the_default_form_passes_the_checker_and_runs_everywhere(out):
    (change,) = sparsify(product(), out)
    assert change == ortlite.tools.WeightChange("w", (24, 40), 96, True, 3840, 96 * 12)
    onnx.checker.check_model(out)
    (stored,) = onnx.load(out).graph.sparse_initializer
    assert_same(numpy_helper.to_array(stored.indices), np.flatnonzero(PRUNED))
    assert_runs_as(out, product())


def test_a_round_trip_keeps_everything_else(out):
    model = product(np.where(PRUNED == 0, np.float32(0), PRUNED))
    model.graph.node.append(node("Unheard", "y", "z", domain="custom", table=FULL))
    model.graph.value_info.append(helper.make_tensor_value_info("w", 1, FULL.shape))
    model.graph.initializer[0].doc_string = "about the weight"
    model.graph.initializer[0].metadata_props.add(key="origin", value="layer 1")
    model.doc_string, model.producer_name = "about the model", "exporter"
    helper.set_model_props(model, {"labels": "a,b"})
    original = copy.deepcopy(model)
    sparsify(model, out)
    assert model == original
    assert sparse_names(onnx.load(out).graph) == ["w"]
    densify(out, out)
    assert onnx.load(out) == original


@pytest.mark.parametrize(
    ("weight", "stored_sparse"),
    [
        (prune(FULL, 0.6), False),
        (prune(FULL, 0.7), True),
        (PRUNED.astype(np.float16), True),
        (PRUNED.astype(ml_dtypes.bfloat16), True),
        (prune(FULL, 0.97).astype(np.int8), True),
        (np.zeros((50, 3), np.float32), True),
        (np.zeros(8, np.int64), False),
        (np.zeros((), np.float32), False),
        (np.zeros((0, 3), np.float32), False),
        (np.zeros((50, 3), ml_dtypes.int4), False),
        (np.full((50, 3), "", object), False),
    ],
)
def test_only_what_is_smaller_and_portable_becomes_sparse(out, weight, stored_sparse):
    assert len(sparsify(product(weight), out)) == stored_sparse
    densify(out, out)
    assert_same(dense_weights(out)["w"], weight)


@pytest.mark.parametrize(("size", "dtype"), [(128, "int8"), (129, "int16"), (32769, "int32")])
def test_narrow_indices_reach_the_last_element(out, size, dtype):
    weight = np.zeros((1, size), np.float32)
    weight[0, -1] = 5
    model = make_model([node("Add", "x w")], {"x": weight}, {"y": weight}, {"w": weight})
    with pytest.warns(UserWarning, match="onnx.checker refuses"):
        sparsify(model, out, narrow_indices=True)
    assert numpy_helper.to_array(onnx.load(out).graph.sparse_initializer[0].indices).dtype == dtype
    assert_same(run_ort(out, {"x": weight}), [2 * weight])


def test_a_sparse_weight_is_rewritten_in_the_default_form(out):
    sparsify(product(sparse_initializer(PRUNED, linear=False, index_dtype=np.int8)), out)
    onnx.checker.check_model(out)
    assert_runs_as(out, product())


def test_constants_and_subgraphs_are_converted(out):
    output = {"inner": (np.float32, (3, 40))}
    branches = {
        "then_branch": make_graph([node("MatMul", "x a", "inner")], (), output, {"a": PRUNED}),
        "else_branch": make_graph([node("MatMul", "x b", "inner")], (), output),
    }
    nodes = [node("Constant", "", "b", value=-PRUNED), node("If", "flag", **branches)]
    model = make_model(nodes, *ENDS, {"flag": np.array(True)})
    assert {change.name for change in sparsify(model, out)} == {"a", "b"}
    onnx.checker.check_model(out)
    assert_runs_as(out, model)
    assert {change.name for change in densify(out, out)} == {"a", "b"}
    assert_runs_as(out, model)


def test_a_weight_that_is_an_output_stays_dense(out):
    assert sparsify(make_model([], (), {"w": PRUNED}, {"w": PRUNED}), out) == []


def test_an_old_model_gains_no_overridable_inputs(out):
    model = make_model(
        [node("MatMul", "x w")], {"x": X, "w": PRUNED}, ENDS[1], {"w": PRUNED}, opset=8
    )
    model.ir_version = 3
    sparsify(model, out)
    onnx.checker.check_model(out)
    assert [info.name for info in onnx.load(out).graph.input] == ["x"]
    assert_runs_as(out, model)


def test_pruning_takes_the_weights_of_products_only(out):
    body = [node("Transpose", "b", "t"), node("MatMul", "a t", "c")]
    function = helper.make_function("local", "Linear", ["a", "b"], ["c"], body, [])
    nodes = [
        node("Gather", "table x", "g"),
        node("Transpose", "transposed", "t"),
        node("Gemm", "g t bias", "a", name="first"),
        node("Linear", "a passed", "b", domain="local"),
        node("Conv", "b filter", "c"),
        node("MatMul", "c spared", "d", name="/head/MatMul"),
        node("MatMul", "d kept[0]"),
    ]
    names = ["table", "transposed", "bias", "passed", "spared", "kept[0]"]
    weights = dict.fromkeys(names, FULL) | {"filter": FULL.reshape(8, 30, 2, 2)}
    model = make_model(nodes, ["x"], weights=weights, functions=[function])
    with pytest.warns(UserWarning, match="pruned 3 weights.*ortlite compress"):
        sparsify(model, out, prune=0.9, exclude=["/head/*", "kept[0]"])
    densify(out, out)
    pruned = {name: prune(weights[name], 0.9) for name in ("transposed", "passed", "filter")}
    result = dense_weights(out)
    assert_same({name: result[name] for name in weights}, weights | pruned)


@pytest.mark.filterwarnings("ignore:pruned")
def test_light_pruning_is_stored_dense_and_blocks_go_whole(out):
    (change,) = sparsify(product(FULL), out, prune=0.5, block=(4, 2))
    assert not change.sparse
    kept = (dense_weights(out)["w"] != 0).reshape(6, 4, 20, 2).sum(axis=(1, 3))
    assert sorted(kept.ravel()) == [0] * 60 + [8] * 60


@pytest.mark.filterwarnings("ignore:pruned")
def test_a_sparse_weight_is_pruned_further_or_left(out):
    for share, nonzeros in [(0.95, 48), (0.5, 96)]:
        (change,) = sparsify(product(sparse_initializer(PRUNED)), out, prune=share)
        assert (change.nonzeros, change.sparse) == (nonzeros, True)


def test_options_that_do_nothing_warn(out):
    with pytest.warns(UserWarning, match="'typo' matches no weight"):
        sparsify(product(), out, exclude="typo")
    with pytest.warns(UserWarning, match="nothing was pruned"):
        sparsify(product(FULL.astype(np.int32)), out, prune=0.5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prune": 90}, "share from 0 to 1"),
        ({"prune": float("nan")}, "share from 0 to 1"),
        ({"prune": 0.5, "block": (0, 4)}, "two positive sizes"),
        ({"prune": 0.5, "block": (4,)}, "two positive sizes"),
        ({"block": (4, 4)}, "needs prune"),
    ],
)
def test_bad_options_are_refused(out, options, message):
    with pytest.raises(ortlite.Error, match=message):
        sparsify(product(), out, **options)
    assert not out.exists()


def test_a_bad_weight_is_named_with_its_file(tmp_path, out):
    onnx.save(product(sparse_proto([1.0], [960], (24, 40))), tmp_path / "bad.onnx")
    with pytest.raises(ortlite.Error, match=r"bad\.onnx: sparse weight 'w': entry 0"):
        densify(tmp_path / "bad.onnx", out)


def test_a_weight_too_large_to_be_dense_is_refused(out):
    huge = product(sparse_proto(np.float32([1]), [5], (10**7, 10**7)))
    with pytest.raises(ortlite.Error, match="dense form of 'w' would take"):
        densify(huge, out)
    assert sparsify(huge, out)[0].nonzeros == 1


def test_densify_converts_constants_and_spares_what_must_be_sparse(out):
    nodes = [
        node("Constant", "", "c", sparse_value=sparse_initializer(PRUNED)),
        node("MatMul", "x c"),
    ]
    outputs = ENDS[1] | {"w": sparse_type(np.float32, PRUNED.shape)}
    model = make_model(nodes, ENDS[0], outputs, {"w": sparse_initializer(PRUNED)})
    with pytest.warns(UserWarning, match="'w' stays sparse"):
        densify(model, out)
    graph = onnx.load(out).graph
    assert sparse_names(graph) == ["w"]
    assert_same(numpy_helper.to_array(graph.node[0].attribute[0].t), PRUNED)


def test_external_data_is_read_and_written_and_never_overwritten(tmp_path, out):
    source, data = tmp_path / "in.onnx", tmp_path / "out.onnx.data"
    onnx.save(product(prune(FULL, 0.7)), source, save_as_external_data=True, location="weights")
    sparsify(source, out, external_data=True)
    first = data.read_bytes()
    assert out.stat().st_size < 1000
    assert_runs_as(out, source)
    with pytest.warns(UserWarning, match="exists and is kept"):
        densify(out, out, external_data=True)
    assert data.read_bytes() == first
    assert_same(dense_weights(out)["w"], prune(FULL, 0.7))


def test_a_model_too_large_for_protobuf_gets_external_data(out, monkeypatch):
    monkeypatch.setattr(model_file, "MAX_INLINE_BYTES", 2000)
    with pytest.warns(UserWarning, match="external data"):
        densify(product(sparse_initializer(PRUNED)), out)
    assert out.stat().st_size < 1000
    assert_runs_as(out, product())


def test_a_destination_that_cannot_be_written_is_refused(tmp_path):
    with pytest.raises(ortlite.Error, match="is a folder"):
        sparsify(product(), tmp_path)
    with pytest.raises(ortlite.Error, match="its folder does not exist"):
        sparsify(product(), tmp_path / "absent" / "out.onnx")


def test_a_full_disk_leaves_the_old_file_and_no_other(tmp_path, out, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    out.write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(ortlite.Error, match=r"cannot write .*out\.onnx: No space"):
        sparsify(product(), out)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"out.onnx": b"old"}


# The command, which sends itself a signal once its nth file is half on the disk.
DYING = """
import os, sys
from ortlite.cli.main import main

signal, files = int(sys.argv[1]), iter(range(int(sys.argv[2]), -1, -1))

def fsync(descriptor):
    if next(files) == 0:
        os.ftruncate(descriptor, os.fstat(descriptor).st_size // 2)
        os.kill(os.getpid(), signal)

os.fsync = fsync
sys.exit(main(sys.argv[3:]))
"""


@pytest.mark.skipif(os.name == "nt", reason="needs POSIX signals")
@pytest.mark.parametrize(
    ("death", "nth", "arguments"),
    [
        ("SIGKILL", 0, ["sparsify", "in.onnx", "out.onnx"]),
        ("SIGKILL", 0, ["densify", "in.onnx", "in.onnx"]),
        ("SIGKILL", 1, ["densify", "in.onnx", "out.onnx", "--external-data"]),
        ("SIGTERM", 0, ["sparsify", "in.onnx", "out.onnx"]),
    ],
)
def test_a_kill_leaves_the_input_whole_and_no_partial_output(tmp_path, death, nth, arguments):
    original = product(sparse_initializer(PRUNED)).SerializeToString()
    (tmp_path / "in.onnx").write_bytes(original)
    command = [sys.executable, "-c", DYING, str(signal.Signals[death].value), str(nth), *arguments]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == (-signal.SIGKILL if death == "SIGKILL" else 130), done.stderr
    assert (tmp_path / "in.onnx").read_bytes() == original
    assert not (tmp_path / "out.onnx").exists()
    if death == "SIGTERM":
        assert os.listdir(tmp_path) == ["in.onnx"]


def test_minilm_comes_back_equal(minilm, tmp_path, out):
    assert len(sparsify(minilm(0.9), tmp_path / "sparse.onnx")) == 36
    onnx.checker.check_model(tmp_path / "sparse.onnx")
    densify(tmp_path / "sparse.onnx", out)
    before, after = dense_weights(minilm(0.9)), dense_weights(out)
    assert_same(dict(sorted(after.items())), dict(sorted(before.items())))
