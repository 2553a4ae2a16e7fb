"""ONNX Runtime's way to name a device."""

from __future__ import annotations

from dataclasses import dataclass

from ortlite.compat.errors import InvalidArgument
from ortlite.framework.device import CPU, Device


@dataclass(frozen=True)
class OrtDevice:
    """Make one with `OrtDevice.make`."""

    _device: Device

    @staticmethod
    def make(ort_device_name: str, device_id: int) -> OrtDevice:
        """The name is "cpu", "cuda" or "opencl"."""
        return OrtDevice(named_device(ort_device_name, device_id))

    def device_id(self) -> int:
        return self._device.index

    def device_type(self) -> int:
        """0 for the CPU, 1 for a GPU."""
        return 0 if self._device.is_host else 1


def named_device(device_type: str, device_id: int | None) -> Device:
    if device_type == "cpu":
        return CPU
    if device_type not in ("cuda", "opencl"):
        raise InvalidArgument(f"{device_type!r} is no device type; use 'cpu', 'cuda' or 'opencl'")
    return Device(device_type, device_id or 0)
