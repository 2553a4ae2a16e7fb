"""Nearest-neighbour Resize. Its NumPy kernel says what it means, on a plane of positions."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from ortlite.codegen.builder import Code
from ortlite.codegen.jit import generated
from ortlite.codegen.script import Call, Stage
from ortlite.framework.arrays import Array, Shape
from ortlite.kernels.cpu.binder import Binder
from ortlite.kernels.cpu.elementwise.operation import Epilogue
from ortlite.kernels.cpu.spatial.operation import AddStages, SpatialOperation
from ortlite.kernels.cpu.tiling import Tiling
from ortlite.plan.pending import derive
from ortlite.plan.sizes import larger
from ortlite.plan.views import UnbindableError, View

_TOGETHER = 4  # channels that share the loads of the positions
_TASK_ELEMENTS = 8192


class NearestResize(SpatialOperation):
    """`resize` must leave the batch and the channels as they are."""

    def __init__(self, resize: Callable[[Array], Array]) -> None:
        self._resize = resize

    def plan(self, x: Shape) -> tuple[Shape, AddStages]:
        count = math.prod(x[2:])
        if count > np.iinfo(np.int32).max:
            raise UnbindableError("a plane has too many positions for 32 bits")
        sources = derive(self._sources, x[2:])
        if not sources.size:
            raise UnbindableError("the result is empty")

        def add_stages(binder: Binder, x: View, epilogue: Epilogue, result: View) -> None:
            rows = _TOGETHER * larger(_TASK_ELEMENTS // (_TOGETHER * sources.size), 1)
            tiling = Tiling(result.shape, rows, sources.size)
            source, picked = tiling.tile(x), tiling.tile(result)
            table = binder.table(sources), sources.size
            call = Call(_pick(), [*source[:2], *picked[:2], tiling.rows, *table])
            calls = [call, *epilogue.calls(binder, tiling, picked, picked)]
            binder.stages.append(Stage(tiling.grid, calls))

        return (*x[:2], *sources.shape[2:]), add_stages

    def _sources(self, plane: Shape) -> Array:
        positions = np.arange(math.prod(plane), dtype=np.int32).reshape(1, 1, *plane)
        return np.ascontiguousarray(self._resize(positions))


@generated
def _pick(code: Code) -> None:
    source, source_channel = code.floats(), code.integer()
    result, result_channel = code.floats(), code.integer()
    rows, sources, count = code.integer(), code.integers(np.int32), code.integer()
    with code.loop(0, rows, _TOGETHER) as first:
        channels = [(first + n).at_most(rows - 1) for n in range(_TOGETHER)]
        pairs = [(source + n * source_channel, result + n * result_channel) for n in channels]
        with code.loop(0, count) as position:
            picked = sources[position]
            for old, new in pairs:
                new[position] = old[picked]
