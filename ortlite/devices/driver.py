"""What ortlite needs of a device: memory, copies, a compiler and launches."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ortlite.framework.allocator import Buffer
from ortlite.framework.arrays import Array
from ortlite.framework.device import Device
from ortlite.framework.status import Error, StatusCode

WARP = 32  # threads that run in step
GROUP_SIZE = 256  # threads in a work group (CUDA: a block), for every kernel


class Pointer(NamedTuple):
    """A place in a block of device memory. OpenCL has no arithmetic on the blocks themselves."""

    block: Any
    offset: int = 0

    @staticmethod
    def to(buffer: Buffer) -> Pointer:
        return Pointer(buffer.memory, buffer.offset)


# A NumPy scalar, or an array of one structure, is passed by value.
Argument: TypeAlias = Pointer | np.generic | Array


class Launch(NamedTuple):
    """The arguments of `Driver.launch`."""

    kernel: Any
    groups: int
    arguments: Sequence[Argument]


class Driver(ABC):
    """One device, with one queue on which copies and launches happen in the order of the calls.

    That order is what lets memory be reused while a kernel that reads it is still queued. Any
    thread may call any method, and every failure is an `Error`.
    """

    device: Device
    name: str  # the hardware's
    is_cpu = False  # as PoCL's, which is slower than the CPU provider
    shared_bytes: int  # of the memory that the threads of a work group share
    largest_block: int  # the bytes that one allocation may count on
    processors: int  # how many work groups it takes to give every part of it one

    @abstractmethod
    def allocate(self, nbytes: int) -> Any:
        """A block of at least one byte, which is freed when collected."""

    @abstractmethod
    def allocate_pinned(self, nbytes: int) -> Array:
        """Page-locked host bytes, at least one, which are freed when collected."""

    @abstractmethod
    def upload(self, target: Pointer, source: Array) -> None:
        """Copy contiguous host bytes, which the caller may change as soon as this returns."""

    @abstractmethod
    def download(self, target: Array, source: Pointer) -> None:
        """Fill contiguous host bytes, once everything queued has finished."""

    @abstractmethod
    def copy(self, target: Pointer, source: Pointer, nbytes: int) -> None:
        """Copy between two ranges of this device that do not overlap."""

    @abstractmethod
    def compile(self, source: str) -> Any:
        """A program, from text in the device's dialect of C."""

    @abstractmethod
    def kernel(self, program: Any, name: str) -> Any:
        """One function of a program, for `launch`."""

    @abstractmethod
    def launch(self, kernel: Any, groups: int, arguments: Sequence[Argument]) -> None:
        """Queue `groups` work groups of GROUP_SIZE threads."""

    def record(self, launches: Sequence[Launch]) -> Callable[[], None]:
        """A function that queues them all, for one thread at a time. Their memory must stay."""

        def replay() -> None:
            for launch in launches:
                self.launch(*launch)

        return replay

    @abstractmethod
    def synchronize(self) -> None:
        """Wait for everything queued."""


def unavailable(device: Device, fault: str, remedy: str) -> Error:
    return Error(StatusCode.DEVICE_ERROR, f"{device} is not available: {fault}; {remedy}")


def failure(device: Device, action: str, cause: Exception, *, out_of_memory: bool) -> Error:
    code = StatusCode.OUT_OF_MEMORY if out_of_memory else StatusCode.DEVICE_ERROR
    return Error(code, f"{device} could not {action}: {cause}")


def check_index(device: Device, names: Sequence[str]) -> None:
    if device.index >= len(names):
        found = ", ".join(f"{device.kind}:{index} ({name})" for index, name in enumerate(names))
        raise unavailable(device, "there is no such device", f"use {found}")
