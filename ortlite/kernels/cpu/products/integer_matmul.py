"""MatMulInteger with a constant weight, and what it shares with ConvInteger."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from ortlite.codegen.quads import Dot, Recoding
from ortlite.framework.arrays import Array, address_of
from ortlite.framework.sparse_tensor import SparseTensor
from ortlite.graph.ir import Constant
from ortlite.kernels.cpu.binder import Binder
from ortlite.kernels.cpu.elementwise.operation import Epilogue
from ortlite.kernels.cpu.operation import InputAxes, Pattern
from ortlite.kernels.cpu.products.format import Packing
from ortlite.kernels.cpu.products.integer_multiply import (
    Offsets,
    add_integer_product,
    copying_byte_filler,
    vector_byte_filler,
)
from ortlite.kernels.cpu.products.matmul import token_matrices
from ortlite.kernels.cpu.products.multiply import Product, product_tiling, vector_tiling
from ortlite.kernels.cpu.products.packing import PackedWeight, pack
from ortlite.plan.views import FLOAT32, UnbindableError, View
from ortlite.sparse.host import densify


class IntegerWeight:
    """8-bit codes, packed with their zero points taken off, so that a pruned weight is 0."""

    def __init__(
        self, codes: Constant, zero_points: Array, *, transposed: bool, sparse: bool
    ) -> None:
        """`codes` is rows by depth, or else `transposed`. There is one zero point, or one a row."""
        array = densify(codes) if isinstance(codes, SparseTensor) else codes
        self._dtype, self._zero_points = array.dtype, zero_points.reshape(-1, 1)
        matrix = _centered(array.T if transposed else array, self._zero_points)
        self.totals = matrix.sum(axis=1, dtype=np.int32)
        self.packed = pack(matrix, transposed=False, sparse=sparse)

    def codes(self) -> Array:
        """Rows by depth."""
        return np.add(self.packed.unpack(), self._zero_points, dtype=np.int16).astype(self._dtype)


def _centered(codes: Array, zero_points: Array) -> Array:
    if codes.dtype == np.int8 and not zero_points.any():
        return codes
    wide: Array = np.subtract(codes, zero_points, dtype=np.int16)
    return wide.astype(np.int8) if wide.min() >= -128 and wide.max() <= 127 else wide


class Types(NamedTuple):
    codes: np.dtype[Any]  # what the input is cast to
    input: np.dtype[Any]  # that, or float32
    zero_point: np.dtype[Any]  # likewise
    result: np.dtype[Any]  # int32, or float32


class IntegerProduct(Product):
    """Its inputs are the codes, their zero point, and then the epilogue's operands."""

    def __init__(
        self, name: str, weight: IntegerWeight, types: Types, biases: Array | None = None
    ) -> None:
        self._name, self._weight, self.types = name, weight, types
        self._biases = np.zeros_like(weight.totals)
        if biases is not None:
            self._biases[:] = biases.ravel()
        self.reason = f"int8 with {Dot.current().value}; {weight.packed.reason}"

    def input_type(self, position: int) -> npt.DTypeLike:
        return (self.types.input, self.types.zero_point, FLOAT32)[min(position, 2)]

    def weights(self) -> dict[str, PackedWeight]:
        return {self._name: self._weight.packed}

    def _result_type(self, leaves: bool) -> np.dtype[Any]:
        return self.types.result if leaves or self.epilogue is None else self.epilogue.stored_as

    def _offsets(self, zero_point: View, packing: Packing) -> Offsets:
        if zero_point.size != 1:
            raise UnbindableError("generated kernels take one zero point for the whole input")
        recoding = Recoding(self.types.codes, packing.feature_type())
        return Offsets(recoding, zero_point, self._weight.totals, self._biases)

    def _as_bytes(self, binder: Binder, x: View, axis: int) -> View:
        """The codes in a buffer of the binder's, adjacent along `axis`. A copy is made once."""
        is_adjacent = x.shape[axis] == 1 or x.strides[axis] == 1
        if x.dtype == self.types.codes and self.types.input == FLOAT32 and is_adjacent:
            return x
        order = [*(other for other in x.memory_order() if other != axis % x.ndim), axis % x.ndim]
        return binder.rearranged(x, order, 1, self.types.codes)

    def _multiply_along(
        self, binder: Binder, inputs: Sequence[View], axis: int, epilogue: Epilogue, leaves: bool
    ) -> View:
        """`axis` of the codes holds the features. The others count tokens."""
        (x, zero_point), weight = inputs[:2], self._weight.packed
        shape = (*x.shape[:axis], weight.rows, *x.shape[axis + 1 :])
        if not epilogue.fits(shape):
            sums = self._multiply_along(binder, inputs, axis, Epilogue(), True)
            return epilogue.after(binder, sums, leaves=leaves)
        dtype = self._result_type(leaves)
        result, views = token_matrices(binder, x, axis, shape, epilogue, leaves, dtype)
        packing = weight.packing_for(x.size // weight.depth)
        offsets = self._offsets(zero_point, packing)
        if one_token := x.size == weight.depth:
            views = [view.matrix_transpose() for view in views]
        sums, features, *operands = views
        features = self._as_bytes(binder, features, -1)
        if one_token:
            tiling = vector_tiling(packing, binder.threads)
            filler = vector_byte_filler(tiling.tile(features, all_lanes=True), offsets.recoding)
        else:
            tiling = product_tiling(sums.shape, weight, binder.threads, packing)
            filler = copying_byte_filler(tiling.tile(features, all_rows=True), offsets.recoding)
        binder.may_overwrite(operands, sums)
        epilogue = Epilogue(epilogue.operation, operands)
        add_integer_product(
            binder, tiling, packing, offsets, filler, epilogue, sums, one_token=one_token
        )
        return result


class IntegerMatMul(IntegerProduct):
    def pattern(self) -> Pattern:
        weight = self._weight.packed
        addresses = [address_of(self._weight.totals), address_of(self._biases)]
        return self._with_epilogue(Pattern((weight.rows, weight.depth, self.types), addresses))

    def weight_pattern(self, inputs: Sequence[View]) -> Pattern:
        packing = self._weight.packed.packing_for(math.prod(inputs[0].shape[:-1]))
        return Pattern(packing.form(), [address_of(array) for array in packing.arrays.values()])

    def input_axes(self, ranks: Sequence[int], axis: int) -> InputAxes:
        if axis == -1:
            raise UnbindableError("a sum over the features cannot be cut")
        return [axis, None, *[axis] * len(ranks[2:])]

    def unpacked(self) -> dict[str, Constant]:
        return {self._name: self._weight.codes().T}

    def bind(self, binder: Binder, inputs: Sequence[View], *, leaves: bool) -> View:
        x, epilogue = inputs[0], Epilogue(self.epilogue, inputs[2:])
        if not x.ndim or x.shape[-1] != self._weight.packed.depth:
            raise UnbindableError("the input's features do not match the weight")
        return self._multiply_along(binder, inputs, x.ndim - 1, epilogue, leaves)
