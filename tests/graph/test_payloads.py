"""External data, and the rule that it stays in the model's folder."""

import numpy as np
import pytest
from onnx import TensorProto

from ortlite import Error
from ortlite.graph.load import load_model
from ortlite.sparse.host import densify
from tests.support.models import assert_same, make_model, node, sparse_initializer

W = np.float32([[0, 1, 2], [3, 0, 5]])


def point(tensor, **entries):
    tensor.ClearField("raw_data")
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=str(value))


def write_model(folder, **entries):
    model = make_model([node("Neg", "w")], weights={"w": W})
    point(model.graph.initializer[0], **entries)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


def weight(path):
    return load_model(path).graph.constants["w"]


@pytest.mark.parametrize("location", ["data/w.bin", "./data/w.bin", "data/../data/w.bin"])
def test_unaligned_offset_without_a_length(location, tmp_path, monkeypatch):
    write_model(tmp_path, location=location, offset=3)
    (tmp_path / "data").mkdir()
    (tmp_path / "data/w.bin").write_bytes(b"abc" + W.tobytes() + b"tail")
    monkeypatch.chdir(tmp_path)
    assert_same(weight("model.onnx"), W)
    assert weight("model.onnx").flags.aligned


@pytest.mark.parametrize("parts", [["values"], ["indices"], ["values", "indices"]])
def test_parts_of_a_sparse_tensor(parts, tmp_path):
    sparse = sparse_initializer(W)
    for part in parts:
        (tmp_path / part).write_bytes(getattr(sparse, part).raw_data)
        point(getattr(sparse, part), location=part)
    model = make_model([node("Neg", "w")], weights={"w": sparse})
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    assert_same(densify(weight(tmp_path / "model.onnx")), W)


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"location": "absent.bin"}, "'absent.bin' is missing"),
        ({"location": "."}, "is missing"),
        ({"location": "w.bin", "offset": 1}, "too short"),
        ({"location": "w.bin", "offset": 10**18}, "too short"),
        ({"location": "w.bin", "offset": -1}, "offset '-1'"),
        ({"location": "w.bin", "length": "²"}, "length '²'"),
        ({"location": "w.bin", "length": 20}, "length 20, but the shape needs 24"),
        ({"location": "w\0"}, "no valid location"),
        ({"location": "w" * 5000}, "cannot be read|is missing"),
        ({}, "no valid location"),
    ],
)
def test_bad_reference(entries, message, tmp_path):
    (tmp_path / "w.bin").write_bytes(W.tobytes())
    with pytest.raises(Error, match=rf"model\.onnx: initializer 'w'.*({message})"):
        weight(write_model(tmp_path, **entries))


def test_a_model_in_memory_has_no_folder(tmp_path):
    with pytest.raises(Error, match="pass the model's path"):
        weight(write_model(tmp_path, location="w.bin").read_bytes())


@pytest.mark.parametrize("location", ["../model2/w.bin", "absolute", "link.bin", "linked/w.bin"])
def test_nothing_outside_the_folder_is_read(location, tmp_path):
    outside = tmp_path / "model2" / "w.bin"
    outside.parent.mkdir()
    outside.write_bytes(W.tobytes())
    path = write_model(tmp_path / "model", location=outside if location == "absolute" else location)
    (path.parent / "link.bin").symlink_to(outside)
    (path.parent / "linked").symlink_to(outside.parent)
    with pytest.raises(Error, match="outside the model's folder"):
        weight(path)


def test_links_within_the_folder_and_to_it(tmp_path):
    write_model(tmp_path / "real", location="link.bin")
    (tmp_path / "real/w.bin").write_bytes(W.tobytes())
    (tmp_path / "real/link.bin").symlink_to("w.bin")
    (tmp_path / "alias").symlink_to("real")
    assert_same(weight(tmp_path / "alias/model.onnx"), W)


@pytest.mark.parametrize(
    ("location", "target", "allowed"),
    [
        ("w.bin", "store/w.bin", True),
        ("w.bin", "store/0a1b", True),
        ("data/w.bin", "store/data/w.bin", True),
        ("w.bin", "store/private/key", False),
        ("w.bin", "store2/w.bin", False),
        ("w.bin", "w.bin", False),
        ("../store/w.bin", "store/w.bin", False),
    ],
)
def test_a_linked_model_reaches_only_what_lies_beside_it(location, target, allowed, tmp_path):
    real = write_model(tmp_path / "store", location=location)
    link, data = tmp_path / "view/linked.onnx", tmp_path / "view" / location
    for path in (link, data, tmp_path / target):
        path.parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / target).write_bytes(W.tobytes())
    link.symlink_to(real)
    if not data.exists():
        data.symlink_to(tmp_path / target)
    if allowed:
        assert_same(weight(link), W)
    else:
        with pytest.raises(Error, match="outside the model's folder"):
            weight(link)


@pytest.mark.parametrize(
    ("repository", "blobs", "allowed"),
    [
        ("models--a--b", "models--a--b/blobs", True),
        ("models--a--b", "blobs/ab", True),
        ("models--a--b", "models--a--other/blobs", False),
        ("models--a--b", "models--a--b/refs", False),
        ("plain", "plain/blobs", False),
    ],
)
def test_hugging_face_cache(repository, blobs, allowed, tmp_path):
    snapshot = tmp_path / repository / "snapshots/0123/onnx"
    snapshot.mkdir(parents=True)
    (snapshot / "model.onnx").symlink_to(write_model(tmp_path / "other", location="w.bin"))
    (tmp_path / blobs).mkdir(parents=True)
    (tmp_path / blobs / "hash").write_bytes(W.tobytes())
    (snapshot / "w.bin").symlink_to(tmp_path / blobs / "hash")
    if allowed:
        assert_same(weight(snapshot / "model.onnx"), W)
    else:
        with pytest.raises(Error, match="outside the model's folder"):
            weight(snapshot / "model.onnx")
