"""CUDA, through CuPy."""

from __future__ import annotations

import contextlib
import importlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ortlite.devices.driver import (
    GROUP_SIZE,
    Argument,
    Driver,
    Pointer,
    check_index,
    failure,
    unavailable,
)
from ortlite.framework.arrays import Array, Shape
from ortlite.framework.device import Device
from ortlite.framework.element_types import DType

_INSTALL_CUPY = (
    "pip install 'ortlite[cuda12]' or 'ortlite[cuda13]', for the version that nvidia-smi shows"
)
_INSTALL_DRIVER = "CUDA needs an NVIDIA GPU, and a driver as new as CuPy's version of CUDA"
_INSTALL_TOOLKIT = "that needs NVRTC: install the CUDA Toolkit, or CuPy's extra [ctk]"
_MEMORY_ALLOCATION_FAILED = 2  # the status in both the runtime's and the driver's API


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
            found = map(runtime.getDeviceProperties, range(runtime.getDeviceCount()))
            names = [properties["name"].decode() for properties in found]
        except RuntimeError as error:
            raise unavailable(device, str(error), _INSTALL_DRIVER) from error
        if not names:
            raise unavailable(device, "CUDA finds no device", _INSTALL_DRIVER)
        check_index(device, names)
        self.name = names[device.index]

    @contextlib.contextmanager
    def _current(self, action: str) -> Iterator[None]:
        """The current device and stream belong to the thread, and the caller may have set them."""
        try:
            with self._cuda.Device(self.device.index):
                # Leaving a `with stream:` block would undo a caller's `stream.use()`.
                callers = self._cuda.get_current_stream()
                self._cuda.Stream.null.use()
                try:
                    yield
                finally:
                    callers.use()
        # CuPy's CUDA and NVRTC errors, and a library that it cannot load, are RuntimeErrors.
        except (RuntimeError, self._cuda.compiler.CompileException) as error:
            exhausted = getattr(error, "status", None) == _MEMORY_ALLOCATION_FAILED
            raise failure(self.device, action, error, out_of_memory=exhausted) from error

    def allocate(self, nbytes: int) -> Any:
        with self._current(f"allocate {nbytes:,} bytes"):
            return self._cuda.Memory(nbytes)  # not from CuPy's pool: the arena is ours

    def allocate_pinned(self, nbytes: int) -> Array:
        with self._current(f"pin {nbytes:,} bytes"):
            block = self._cuda.PinnedMemory(nbytes, self._runtime.hostAllocPortable)
            return np.frombuffer(self._cuda.PinnedMemoryPointer(block, 0), np.uint8, nbytes)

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
        with self._current(f"compile a kernel ({_INSTALL_TOOLKIT})"):
            program = self._cupy.RawModule(code=source)
            program.compile()
            return program

    def kernel(self, program: Any, name: str) -> Any:
        with self._current(f"load the kernel {name}"):
            return program.get_function(name)

    def launch(self, kernel: Any, groups: int, arguments: Sequence[Argument]) -> None:
        values = tuple(
            np.uint64(_address(argument)) if isinstance(argument, Pointer) else argument
            for argument in arguments
        )
        with self._current("launch a kernel"):
            kernel((groups,), (GROUP_SIZE,), values)

    def synchronize(self) -> None:
        with self._current("finish its work"):
            self._cuda.Stream.null.synchronize()

    def as_cupy(self, pointer: Pointer, dtype: DType, shape: Shape, owner: object) -> Any:
        """A CuPy array over this memory, which keeps `owner` alive."""
        nbytes = math.prod(shape) * dtype.itemsize
        with self._current("share its memory"):
            if nbytes == 0:
                return self._cupy.empty(shape, dtype)
            memory = self._cuda.UnownedMemory(_address(pointer), nbytes, owner, self.device.index)
            return self._cupy.ndarray(shape, dtype, self._cuda.MemoryPointer(memory, 0))

    def from_dlpack(self, foreign: object) -> Any:
        """A CuPy array over another library's, whose pending work comes before ours."""
        with self._current("take an array through DLPack"):
            return self._cupy.from_dlpack(foreign)


def _address(pointer: Pointer) -> int:
    return 0 if pointer.block is None else int(pointer.block.ptr) + pointer.offset
