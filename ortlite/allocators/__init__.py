"""Host, pinned and device memory, and the arena that reuses it."""

from ortlite.allocators.arena import Arena, ArenaStats
from ortlite.allocators.shared import get_allocator
from ortlite.framework.allocator import Allocator, Buffer, HostAllocator, set_allocation_limit

__all__ = [
    "Allocator",
    "Arena",
    "ArenaStats",
    "Buffer",
    "HostAllocator",
    "get_allocator",
    "set_allocation_limit",
]
