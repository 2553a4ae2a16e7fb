"""Max, average and global pooling."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ortlite.framework.arrays import Array, Shape
from ortlite.kernels.cpu.binder import Binder
from ortlite.kernels.cpu.elementwise.operation import Elementwise, Epilogue
from ortlite.kernels.cpu.operation import InputAxes, Operation
from ortlite.kernels.cpu.spatial.operation import (
    AddStages,
    SpatialOperation,
    batch_axis,
    unbindable_on_error,
)
from ortlite.kernels.cpu.spatial.stencils import add_stencil
from ortlite.kernels.windows import (
    UNCOUNTED_OVERHANG_OPSET,
    Axis,
    onnx_axes,
    pooling_axes,
    window_sizes,
)
from ortlite.plan.expression import Expression, Term
from ortlite.plan.pending import derive
from ortlite.plan.views import UnbindableError, View


class Pooling(SpatialOperation):
    """MaxPool without indices, or AveragePool."""

    def __init__(
        self, attributes: Mapping[str, Any], *, average: bool, opset: int = UNCOUNTED_OVERHANG_OPSET
    ) -> None:
        self._attributes, self._average = attributes, average
        is_old = average and opset < UNCOUNTED_OVERHANG_OPSET
        self._pads_overhang = is_old and not attributes.get("ceil_mode")

    def bind(self, binder: Binder, inputs: Sequence[View], *, leaves: bool) -> View:
        x, *others = inputs
        with unbindable_on_error():
            stated, axes = self._axes(x.shape)
        if not all(axis.output for axis in axes):
            raise UnbindableError("the result is empty")
        if not all(map(self._takes_whole, stated, axes)):
            return super().bind(binder, inputs, leaves=leaves)
        reduce = GlobalPooling("ReduceMean" if self._average else "ReduceMax")
        return Epilogue(self.epilogue, others).after(binder, reduce.bind(binder, [x], leaves=False))

    def plan(self, x: Shape) -> tuple[Shape, AddStages]:
        stated, axes = self._axes(x)

        def add_stages(binder: Binder, x: View, epilogue: Epilogue, result: View) -> None:
            if not self._average:
                add_stencil(binder, "maximum", axes, x, epilogue, result)
                return
            counts_padding = self._attributes.get("count_include_pad", 0)
            divisors = binder.constant(derive(_divisors, stated, axes, counts_padding))
            add_stencil(binder, "average", axes, x, epilogue, result, divisors)

        return (*x[:2], *(axis.output for axis in axes)), add_stages

    def _axes(self, x: Shape) -> tuple[Sequence[Axis], Sequence[Axis]]:
        """The windows as they are stated, and after `ceil_mode`."""
        get = self._attributes.get
        window = self._attributes["kernel_shape"], get("strides"), get("dilations"), get("pads")
        stated = onnx_axes(x[2:], *window, get("auto_pad", "NOTSET"))
        axes = pooling_axes(stated, get("ceil_mode", 0))
        return axes if self._pads_overhang else stated, axes

    @staticmethod
    def _takes_whole(stated: Axis, axis: Axis) -> bool:
        unpadded = stated.padded == axis.input
        return unpadded and axis.output == axis.dilation == 1 and axis.filter >= axis.input


def _divisors(stated: Sequence[Axis], axes: Sequence[Axis], counts_padding: int) -> Array:
    return window_sizes(stated, axes, counts_padding).astype(np.float32).reshape(1, -1)


class GlobalPooling(Operation):
    """A reduction of every axis from the third on."""

    def __init__(self, reduction: str, *, keep_axes: bool = True) -> None:
        terms = (Term("operand"), Term(reduction, (0,)))
        self._reduce = Elementwise(Expression(terms, np.zeros(0, np.float32), 0, -1))
        self._keep_axes = keep_axes

    def input_axes(self, ranks: Sequence[int], axis: int) -> InputAxes:
        batch_axis(ranks[0] if self._keep_axes else 2, axis)
        return [-ranks[0]]

    def bind(self, binder: Binder, inputs: Sequence[View], *, leaves: bool) -> View:
        (x,) = inputs
        if x.ndim < 3:
            raise UnbindableError("the input has no spatial axis")
        flat = binder.reshape(x, (*x.shape[:2], math.prod(x.shape[2:])))
        reduced = self._reduce.bind(binder, [flat], leaves=leaves)
        return binder.reshape(reduced, x.shape[:2] + (1,) * (x.ndim - 2) * self._keep_axes)
