import subprocess
import sys

import numpy as np
import pytest

import ortlite
from ortlite.devices.discovery import get_driver
from ortlite.runtime.device_providers import available_providers
from tests.support.devices import DEVICES, PROVIDERS, require
from tests.support.models import make_model, node

CPU = "CPUExecutionProvider"
X = np.float32([-1, 2])
MODEL = make_model([node("Relu", "x")], {"x": X})


@pytest.mark.parametrize(
    ("provider", "fault"),
    [
        (("OpenCLExecutionProvider", {"device_id": 99}), "opencl:99 is not available"),
        (("CUDAExecutionProvider", {"device_id": "99"}), "cuda:99 is not available"),
        ("TensorrtExecutionProvider", "ortlite has no such provider"),
    ],
)
def test_an_unavailable_provider_warns_and_falls_back(provider, fault):
    with pytest.warns(UserWarning, match=fault) as caught:
        session = ortlite.InferenceSession(MODEL, providers=[provider])
    assert caught[0].filename == __file__
    assert session.get_providers() == [CPU]
    assert session.run(None, {"x": X})[0].tolist() == [0, 2]


@pytest.mark.parametrize("kind", DEVICES)
def test_the_first_available_provider_wins(kind):
    require(kind)
    name = PROVIDERS[kind]
    assert name in available_providers()
    assert ortlite.InferenceSession(MODEL, providers=[CPU, name]).get_providers() == [CPU]
    with pytest.warns(UserWarning, match="Other is skipped"):
        assert ortlite.InferenceSession(MODEL, providers=["Other", name]).get_providers() == [
            name,
            CPU,
        ]


@pytest.mark.parametrize(
    ("providers", "fault"),
    [
        (CPU, "pass a list"),
        ([3], "a provider is a name"),
        ([("CUDAExecutionProvider", {"device_id": -1})], "pass a number from 0"),
    ],
)
def test_malformed_providers(providers, fault):
    with pytest.raises(ortlite.Error, match=fault):
        ortlite.InferenceSession(MODEL, providers=providers)


def test_a_session_on_the_cpu_touches_no_driver(tmp_path):
    (tmp_path / "model.onnx").write_bytes(MODEL.SerializeToString())
    script = (
        "import sys, ortlite; ortlite.InferenceSession(sys.argv[1]).run(None, {'x': [1, 2]});"
        "sys.exit('pyopencl' in sys.modules or 'cupy' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path / "model.onnx"], check=True)


@pytest.mark.parametrize("is_cpu", [False, True])
def test_opencl_on_the_processor_is_listed_after_the_cpu(monkeypatch, is_cpu):
    monkeypatch.setattr(get_driver(require("opencl")), "is_cpu", is_cpu)
    assert available_providers()[-1] == (PROVIDERS["opencl"] if is_cpu else CPU)
