"""Forward convolution."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from ortlite.codegen.script import FAULT, Call, Linear, Stage
from ortlite.framework.arrays import Shape
from ortlite.graph.ir import Constant
from ortlite.kernels.convolution_problem import LoopCounts
from ortlite.kernels.cpu.binder import Binder
from ortlite.kernels.cpu.elementwise.operation import Epilogue
from ortlite.kernels.cpu.operation import InputAxes
from ortlite.kernels.cpu.products.matmul import multiply_along
from ortlite.kernels.cpu.products.multiply import Product
from ortlite.kernels.cpu.products.non_finite import Zeros, give_up_unless_finite
from ortlite.kernels.cpu.products.packing import PackedWeight, suits_blocks
from ortlite.kernels.cpu.spatial.operation import (
    AddStages,
    SpatialOperation,
    batch_axis,
    bind_plan,
    unbindable_on_error,
)
from ortlite.kernels.cpu.spatial.patches import multiply_patches, pack_groups
from ortlite.kernels.cpu.spatial.planes import MAX_RANK, MAX_TAPS, Reach
from ortlite.kernels.cpu.spatial.stencils import add_stencil
from ortlite.kernels.cpu.spatial.taps import planes_for
from ortlite.kernels.cpu.spatial.winograd import add_winograd, suits_winograd
from ortlite.kernels.cpu.tiling import Tiling
from ortlite.kernels.sparse.weights import is_finite
from ortlite.kernels.windows import Axis
from ortlite.plan.views import View
from ortlite.sparse.host import count_nonzeros, reshaped

# The loop counts for the shapes of an input and a weight.
Lowering: TypeAlias = Callable[[Shape, Shape], LoopCounts]


def suits_patches(weight: Constant, groups: int) -> bool:
    """Whether a weight can be packed. If not, NumPy runs the node, or says what is wrong."""
    if not 1 <= weight.ndim - 2 <= MAX_RANK or 0 in weight.shape:
        return False
    whole_groups = groups > 0 and weight.shape[0] % groups == 0
    return whole_groups and math.prod(weight.shape[2:]) <= MAX_TAPS and suits_blocks(weight)


class Convolution(SpatialOperation):
    """`weight` is KCYX. A group of one channel in and one out is a stencil, any other a product."""

    def __init__(
        self,
        name: str,
        weight: Constant,
        groups: int,
        lower: Lowering,
        *,
        sparse: bool = True,
        zeros: Zeros = Zeros.PRUNED,
    ) -> None:
        self._name, self._shape, self._lower = name, weight.shape, lower
        matrix = reshaped(weight, (weight.shape[0], math.prod(weight.shape[1:])))
        # A stencil multiplies every weight, but not with every row of padding.
        depthwise = weight.shape[:2] == (groups, 1) and is_finite(weight)
        depthwise &= zeros is Zeros.PRUNED or count_nonzeros(weight) == weight.size
        self._weight = pack_groups(matrix, groups, sparse=sparse and not depthwise, zeros=zeros)
        self._filters = (
            np.ascontiguousarray(self._weight.unpack(), np.float32) if depthwise else None
        )
        self.reason = self._weight.reason
        if depthwise:
            self.reason = "depthwise, which has too few weights for skipping zeros to pay"

    def weights(self) -> dict[str, PackedWeight]:
        return {self._name: self._weight}

    def unpacked(self) -> dict[str, Constant]:
        return {self._name: reshaped(self._weight.unpack(), self._shape)}

    def bind(self, binder: Binder, inputs: Sequence[View], *, leaves: bool) -> View:
        x, *others = inputs
        if self._is_pointwise(x.shape):  # a plain product, which takes any layout as it is
            epilogue = Epilogue(self.epilogue, others)
            return multiply_along(binder, self._weight, x, 1, epilogue, leaves)
        return super().bind(binder, inputs, leaves=leaves)

    def _is_pointwise(self, x: Shape) -> bool:
        if math.prod(self._shape[2:]) > 1:
            return False
        with unbindable_on_error():
            counts = self._lower(x, self._shape)
        return counts.groups == 1 and all(axis == Axis(axis.input, 1) for axis in counts.axes)

    def plan(self, x: Shape) -> tuple[Shape, AddStages]:
        counts = self._lower(x, self._shape)

        def add_stages(binder: Binder, x: View, epilogue: Epilogue, result: View) -> None:
            weight = self._weight if self._filters is None else binder.constant(self._filters)
            _add_convolution(counts, weight, binder, x, epilogue, result)

        return counts.output_shape, add_stages


class DynamicConvolution(Product):
    """The weight is the second input."""

    reason = "its weight is not a constant, so there are no zeros to find at load"

    def __init__(self, lower: Lowering) -> None:
        self._lower = lower

    def input_axes(self, ranks: Sequence[int], axis: int) -> InputAxes:
        return [batch_axis(ranks[0], axis), None, *[axis] * len(ranks[2:])]

    def bind(self, binder: Binder, inputs: Sequence[View], *, leaves: bool) -> View:
        x, weight, *others = inputs

        def plan(x: Shape) -> tuple[Shape, AddStages]:
            counts = self._lower(x, tuple(map(int, weight.shape)))  # A plan is for one filter.
            whole = weight if weight.is_contiguous() else binder.rearranged(weight, range(len(x)))
            matrix = binder.reshape(whole, (weight.shape[0], math.prod(weight.shape[1:])))
            return counts.output_shape, functools.partial(_add_dynamic, counts, matrix)

        return bind_plan(binder, plan, x, Epilogue(self.epilogue, others), leaves)


def _add_dynamic(
    counts: LoopCounts, weight: View, binder: Binder, x: View, epilogue: Epilogue, result: View
) -> None:
    if _is_depthwise(counts):  # A stencil skips rows of padding, which inf would make NaN.
        start = Tiling(weight.shape, *weight.shape).tile(weight).address
        arguments = (start, math.prod(weight.shape), Linear(0, slot=FAULT))
        binder.stages.append(Stage([1, 1], [Call(give_up_unless_finite(), arguments)]))
    _add_convolution(counts, weight, binder, x, epilogue, result)


def _is_depthwise(counts: LoopCounts) -> bool:
    return counts.weight_shape[:2] == (counts.groups, 1)


def _add_convolution(
    counts: LoopCounts,
    weight: PackedWeight | View,
    binder: Binder,
    x: View,
    epilogue: Epilogue,
    result: View,
) -> None:
    if isinstance(weight, View) and _is_depthwise(counts):
        add_stencil(binder, "weighted", counts.axes, x, epilogue, result, weight)
    elif isinstance(weight, PackedWeight) and suits_winograd(counts, weight):
        add_winograd(binder, counts, weight, x, epilogue, result)
    else:
        planes = planes_for(map(Reach.of, counts.axes))
        multiply_patches(binder, weight, counts.groups, planes, x, epilogue, result)
