"""Memory that a driver owns: a device's, and page-locked host memory."""

from __future__ import annotations

from typing import Any

from ortlite.devices.cuda import CUDADriver
from ortlite.devices.discovery import DRIVERS, get_driver
from ortlite.devices.driver import Pointer
from ortlite.framework.allocator import Allocator, Buffer
from ortlite.framework.arrays import Array, Shape
from ortlite.framework.device import CPU, Device
from ortlite.framework.element_types import DType
from ortlite.framework.status import Error, StatusCode, invalid_argument

_ALIGNMENT = 256  # as cudaMalloc's, so that a warp's loads start on a memory transaction
_VECTOR_BYTES = 16  # the kernels' widest load


class DeviceAllocator(Allocator):
    def __init__(self, device: Device) -> None:
        super().__init__(device, _ALIGNMENT)

    def reserve(self, nbytes: int) -> Any:
        return get_driver(self.device).allocate(nbytes)


class CUDAAllocator(DeviceAllocator):
    """Its memory has plain addresses, so it can be shared through DLPack."""

    def __init__(self, driver: CUDADriver) -> None:
        super().__init__(driver.device)
        self._driver = driver

    def view(self, buffer: Buffer, dtype: DType, shape: Shape) -> Any:
        return self._driver.as_cupy(Pointer.to(buffer), dtype, shape, owner=buffer)

    def adopt(self, foreign: Any) -> tuple[Buffer, DType, Shape]:
        array = self._driver.from_dlpack(foreign)
        if not array.flags.c_contiguous or array.data.ptr % _VECTOR_BYTES:
            raise invalid_argument(
                f"an array on {self.device} must be contiguous and aligned to {_VECTOR_BYTES} "
                "bytes; pass a copy of it"
            )
        block = array.data.mem  # keeps the other library's array alive
        buffer = Buffer(self, block, array.data.ptr - block.ptr, array.nbytes)
        return buffer, array.dtype, array.shape


class PinnedAllocator(Allocator):
    """Host memory that the system cannot page out, so a device copies it without staging."""

    def __init__(self, pinned_for: Device) -> None:
        super().__init__(CPU)
        self._pinned_for = pinned_for

    def reserve(self, nbytes: int) -> Array:
        return get_driver(self._pinned_for).allocate_pinned(nbytes)


def open_allocator(device: Device) -> Allocator:
    driver = get_driver(device)
    return CUDAAllocator(driver) if isinstance(driver, CUDADriver) else DeviceAllocator(device)


def open_pinned_allocator() -> Allocator:
    """Pins through CUDA if that is available, or else through OpenCL."""
    faults = []
    for kind in DRIVERS:
        try:
            return PinnedAllocator(get_driver(Device(kind)).device)
        except Error as error:
            faults.append(str(error))
    raise Error(StatusCode.DEVICE_ERROR, "pinned memory needs a device. " + ". ".join(faults))
