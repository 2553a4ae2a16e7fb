"""What a region's plans take from its inputs: layouts, shapes and parameters."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ortlite.framework.allocator import allocation_limit
from ortlite.kernels.cpu.binder import layout_of
from ortlite.lowering.cpu.region_binding import BoundRegion, Inputs, Mode, RegionBinder
from ortlite.lowering.size_ranges import SizeRanges
from ortlite.plan.pending import array_of


class Plans:
    def __init__(self, binder: RegionBinder) -> None:
        self._binder, self._ranges = binder, SizeRanges[BoundRegion]()

    def bind(self, values: Mapping[str, Any], mode: Mode, unwanted: frozenset[str]) -> BoundRegion:
        binder = self._binder
        parts: list[Any] = [layout_of(values[name]) for name in binder.by_layout]
        parts += [values[name].shape for name in binder.by_shape]
        parts += [values[name].ravel().tolist() for name in binder.by_items]
        given = [values[name].copy() for name in binder.by_value]

        def bind(parts: list[Any], given: list[Any]) -> BoundRegion:
            return binder.bind(self._inputs(values, parts, given), mode, unwanted)

        return self._ranges.bind((mode, unwanted, allocation_limit()), parts, given, bind)

    def forget(self) -> None:
        self._ranges.forget()

    def _inputs(self, values: Mapping[str, Any], parts: list[Any], given: list[Any]) -> Inputs:
        binder, rest = self._binder, iter(parts)
        layouts = {name: (next(rest), values[name].dtype) for name in binder.by_layout}
        shapes = {name: tuple(next(rest)) for name in binder.by_shape}
        arrays = {
            name: array_of(next(rest), values[name].dtype, values[name].shape)
            for name in binder.by_items
        }
        return Inputs(layouts, shapes, arrays | dict(zip(binder.by_value, given, strict=True)))
