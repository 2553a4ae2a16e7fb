"""The one arena that the process shares for each kind of memory."""

from __future__ import annotations

from ortlite.allocators.arena import Arena
from ortlite.allocators.device import open_allocator, open_pinned_allocator
from ortlite.devices.discovery import DRIVERS
from ortlite.framework.allocator import HOST, Allocator
from ortlite.framework.device import CPU, Device
from ortlite.framework.status import invalid_argument

_PINNED = Device("pinned")
_shared: dict[Device, Arena] = {}


def get_allocator(name: str | Device = "cpu") -> Arena:
    """The shared arena of "cpu", "pinned", or a device such as "opencl" or "cuda:1".

    If the device cannot be opened, the Error says what to install.
    """
    device = Device.parse(name)
    # Of two threads that get here at once, setdefault gives both the same arena.
    return _shared.get(device) or _shared.setdefault(device, Arena(_open(device)))


def _open(device: Device) -> Allocator:
    if device == CPU:
        return HOST
    if device == _PINNED:
        return open_pinned_allocator()
    if device.kind in DRIVERS:
        return open_allocator(device)
    raise invalid_argument(
        f"there is no allocator named '{device}'; "
        "the names are 'cpu', 'pinned', 'opencl:N' and 'cuda:N'"
    )
