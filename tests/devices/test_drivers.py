import gc
import os
import shutil
import sys
from importlib.util import find_spec

import numpy as np
import pytest

from ortlite import Error, StatusCode, Tensor, to_device
from ortlite.allocators import get_allocator
from ortlite.allocators.device import PinnedAllocator, open_allocator
from ortlite.devices import opencl
from ortlite.devices.cuda import CUDADriver
from ortlite.devices.discovery import get_driver
from ortlite.devices.driver import Pointer
from ortlite.devices.opencl import OpenCLDriver
from ortlite.framework.device import Device
from tests.support.devices import fetch, require


def test_copies_respect_offsets(device):
    driver = get_driver(device)
    first, second = driver.allocate(64), driver.allocate(64)
    driver.upload(Pointer(second), np.zeros(64, np.uint8))
    driver.upload(Pointer(first, 3), np.arange(1, 9, dtype=np.uint8))
    driver.copy(Pointer(second, 21), Pointer(first, 5), 4)
    result = np.empty(6, np.uint8)
    driver.download(result, Pointer(second, 20))
    assert result.tolist() == [0, 3, 4, 5, 6, 0]


def test_running_out_of_memory_leaves_the_device_usable(device):
    allocator = open_allocator(device)
    with pytest.raises(Error, match=str(device)) as caught:
        allocator.allocate(1 << 50)
    assert caught.value.status.code is StatusCode.OUT_OF_MEMORY
    assert fetch(to_device(np.arange(3), allocator)).tolist() == [0, 1, 2]


@pytest.mark.filterwarnings("ignore")
def test_a_compilers_complaint_is_an_error(device):
    with pytest.raises(Error, match="could not compile") as caught:
        get_driver(device).compile("this is not C")
    assert caught.value.status.code is StatusCode.DEVICE_ERROR


def test_pinned_memory_is_host_memory_that_its_arrays_keep_alive(device):
    allocator = PinnedAllocator(device)
    array = Tensor.empty((1 << 18,), np.int32, allocator).numpy()
    gc.collect()
    array[:] = np.arange(1 << 18)
    assert array.ctypes.data % allocator.alignment == 0
    np.testing.assert_array_equal(fetch(to_device(array, device)), np.arange(1 << 18))


@pytest.mark.parametrize(
    ("driver", "kind", "package", "remedy"),
    [
        (OpenCLDriver, "opencl", "pyopencl", r"pip install 'ortlite\[opencl\]'"),
        (CUDADriver, "cuda", "cupy", r"pip install 'ortlite\[cuda12\]'"),
    ],
)
def test_a_missing_package_says_what_to_install(monkeypatch, driver, kind, package, remedy):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(Error, match=f"{kind}:0 is not available.*{remedy}"):
        driver(Device(kind))


def test_a_missing_opencl_driver_says_what_to_install(monkeypatch):
    monkeypatch.setattr(pytest.importorskip("pyopencl"), "get_platforms", list)
    with pytest.raises(Error, match=r"no OpenCL driver.*pyopencl\[pocl\]"):
        OpenCLDriver(Device("opencl"))


def test_pocl_without_a_linker_is_refused_before_it_can_abort(monkeypatch):
    device = require("opencl")
    if not find_spec("pocl_binary_distribution") or "pthread" not in get_driver(device).name:
        pytest.skip("the device is not the PoCL of pyopencl[pocl]")
    monkeypatch.setattr(shutil, "which", lambda name: None)
    with pytest.raises(Error, match="needs the linker ld"):
        OpenCLDriver(device)


def test_an_index_past_the_last_lists_the_devices(device):
    with pytest.raises(Error, match=f"no such device; use {device} "):
        get_allocator(f"{device.kind}:99")


def test_a_forked_process_gets_an_error_and_does_not_hang(device, monkeypatch):
    tensor = to_device(np.arange(3), device)
    allocator = open_allocator(device)
    child = os.getpid() + 1
    monkeypatch.setattr(os, "getpid", lambda: child)
    with pytest.raises(Error, match="forked after its driver started"):
        fetch(tensor)
    with pytest.raises(Error, match="forked after its driver started"):
        allocator.allocate(8)


def test_opencl_hardware_that_cannot_compile_is_passed_over(monkeypatch):
    device = require("opencl")
    cl = pytest.importorskip("pyopencl")
    working, program, attempts = get_driver(device)._hardware, cl.Program, []

    def failing_once(context, source):
        attempts.append(source)
        return program(context, "this is not C" if len(attempts) == 1 else source)

    monkeypatch.setattr(cl, "Program", failing_once)
    monkeypatch.setattr(opencl, "_find_hardware", lambda cl: [working])
    with pytest.raises(Error, match=r"opencl:0 is not available: .* cannot compile a kernel"):
        OpenCLDriver(device)
    attempts.clear()
    monkeypatch.setattr(opencl, "_find_hardware", lambda cl: [working, working])
    assert OpenCLDriver(device).name == working.name.strip()
    assert len(attempts) == 2
