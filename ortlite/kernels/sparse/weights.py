"""A weight means the same stored sparse or dense, so inf or NaN times one of its zeros is NaN.

An operand that is sparse by type skips its absent entries instead, as scipy does. That is one that
is fed, or that an operator for sparse matrices takes.
"""

from __future__ import annotations

import weakref
from collections.abc import Hashable
from typing import Any

import numpy as np

from ortlite.framework.allocator import check_allocation
from ortlite.framework.arrays import Array
from ortlite.framework.sparse_tensor import SparseTensor, parts_of
from ortlite.framework.tensor import Tensor
from ortlite.graph.ir import Node
from ortlite.kernels.sparse.entries import Operand, combine
from ortlite.sparse.host import from_linear_entries, linear_entries, transposed, with_values

RELAY_PRODUCTS = ("sparse_dense", "sparse_dense_padded", "sparse_conv2d")
_BY_TYPE = (*RELAY_PRODUCTS, "SparseToDenseMatMul")
_FEW_UNREAD = 4  # With more than one row in this many, picking them is slower than reading all.

# By a weight's indices, which it keeps from run to run, and then its shape and orientation.
_unread: weakref.WeakKeyDictionary[Tensor, dict[Hashable, Array]]
_unread = weakref.WeakKeyDictionary()


class StoredWeight(SparseTensor):
    """A model's constant, or what was computed from such and from dense values."""

    __slots__ = ()


def as_weight(value: Any) -> Any:
    """Anything but a sparse tensor is returned as it is."""
    return _as_class(value, StoredWeight)


def as_sparse_by_type(value: Any) -> Any:
    """The inverse of `as_weight`."""
    return _as_class(value, SparseTensor)


def _as_class(value: Any, kind: type[SparseTensor]) -> Any:
    if not isinstance(value, SparseTensor) or type(value) is kind:
        return value
    twin = object.__new__(kind)
    twin._format, twin._shape, twin._parts = value.format, value.shape, parts_of(value)
    return twin


def skips_absent(node: Node) -> bool:
    """Whether it is, or stands for, a product whose weight is sparse by type."""
    return (node.written_as or node.op_type) in _BY_TYPE


def is_finite(x: Operand) -> bool:
    values = x.values.numpy() if isinstance(x, SparseTensor) else x
    return values.dtype.kind in "biu" or bool(np.isfinite(values).all())


def unread_rows(weight: SparseTensor, transpose: bool, x: Array) -> Array:
    """At least the rows of x that no entry meets in `op(weight) @ x`."""
    known, form = _unread.setdefault(weight.indices, {}), (weight.shape, transpose)
    if form not in known:
        is_unread = np.ones(weight.shape[not transpose], bool)
        is_unread[np.divmod(linear_entries(weight)[0], weight.shape[1])[not transpose]] = False
        known[form] = np.flatnonzero(is_unread)
    rows = known[form]
    if rows.size * _FEW_UNREAD > len(x):
        return x
    return x.take(rows, axis=0) if x.flags.c_contiguous else x[rows]  # `take` would copy all of x


def pattern(weight: SparseTensor) -> SparseTensor:
    """1 for each stored entry, in a type that counts exactly."""
    return with_values(weight, np.ones(weight.nnz))


def with_pruned_terms(
    result: Operand, x: Operand, weight: SparseTensor, flipped: tuple[bool, bool], on_left: bool
) -> Operand:
    """`result`, which the caller gives up, with NaN where the weight's zeros met inf or NaN in x.

    It is their product, with the weight `on_left` or not. `flipped` says whether that transposed
    x, and the weight.
    """
    if is_finite(x):
        return result
    # From here on, as if it were x @ weight.
    flip_x, flip_weight = (flag != on_left for flag in flipped)
    lines, features = non_finite_places(x)[:: -1 if flip_x else 1]
    lines, numbers, present = np.unique(lines, return_inverse=True, return_counts=True)
    stored = pattern(transposed(weight) if flip_weight else weight)
    marks = SparseTensor.from_coo(
        np.ones(features.size), np.column_stack([numbers, features]), (lines.size, stored.shape[0])
    )
    met = (marks.to_scipy() @ stored.to_scipy()).tocoo()
    check_allocation(met.shape, np.bool_, "the product's NaNs")
    lost = np.ones(met.shape, bool)
    lost[met.row, met.col] = met.data < present[met.row]
    if isinstance(result, SparseTensor):
        numbers, columns = np.nonzero(lost)
        width = met.shape[1]
        nans = np.full(columns.size, np.nan, result.dtype)
        addend = from_linear_entries(
            lines[numbers] * width + columns, nans, result.shape[:: -1 if on_left else 1]
        )
        return combine(np.add, result, transposed(addend) if on_left else addend)
    by_line = result.T if on_left else result
    by_line[lines] = np.where(lost, np.array(np.nan, result.dtype), by_line[lines])
    return result


def non_finite_places(x: Operand) -> tuple[Array, ...]:
    """As `np.nonzero` gives them."""
    if not isinstance(x, SparseTensor):
        return np.nonzero(~np.isfinite(x))
    positions, values = linear_entries(x)
    return np.unravel_index(positions[~np.isfinite(values)], x.shape)
