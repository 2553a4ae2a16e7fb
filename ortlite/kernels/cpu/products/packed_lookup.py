"""An embedding whose table is a packed weight, so that a tied one is held once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from ortlite.codegen.builder import Code
from ortlite.codegen.jit import Kernel, generated
from ortlite.codegen.script import FAULT, Argument, Call, Linear, Stage
from ortlite.framework.arrays import address_of
from ortlite.graph.ir import Constant
from ortlite.kernels.cpu.binder import Binder
from ortlite.kernels.cpu.operation import InputAxes, Operation
from ortlite.kernels.cpu.products.format import Packing
from ortlite.kernels.cpu.products.formats.low_bits import LowBits
from ortlite.kernels.cpu.products.packing import PackedWeight
from ortlite.kernels.cpu.tiling import Tiling
from ortlite.plan.views import UnbindableError, View, as_matrices, merge_axes


class PackedLookup(Operation):
    """The rows of a Dense or LowBits weight at the indices. One out of range is a fault."""

    reason = "generated kernel that copies the rows of a packed table"

    def __init__(
        self,
        names: Sequence[str],
        weight: PackedWeight,
        index_type: np.dtype[Any],
        as_stored: Callable[[Packing], Sequence[Constant]],
    ) -> None:
        """`as_stored` turns its packing into the constants that have those `names`."""
        self._names, self.weight, self._as_stored = names, weight, as_stored
        self._index_type = index_type

    def input_type(self, position: int) -> npt.DTypeLike:
        return self._index_type

    def input_axes(self, ranks: Sequence[int], axis: int) -> InputAxes:
        if axis == -1:
            raise UnbindableError("a table's rows cannot be cut")
        return [axis + 1]

    def weights(self) -> dict[str, PackedWeight]:
        return dict.fromkeys(self._names, self.weight)

    def unpacked(self) -> dict[str, Constant]:
        stored = self._as_stored(self.weight.packing())
        return dict(zip(self._names, stored, strict=True))

    def bind(self, binder: Binder, inputs: Sequence[View], *, leaves: bool) -> View:
        (indices,), packing = inputs, self.weight.packing()
        count, depth, dtype, *_ = packing.traits
        result = binder.allocate((*indices.shape, depth))
        views = [result, indices._replace(shape=result.shape, strides=(*indices.strides, 0))]
        rows, picks = as_matrices(views, merge_axes(views, range(result.ndim), apart=indices.ndim))
        tiling = Tiling.for_streaming(rows.shape, depth)  # whole rows
        arguments: dict[str, Argument] = {"count": count, "depth": depth, **packing.numbers}
        for name, array in packing.arrays.items():
            arguments[name] = Linear(0, slot=binder.slot_at(address_of(array)))
        copier = packing.row_copier() if isinstance(packing, LowBits) else _copy_dense_row(dtype)
        kernel = _copy_rows_by(copier, self._index_type)
        tiles = *tiling.tile(picks)[:2], tiling.tile(rows).address, tiling.rows
        call = Call(kernel, kernel.arranged(arguments, [*tiles, Linear(0, slot=FAULT)]))
        binder.stages.append(Stage(tiling.grid, [call]))
        return result


@generated
def _copy_rows_by(code: Code, copier: Kernel, index_type: np.dtype[Any]) -> None:
    indices, index_stride = code.integers(index_type), code.integer()
    result, rows, fault = code.floats(), code.integer(), code.integers()
    count, depth = code.integer("count"), code.integer("depth")
    with code.loop(0, rows) as row:
        given = indices[row * index_stride]
        index = (given + count).where(given < 0, given)
        is_valid = (index >= 0) & (index < count)
        with code.when(~is_valid):
            fault[0] = 1
        code.call_by_name(copier, {"row": index.where(is_valid, 0), "result": result + row * depth})


@generated
def _copy_dense_row(code: Code, dtype: np.dtype[Any]) -> None:
    row, result, depth = code.integer("row"), code.floats(name="result"), code.integer("depth")
    values, block = code.floats(dtype, "values"), code.integer("block")
    all_rows = code.integer("all_rows")
    with code.loop(0, depth, block) as first:
        source = values + first * all_rows + row * block
        for lane, mask in code.vectors((depth - first).at_most(block)):
            (result + first + lane).store((source + lane).load(code.lanes, mask), mask)
