"""From the C text in source/ to kernels queued on a device, and the memory that they work in."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources
from typing import Any, TypeAlias

import numpy as np

from ortlite.allocators import get_allocator
from ortlite.data_transfer import default_manager
from ortlite.devices.discovery import get_driver
from ortlite.devices.driver import GROUP_SIZE, WARP, Argument, Pointer
from ortlite.framework.arrays import Array, Shape
from ortlite.framework.device import Device
from ortlite.framework.element_types import DType
from ortlite.framework.rounding import divide_up
from ortlite.framework.status import not_implemented
from ortlite.framework.tensor import Tensor

WARPS = GROUP_SIZE // WARP
MAX_RANK = 8
MAX_ELEMENTS = 2**31 - 2**16  # kernels count in ints, and their last group overshoots

FLOAT32, INT32 = np.dtype(np.float32), np.dtype(np.int32)
C_TYPES: dict[DType, str] = {
    FLOAT32: "float",
    np.dtype(np.float64): "double",
    INT32: "int",
    np.dtype(np.int64): "int64",
}

Operand: TypeAlias = Tensor | int | np.generic | Array | None

_AXES = np.dtype([("at", np.int32, MAX_RANK)])


@dataclass(frozen=True)
class Source:
    """One file of source/, specialised. Each is compiled once for each device."""

    file: str
    dtype: DType = FLOAT32
    defines: tuple[tuple[str, int], ...] = ()
    appendix: str = ""

    def text(self) -> str:
        if self.dtype not in C_TYPES:
            types = ", ".join(dtype.name for dtype in C_TYPES)
            raise not_implemented(f"device kernels take {types}, not {self.dtype}")
        defines = [("GROUP_SIZE", GROUP_SIZE), ("ELEMENT", C_TYPES[self.dtype]), *self.defines]
        folder = resources.files("ortlite.kernels.device") / "source"
        files = [(folder / name).read_text("utf-8") for name in ("prelude.h", self.file)]
        lines = [f"#define {name} {value}" for name, value in defines]
        return "\n".join([*lines, *files, self.appendix, ""])


@functools.cache
def _program(device: Device, source: Source) -> Any:
    return get_driver(device).compile(source.text())


@functools.cache
def _kernel(device: Device, source: Source, name: str) -> Any:
    return get_driver(device).kernel(_program(device, source), name)


def launch(
    device: Device,
    source: Source,
    name: str,
    groups: int,
    *arguments: Operand,
) -> None:
    """Queue a kernel. None is a buffer that it will not read."""
    if groups:
        values = [_argument(argument) for argument in arguments]
        get_driver(device).launch(_kernel(device, source, name), groups, values)


def _argument(value: Operand) -> Argument:
    if isinstance(value, Tensor):
        check_size(value.size)
        return Pointer.to(value.buffer)
    if isinstance(value, int):
        check_size(value)
        return np.int32(value)
    return Pointer(None) if value is None else value


def check_size(count: int) -> None:
    if count > MAX_ELEMENTS:
        raise not_implemented(
            f"device kernels count up to {MAX_ELEMENTS:,} elements, and this has {count:,}; "
            "use a smaller batch, or the CPU"
        )


def axes(values: Sequence[int], unused: int = 0) -> Array:
    """The kernels' `Axes`, from sizes or strides in NumPy's order."""
    if len(values) > MAX_RANK:
        raise not_implemented(f"device kernels take {MAX_RANK} axes, not {len(values)}")
    check_size(max(values, default=0))
    return np.array([([*reversed(values), *[unused] * (MAX_RANK - len(values))],)], _AXES)


def groups_for(items: int) -> int:
    return divide_up(items, GROUP_SIZE)


def empty(shape: Shape, dtype: DType, device: Device) -> Tensor:
    return Tensor.empty(shape, dtype, get_allocator(device))


def clone(tensor: Tensor) -> Tensor:
    return default_manager().clone_tensor(tensor, get_allocator(tensor.device)).value
