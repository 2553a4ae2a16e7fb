"""`install()` changes its process for good, so each test runs in a new one."""

import shutil
import wave

import numpy as np
import pytest

from ortlite.compat.type_helper import TypeHelper
from tests.support.clients import INSTALL, python, require

EMBED = """
import sys, numpy
from fastembed import TextEmbedding

folder, output = sys.argv[1:]
name = "sentence-transformers/all-MiniLM-L6-v2"
model = TextEmbedding(name, cache_dir=folder, specific_model_path=folder, threads=1)
texts = ["Zeros cost nothing.", "A second, longer sentence, so that the first one is padded.", ""]
numpy.save(output, list(model.embed(texts)))
print(type(model.model.model).__module__)
"""

SPEAK = """
import sys, wave
from piper import PiperVoice, SynthesisConfig

model, config, output = sys.argv[1:]
voice = PiperVoice.load(model, config)
no_noise = SynthesisConfig(noise_scale=0, noise_w_scale=0)
with wave.open(output, "wb") as file:
    voice.synthesize_wav("Zeros cost nothing.", file, no_noise)
print(type(voice.session).__module__)
"""


def test_the_names_that_libraries_import():
    code = """
import importlib.util, ortlite
import onnxruntime.capi.onnxruntime_pybind11_state
from onnxruntime.capi import _pybind_state
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession

ortlite.compat.install()
assert importlib.import_module("onnxruntime") is onnxruntime
assert onnxruntime.InferenceSession is InferenceSession is ortlite.compat.InferenceSession
assert onnxruntime.capi.onnxruntime_pybind11_state.Fail is _pybind_state.Fail is ortlite.compat.Fail
assert importlib.util.find_spec("onnxruntime") is not None
from onnxruntime.transformers.io_binding_helper import TypeHelper
assert importlib.util.find_spec("onnxruntime.quantization") is None
print(onnxruntime.__version__)
"""
    process = python(INSTALL + code)
    assert tuple(map(int, process.stdout.split("."))) == (1, 32, 0)
    assert process.stderr == ""


@pytest.mark.parametrize("method", ["ort_type_to_numpy_type", "ort_type_to_torch_type"])
def test_the_type_helper_is_onnxruntimes(method):
    require("torch")
    helper = pytest.importorskip("onnxruntime.transformers.io_binding_helper")
    ours, theirs = getattr(TypeHelper, method), getattr(helper.TypeHelper, method)
    names = ["bool", "float", "double", "float16", "int8", "uint8", "int32", "int64", "complex64"]
    for name in names + ["bfloat16", "float8e4m3fn"] * ("torch" in method):
        assert ours(f"tensor({name})") is theirs(f"tensor({name})")
    with pytest.raises(ValueError, match="seq"):
        ours("seq(tensor(float))")


def test_installing_late_warns():
    require("onnxruntime")
    code = "import onnxruntime; print(onnxruntime.InferenceSession.__module__)"
    process = python("import onnxruntime\n" + INSTALL + code)
    assert process.stdout.startswith("ortlite")
    assert "call install() first" in process.stderr


def test_fastembed_gives_onnxruntimes_embeddings(download, minilm, tmp_path):
    require("fastembed", "onnxruntime")
    for name in ("config", "tokenizer", "tokenizer_config", "special_tokens_map"):
        shutil.copy(download("Xenova/all-MiniLM-L6-v2", f"{name}.json"), tmp_path / f"{name}.json")
    shutil.copy(minilm(), tmp_path / "model.onnx")
    assert python(INSTALL + EMBED, tmp_path, tmp_path / "ours.npy").stdout.startswith("ortlite")
    assert python(EMBED, tmp_path, tmp_path / "theirs.npy").stdout.startswith("onnxruntime")
    ours, theirs = np.load(tmp_path / "ours.npy"), np.load(tmp_path / "theirs.npy")
    assert ours.shape == theirs.shape == (3, 384)
    assert np.linalg.norm(ours - theirs) <= 1e-4 * np.linalg.norm(theirs)


def test_piper_speaks_as_on_onnxruntime(download, tmp_path):
    require("piper", "onnxruntime")
    voice = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    files = [download("rhasspy/piper-voices", name) for name in (voice, f"{voice}.json")]
    sounds = []
    for prelude, engine in [(INSTALL, "ortlite"), ("", "onnxruntime")]:
        output = tmp_path / f"{engine}.wav"
        assert python(prelude + SPEAK, *files, output).stdout.startswith(engine)
        with wave.open(str(output)) as file:
            assert file.getnframes() > file.getframerate() / 2
            sounds.append(np.frombuffer(file.readframes(-1), np.int16).astype(np.float64))
    ours, theirs = sounds
    assert ours.shape == theirs.shape
    assert np.linalg.norm(ours - theirs) < 2e-3 * np.linalg.norm(theirs)
