"""ONNX Runtime's functions of the whole process."""

from __future__ import annotations

from ortlite.runtime.device_providers import available_providers


def get_available_providers() -> list[str]:
    """The providers that work here, best first. This starts their drivers."""
    return available_providers()


def get_device() -> str:
    """Where CUDA can be used, "GPU"; elsewhere "CPU"."""
    return "GPU" if "CUDAExecutionProvider" in available_providers() else "CPU"


def set_default_logger_severity(severity: int, /) -> None:
    """No effect: ortlite has no log. It warns through Python's `warnings`."""


def set_default_logger_verbosity(verbosity: int, /) -> None:
    """No effect: ortlite has no log."""


def disable_telemetry_events() -> None:
    """No effect: ortlite has no telemetry."""


def preload_dlls(
    cuda: bool = True, cudnn: bool = True, msvc: bool = True, directory: str | None = None
) -> None:
    """No effect: CuPy finds CUDA's libraries."""
