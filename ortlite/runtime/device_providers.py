"""Execution providers: ONNX Runtime's names for devices."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from ortlite.devices.discovery import get_driver
from ortlite.framework.device import Device
from ortlite.framework.status import Error, invalid_argument

# A name, or a name and its options, of which ortlite reads "device_id".
Provider: TypeAlias = str | tuple[str, Mapping[str, Any]]

CPU_PROVIDER = "CPUExecutionProvider"
_KINDS = {"CUDAExecutionProvider": "cuda", "OpenCLExecutionProvider": "opencl"}


def available_providers() -> list[str]:
    """The providers whose first device works here, best first. This starts their drivers."""
    working = [name for name in _KINDS if _fault(name, {}) is None]
    slower = [name for name in working if get_driver(_device(name, {})).is_cpu]
    return [*(name for name in working if name not in slower), CPU_PROVIDER, *slower]


def resolve_providers(providers: Sequence[Provider] | None) -> tuple[list[str], Device | None]:
    """The providers in use, and the first available one's device. Warns of each before it."""
    if isinstance(providers, str) or not isinstance(providers, Sequence | None):
        raise invalid_argument(f"providers is {providers!r}; pass a list of names")
    for name, options in [_split(provider) for provider in providers or ()]:
        if name == CPU_PROVIDER:
            break
        fault = _fault(name, options)
        if fault is None:
            return [name, CPU_PROVIDER], _device(name, options)
        warnings.warn(f"{name} is skipped: {fault}", stacklevel=4)
    return [CPU_PROVIDER], None


def _split(provider: object) -> tuple[str, Mapping[str, Any]]:
    match provider:
        case str(name):
            return name, {}
        case (str(name), Mapping() as options):
            return name, options
    raise invalid_argument(f"a provider is a name, or a name and a dict, not {provider!r}")


def _device(name: str, options: Mapping[str, Any]) -> Device:
    index = str(options.get("device_id", 0))
    if not index.isdecimal():
        raise invalid_argument(f"the device_id of {name} is {index!r}; pass a number from 0")
    return Device(_KINDS[name], int(index))


def _fault(name: str, options: Mapping[str, Any]) -> str | None:
    if name not in _KINDS:
        return f"ortlite has no such provider; it has {', '.join([*_KINDS, CPU_PROVIDER])}"
    device = _device(name, options)
    try:
        get_driver(device)
    except Error as error:
        return str(error)
    return None
