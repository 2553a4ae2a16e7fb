"""Compiled kernels on disk."""

import os
import subprocess
import sys
from unittest import mock

import pytest

from ortlite.codegen import cache, jit

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="it needs Unix's modes")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv(cache.FOLDER_VARIABLE, str(tmp_path))
    return tmp_path / "kernels"


def is_remembered(source):
    make = mock.Mock(return_value=source.encode() * 9)
    assert cache.remembered(source, make) == make.return_value
    return not make.called


def test_each_source_is_made_once(folder):
    assert [is_remembered(source) for source in "abab"] == [False, False, True, True]
    assert len(list(folder.iterdir())) == 2


@pytest.mark.parametrize(
    "damage",
    [
        lambda own, other: b"",
        lambda own, other: own[:-1],
        lambda own, other: own[:-1] + b"?",
        lambda own, other: other,
    ],
)
def test_a_damaged_file_is_made_again(folder, damage):
    is_remembered("a")
    (path,) = folder.iterdir()
    is_remembered("b")
    (other,) = set(folder.iterdir()) - {path}
    path.write_bytes(damage(path.read_bytes(), other.read_bytes()))
    assert [is_remembered("a"), is_remembered("a")] == [False, True]


@posix_only
@pytest.mark.parametrize("mode", [0o720, 0o702])
@pytest.mark.parametrize("pattern", ["kernels", "kernels/*"])
def test_what_others_can_write_is_not_read(folder, pattern, mode):
    is_remembered("a")
    next(folder.parent.glob(pattern)).chmod(mode)
    assert not is_remembered("a")


@posix_only
def test_what_another_user_owns_is_not_read(folder, monkeypatch):
    is_remembered("a")
    if os.geteuid() == 0:
        os.chown(folder, 12345, -1)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: 12345)
    assert not is_remembered("a")


def test_an_empty_variable_turns_it_off(tmp_path, monkeypatch):
    monkeypatch.setenv(cache.FOLDER_VARIABLE, "")
    monkeypatch.chdir(tmp_path)
    assert [is_remembered("a"), is_remembered("a")] == [False, False]
    assert not list(tmp_path.iterdir())


def test_a_folder_that_cannot_be_made_is_done_without(folder):
    folder.write_text("in the way")
    assert [is_remembered("a"), is_remembered("a")] == [False, False]
    assert folder.read_text() == "in the way"


@posix_only
def test_a_user_who_has_no_home(tmp_path, monkeypatch):
    for name in (cache.FOLDER_VARIABLE, "HOME", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.chdir(tmp_path)
    with mock.patch("pwd.getpwuid", side_effect=KeyError):
        assert [is_remembered("a"), is_remembered("a")] == [False, False]
    assert not list(tmp_path.iterdir())


def test_a_failed_write_leaves_nothing(folder):
    with mock.patch("pathlib.Path.replace", side_effect=OSError):
        assert not is_remembered("a")
    assert not list(folder.iterdir())


def test_the_unused_files_go_and_no_others(folder, monkeypatch):
    monkeypatch.setattr(cache, "_MOST_FILES", 8)
    monkeypatch.setattr(cache, "_TRIM_EVERY", 1)
    folder.mkdir(0o700)
    (notes := folder / "notes.txt").write_text("mine")
    for number in range(30):
        is_remembered(str(number))
        assert is_remembered("0")
        for path in folder.iterdir():
            os.utime(path, (0, path.stat().st_mtime - 10))
    assert len(list(folder.glob("*.kernel"))) <= 8
    assert is_remembered("28")
    assert notes.read_text() == "mine"


def test_another_processor_compiles_its_own(folder):
    with mock.patch.object(jit, "_compile", return_value=b"code") as compile_:
        for processor in [("a", "+b"), ("a", "-b"), ("c", "+b"), ("a", "+b")]:
            with mock.patch.object(jit, "_processor", return_value=processor):
                jit._object_file("text")
    assert compile_.call_count == 3


_SESSION = """
import numpy as np, onnx.parser, ortlite
from ortlite.codegen import jit, target

compiled, compile_ = [], jit._compile
jit._compile = lambda text: compiled.append(text) or compile_(text)
rng = np.random.default_rng(0)
w = np.float32(rng.integers(1, 9, (1536, 3072)) * (rng.random((1536, 3072)) < 0.5))
model = onnx.parser.parse_model('''<ir_version: 10, opset_import: ["": 21]>
    g (float[n,1536] x) => (float[n,3072] y) { p = MatMul(x, w) y = Relu(p) }''')
model.graph.initializer.append(onnx.numpy_helper.from_array(w, "w"))
with target.use_target(target.AVX2):  # whose tile for a bit mask holds the address of a table
    session = ortlite.InferenceSession(model, ortlite.SessionOptions(intra_op_num_threads=2))
    for count in (70, 1):
        x = np.float32(rng.integers(-4, 5, (count, 1536)))
        assert np.array_equal(session.run(None, {"x": x})[0], np.maximum(x @ w, 0))
    assert "bit mask" in session.explain()[0].reason or not target.AVX2.has("avx2")
print(len(compiled))
"""


def test_a_second_process_compiles_nothing(folder):
    first, second = (
        int(subprocess.check_output([sys.executable, "-c", _SESSION])) for _ in range(2)
    )
    assert (first, second) == (len(list(folder.iterdir())), 0)
    assert first > 5
