"""Memory of which the caller can be given copies that cost nothing until they are written to.

A snapshot is a private mapping of a file in memory: the system copies a page when it is first
written, and /proc/self/pagemap tells whether any was. Only Linux has both.
"""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
import sys
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from ortlite.framework.arrays import Array, Shape, address_of, owner_of

# A page's top three bits in the map: present, swapped out, and still the file's.
_STATE_SHIFT, _UNTOUCHED, _ONLY_READ = 5, 0b000, 0b101
_ENTRY_BYTES = 8

# By the address of each of their results.
_handed_over: weakref.WeakValueDictionary[int, Snapshot] = weakref.WeakValueDictionary()


class Pages:
    """A mapping that lasts while an array uses it. Python's `mmap` would hold a descriptor."""

    def __init__(self, descriptor: int, nbytes: int, flags: int) -> None:
        map_, unmap = _system_calls()
        address = map_(None, nbytes, mmap.PROT_READ | mmap.PROT_WRITE, flags, descriptor, 0)
        if address == -1:
            raise OSError(ctypes.get_errno(), "cannot map memory")
        weakref.finalize(self, unmap, address, nbytes).atexit = False
        self.address, self.nbytes = address, nbytes

    @property
    def __array_interface__(self) -> dict[str, Any]:
        data = self.address, False
        return {"version": 3, "shape": (self.nbytes,), "typestr": "|u1", "data": data}


class Snapshot(Pages):
    """Its arrays may cover only such bytes of the original as never change again."""

    def __init__(self, descriptor: int, nbytes: int) -> None:
        super().__init__(descriptor, nbytes, mmap.MAP_PRIVATE)
        self._offered: dict[int, tuple[Shape, Shape, np.dtype[Any]]] = {}

    def offer(self, array: Array) -> None:
        """Say that this view may become a result as it is. No two of them may overlap."""
        self._offered[address_of(array)] = _layout(array)

    def hand_over(self, array: Array) -> bool:
        """Whether `array` was offered, and has not been asked for before."""
        address = address_of(array)
        if self._offered.get(address) != _layout(array) or address in _handed_over:
            return False
        _handed_over[address] = self
        return True

    def view_at(self, address: int) -> Array:
        shape, strides, dtype = self._offered[address]
        return np.ndarray(shape, dtype, np.asarray(self), address - self.address, strides)

    def is_intact(self) -> bool:
        """Whether it is certain that nothing has written to it."""
        first, count = self.address // mmap.PAGESIZE, -(-self.nbytes // mmap.PAGESIZE)
        try:
            # Opened each time: after a fork, a descriptor would still describe the parent.
            with open("/proc/self/pagemap", "rb", buffering=0) as pages:
                entries = os.pread(pages.fileno(), count * _ENTRY_BYTES, first * _ENTRY_BYTES)
        except OSError:
            return False
        highest = _ENTRY_BYTES - 1 if sys.byteorder == "little" else 0
        states = np.frombuffer(entries, np.uint8)[highest::_ENTRY_BYTES] >> _STATE_SHIFT
        return len(states) == count and bool(
            ((states == _UNTOUCHED) | (states == _ONLY_READ)).all()
        )


class Original:
    """Zeroed memory, which takes room only where it is written. Raises OSError."""

    def __init__(self, nbytes: int) -> None:
        if sys.platform != "linux" or not hasattr(os, "memfd_create"):
            raise OSError("this system has no files in memory")
        self._descriptor = os.memfd_create("ortlite cache")
        weakref.finalize(self, os.close, self._descriptor).atexit = False
        os.ftruncate(self._descriptor, nbytes)
        self.memory: Array = np.asarray(Pages(self._descriptor, nbytes, mmap.MAP_SHARED))
        self._process = os.getpid()

    @property
    def is_ours(self) -> bool:
        """A forked child shares the memory with its parent, and so must not write to it."""
        return self._process == os.getpid()

    def snapshot(self) -> Snapshot:
        return Snapshot(self._descriptor, self.memory.nbytes)


def snapshot_of(array: Array) -> Snapshot | None:
    source: object = owner_of(array).base
    return source if type(source) is Snapshot else None


def result_at(address: int) -> Array | None:
    """The result that starts there, if it is in a snapshot. Its rows need not follow each other."""
    snapshot = _handed_over.get(address)
    return None if snapshot is None else snapshot.view_at(address)


def _layout(array: Array) -> tuple[Shape, Shape, np.dtype[Any]]:
    return array.shape, array.strides, array.dtype


@functools.cache
def snapshots_work() -> bool:
    """Tried out, since a sandbox may refuse the calls, or answer them with zeros."""
    try:
        original = Original(2 * mmap.PAGESIZE)
        original.memory[:] = 1
        snapshot = original.snapshot()
    except OSError:
        return False
    copy = np.asarray(snapshot)
    reads = bool(copy.all()) and snapshot.is_intact()
    copy[-1] = 0
    return reads and not snapshot.is_intact() and bool(original.memory.all())


@functools.cache
def _system_calls() -> tuple[Callable[..., int], Callable[..., int]]:
    library, pointer, size = ctypes.CDLL(None, use_errno=True), ctypes.c_void_p, ctypes.c_size_t
    library.mmap.argtypes = [pointer, size, *[ctypes.c_int] * 3, ctypes.c_long]
    library.mmap.restype, library.munmap.argtypes = ctypes.c_ssize_t, [pointer, size]
    return library.mmap, library.munmap
