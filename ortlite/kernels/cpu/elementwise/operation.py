"""Binding an expression: on its own, or as the epilogue of another kernel's tile."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ortlite.codegen.script import Call, Linear, Stage
from ortlite.codegen.target import current_target
from ortlite.framework.arrays import Shape, address_of
from ortlite.kernels.cpu.binder import Binder
from ortlite.kernels.cpu.elementwise.formulas import REDUCTIONS
from ortlite.kernels.cpu.elementwise.loops import (
    Form,
    Inner,
    Variation,
    elementwise_kernel,
    has_long_chain,
)
from ortlite.kernels.cpu.layout.copying import Types, copy_call
from ortlite.kernels.cpu.operation import InputAxes, Operation, Pattern
from ortlite.kernels.cpu.tiling import PANEL, Tile, Tiling
from ortlite.plan.expression import Expression
from ortlite.plan.sizes import larger
from ortlite.plan.views import (
    FLOAT32,
    UnbindableError,
    View,
    as_matrices,
    broadcast_shapes,
    merge_axes,
)


class Elementwise(Operation):
    """The result keeps the layout of the largest operand. Operands may be stored as integers.

    Attributes:
        stored_as: The type of a result that stays in its region. Bytes are for 8-bit codes.
    """

    stored_as = FLOAT32

    def __init__(self, expression: Expression) -> None:
        self.expression = expression
        self._literals = address_of(expression.literals)

    def pattern(self) -> Pattern:
        expression = self.expression
        form = expression.terms, expression.rank, expression.axis, expression.bounds
        return Pattern((form, self.stored_as), [self._literals])

    def literals(self, binder: Binder) -> Linear:
        return Linear(0, slot=binder.slot_at(self._literals))

    def input_axes(self, ranks: Sequence[int], axis: int) -> InputAxes:
        if axis == self.expression.axis:
            raise UnbindableError("it reduces along that axis")
        return [axis] * len(ranks)

    def result_shape(self, shapes: Sequence[Shape]) -> Shape:
        """The shape that the loops cover."""
        if not self.expression.takes(shapes):
            raise UnbindableError("a gain or a bias has a larger shape than its input")
        return broadcast_shapes((1,) * self.expression.rank, *shapes)

    def is_collapsed(self, shapes: Sequence[Shape]) -> bool:
        """Whether the result has length 1 along the reductions' axis, while an operand has more."""
        axis = self.expression.axis
        assert axis is not None
        operands = [len(shape) >= -axis and shape[axis] > 1 for shape in shapes]
        if not any(operands):
            return False
        spans: list[bool] = []
        for name, arguments, _, number in self.expression.terms:
            if name in REDUCTIONS and not spans[arguments[0]]:
                # Its loop would count one element many times.
                raise UnbindableError("it reduces an axis of length 1 that is broadcast later")
            inherited = name not in REDUCTIONS and any(spans[each] for each in arguments)
            spans.append(operands[number] if name == "operand" else inherited)
        return not spans[-1]

    def bind(self, binder: Binder, inputs: Sequence[View], *, leaves: bool) -> View:
        shapes = [view.shape for view in inputs]
        shape = self.result_shape(shapes)
        operands = [view.broadcast_to(shape) for view in inputs]
        model = max(operands, key=lambda view: view.unbroadcast().size)
        axis = -1 if self.expression.axis is None else self.expression.axis + len(shape)
        collapsed = axis >= 0 and self.is_collapsed(shapes)
        kept = (*shape[:axis], 1, *shape[axis + 1 :]) if collapsed else shape
        result = binder.allocate_like(model, kept, FLOAT32 if leaves else self.stored_as)

        binder.may_overwrite(operands, result)
        order = model.memory_order()
        if shape:
            operands = [binder.along(view, order[-1]) for view in operands]
        views = [result.broadcast_to(shape), *operands]
        groups = merge_axes(views, order, apart=axis)
        inner: Inner = "lanes" if axis < 0 or groups[-1] == [axis] else "rows"
        if inner == "rows":
            groups.remove([axis])
            groups.insert(-1, [axis])
        views = as_matrices(views, groups)

        tiling = _tiling(views[0].shape, None if axis < 0 else inner)
        tiles = [tiling.tile(view) for view in views]
        padded = binder.is_padded(tiles[0], tiling)
        types = [view.dtype for view in views]
        call = self.call(
            binder, tiles[0], tiles[1:], tiling, inner, types, collapsed=collapsed, padded=padded
        )
        binder.stages.append(Stage(tiling.grid, [call]))
        return result

    def call(
        self,
        binder: Binder,
        result: Tile,
        operands: Sequence[Tile],
        tiling: Tiling,
        inner: Inner = "lanes",
        types: Sequence[np.dtype[Any]] = (),
        *,
        collapsed: bool = False,
        padded: bool = False,
    ) -> Call:
        """Compute one tile. The lanes of each operand must be adjacent, or all the same one.

        `types` are those of the result and the operands, if any is not float32.
        """
        variations = [
            Variation(inner == "rows" and t.row_stride != 0, t.lane_stride != 0) for t in operands
        ]
        stored = () if all(dtype == FLOAT32 for dtype in types) else tuple(types)
        form = Form(tuple(variations), inner, collapsed, padded, stored)
        arguments = [tiling.rows, tiling.lanes, self.literals(binder), *result[:2]]
        for tile in operands:
            arguments += (tile.address, tile.row_stride)
        return Call(elementwise_kernel(self.expression.terms, form), arguments)


def _tiling(shape: Shape, reduced: Inner | None) -> Tiling:
    vector = current_target().lanes
    *_, rows, lanes = shape
    if reduced is None:
        return Tiling.for_streaming(shape, vector)
    if reduced == "lanes":
        return Tiling(shape, larger(8192 // lanes, 1), lanes)
    return Tiling(shape, rows, PANEL * larger(128 // rows, 1))


class Epilogue(NamedTuple):
    """Elementwise work on the sums of a product, which are its first operand. There may be none."""

    operation: Elementwise | None = None
    operands: Sequence[View] = ()

    @property
    def hides_misses(self) -> bool:
        """Whether it computes for so long that its own prefetches of the result are in time."""
        return self.operation is not None and has_long_chain(self.operation.expression.terms)

    def fits(self, shape: Shape) -> bool:
        """Whether the result has the product's `shape`, so that it can be done tile by tile."""
        shapes = [shape, *[view.shape for view in self.operands]]
        return self.operation is None or self.operation.result_shape(shapes) == shape

    def after(self, binder: Binder, sums: View, *, leaves: bool = False) -> View:
        """Do it as a stage of its own."""
        if self.operation is None:
            return sums
        return self.operation.bind(binder, [sums, *self.operands], leaves=leaves)

    def calls(
        self,
        binder: Binder,
        tiling: Tiling,
        sums: Tile,
        result: Tile,
        types: Types = (FLOAT32, FLOAT32),
    ) -> list[Call]:
        """Take a task's `sums`, which may be overwritten, to `result`, which may be `sums`.

        The operands must have the shape that `tiling` cuts. `types` are those of the two tiles.
        """
        calls = []
        if self.operation is not None:
            views = [binder.along(view, -1) for view in self.operands]
            written, dtype = (result, types[1]) if result.lane_stride == 1 else (sums, FLOAT32)
            tiles, padded = [sums, *map(tiling.tile, views)], binder.is_padded(written, tiling)
            stored = [dtype, types[0], *(view.dtype for view in views)]
            calls.append(
                self.operation.call(binder, written, tiles, tiling, types=stored, padded=padded)
            )
            sums, types = written, (dtype, types[1])
        if sums != result:
            padded = binder.is_padded(result, tiling)
            calls.append(copy_call(sums, result, tiling.rows, tiling.lanes, padded, types))
        return calls
