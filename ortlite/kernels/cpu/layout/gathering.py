"""GatherElements with indices that follow from the shapes, as relative positions do."""

from __future__ import annotations

import numpy as np

from ortlite.codegen.builder import Code
from ortlite.codegen.jit import generated
from ortlite.codegen.script import Call, Stage
from ortlite.framework.arrays import Array
from ortlite.kernels.cpu.binder import Binder
from ortlite.kernels.cpu.tiling import Tiling
from ortlite.plan.pending import derive, now
from ortlite.plan.views import UnbindableError, View, as_matrices, check_room, merge_axes


def gather_elements(binder: Binder, view: View, indices: Array, axis: int) -> View:
    """The result has the layout of `view`."""
    if type(now(indices)) is not np.ndarray or not indices.size:
        raise UnbindableError("the indices are sparse or empty")
    if indices.ndim != view.ndim or not -view.ndim <= axis < view.ndim:
        raise UnbindableError("the indices' rank or the axis does not fit the data")
    axis, shape = axis % view.ndim, indices.shape
    if any(shape[other] > view.shape[other] for other in range(view.ndim) if other != axis):
        raise UnbindableError("the indices have a larger shape than the data")
    check_room(shape, "a gathered value")
    result = binder.allocate_like(view, shape)
    order = result.memory_order()
    table = derive(_offsets, indices, view.shape[axis], view.strides[axis], order)
    binder.table(table)
    offsets = binder.constant(table, np.int32).transpose([order.index(n) for n in range(view.ndim)])
    strides = (*view.strides[:axis], 0, *view.strides[axis + 1 :])
    views = [result, view._replace(shape=shape, strides=strides), offsets.broadcast_to(shape)]
    views = as_matrices(views, merge_axes(views, order))
    tiling = Tiling.for_streaming(views[0].shape, 1)
    tiles = [word for each in views for word in tiling.tile(each)]
    binder.stages.append(Stage(tiling.grid, [Call(_gather(), [tiling.rows, tiling.lanes, *tiles])]))
    return result


def _offsets(indices: Array, length: int, stride: int, order: list[int]) -> Array:
    """A table of 32-bit distances along the axis. It holds broadcast indices once."""
    distinct = indices[tuple(slice(None if step else 1) for step in indices.strides)]
    lowest, highest = distinct.min(), distinct.max()
    if lowest < -length or highest >= length or length * max(abs(stride), 1) >= 2**31:
        raise UnbindableError("an index is out of range, or too far for 32 bits")
    table = distinct.transpose(order).astype(np.int32, order="C")
    if lowest < 0:
        table %= length
    table *= stride
    return table


@generated
def _gather(code: Code) -> None:
    rows, lanes = code.integer(), code.integer()
    result, result_row, result_lane = code.floats(), code.integer(), code.integer()
    source, source_row, source_lane = code.floats(), code.integer(), code.integer()
    offsets, offset_row, offset_lane = code.integers(np.int32), code.integer(), code.integer()
    with code.loop(0, rows) as row, code.loop(0, lanes) as lane:
        offset = offsets[row * offset_row + lane * offset_lane]
        picked = source[row * source_row + lane * source_lane + offset]
        result[row * result_row + lane * result_lane] = picked
