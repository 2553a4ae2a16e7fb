"""The operations that read or write other types than float32: embeddings, and Casts.

They are small, but as NumPy steps they would be a large share of a short input's time.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from ortlite.codegen.builder import Code
from ortlite.codegen.jit import generated
from ortlite.codegen.script import FAULT, Call, Linear, Stage
from ortlite.kernels.cpu.binder import Binder
from ortlite.kernels.cpu.operation import InputAxes, Operation
from ortlite.kernels.cpu.tiling import Tiling
from ortlite.plan.views import FLOAT32, UnbindableError, View, as_matrices, merge_axes


class Lookup(Operation):
    """Gather along the first axis of a contiguous matrix. An index out of range is a fault."""

    reason = "generated kernel that copies the rows"

    def __init__(self, table_type: np.dtype[Any], index_type: np.dtype[Any]) -> None:
        self._types = table_type, index_type

    def input_type(self, position: int) -> npt.DTypeLike:
        return self._types[position]

    def input_axes(self, ranks: Sequence[int], axis: int) -> InputAxes:
        if axis == -1:
            raise UnbindableError("a table's rows cannot be cut")
        return [None, axis + 1]

    def bind(self, binder: Binder, inputs: Sequence[View], *, leaves: bool) -> View:
        table, indices = inputs
        count, width = table.shape
        result = binder.allocate((*indices.shape, width))
        views = [result, indices._replace(shape=result.shape, strides=(*indices.strides, 0))]
        rows, picks = as_matrices(views, merge_axes(views, range(result.ndim), apart=indices.ndim))
        tiling = Tiling.for_streaming(rows.shape, width)  # whole rows
        source = Linear(table.offset, slot=table.slot), count, width
        tiles = *tiling.tile(picks)[:2], tiling.tile(rows).address, tiling.rows
        call = Call(_copy_rows_at(*self._types), [*source, *tiles, Linear(0, slot=FAULT)])
        binder.stages.append(Stage(tiling.grid, [call]))
        return result


class Conversion(Operation):
    """A copy in another element type. What a broadcast repeats is converted once."""

    def __init__(self, source_type: np.dtype[Any], result_type: np.dtype[Any]) -> None:
        self._source_type, self._result_type = source_type, result_type
        self.reason = f"generated kernel that converts {source_type.name} to {result_type.name}"

    def input_type(self, position: int) -> npt.DTypeLike:
        return self._source_type

    def input_axes(self, ranks: Sequence[int], axis: int) -> InputAxes:
        return [axis]

    def bind(self, binder: Binder, inputs: Sequence[View], *, leaves: bool) -> View:
        (whole,) = inputs
        source = whole if leaves else whole.unbroadcast()
        keeps_order = not leaves and self._result_type == FLOAT32
        order = source.memory_order() if keeps_order else None
        result = binder.allocate(source.shape, order, dtype=self._result_type)
        binder.copy(source, result)
        return result.broadcast_to(whole.shape)


@generated
def _copy_rows_at(code: Code, table_type: np.dtype[Any], index_type: np.dtype[Any]) -> None:
    table, count, width = code.elements(table_type), code.integer(), code.integer()
    indices, index_stride = code.integers(index_type), code.integer()
    result, rows, fault = code.floats(), code.integer(), code.integers()
    with code.loop(0, rows) as row:
        given = indices[row * index_stride]
        index = (given + count).where(given < 0, given)
        is_valid = (index >= 0) & (index < count)
        with code.when(~is_valid):
            fault[0] = 1
        source, copy = table + index.where(is_valid, 0) * width, result + row * width
        for lane, mask in code.vectors(width):
            (copy + lane).store((source + lane).load_floats(code.lanes, mask), mask)
