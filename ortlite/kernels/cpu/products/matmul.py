"""MatMul and Gemm. Activations come out feature-major: tokens lie along the lanes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ortlite.framework.arrays import Shape, address_of
from ortlite.framework.sparse_tensor import SparseTensor
from ortlite.graph.ir import Constant
from ortlite.kernels.cpu.binder import Binder
from ortlite.kernels.cpu.elementwise.operation import Epilogue
from ortlite.kernels.cpu.operation import InputAxes, Pattern
from ortlite.kernels.cpu.products.multiply import (
    CACHED_LANES,
    Product,
    add_outer_product,
    add_product,
    add_vector_product,
    copying_filler,
    packed_factor,
    product_tiling,
    strided_factor,
)
from ortlite.kernels.cpu.products.packing import PackedWeight
from ortlite.kernels.cpu.tiling import PANEL
from ortlite.plan.views import FLOAT32, UnbindableError, View, broadcast_shapes, merge_axes, regroup
from ortlite.sparse.host import as_csr, transposed

_OWN_LANES = 40  # the shortest sequence that fills a panel well enough


class WeightProduct(Product):
    """The product of one input and a packed weight, which may be on either side."""

    result_type: np.dtype[Any] = FLOAT32

    def __init__(
        self, name: str, weight: PackedWeight, *, on_left: bool, gemm: tuple[bool, bool] | None
    ) -> None:
        """`gemm` holds a Gemm's transA and transB."""
        self._name, self._weight, self._on_left, self._gemm = name, weight, on_left, gemm
        self.reason = weight.reason

    def pattern(self) -> Pattern:
        shape = self._weight.rows, self._weight.depth
        return self._with_epilogue(Pattern((shape, self._on_left, self._gemm, self.result_type)))

    def weight_pattern(self, inputs: Sequence[View]) -> Pattern:
        packing = self._weight.packing(one_token=inputs[0].size == self._weight.depth)
        return Pattern(packing.form(), [address_of(array) for array in packing.arrays.values()])

    def input_axes(self, ranks: Sequence[int], axis: int) -> InputAxes:
        if axis == self._feature_axis(ranks[0]):
            raise UnbindableError("a sum over the features cannot be cut")
        flipped = self._gemm is not None and self._gemm[self._on_left]
        return [_stored_axis(axis, flipped), *[axis] * len(ranks[1:])]

    def weights(self) -> dict[str, PackedWeight]:
        return {self._name: self._weight}

    def unpacked(self) -> dict[str, Constant]:
        matrix = self._weight.unpack()
        flipped = is_stored_transposed(self._on_left, self._gemm)
        if isinstance(matrix, SparseTensor):
            return {self._name: as_csr(transposed(matrix) if flipped else matrix)}
        return {self._name: np.ascontiguousarray(matrix.T if flipped else matrix)}

    def bind(self, binder: Binder, inputs: Sequence[View], *, leaves: bool) -> View:
        x, epilogue = inputs[0], Epilogue(self.epilogue, inputs[1:])
        if self._gemm is not None:
            x = _gemm_operand(x, self._gemm[self._on_left])
        axis = x.ndim + self._feature_axis(x.ndim)
        if axis < 0 or x.shape[axis] != self._weight.depth:
            raise UnbindableError("the input's features do not match the weight")
        return multiply_along(binder, self._weight, x, axis, epilogue, leaves, self.result_type)

    def _feature_axis(self, rank: int) -> int:
        return -2 if self._on_left and rank > 1 else -1


def multiply_along(
    binder: Binder,
    weight: PackedWeight,
    x: View,
    axis: int,
    epilogue: Epilogue,
    leaves: bool,
    dtype: np.dtype[Any] = FLOAT32,
) -> View:
    """`axis` of `x` holds the features. The others count tokens."""
    shape = (*x.shape[:axis], weight.rows, *x.shape[axis + 1 :])
    if not epilogue.fits(shape):
        result = epilogue.after(binder, multiply_along(binder, weight, x, axis, Epilogue(), False))
        if dtype != FLOAT32:
            result = binder.rearranged(result, range(result.ndim), dtype=dtype)
        return result
    result, (sums, features, *operands) = token_matrices(
        binder, x, axis, shape, epilogue, leaves, dtype
    )
    if sums.size == weight.rows:
        features, sums, *operands = (v.matrix_transpose() for v in (features, sums, *operands))
        add_vector_product(binder, weight, features, Epilogue(epilogue.operation, operands), sums)
        return result
    tiling = product_tiling(sums.shape, weight, binder.threads)
    if tiling.height < weight.rows:  # Each task would transpose them again.
        features = binder.along(features, -1)
    factor = packed_factor(binder, weight, tiling.first_row)
    filler = copying_filler(tiling.tile(features, all_rows=True), factor.panel)
    epilogue = Epilogue(epilogue.operation, operands)
    binder.may_overwrite(operands, sums)
    add_product(binder, tiling, factor, filler, epilogue, sums)
    return result


def token_matrices(
    binder: Binder,
    x: View,
    axis: int,
    shape: Shape,
    epilogue: Epilogue,
    leaves: bool,
    dtype: np.dtype[Any] = FLOAT32,
) -> tuple[View, list[View]]:
    """A new result; and it, `x` and the epilogue's operands as (*outer, features, tokens).

    Tokens share panels if they can.
    """
    tokens = [other for other in x.memory_order() if other != axis]
    *outer, lanes = _token_groups(x, axis, tokens)
    order = [*[other for other in tokens if other not in lanes], axis, *lanes]
    groups = [*outer, [axis], lanes]

    def merges(view: View) -> bool:
        return all(len(group) < 2 or len(merge_axes([view], group)) == 1 for group in groups)

    def arranged(view: View) -> View:
        return regroup(view if merges(view) else binder.rearranged(view, order, len(lanes)), groups)

    if not leaves or not merges(result := binder.allocate(shape, dtype=dtype)):
        result = binder.allocate(shape, order, len(lanes), dtype)
    operands = [view.broadcast_to(shape) for view in epilogue.operands]
    return result, [regroup(result, groups), *map(arranged, [x, *operands])]


def _token_groups(x: View, axis: int, tokens: list[int]) -> list[list[int]]:
    """The token axes as `merge_axes` groups them; the last group will lie along the lanes.

    Sequences share panels, except in a large batch of ones that are long enough to fill their own.
    There each is a piece of memory to itself: with one row for the whole batch, every feature would
    be on another page.
    """
    tokens = [other for other in tokens if x.shape[other] > 1]
    if len(tokens) < 2:
        return [tokens]
    groups = merge_axes([x], tokens)
    is_large = x.size // x.shape[axis] > CACHED_LANES
    if is_large and len(groups) == 1 and x.strides[axis] == 1:
        groups = [tokens[:1], tokens[1:]]  # This product is the one that sets the layout.
    lanes = math.prod([x.shape[other] for other in groups[-1]])
    return groups if lanes >= (_OWN_LANES if is_large else PANEL) else [tokens]


class DynamicProduct(Product):
    """The product of two inputs, broadcast over their leading axes."""

    reason = "neither operand is a constant matrix, so there are no zeros to find at load"

    def __init__(self, gemm: tuple[bool, bool] | None) -> None:
        self.gemm = gemm

    def pattern(self) -> Pattern:
        return self._with_epilogue(Pattern(self.gemm))

    def input_axes(self, ranks: Sequence[int], axis: int) -> InputAxes:
        if min(ranks[:2]) < 2:
            raise UnbindableError("a product with a vector cannot be cut")
        a, b = (_stored_axis(axis, flipped) for flipped in self.gemm or (False, False))
        return [None if axis == -1 else a, None if axis == -2 else b, *[axis] * len(ranks[2:])]

    def bind(self, binder: Binder, inputs: Sequence[View], *, leaves: bool) -> View:
        a, b, *others = inputs
        if self.gemm is not None:
            a, b = _gemm_operand(a, self.gemm[0]), _gemm_operand(b, self.gemm[1])
        if not a.ndim or not b.ndim:
            raise UnbindableError("an operand of a product is a scalar")
        left = a if a.ndim > 1 else regroup(a, [[], [0]])
        right = b if b.ndim > 1 else regroup(b, [[0], []])
        shape = product_shape(left.shape, right.shape)
        epilogue = Epilogue(self.epilogue, others)
        if a.ndim > 1 and b.ndim > 1 and epilogue.fits(shape):
            return _multiply(binder, left, right, shape, epilogue)
        sums = _multiply(binder, left, right, shape, Epilogue())
        kept = [*range(len(shape) - 2), *[-2] * (a.ndim > 1), *[-1] * (b.ndim > 1)]
        return epilogue.after(binder, sums.transpose(kept))


def product_shape(a: Shape, b: Shape) -> Shape:
    if a[-1] != b[-2]:
        raise UnbindableError("the operands' inner dimensions differ")
    return (*broadcast_shapes(a[:-2], b[:-2]), a[-2], b[-1])


def is_stored_transposed(on_left: bool, gemm: tuple[bool, bool] | None) -> bool:
    """Whether the model holds a weight as inputs by outputs."""
    return on_left == (gemm is not None and gemm[not on_left])


def _multiply(binder: Binder, a: View, b: View, shape: Shape, epilogue: Epilogue) -> View:
    *batch, rows, columns = shape
    a, b = a.broadcast_to((*batch, *a.shape[-2:])), b.broadcast_to((*batch, *b.shape[-2:]))
    operands = [view.broadcast_to(shape) for view in epilogue.operands]
    # The lanes run along the result's rows if `a` is feature-major, or if the columns are too few.
    flipped = rows > 1 and (a.strides[-2] == 1 or 4 * columns <= min(rows, PANEL // 4))
    if flipped:
        a, b = b.matrix_transpose(), a.matrix_transpose()
        operands = [view.matrix_transpose() for view in operands]
        shape = (*batch, columns, rows)
    result = binder.allocate(shape, lane_axes=int(flipped))
    tiling = product_tiling(shape, None, binder.threads)
    epilogue = Epilogue(epilogue.operation, operands)
    if a.shape[-1] == 1:  # as for rotary angles, which would otherwise have a tile compiled
        add_outer_product(binder, tiling, (a, b), epilogue, result)
    else:
        factor = strided_factor(tiling.tile(a, all_lanes=True), a.shape[-1])
        filler = copying_filler(tiling.tile(b, all_rows=True))
        add_product(binder, tiling, factor, filler, epilogue, result)
    return result.matrix_transpose() if flipped else result


def _stored_axis(axis: int, flipped: bool) -> int:
    return {-1: -2, -2: -1}.get(axis, axis) if flipped else axis


def _gemm_operand(view: View, flipped: bool) -> View:
    if view.ndim != 2:
        raise UnbindableError("an operand of Gemm is not a matrix")
    return view.matrix_transpose() if flipped else view
