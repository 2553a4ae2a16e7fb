"""Memory: who hands it out, the blocks that it comes in, and how large one may be."""

from __future__ import annotations

import abc
import contextlib
import math
import mmap
import os
import sys
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import numpy.typing as npt

from ortlite.framework.arrays import Array, Shape, address_of
from ortlite.framework.device import CPU, Device
from ortlite.framework.element_types import DType
from ortlite.framework.status import Error, StatusCode, invalid_argument, not_implemented

HOST_ALIGNMENT = 64  # a cache line, and the widest vector
MAX_RANK = 64  # NumPy's
_MAP_FROM = 256 << 10
HUGE_PAGE = 2 << 20


def _default_limit() -> int:
    ceiling = 16 << 30
    if sys.platform == "win32":
        return ceiling
    return min(ceiling, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))


_limit = _default_limit()


def allocation_limit() -> int:
    return _limit


def set_allocation_limit(nbytes: int) -> int:
    """Set the size of the largest single block of host memory. Returns the former limit.

    The default is 16 GiB, or the machine's memory if that is less.
    """
    global _limit
    if not isinstance(nbytes, int | np.integer) or nbytes <= 0:
        raise invalid_argument(f"the allocation limit must be a positive integer, not {nbytes!r}")
    former, _limit = _limit, int(nbytes)
    return former


def format_bytes(nbytes: int) -> str:
    """A size for people to read, such as "37.3 GiB"."""
    units = ("bytes", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB")
    power = max(nbytes.bit_length() - 1, 0) // 10
    if power >= len(units):
        return "over 1024 EiB"
    return f"{nbytes / 1024**power:.1f} {units[power]}" if power else f"{nbytes} bytes"


def check_allocation(shape: Shape, dtype: npt.DTypeLike, what: str) -> None:
    """Raise an Error that names `what` unless such an array may be made on the host."""
    sizes = tuple(map(int, shape))
    if len(sizes) > MAX_RANK:
        raise invalid_argument(f"{what} would have {len(sizes)} dimensions; the limit is 64")
    if sizes and min(sizes) < 0:
        raise invalid_argument(f"{what} would have a negative size: its shape is {sizes}")
    itemsize = np.dtype(dtype).itemsize
    nbytes = math.prod(sizes) * itemsize
    if nbytes > _limit:
        raise Error(
            StatusCode.OUT_OF_MEMORY,
            f"{what} would take {format_bytes(nbytes)} ({np.dtype(dtype)}, shape {sizes}), but one "
            f"allocation is limited to {format_bytes(_limit)}; if the memory is there, "
            "call ortlite.allocators.set_allocation_limit()",
        )
    # Even an empty array has strides, which must fit a pointer.
    if nbytes == 0 and math.prod(filter(None, sizes)) * itemsize > sys.maxsize:
        raise invalid_argument(f"{what} would have shape {sizes}, which no array can have")


def aligned_empty(shape: int | Shape, dtype: npt.DTypeLike) -> Array:
    """Like `np.empty`, but starting on a cache line. For numbers only."""
    count = math.prod(shape) if isinstance(shape, tuple | list) else shape
    raw = np.empty(count * np.dtype(dtype).itemsize + HOST_ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, raw, -address_of(raw) % HOST_ALIGNMENT)


@dataclass(frozen=True, eq=False)
class Buffer:
    """`nbytes` bytes at `offset` in `memory`, which go back to `allocator` when it is collected.

    `memory` is what `Allocator.reserve` returned: a uint8 array on the host, a driver's handle on
    a device. A buffer of no bytes may have None.
    """

    allocator: Allocator
    memory: Any = field(repr=False)
    offset: int
    nbytes: int

    @property
    def device(self) -> Device:
        return self.allocator.device

    @property
    def address(self) -> int:
        """The pointer to the first byte. Host only."""
        return int(self.__array_interface__["data"][0])

    def as_array(self, dtype: npt.DTypeLike = np.uint8, shape: Shape | None = None) -> Array:
        """A view of the start of this buffer, by default all of it, that keeps it alive."""
        raw = np.asarray(self)
        return raw.view(dtype) if shape is None else np.ndarray(shape, dtype, raw)

    @property
    def __array_interface__(self) -> dict[str, Any]:
        # NumPy makes the object that offers this the base of the array, and so holds on to it.
        if not self.device.is_host:
            raise invalid_argument(f"the memory of {self.device} has no host address")
        if self.nbytes == 0:
            return _NO_BYTES.__array_interface__
        interface: dict[str, Any] = self.memory[self.offset :][: self.nbytes].__array_interface__
        return interface


_NO_BYTES = aligned_empty(0, np.uint8)


class Allocator(abc.ABC):
    """Hands out the memory of one device. A new kind of memory implements `reserve`."""

    def __init__(self, device: Device, alignment: int = HOST_ALIGNMENT) -> None:
        self.device = device
        self.alignment = alignment  # in bytes; an arena cuts blocks at its multiples

    @abc.abstractmethod
    def reserve(self, nbytes: int) -> Any:
        """Get at least one byte of new memory, as an object that frees it when collected.

        On the host that is a 1-D uint8 array. Raise MemoryError if there is no room.
        """

    def allocate(self, nbytes: int) -> Buffer:
        """A block of uninitialised memory. Raises an Error, OUT_OF_MEMORY, if there is no room."""
        if not isinstance(nbytes, int | np.integer) or nbytes < 0:
            raise invalid_argument(f"cannot allocate {nbytes!r} bytes")
        nbytes = int(nbytes)
        if nbytes == 0:
            return Buffer(self, None, 0, 0)
        if nbytes > _limit and self.device.is_host:
            check_allocation((nbytes,), np.uint8, "a block of host memory")
        try:
            return self._allocate(nbytes)
        except MemoryError as error:
            message = f"{self.device} is out of memory: cannot allocate {format_bytes(nbytes)}"
            detail = f" ({error})" if str(error) else ""
            raise Error(StatusCode.OUT_OF_MEMORY, message + detail) from None

    def _allocate(self, nbytes: int) -> Buffer:
        return Buffer(self, self.reserve(nbytes), 0, nbytes)

    def view(self, buffer: Buffer, dtype: DType, shape: Shape) -> Any:
        """A device buffer as an array that speaks DLPack, and keeps the buffer alive."""
        raise not_implemented(
            f"the memory of {self.device} cannot be shared through DLPack; "
            "copy it with ortlite.to_device(tensor, 'cpu')"
        )

    def adopt(self, foreign: Any) -> tuple[Buffer, DType, Shape]:
        """The device memory of another library's array, taken through DLPack without a copy."""
        raise not_implemented(f"{self.device} cannot take this array through DLPack")

    def __repr__(self) -> str:
        return f"<{type(self).__name__} on {self.device}>"


class HostAllocator(Allocator):
    """Ordinary memory, aligned to 64 bytes."""

    def __init__(self) -> None:
        super().__init__(CPU)

    def reserve(self, nbytes: int) -> Array:
        if nbytes < _MAP_FROM:
            return aligned_empty(nbytes, np.uint8)
        # malloc may keep what is freed; a mapping goes straight back to the system.
        try:
            return _map_pages(nbytes)
        except (OSError, OverflowError) as error:
            raise MemoryError(str(error)) from None


def _map_pages(nbytes: int) -> Array:
    if sys.platform == "win32":
        return np.frombuffer(mmap.mmap(-1, nbytes), np.uint8)
    flags = mmap.MAP_PRIVATE  # not shared with a forked child
    if sys.platform == "linux":
        if nbytes >= HUGE_PAGE:
            pages = mmap.mmap(-1, nbytes + HUGE_PAGE, flags=flags)
            start = -address_of(np.frombuffer(pages, np.uint8)) % HUGE_PAGE
            with contextlib.suppress(OSError):  # a kernel without huge pages
                pages.madvise(mmap.MADV_NOHUGEPAGE)  # A last one would be partly wasted.
                pages.madvise(mmap.MADV_HUGEPAGE, start, nbytes - nbytes % HUGE_PAGE)
            return np.frombuffer(pages, np.uint8, nbytes, start)
        flags |= mmap.MAP_POPULATE  # A fault for each page takes longer than to fill it.
    return np.frombuffer(mmap.mmap(-1, nbytes, flags=flags), np.uint8)


HOST = HostAllocator()
