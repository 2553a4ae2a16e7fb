import gc
import gzip
import os
import weakref

import numpy as np
import onnx
import pytest

from ortlite import Error, StatusCode
from ortlite.graph.file import read_proto
from ortlite.graph.load import load_model
from ortlite.sparse.host import densify
from tests.support.models import assert_same, make_graph, make_model, node, sparse_initializer

LARGE = np.arange(9000, dtype=np.float32).reshape(90, 100)


def large_model():
    """A payload that is worth lifting out, in each place where one can be."""
    branch = make_graph([], outputs=["inner"], weights={"inner": LARGE + 3})
    nodes = [
        node("Constant", [], "constant", value=LARGE + 1),
        node("Constant", [], "sparse_constant", sparse_value=sparse_initializer(LARGE + 4)),
        node("If", "test", then_branch=branch, else_branch=branch),
    ]
    weights = {"dense": LARGE, "sparse": sparse_initializer(LARGE + 2), "small": LARGE[0]}
    return make_model(nodes, {"test": np.array(True)}, weights=weights)


@pytest.mark.parametrize("form", [str, "path", bytes, bytearray, memoryview, "proto"])
def test_every_source_gives_the_same_weights(form, tmp_path):
    model, path = large_model(), tmp_path / "model.onnx"
    data = model.SerializeToString()
    path.write_bytes(data)
    source = {str: str(path), "path": path, "proto": model}.get(form) or form(data)
    graph = load_model(source).graph
    assert_same(graph.constants["dense"], LARGE)
    assert_same(graph.constants["small"], LARGE[0])
    assert_same(graph.constants["constant"], LARGE + 1)
    assert_same(densify(graph.constants["sparse"]), LARGE + 2)
    assert_same(densify(graph.constants["sparse_constant"]), LARGE + 4)
    for branch in graph.nodes[0].subgraphs():
        assert_same(branch.constants[branch.outputs[0]], LARGE + 3)
    assert model.SerializeToString() == data


def test_large_payloads_never_reach_protobuf():
    data = large_model().SerializeToString()
    assert read_proto(data, detach=True)[0].ByteSize() < 2000
    assert read_proto(data)[0].SerializeToString() == data


def test_each_weight_is_freed_alone():
    graph = load_model(large_model().SerializeToString()).graph
    owner = graph.constants.pop("dense")
    while isinstance(owner.base, np.ndarray):
        owner = owner.base
    assert owner.nbytes == LARGE.nbytes
    gc.disable()  # no cycle may hold it either
    try:
        owner = weakref.ref(owner)
        assert owner() is None
    finally:
        gc.enable()


def test_weights_outlive_their_file(tmp_path):
    onnx.save(large_model(), tmp_path / "model.onnx")
    graph = load_model(tmp_path / "model.onnx").graph
    (tmp_path / "model.onnx").write_bytes(b"")
    assert_same(graph.constants["dense"], LARGE)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:12\nsize 9\n", "Git LFS pointer"),
        (b"\n\n<!DOCTYPE html>\n<html>Not found</html>", "web page"),
        (b"\x14\0\0\0ORTM" + bytes(40), r"\.ort format"),
        (b"PK\x03\x04" + bytes(40), "zip archive"),
        (gzip.compress(b"model", mtime=0), "gzip"),
        (large_model().SerializeToString()[:50_000], "truncated: it has 50000 bytes"),
        (b"\x08\x0a", "has no graph"),
        (b'{"error": "not found"}', "not an ONNX model"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_no_model_is_named_for_what_it_is(content, message, tmp_path):
    (tmp_path / "bad.onnx").write_bytes(content)
    with pytest.raises(Error, match=rf"bad\.onnx .*{message}") as caught:
        load_model(tmp_path / "bad.onnx")
    assert caught.value.status.code is StatusCode.INVALID_PROTOBUF
    with pytest.raises(Error, match=message):
        load_model(content)


def test_no_prefix_of_a_model_loads():
    data = make_model([node("Neg", "w")], weights={"w": LARGE[0, :3]}).SerializeToString()
    for length in range(len(data)):
        with pytest.raises(Error):
            load_model(data[:length])


def test_nesting_that_protobuf_refuses():
    model = onnx.ModelProto()
    graph = model.graph
    for _ in range(60):
        graph = graph.node.add().attribute.add().g
    with pytest.raises(Error, match="nested deeper"):
        load_model(model.SerializeToString())


def test_paths_that_are_no_file(tmp_path):
    with pytest.raises(Error, match=r"absent\.onnx: no such file") as caught:
        load_model(tmp_path / "absent.onnx")
    assert caught.value.status.code is StatusCode.NO_SUCH_FILE
    with pytest.raises(Error, match="is a folder"):
        load_model(tmp_path)
    with pytest.raises(Error, match="as bytes"):
        load_model("\x08\0")
    with pytest.raises(Error, match="not int"):
        load_model(3)
    with pytest.raises(Error, match="no graph"):
        load_model(onnx.ModelProto())


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_is_refused_and_not_waited_for(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(Error, match="not an ordinary file"):
        load_model(tmp_path / "pipe")
