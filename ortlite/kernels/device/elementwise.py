"""Expressions: as kernels of their own, and as the epilogues through which other kernels store."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ortlite.devices.driver import GROUP_SIZE, WARP
from ortlite.framework.arrays import Array, Shape
from ortlite.framework.element_types import DType
from ortlite.framework.rounding import divide_up
from ortlite.framework.status import invalid_argument
from ortlite.kernels.device import formulas
from ortlite.kernels.device.layout import broadcast_shape, reshape, walk, without
from ortlite.kernels.device.programs import Source
from ortlite.kernels.device.script import Operand, Script, groups_for, lanes_for, struct
from ortlite.plan.expression import Expression, Term
from ortlite.plan.views import FLOAT32, View

IDENTITY = Expression((Term("operand"),), np.zeros(0, np.float32), 0, None)
_LONGEST_FOR_A_WARP = 2048
_COLUMNS_PER_THREAD = 4  # at least, in a short row


class Formula:
    """An expression with its C."""

    def __init__(self, expression: Expression = IDENTITY) -> None:
        self.expression = expression
        self.reduces = any(term.name in formulas.REDUCTIONS for term in expression.terms)
        self.code = (formulas.passes if self.reduces else formulas.formula)(expression)

    def shapes(self, operands: Sequence[Shape]) -> list[Shape]:
        """What each reduction takes in, and then the result."""
        expression, axis = self.expression, self.expression.axis or 0
        shapes: list[Shape] = []
        reduced = []
        for name, sources, _, number in expression.terms:
            shape = operands[number] if name == "operand" else ()
            shape = broadcast_shape(shape, *(shapes[source] for source in sources))
            if name in formulas.REDUCTIONS:
                shape = broadcast_shape(shape, (1,) * expression.rank)
                if len(shape) < -axis:
                    raise invalid_argument(f"axis {axis} is out of range for rank {len(shape)}")
                reduced.append(shape)
                shape = tuple(1 if at == axis else n for at, n in enumerate(shape, -len(shape)))
            shapes.append(shape)
        if not expression.takes(operands):
            raise invalid_argument("a bias or a gain does not broadcast to the result")
        return [*reduced, broadcast_shape(shapes[-1], (1,) * expression.rank)]


def places(shape: Shape, axis: int | None, views: Sequence[View | None]) -> Array:
    """The kernels' `Walk` over views that broadcast to `shape`, whose features are along `axis`."""
    strides = []
    for view in views:
        pairs = () if view is None else zip(view.shape, view.strides, strict=True)
        own = (0,) * len(shape) + tuple(0 if length == 1 else step for length, step in pairs)
        strides.append(own[len(own) - len(shape) :])
    if axis is None:
        return struct(*walk(shape, *strides), [0] * len(views))
    positions = (without(each, axis) for each in (shape, *strides))
    return struct(*walk(*positions), [each[axis] for each in strides])


@dataclass(frozen=True)
class Epilogue:
    """A formula of a kernel's sums, and its other operands."""

    formula: Formula
    operands: Sequence[View] = ()

    def source(self, *files: str, dtype: DType = FLOAT32, **defines: int) -> Source:
        text, _, count = self.formula.code
        files = ("walk.h", "finish.c", *files)
        return Source.of(*files, dtype=dtype, generated=text, PLACES=count + 1, **defines)

    def shape(self, sums: Shape) -> Shape:
        return self.formula.shapes([sums, *(view.shape for view in self.operands)])[-1]

    def arguments(self) -> list[Operand]:
        """For FORMULA_PARAMETERS."""
        return [*self.operands, *self.formula.code.numbers]

    def apply(self, script: Script, source: Source, x: View, parts: int = 1) -> View:
        """As a launch of its own. x is the first of `parts` contiguous arrays, which add up."""
        y = script.allocate(self.shape(x.shape), x.dtype)
        if y.size:
            geometry = places(y.shape, None, [y, x, *self.operands])
            arguments = x, parts, x.size * (parts > 1), y.size, y, geometry, 0, *self.arguments()
            script.launch(source, "apply", groups_for(y.size), *arguments)
        return y


NO_EPILOGUE = Epilogue(Formula())


class Sums:
    """Where a kernel's results go. Their features are along `axis`, if they have more than one.

    The kernel applies the epilogue as it stores them, unless they come in `parts`, are
    `unfinished`, or are fewer than the epilogue's results.
    """

    def __init__(
        self,
        script: Script,
        epilogue: Epilogue,
        shape: Shape,
        axis: int | None,
        dtype: DType = FLOAT32,
        *,
        parts: int = 1,
        unfinished: bool = False,
    ) -> None:
        self._script, self._epilogue, self._parts = script, epilogue, parts
        final = epilogue.shape(shape)
        is_enlarged = final != (1,) * (len(final) - len(shape)) + shape
        is_needed = epilogue.formula.expression is not IDENTITY
        self._is_bare = parts > 1 or is_enlarged or (unfinished and is_needed)
        self.view = script.allocate((parts, *shape) if self._is_bare else final, dtype)
        self._axis = None if axis is None else axis % len(shape) - len(shape)

    def arguments(self) -> list[Operand]:
        """For FINISH_PARAMETERS."""
        others = [None if self._is_bare else view for view in self._epilogue.operands]
        geometry = places(self.view.shape, self._axis, [self.view, None, *others])
        return [self.view, geometry, int(self._is_bare), *self._epilogue.arguments()]

    def finish(self, source: Source) -> View:
        if not self._is_bare:
            return self.view
        first = self.view.transpose(range(1, self.view.ndim))
        return self._epilogue.apply(self._script, source, first, self._parts)


def evaluate(script: Script, formula: Formula, operands: Sequence[View]) -> View:
    first, *others = operands
    if not formula.reduces:
        epilogue = Epilogue(formula, others)
        return epilogue.apply(script, epilogue.source(), first)
    axis = formula.expression.axis
    assert axis is not None
    shapes = formula.shapes([view.shape for view in operands])
    y = script.allocate(shapes[-1])
    if y.size:
        rows, lengths = y.size // y.shape[axis], [shape[axis] for shape in shapes]
        team, spacing = _team(rows, max(lengths), max(operands, key=lambda view: view.size), axis)
        text, numbers, count = formula.code
        source = Source.of("walk.h", "teams.h", "rows.c", generated=text, PLACES=count + 1)
        geometry = places(y.shape, axis, [y, *operands])
        arguments: list[Operand] = [first, y, geometry, rows, team, spacing, *others, *numbers]
        groups = divide_up(rows, GROUP_SIZE // team)
        script.launch(source, "reduce_rows", groups, *arguments, *lengths)
    return y


def _team(rows: int, length: int, main: View, axis: int) -> tuple[int, int]:
    """How many threads take a row, and how far apart they are, so that loads are coalesced."""
    if main.ndim >= -axis and abs(main.strides[axis]) > 1 and length > WARP and rows > 1:
        spacing = lanes_for(rows)
        return GROUP_SIZE // spacing, spacing
    if length > _LONGEST_FOR_A_WARP:
        return GROUP_SIZE, 1
    return lanes_for(divide_up(length, _COLUMNS_PER_THREAD)), 1


def evaluate_along(
    script: Script, formula: Formula, operands: Sequence[View], axes: Sequence[int]
) -> View:
    """A formula that reduces the last axis, with these axes of the first operand taken as one.

    The other operands broadcast to the first. If the result is reduced, the axes have length 1.
    """
    shape = operands[0].shape
    for view in operands:
        if broadcast_shape(shape, view.shape) != shape:
            raise invalid_argument(f"shape {view.shape} does not broadcast to {shape}")
    kept = [axis for axis in range(len(shape)) if axis not in axes]
    order, outer = [*kept, *axes], tuple(shape[axis] for axis in kept)
    inner = tuple(shape[axis] for axis in axes)
    arranged = (view.broadcast_to(shape).transpose(order) for view in operands)
    y = evaluate(
        script, formula, [reshape(script, x, (*outer, math.prod(inner))) for x in arranged]
    )
    y = reshape(script, y, outer + ((1,) * len(axes) if y.shape[-1] == 1 else inner))
    return y.transpose([order.index(axis) for axis in range(len(shape))])
