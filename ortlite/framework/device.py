"""Where memory is."""

from __future__ import annotations

import re
from dataclasses import dataclass

from ortlite.framework.status import invalid_argument


@dataclass(frozen=True)
class Device:
    """A kind of memory ("cpu", "opencl", "cuda" or a user's own), and which one of that kind."""

    kind: str
    index: int = 0

    def __post_init__(self) -> None:
        if not isinstance(self.kind, str) or not re.fullmatch(r"\w+", self.kind):
            raise invalid_argument(
                f"a device's kind is one word, not {self.kind!r}; Device.parse reads 'cuda:1'"
            )
        if not isinstance(self.index, int) or self.index < 0:
            raise invalid_argument(f"a device's index is an int from 0, not {self.index!r}")

    @staticmethod
    def parse(name: str | Device) -> Device:
        """The device that a name such as "cpu", "opencl" or "cuda:1" stands for."""
        if isinstance(name, Device):
            return name
        match = re.fullmatch(r"(\w+)(?::([0-9]{1,9}))?", name) if isinstance(name, str) else None
        if match is None:
            raise invalid_argument(f"{name!r} names no device; write 'cpu', 'opencl' or 'cuda:0'")
        return Device(match[1].lower(), int(match[2] or 0))

    @property
    def is_host(self) -> bool:
        return self.kind == "cpu"

    def __str__(self) -> str:
        return "cpu" if self == CPU else f"{self.kind}:{self.index}"


CPU = Device("cpu")
