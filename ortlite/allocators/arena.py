"""A best-fit arena over any allocator."""

from __future__ import annotations

import bisect
import itertools
import os
import sys
import threading
import weakref
from collections import deque
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, NamedTuple

from ortlite.framework.allocator import HUGE_PAGE, Allocator, Buffer, format_bytes
from ortlite.framework.arrays import Shape
from ortlite.framework.element_types import DType
from ortlite.framework.status import Error, StatusCode, check_type, invalid_argument

# Regions grow with the arena between these sizes; a larger block gets a region of its own size.
_SMALLEST_REGION = HUGE_PAGE  # A workspace on small pages is a few percent slower.
_LARGEST_SHARED_REGION = 32 << 20


@dataclass(frozen=True)
class ArenaStats:
    """An arena's use of memory. Blocks count at their size rounded up to the alignment."""

    bytes_in_use: int
    peak_bytes: int
    bytes_reserved: int


class _Span(NamedTuple):
    """Part of a region. Spans sort by size, and then by age and address."""

    size: int
    region: int
    offset: int


@dataclass
class _Region:
    """One allocation from the source, and the sizes of its holes by their two ends."""

    buffer: Buffer
    starting_at: dict[int, int] = field(default_factory=dict)
    ending_at: dict[int, int] = field(default_factory=dict)


class Arena(Allocator):
    """Cuts blocks from large regions of `source`, and keeps freed ones for reuse. Thread-safe.

    `limit` bounds the bytes that it holds from `source`. It never touches the memory itself, so it
    serves any device.
    """

    def __init__(self, source: Allocator, limit: int | None = None) -> None:
        check_type(source, Allocator, "an arena's source")
        if limit is not None and not (isinstance(limit, Integral) and limit >= 0):
            raise invalid_argument(f"an arena's limit is a count of bytes or None, not {limit!r}")
        super().__init__(source.device, source.alignment)
        self.source = source
        self.limit = None if limit is None else int(limit)
        self._lock = threading.Lock()
        self._numbers = itertools.count()
        self._regions: dict[int, _Region] = {}
        self._holes: list[_Span] = []  # sorted
        # The collector may run while this thread holds the lock, so it only leaves a note here.
        self._freed: deque[_Span] = deque()
        self._in_use = self._peak = self._reserved = 0
        _arenas.add(self)

    def stats(self) -> ArenaStats:
        with self._lock:
            self._merge_freed()
            return ArenaStats(self._in_use, self._peak, self._reserved)

    def shrink(self) -> int:
        """Give every region with no block in use back to the source. Returns the bytes given."""
        with self._lock:
            self._merge_freed()
            return self._release_idle()

    def reserve(self, nbytes: int) -> Any:
        return self.source.reserve(nbytes)

    def view(self, buffer: Buffer, dtype: DType, shape: Shape) -> Any:
        return self.source.view(buffer, dtype, shape)

    def adopt(self, foreign: Any) -> tuple[Buffer, DType, Shape]:
        return self.source.adopt(foreign)

    def _allocate(self, nbytes: int) -> Buffer:
        size = nbytes + -nbytes % self.alignment
        with self._lock:
            self._merge_freed()
            hole = self._find_room(size)
            self._remove_hole(hole)
            if hole.size > size:
                self._add_hole(_Span(hole.size - size, hole.region, hole.offset + size))
            self._in_use += size
            self._peak = max(self._peak, self._in_use)
            region = self._regions[hole.region].buffer
        block = Buffer(self, region.memory, region.offset + hole.offset, nbytes)
        weakref.finalize(block, self._freed.append, hole._replace(size=size)).atexit = False
        return block

    def _find_room(self, size: int) -> _Span:
        # A small block in the region of one huge request would keep shrink() from freeing it.
        if hole := self._best_fit(size, largest_region=max(_LARGEST_SHARED_REGION, 16 * size)):
            return hole
        try:
            return self._grow(size)
        except (Error, MemoryError):
            if hole := self._best_fit(size, largest_region=sys.maxsize):
                return hole
            raise

    def _best_fit(self, size: int, largest_region: int) -> _Span | None:
        for index in range(bisect.bisect_left(self._holes, (size,)), len(self._holes)):
            hole = self._holes[index]
            if self._regions[hole.region].buffer.nbytes <= largest_region:
                return hole
        return None

    def _grow(self, size: int) -> _Span:
        # Without this, ever larger requests would leave a trail of regions too small to reuse.
        self._release_idle(below=size)
        room = sys.maxsize if self.limit is None else self.limit - self._reserved
        if self.limit is not None and size > room:
            raise MemoryError(
                f"the arena is limited to {format_bytes(self.limit)}, "
                f"{format_bytes(self._in_use)} are in use, and blocks are multiples of "
                f"{self.alignment} bytes"
            )
        generous = min(max(self._reserved, _SMALLEST_REGION), _LARGEST_SHARED_REGION, room)
        try:
            buffer = self.source.allocate(max(size, generous - generous % self.alignment))
        except Error as error:
            if error.status.code is not StatusCode.OUT_OF_MEMORY:
                raise
            self._release_idle()
            buffer = self.source.allocate(size)
        hole = _Span(buffer.nbytes, next(self._numbers), 0)
        self._regions[hole.region] = _Region(buffer)
        self._reserved += hole.size
        self._add_hole(hole)
        return hole

    def _release_idle(self, below: int = sys.maxsize) -> int:
        before = self._reserved
        for number, region in list(self._regions.items()):
            size = region.buffer.nbytes
            if size < below and region.starting_at.get(0) == size:
                self._remove_hole(_Span(size, number, 0))
                del self._regions[number]
                self._reserved -= size
        return before - self._reserved

    def _merge_freed(self) -> None:
        while self._freed:
            size, number, start = self._freed.popleft()
            self._in_use -= size
            region, end = self._regions[number], start + size
            if before := region.ending_at.get(start):
                start -= before
                self._remove_hole(_Span(before, number, start))
            if after := region.starting_at.get(end):
                self._remove_hole(_Span(after, number, end))
                end += after
            self._add_hole(_Span(end - start, number, start))

    # A hole enters the three indexes in one order and leaves them in the other. If Ctrl-C or a
    # fork cuts an update short, a block may be lost, but none is ever handed out twice.

    def _add_hole(self, hole: _Span) -> None:
        region = self._regions[hole.region]
        region.starting_at[hole.offset] = hole.size
        region.ending_at[hole.offset + hole.size] = hole.size
        bisect.insort(self._holes, hole)

    def _remove_hole(self, hole: _Span) -> None:
        index = bisect.bisect_left(self._holes, hole)
        if self._holes[index : index + 1] == [hole]:
            del self._holes[index]
        region = self._regions[hole.region]
        region.ending_at.pop(hole.offset + hole.size, None)
        del region.starting_at[hole.offset]

    def __repr__(self) -> str:
        return f"<Arena over {self.source!r}>"


def shrink_from_finalizer(arena: Arena) -> None:
    """Shrink, unless the arena is busy: the collector may run while this thread holds its lock."""
    if not arena._lock.locked():
        arena.shrink()


_arenas: weakref.WeakSet[Arena] = weakref.WeakSet()


def _unlock_after_fork() -> None:
    """A thread that held an arena's lock does not exist in the child."""
    for arena in _arenas:
        arena._lock = threading.Lock()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_unlock_after_fork)
