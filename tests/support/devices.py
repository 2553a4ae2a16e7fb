"""The devices that tests run on. One that is not here skips its tests, and says why.

Those in $ORTLITE_REQUIRED_DEVICES fail instead, so that a run cannot pass by skipping them all.
"""

import functools
import os

import numpy as np
import pytest

from ortlite import InferenceSession
from ortlite.devices.discovery import get_driver
from ortlite.framework.device import Device
from ortlite.framework.status import Error
from ortlite.sparse.everyday import to_device

DEVICES = ["opencl", "cuda"]
PROVIDERS = {"opencl": "OpenCLExecutionProvider", "cuda": "CUDAExecutionProvider"}


@functools.cache
def _fault(name):
    try:
        get_driver(Device.parse(name))
    except Error as error:
        return str(error)
    return None


def require(name):
    """The Device of that name. Skips the test if it is not available."""
    if fault := _fault(name):
        is_required = name in os.environ.get("ORTLITE_REQUIRED_DEVICES", "").split()
        (pytest.fail if is_required else pytest.skip)(fault)
    return Device.parse(name)


@pytest.fixture(params=DEVICES)
def device(request):
    return require(request.param)


@pytest.fixture
def traffic(device, monkeypatch):
    """The copies that cross the border, as the driver sees them."""
    driver, copies = get_driver(device), []
    for name in "upload", "download":
        copy = getattr(driver, name)
        monkeypatch.setattr(driver, name, lambda *a, c=copy, n=name: (copies.append(n), c(*a)))
    return copies


def load(model, device, options=None):
    return InferenceSession(model, options, providers=[PROVIDERS[device.kind]])


def fetch(tensor):
    """The elements of a tensor that must be in a device's memory."""
    assert not tensor.device.is_host
    return to_device(tensor, "cpu").numpy()


def small_integers(rng, shape, density=1.0, dtype=np.float32):
    """Values whose sums of products are exact in any order."""
    values = rng.integers(1, 9, shape) * rng.choice([-1, 1], shape)
    return np.asarray(values * (rng.random(shape) < density), dtype)
