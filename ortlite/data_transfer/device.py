"""Copies to, from and within the devices that have a driver."""

from __future__ import annotations

from ortlite.data_transfer.transfer import DataTransfer
from ortlite.devices.discovery import DRIVERS, get_driver
from ortlite.devices.driver import Pointer
from ortlite.framework.device import Device
from ortlite.framework.tensor import Tensor


class DeviceTransfer(DataTransfer):
    """Between the host and any device of one kind, or within one such device."""

    def __init__(self, kind: str) -> None:
        self._kind = kind

    def can_copy(self, source: Device, target: Device) -> bool:
        others = {device for device in (source, target) if not device.is_host}
        return [device.kind for device in others] == [self._kind]

    def copy(self, source: Tensor, target: Tensor) -> None:
        if source.device.is_host:
            get_driver(target.device).upload(Pointer.to(target.buffer), source.buffer.as_array())
            return
        driver, start = get_driver(source.device), Pointer.to(source.buffer)
        if target.device.is_host:
            driver.download(target.buffer.as_array(), start)
        elif target.buffer is not source.buffer:  # a reshaped view shares its buffer
            driver.copy(Pointer.to(target.buffer), start, source.nbytes)


def device_transfers() -> list[DataTransfer]:
    return [DeviceTransfer(kind) for kind in DRIVERS]
