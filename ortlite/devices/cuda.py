"""CUDA, through CuPy."""

from __future__ import annotations

import contextlib
import functools
import importlib
import itertools
import math
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np

from ortlite.devices.driver import (
    GROUP_SIZE,
    Argument,
    Driver,
    Launch,
    Pointer,
    check_index,
    failure,
    unavailable,
)
from ortlite.framework.arrays import Array, Shape
from ortlite.framework.device import Device
from ortlite.framework.element_types import DType
from ortlite.framework.status import Error

T = TypeVar("T")

_INSTALL_CUPY = (
    "pip install 'ortlite[cuda12]' or 'ortlite[cuda13]', for the CUDA Toolkit that "
    "`nvcc --version` shows; without a toolkit, add pip install 'cupy-cuda12x[ctk]' or "
    "'cupy-cuda13x[ctk]', no newer than the version that nvidia-smi shows"
)
_INSTALL_DRIVER = "CUDA needs an NVIDIA GPU, and a driver as new as CuPy's version of CUDA"
_INSTALL_TOOLKIT = "install the CUDA Toolkit that CuPy was built for, or CuPy's extra [ctk]"
_MEMORY_ALLOCATION_FAILED = 2  # the status in both the runtime's and the driver's API
_DEFAULT_STREAM = 1  # as DLPack numbers it


class CUDADriver(Driver):
    """The queue is CUDA's default stream, which plain `cudaMemcpy` uses too."""

    def __init__(self, device: Device) -> None:
        self.device = device
        try:
            self._cupy = importlib.import_module("cupy")
        except ImportError as error:
            fault = f"CuPy cannot be imported ({str(error).strip()})"
            raise unavailable(device, fault, _INSTALL_CUPY) from error
        self._cuda = self._cupy.cuda
        self._runtime = runtime = self._cuda.runtime
        try:
            found = [runtime.getDeviceProperties(n) for n in range(runtime.getDeviceCount())]
            if not found:
                raise unavailable(device, "CUDA finds no device", _INSTALL_DRIVER)
            names = [properties["name"].decode() for properties in found]
            check_index(device, names)
            with ThreadPoolExecutor(1) as thread:  # so that the caller's keeps its device
                self._context = thread.submit(self._primary_context).result()
        except RuntimeError as error:
            raise unavailable(device, str(error), _INSTALL_DRIVER) from error
        self.name = names[device.index]
        self.processors = found[device.index]["multiProcessorCount"]
        self.shared_bytes = found[device.index]["sharedMemPerBlock"]
        self.largest_block = found[device.index]["totalGlobalMem"] // 4  # as OpenCL's is
        self._process = os.getpid()
        self._multiplying = threading.Lock()  # a cuBLAS handle holds its stream and workspace
        self._capturing = threading.Lock()
        try:
            # It is kept, since CuPy would unload it in the caller's context.
            self._probe = self.compile('extern "C" __global__ void nothing() {}')
            with self._current("load cuBLAS"):
                self._cublas = self._cuda.cublas
        except Error as error:
            raise unavailable(device, str(error), _INSTALL_TOOLKIT) from error

    def _primary_context(self) -> int:
        self._runtime.setDevice(self.device.index)
        self._runtime.free(0)  # starts the context
        return int(self._cuda.driver.ctxGetCurrent())

    @contextlib.contextmanager
    def _current(self, action: str) -> Iterator[None]:
        """The context and the stream belong to the thread, and the caller may have set them.

        Going back to the caller's device by its number would start a context on GPU 0. A thread
        with no context is on that GPU, and keeps ours if we are too: CuPy now counts on it.
        """
        api = self._cuda.driver
        try:
            callers_context = api.ctxGetCurrent() or (0 if self.device.index else self._context)
            api.ctxSetCurrent(self._context)
            # Leaving a `with stream:` block would undo a caller's `stream.use()`.
            callers_stream = self._cuda.get_current_stream()
            try:
                self._cuda.Stream.null.use()
                yield
            finally:
                callers_stream.use()
                api.ctxSetCurrent(callers_context)
        # CuPy's errors are RuntimeErrors, and a library that it cannot load may be an ImportError.
        except (RuntimeError, ImportError, self._cuda.compiler.CompileException) as error:
            exhausted = getattr(error, "status", None) == _MEMORY_ALLOCATION_FAILED
            raise failure(self.device, action, error, out_of_memory=exhausted) from error

    def _free_with(self, owner: object, free: Callable[[T], None], resource: T) -> None:
        """CuPy's own objects are freed in whichever context is current, or start one on GPU 0."""

        def release() -> None:
            if os.getpid() == self._process:
                with self._current("free memory"):
                    free(resource)

        weakref.finalize(owner, release).atexit = False

    def allocate(self, nbytes: int) -> Any:
        with self._current(f"allocate {nbytes:,} bytes"):
            block = _Block(self._runtime.malloc(nbytes))
        self._free_with(block, self._runtime.free, block.ptr)
        return block

    def allocate_pinned(self, nbytes: int) -> Array:
        with self._current(f"pin {nbytes:,} bytes"):
            address = self._runtime.hostAlloc(nbytes, self._runtime.hostAllocPortable)
        block = _PinnedBlock(address, nbytes)
        self._free_with(block, self._runtime.freeHost, address)
        return np.asarray(block)

    def upload(self, target: Pointer, source: Array) -> None:
        with self._current("copy from the host"):
            kind = self._runtime.memcpyHostToDevice
            self._runtime.memcpy(_address(target), source.ctypes.data, source.nbytes, kind)

    def download(self, target: Array, source: Pointer) -> None:
        with self._current("copy to the host"):
            kind = self._runtime.memcpyDeviceToHost
            self._runtime.memcpy(target.ctypes.data, _address(source), target.nbytes, kind)

    def copy(self, target: Pointer, source: Pointer, nbytes: int) -> None:
        with self._current("copy"):
            kind = self._runtime.memcpyDeviceToDevice
            self._runtime.memcpy(_address(target), _address(source), nbytes, kind)

    def compile(self, source: str) -> Any:
        with self._current("compile a kernel"):
            # RawModule would flush subnormal numbers to zero, whatever its options.
            binary, _ = self._cuda.compiler.compile_using_nvrtc(source, cache_in_memory=True)
            program = self._cuda.Module()
            program.load(binary)
            return program

    def kernel(self, program: Any, name: str) -> Any:
        with self._current(f"load the kernel {name}"):
            return program.get_function(name)

    def launch(self, kernel: Any, groups: int, arguments: Sequence[Argument]) -> None:
        """`kernel` may also be `multiply`."""
        if kernel == self.multiply:
            kernel(*(_address(x) if isinstance(x, Pointer) else int(x) for x in arguments))
            return
        with self._current("launch a kernel"):
            kernel((groups,), (GROUP_SIZE,), _values(arguments))

    def record(self, launches: Sequence[Launch]) -> Callable[[], None]:
        """Kernels become graphs, with the calls to cuBLAS between them: CuPy captures none."""
        parts = []
        for is_cublas, run in itertools.groupby(launches, lambda x: x.kernel == self.multiply):
            alike = list(run)
            is_worth_it = not is_cublas and len(alike) > 1
            parts.append((self._graph(alike) if is_worth_it else None) or super().record(alike))

        def replay() -> None:
            for part in parts:
                part()

        return replay

    @functools.cached_property
    def _capture_stream(self) -> Any:
        """The default stream cannot be captured, nor used while one that blocks it is."""
        return self._cuda.Stream(non_blocking=True)

    def _graph(self, launches: Sequence[Launch]) -> Callable[[], None] | None:
        """None if the capture fails, as it does when another thread waits for the whole device."""
        try:
            with self._capturing, self._current("capture a graph"):
                stream = self._capture_stream
                stream.begin_capture()
                try:
                    for kernel, groups, arguments in launches:
                        kernel((groups,), (GROUP_SIZE,), _values(arguments), stream=stream)
                finally:
                    held = [stream.end_capture()]
        except Error:
            return None

        def replay() -> None:
            with self._current("launch a graph"):
                held[0].launch(self._cuda.Stream.null)

        self._free_with(replay, list.clear, held)
        return replay

    def synchronize(self) -> None:
        with self._current("finish its work"):
            self._cuda.Stream.null.synchronize()

    @functools.cached_property
    def _cublas_handle(self) -> int:
        """Our own, which no other library's call can switch to TF32."""
        return int(self._cublas.create())

    def multiply(self, *arguments: int) -> None:
        """y = a @ transpose(b) for a batch of float32 matrices, by cuBLAS.

        The arguments are a and then b, each as its address, whether its rows are contiguous rather
        than its columns, the stride between those, and that of the batch; the address of y, which
        is contiguous; and the batch, rows, columns and depth.
        """
        (a, a_by_rows, *a_strides), (b, b_by_rows, *b_strides) = arguments[:4], arguments[4:8]
        y, batch, rows, columns, depth = arguments[8:]
        factors = np.array([1, 0], np.float32)
        one = factors.ctypes.data
        with self._multiplying, self._current("multiply with cuBLAS"):
            # cuBLAS's matrices are column-major, so it computes the transpose of y.
            self._cublas.sgemmStridedBatched(
                *(self._cublas_handle, b_by_rows, 1 - a_by_rows, columns, rows, depth, one),
                *(b, *b_strides, a, *a_strides),
                *(one + factors.itemsize, y, columns, rows * columns, batch),
            )

    def as_cupy(self, pointer: Pointer, dtype: DType, shape: Shape, owner: object) -> Any:
        """A CuPy array over this memory, which keeps `owner` alive and is ready on any stream."""
        self.synchronize()  # CuPy would make a consumer wait for the caller's stream, not for ours
        nbytes = math.prod(shape) * dtype.itemsize
        with self._current("share its memory"):
            if nbytes == 0:
                return self._cupy.empty(shape, dtype)
            memory = self._cuda.UnownedMemory(_address(pointer), nbytes, owner, self.device.index)
            return self._cupy.ndarray(shape, dtype, self._cuda.MemoryPointer(memory, 0))

    def at_address(self, address: int, dtype: DType, shape: Shape) -> Any:
        """A CuPy array over memory that the caller keeps valid."""
        return self.as_cupy(Pointer(_Block(address)), dtype, shape, owner=None)

    def from_dlpack(self, foreign: Any) -> Any:
        """A CuPy array over another library's, whose pending work comes before ours."""
        capsule = foreign.__dlpack__(stream=_DEFAULT_STREAM)  # while the caller's stream is current
        with self._current("take an array through DLPack"):
            return self._cupy.from_dlpack(capsule)


class _Block:
    """Device memory. Its address has the name that it has in the CuPy blocks that we adopt."""

    def __init__(self, ptr: int) -> None:
        self.ptr = ptr


class _PinnedBlock:
    """NumPy makes this the base of an array over it, and so keeps it alive."""

    def __init__(self, address: int, nbytes: int) -> None:
        self.__array_interface__ = {
            "data": (address, False),
            "shape": (nbytes,),
            "typestr": "|u1",
            "version": 3,
        }


def _address(pointer: Pointer) -> int:
    return 0 if pointer.block is None else int(pointer.block.ptr) + pointer.offset


def _values(arguments: Sequence[Argument]) -> tuple[Any, ...]:
    return tuple(np.uint64(_address(x)) if isinstance(x, Pointer) else x for x in arguments)
