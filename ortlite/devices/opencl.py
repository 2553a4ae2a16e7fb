"""OpenCL, through PyOpenCL."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import shutil
import threading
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
from ortlite.framework.arrays import Array
from ortlite.framework.device import Device
from ortlite.framework.status import Error, StatusCode

_INSTALL_DRIVER = (
    "install your GPU's OpenCL driver, or PoCL for the CPU (pip install 'pyopencl[pocl]' on "
    "Linux x86-64, apt install pocl-opencl-icd, or for a new processor conda-forge's pocl)"
)


class OpenCLDriver(Driver):
    def __init__(self, device: Device) -> None:
        self.device = device
        try:
            self._cl = cl = importlib.import_module("pyopencl")
        except ImportError as error:
            remedy = f"pip install 'ortlite[opencl]', and {_INSTALL_DRIVER}"
            raise unavailable(device, f"PyOpenCL cannot be imported ({error})", remedy) from error
        names: list[str] = []
        faults: list[str] = []
        for hardware in _find_hardware(cl):  # One that cannot run kernels gets no number.
            if fault := _fault(cl, hardware):
                faults.append(f"{hardware.name.strip()} {fault}")
                continue
            names.append(hardware.name.strip())
            if len(names) > device.index:
                break
        if not names:
            fault = "; ".join(faults) or "no OpenCL driver has a device"
            raise unavailable(device, fault, _INSTALL_DRIVER)
        check_index(device, names)
        self._hardware, self.name, self.processors = hardware, names[-1], hardware.max_compute_units
        self.shared_bytes = hardware.local_mem_size
        self.largest_block = hardware.max_mem_alloc_size
        self.is_cpu = bool(hardware.type & cl.device_type.CPU)
        with self._errors("start"):
            self._context = cl.Context([hardware])
            self._queue = cl.CommandQueue(self._context)
        self._launching = threading.Lock()  # a kernel object holds its arguments

    @contextlib.contextmanager
    def _errors(self, action: str) -> Iterator[None]:
        try:
            yield
        except self._cl.Error as error:
            exhausted = isinstance(error, self._cl.MemoryError)
            raise failure(self.device, action, error, out_of_memory=exhausted) from error

    def _buffer(self, nbytes: int, flags: int) -> Any:
        if nbytes > (most := self.largest_block):
            raise Error(
                StatusCode.OUT_OF_MEMORY,
                f"{self.device} could not allocate {nbytes:,} bytes: its most at once is {most:,}",
            )
        return self._cl.Buffer(self._context, flags, nbytes)

    def allocate(self, nbytes: int) -> Any:
        with self._errors(f"allocate {nbytes:,} bytes"):
            block = self._buffer(nbytes, self._cl.mem_flags.READ_WRITE)
            # Drivers allocate at first use. Using it now makes running out an error here.
            self._cl.enqueue_copy(self._queue, block, np.zeros(1, np.uint8))
            return block

    def allocate_pinned(self, nbytes: int) -> Array:
        cl = self._cl
        with self._errors(f"pin {nbytes:,} bytes"):
            block = self._buffer(nbytes, cl.mem_flags.READ_WRITE | cl.mem_flags.ALLOC_HOST_PTR)
            access = cl.map_flags.READ | cl.map_flags.WRITE
            mapped, _ = cl.enqueue_map_buffer(self._queue, block, access, 0, nbytes, np.uint8)
            return np.asarray(mapped)

    def upload(self, target: Pointer, source: Array) -> None:
        with self._errors("copy from the host"):
            self._cl.enqueue_copy(self._queue, target.block, source, dst_offset=target.offset)

    def download(self, target: Array, source: Pointer) -> None:
        with self._errors("copy to the host"):
            self._cl.enqueue_copy(self._queue, target, source.block, src_offset=source.offset)

    def copy(self, target: Pointer, source: Pointer, nbytes: int) -> None:
        with self._errors("copy"):
            self._cl.enqueue_copy(
                self._queue,
                target.block,
                source.block,
                byte_count=nbytes,
                src_offset=source.offset,
                dst_offset=target.offset,
            )

    def compile(self, source: str) -> Any:
        with self._errors("compile a kernel"):
            return self._cl.Program(self._context, source).build(["-w"])  # warnings help no user

    def kernel(self, program: Any, name: str) -> Any:
        with self._errors(f"load the kernel {name}"):
            return self._cl.Kernel(program, name)

    def launch(self, kernel: Any, groups: int, arguments: Sequence[Argument]) -> None:
        values: list[Any] = []
        for argument in arguments:
            if isinstance(argument, Pointer):
                values += argument.block, np.int64(argument.offset)
            else:
                values.append(argument)
        with self._errors("launch a kernel"), self._launching:
            kernel(self._queue, (groups * GROUP_SIZE,), (GROUP_SIZE,), *values)

    def synchronize(self) -> None:
        with self._errors("finish its work"):
            self._queue.finish()


def _find_hardware(cl: Any) -> list[Any]:
    """The devices of every platform, GPUs first. OpenCL reports "none" as an error."""
    found: list[Any] = []
    with contextlib.suppress(cl.Error):
        for platform in cl.get_platforms():
            with contextlib.suppress(cl.Error):
                found += platform.get_devices()
    return sorted(found, key=lambda hardware: not hardware.type & cl.device_type.GPU)


def _fault(cl: Any, hardware: Any) -> str | None:
    """Why the hardware cannot run our kernels."""
    if (most := hardware.max_work_group_size) < GROUP_SIZE:
        return f"runs {most} threads in a group, and ortlite needs {GROUP_SIZE}"
    # This build of PoCL ends the process at the first launch if it finds no linker.
    from_wheel = importlib.util.find_spec("pocl_binary_distribution") is not None
    if from_wheel and "PoCL" in hardware.platform.version and not shutil.which("ld"):
        return "needs the linker ld, and finds none (apt install gcc libc6-dev)"
    try:
        cl.Program(cl.Context([hardware]), "__kernel void nothing(void) {}").build(["-w"])
    except cl.Error as error:
        return f"cannot compile a kernel ({' '.join(str(error).split())})"
    return None
