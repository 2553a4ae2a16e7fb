"""CUDA memory shared with CuPy and PyTorch, whose streams and contexts are the caller's."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from ortlite import Tensor, compat, to_device
from ortlite.allocators import get_allocator
from ortlite.devices.discovery import get_driver
from ortlite.devices.driver import Pointer
from tests.support.devices import fetch, require
from tests.support.models import make_model, node

# Late enough that a reader which does not wait for it finds the old value.
WRITE_LATE = """
extern "C" __global__ void write_late(float* x) {
    for (long long start = clock64(); clock64() - start < 200000000;) {}
    x[0] = 7;
}
"""


@pytest.fixture
def cupy():
    require("cuda")
    return pytest.importorskip("cupy")


def test_memory_is_shared_through_dlpack(cupy):
    tensor = to_device(np.arange(6, dtype=np.float32), "cuda")
    array = cupy.from_dlpack(tensor)
    array *= 2
    assert fetch(tensor).tolist() == [0, 2, 4, 6, 8, 10]
    adopted = Tensor.from_dlpack(array, get_allocator("cuda"))
    array += 1
    del array, tensor
    assert fetch(adopted).tolist() == [1, 3, 5, 7, 9, 11]


def test_memory_is_shared_with_pytorch(cupy):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    tensor = to_device(torch.arange(4.0, device="cuda"), "cuda")
    torch.from_dlpack(tensor).mul_(3)
    assert fetch(tensor).tolist() == [0, 3, 6, 9]


def test_raw_pointers_are_bound(cupy):
    x = np.float32([[-1, 2, -3]])
    model = make_model([node("Relu", "x")], {"x": x}).SerializeToString()
    session = compat.InferenceSession(model, providers=["CUDAExecutionProvider"])
    there, y = compat.OrtValue.ortvalue_from_numpy(x, "cuda", 0), cupy.full((1, 3), 9, np.float32)
    binding = session.io_binding()
    binding.bind_input("x", "cuda", 0, np.float32, x.shape, there.data_ptr())
    binding.bind_output("y", "cuda", 0, np.float32, x.shape, y.data.ptr)
    session.run_with_iobinding(binding)
    assert y.tolist() == [[0, 2, 0]]


def test_a_consumer_on_its_own_stream_waits_for_our_work(cupy):
    tensor = to_device(np.zeros(1, np.float32), "cuda")
    driver, stream = get_driver(tensor.device), cupy.cuda.Stream(non_blocking=True)
    kernel = driver.kernel(driver.compile(WRITE_LATE), "write_late")
    driver.launch(kernel, 1, [Pointer.to(tensor.buffer)])
    with stream:
        assert cupy.from_dlpack(tensor).get().tolist() == [7]


def test_we_wait_for_a_producer_on_its_own_stream(cupy):
    array, allocator = cupy.zeros(1, np.float32), get_allocator("cuda")
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        cupy.RawKernel(WRITE_LATE, "write_late")((1,), (1,), (array,))
        assert fetch(Tensor.from_dlpack(array, allocator)).tolist() == [7]
        assert cupy.cuda.get_current_stream() is stream


def test_cupy_works_in_a_thread_that_we_used_first(cupy):
    array = cupy.zeros(3)
    array += 1

    def work():
        driver = get_driver(require("cuda"))
        kernel = driver.kernel(driver.compile('extern "C" __global__ void idle() {}'), "idle")
        driver.launch(kernel, 1, [])
        cupy.add(array, 1, out=array)

    with ThreadPoolExecutor(1) as thread:
        thread.submit(work).result()
    assert array.tolist() == [2, 2, 2]


def test_the_second_gpu_starts_no_context_on_the_first(cupy):
    require("cuda:1")
    script = """
import ctypes, sys, ortlite
ortlite.to_device(ortlite.to_device([1.0], "cuda:1"), "cpu")
ortlite.allocators.get_allocator("cuda:1").shrink()
flags, active = ctypes.c_uint(), ctypes.c_int()
library = ctypes.CDLL("libcuda.so.1")
status = library.cuDevicePrimaryCtxGetState(0, ctypes.byref(flags), ctypes.byref(active))
sys.exit(status or active.value)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
