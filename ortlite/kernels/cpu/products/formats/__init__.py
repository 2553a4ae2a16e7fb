"""The formats that a weight can be packed in: one file each, with one subclass of `Packing`.

To add a format, add a file here that names its class `FORMAT`. Weights then take it where its cost
is the lowest, and tests/kernels/cpu/test_formats.py tests it.
"""

from __future__ import annotations

import functools
import importlib
import pkgutil

from ortlite.kernels.cpu.products.format import Packing


@functools.cache
def all_formats() -> tuple[type[Packing], ...]:
    names = sorted(module.name for module in pkgutil.iter_modules(__path__))
    return tuple(importlib.import_module(f"{__name__}.{name}").FORMAT for name in names)
