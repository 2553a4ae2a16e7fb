"""The one driver of each device, started when first asked for."""

from __future__ import annotations

import os
import threading

from ortlite.devices.cuda import CUDADriver
from ortlite.devices.driver import Driver, unavailable
from ortlite.devices.opencl import OpenCLDriver
from ortlite.framework.device import Device
from ortlite.framework.status import invalid_argument

DRIVERS: dict[str, type[CUDADriver | OpenCLDriver]] = {"cuda": CUDADriver, "opencl": OpenCLDriver}

_started: dict[Device, tuple[Driver, int]] = {}  # each with the process that started it
_starting = threading.Lock()


def get_driver(device: Device) -> Driver:
    """Raises an Error that says what to install if the device is not there."""
    if device not in _started:
        if device.kind not in DRIVERS:
            raise invalid_argument(f"{device} has no driver; use {' or '.join(DRIVERS)}")
        with _starting:
            if device not in _started:
                _started[device] = DRIVERS[device.kind](device), os.getpid()
    driver, process = _started[device]
    if process != os.getpid():  # the driver's threads are gone, and a call would never return
        remedy = "start processes with multiprocessing's 'spawn' method"
        raise unavailable(device, "this process was forked after its driver started", remedy)
    return driver
