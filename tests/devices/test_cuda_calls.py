"""What the CUDA driver asks of CuPy, against a stand-in that keeps CuPy's rules. It needs no GPU.

That cannot show that CUDA accepts the calls, only that their order and arguments are as meant.
"""

import ctypes
import sys
from unittest import mock

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

from ortlite.devices.cuda import CUDADriver
from ortlite.devices.driver import Launch
from ortlite.framework.device import Device
from ortlite.kernels.device.products import matmul
from ortlite.kernels.device.script import Script
from ortlite.plan.views import View
from tests.support.devices import small_integers


class Stream:
    """Work that is launched on it during a capture goes into a graph."""

    captured = None
    is_spoilt = False

    def begin_capture(self):
        self.captured = []

    def end_capture(self):
        work, self.captured = self.captured, None
        if self.is_spoilt:
            raise RuntimeError("cudaErrorStreamCaptureInvalidated")
        return mock.Mock(launch=lambda stream: [each() for each in work])


def column_major(address, is_transposed, rows, columns, pitch, stride, batch):
    """op(A) of cuBLAS's gemmStridedBatched."""
    assert pitch >= (columns if is_transposed else rows)
    first = np.ctypeslib.as_array((ctypes.c_float * 1).from_address(address))
    steps = (stride, pitch, 1) if is_transposed else (stride, 1, pitch)
    return as_strided(first, (batch, rows, columns), [4 * step for step in steps])


def sgemm(_, transa, transb, m, n, k, alpha, a, lda, sa, b, ldb, sb, beta, c, ldc, sc, batch):
    assert [ctypes.c_float.from_address(each).value for each in (alpha, beta)] == [1, 0]
    left = column_major(a, transa, m, k, lda, sa, batch)
    right = column_major(b, transb, k, n, ldb, sb, batch)
    column_major(c, False, m, n, ldc, sc, batch)[...] = left @ right


@pytest.fixture
def cuda(monkeypatch):
    cupy = mock.MagicMock()
    cupy.cuda.runtime.getDeviceCount.return_value = 1
    cupy.cuda.compiler.compile_using_nvrtc.return_value = b"", None
    cupy.cuda.compiler.CompileException = SyntaxError
    cupy.cuda.Stream.return_value = Stream()
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    return cupy.cuda


@pytest.mark.parametrize("is_spoilt", [False, True])
def test_a_replay_keeps_the_order_of_kernels_and_products(cuda, is_spoilt):
    driver, done, calls = CUDADriver(Device("cuda")), [], []
    cuda.Stream.return_value.is_spoilt = is_spoilt
    cuda.cublas.sgemmStridedBatched = lambda *_: done.append("cuBLAS")

    def kernel(grid, block, arguments, stream=None):
        calls.append(grid)
        if stream is None:
            done.append(grid[0])
        else:
            stream.captured.append(lambda: done.append(grid[0]))

    kernels = [Launch(kernel, groups, []) for groups in range(1, 6)]
    product = Launch(driver.multiply, 1, [np.int32(1)] * 13)
    replay = driver.record([*kernels[:3], product, *kernels[3:]])
    assert done == []
    calls.clear()
    replay()
    replay()
    assert done == [1, 2, 3, "cuBLAS", 4, 5] * 2
    assert len(calls) == 10 * is_spoilt
    cuda.Stream.assert_called_once_with(non_blocking=True)


class OnHost(Script):
    """A slot is the address of a NumPy array, and calls are made at once."""

    def __init__(self, driver):
        self.driver, self.arrays = driver, []

    def allocate(self, shape, dtype=np.float32, order=None):
        self.arrays.append(np.full(shape, np.nan, dtype))
        return view_of(self.arrays[-1])

    def call(self, routine, groups, *arguments):
        routine(*(x.slot + x.offset if isinstance(x, View) else x for x in arguments))


def view_of(array):
    return View.of(array, array.ctypes.data)


@pytest.mark.parametrize("flips", [(0, 0), (0, 1), (1, 0), (1, 1)])
@pytest.mark.parametrize("batches", [((), ()), ((2,), ()), ((), (2,)), ((2, 3), (2, 3))])
@pytest.mark.parametrize("sizes", [(3, 5, 7), (1, 5, 7), (3, 1, 7), (3, 5, 1)])
def test_cublas_gets_operands_as_they_lie(cuda, flips, batches, sizes):
    rng, script = np.random.default_rng(0), OnHost(CUDADriver(Device("cuda")))
    cuda.cublas.sgemmStridedBatched = sgemm

    def operand(batch, rows, columns, is_flipped):
        if is_flipped:
            return operand(batch, columns, rows, False).swapaxes(-1, -2)
        margin = 2 * (columns > 1)
        return small_integers(rng, (*batch, rows, margin + columns))[..., margin:]

    a, b = operand(batches[0], *sizes[:2], flips[0]), operand(batches[1], *sizes[1:], flips[1])
    matmul(script, view_of(a), view_of(b))
    np.testing.assert_array_equal(script.arrays[-1], a @ b)
