"""A session that is loaded again has the weights that it had, or names the file that changed."""

import os
import pickle
import shutil
import time

import numpy as np
import onnx
import pytest

import ortlite
from ortlite import compat
from ortlite.graph import stamps
from tests.support.models import assert_same, make_model, node

SMALL, LARGE = 300, 1_100_000  # elements: files are told apart by content, or by their times


def save(folder, size, value, *, external=True):
    folder.mkdir(exist_ok=True)
    model = make_model([node("Neg", "w")], weights={"w": np.full(size, value, np.float32)})
    onnx.save(model, folder / "m.onnx", save_as_external_data=external, location="w.bin")
    return folder / "m.onnx"


def check(session, size):
    assert_same(session.run(None, {}), [np.full(size, -1, np.float32)])


def overwrite_keeping_times(path, new):
    status = path.stat()
    path.write_bytes(new.read_bytes())
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


CHANGES = {
    "overwritten": overwrite_keeping_times,
    "replaced": lambda path, new: new.replace(path),
    "emptied": lambda path, new: path.write_bytes(b""),
    "deleted": lambda path, new: path.unlink(),
}


@pytest.mark.parametrize("size", [SMALL, LARGE])
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("file", ["m.onnx", "w.bin"])
def test_a_changed_file_is_named(file, change, size, tmp_path):
    external = file == "w.bin"
    other = save(tmp_path / "other", size, 2, external=external)
    path = save(tmp_path / "own", size, 1, external=external)
    session = compat.InferenceSession(path)
    pickled = pickle.dumps(session)
    CHANGES[change](path.with_name(file), other.with_name(file))
    for reload in (lambda: pickle.dumps(session), session.set_providers):
        with pytest.raises(ortlite.Error, match=f"{file} has changed"):
            reload()
    check(session, size)
    if external:
        with pytest.raises(ortlite.Error, match=f"{file} has changed"):
            pickle.loads(pickled)
    else:
        check(pickle.loads(pickled), size)


@pytest.mark.parametrize("size", [SMALL, LARGE])
def test_a_pickle_takes_a_copy_of_its_data_file_and_needs_no_model_file(size, tmp_path):
    path = save(tmp_path, size, 1)
    pickled = pickle.dumps(compat.InferenceSession(path))
    check(pickle.loads(pickle.dumps(pickle.loads(pickled))), size)
    shutil.copy(tmp_path / "w.bin", tmp_path / "copy")
    (tmp_path / "copy").replace(tmp_path / "w.bin")
    path.unlink()
    session = pickle.loads(pickled)
    session.set_providers()
    check(session, size)
    (tmp_path / "w.bin").write_bytes(bytes(4 * size))
    with pytest.raises(ortlite.Error, match=r"w\.bin has changed"):
        session.set_providers()


def test_files_that_are_not_fresh_are_read_only_once(tmp_path, monkeypatch):
    other, path = save(tmp_path / "other", SMALL, 2), save(tmp_path / "own", SMALL, 1)
    later = time.time() + 60
    monkeypatch.setattr(time, "time", lambda: later)
    monkeypatch.setattr(stamps, "digest_of", lambda path: pytest.fail(f"{path} was hashed"))
    session = compat.InferenceSession(path)
    session.set_providers()
    check(session, SMALL)
    other.with_name("w.bin").replace(path.with_name("w.bin"))
    with pytest.raises(ortlite.Error, match=r"w\.bin has changed"):
        session.set_providers()


def test_a_link_that_now_leads_to_other_data(tmp_path):
    path, data = save(tmp_path, SMALL, 1), tmp_path / "w.bin"
    data.rename(tmp_path / "old")
    data.symlink_to("old")
    session = ortlite.InferenceSession(path)
    (tmp_path / "new").write_bytes(bytes(4 * SMALL))
    data.unlink()
    data.symlink_to("new")
    with pytest.raises(ortlite.Error, match=r"w\.bin has changed"):
        pickle.dumps(session)
