"""From the C text in source/, and the text that is generated, to a device's kernels."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from importlib import resources
from typing import Any

import numpy as np

from ortlite.devices.driver import GROUP_SIZE, Driver
from ortlite.framework.element_types import DType
from ortlite.framework.status import not_implemented
from ortlite.plan.views import FLOAT32

INT32 = np.dtype(np.int32)
C_TYPES: dict[DType, str] = {
    FLOAT32: "float",
    np.dtype(np.float64): "double",
    INT32: "int",
    np.dtype(np.int64): "int64",
}


@dataclass(frozen=True)
class Source:
    """Files of source/, after definitions and generated text. No size is ever part of it."""

    files: tuple[str, ...]
    defines: tuple[tuple[str, int | str], ...] = ()
    generated: str = ""

    @staticmethod
    def of(
        *files: str, dtype: DType = FLOAT32, generated: str = "", **defines: int | str
    ) -> Source:
        if dtype not in C_TYPES:
            types = ", ".join(each.name for each in C_TYPES)
            raise not_implemented(f"device kernels take {types}, not {dtype}")
        defined = {"GROUP_SIZE": GROUP_SIZE, "ELEMENT": C_TYPES[dtype], **defines}
        return Source(files, tuple(defined.items()), generated)

    def text(self) -> str:
        defines = [f"#define {name} {value}" for name, value in self.defines]
        shared = ["prelude.h", "formulas.h"] if self.generated else ["prelude.h"]
        return "\n".join([*defines, *map(_read, shared), self.generated, *map(_read, self.files)])


@functools.cache
def _read(name: str) -> str:
    return (resources.files("ortlite.kernels.device") / "source" / name).read_text("utf-8")


@functools.cache
def program(driver: Driver, source: Source) -> Any:
    return driver.compile(source.text())


@functools.cache
def kernel(driver: Driver, source: Source, name: str) -> Any:
    return driver.kernel(program(driver, source), name)
