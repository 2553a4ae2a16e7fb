"""The operations that read integers: an embedding's rows, and a mask as floats.

They are small, but as NumPy steps they would be a large share of a short input's time.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import numpy.typing as npt

from ortlite.codegen.builder import Code
from ortlite.codegen.jit import generated
from ortlite.codegen.script import FAULT, Call, Linear, Stage
from ortlite.kernels.cpu.binder import Binder
from ortlite.kernels.cpu.operation import InputAxes, Operation
from ortlite.kernels.cpu.tiling import Tiling
from ortlite.plan.views import UnbindableError, View, as_matrices, merge_axes


class Lookup(Operation):
    """Gather along the first axis of a contiguous matrix. An index out of range is a fault."""

    reason = "generated kernel that copies the rows"

    def __init__(self, index_type: np.dtype[np.integer]) -> None:
        self._index_type = index_type

    def input_type(self, position: int) -> npt.DTypeLike:
        return (np.float32, self._index_type)[position]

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
        call = Call(_copy_rows_at(self._index_type), [*source, *tiles, Linear(0, slot=FAULT)])
        binder.stages.append(Stage(tiling.grid, [call]))
        return result


class IntegerCast(Operation):
    reason = "generated kernel that converts integers"

    def __init__(self, source_type: np.dtype[np.integer]) -> None:
        self._source_type = source_type

    def input_type(self, position: int) -> npt.DTypeLike:
        return self._source_type

    def input_axes(self, ranks: Sequence[int], axis: int) -> InputAxes:
        return [axis]

    def bind(self, binder: Binder, inputs: Sequence[View], *, leaves: bool) -> View:
        result = binder.allocate(inputs[0].shape)
        views = [result, *inputs]
        floats, integers = as_matrices(views, merge_axes(views, range(result.ndim)))
        tiling = Tiling.for_streaming(floats.shape, 1)
        tiles = *tiling.tile(integers), *tiling.tile(floats)[:2], tiling.rows, tiling.lanes
        binder.stages.append(Stage(tiling.grid, [Call(_convert(self._source_type), tiles)]))
        return result


@generated
def _copy_rows_at(code: Code, index_type: np.dtype[np.integer]) -> None:
    table, count, width = code.floats(), code.integer(), code.integer()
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
            (copy + lane).store((source + lane).load(code.lanes, mask), mask)


@generated
def _convert(code: Code, source_type: np.dtype[np.integer]) -> None:
    source, source_row, source_lane = code.integers(source_type), code.integer(), code.integer()
    result, result_row = code.floats(), code.integer()
    rows, lanes = code.integer(), code.integer()
    with code.loop(0, rows) as row, code.loop(0, lanes) as lane:
        integer = source[row * source_row + lane * source_lane]
        result[row * result_row + lane] = integer.to_float()
