"""What kernels of several families share.

A kernel raises ValueError or IndexError for bad operands; the dispatcher adds the node and shapes.
"""

import functools
from collections.abc import Iterable
from typing import Any, cast

import numpy as np

from ortlite.framework.allocator import check_allocation
from ortlite.framework.arrays import Array
from ortlite.framework.element_types import HALF_FLOATS
from ortlite.kernels.registry import F

MANY = 1 << 12  # elements that repay a few more NumPy calls
WORTH_COMPILING = 1 << 16  # elements that repay a generated kernel's milliseconds in a few runs
_SHORT_AXIS = 12


def widened(function: F) -> F:
    """Compute in float32 when the first operand has 16-bit floats, and round once at the end."""

    @functools.wraps(function)
    def wrapper(*inputs: Any, **attributes: Any) -> Any:
        dtype = inputs[0].dtype
        if dtype not in HALF_FLOATS:
            return function(*inputs, **attributes)
        result = function(*(x if x is None else widen(x) for x in inputs), **attributes)
        if isinstance(result, tuple):
            return tuple(_narrow(each, dtype) for each in result)
        return _narrow(result, dtype)

    return cast(F, wrapper)


def widen(x: Array) -> Array:
    """16-bit floats as float32; other types as they are."""
    return x.astype(np.float32) if x.dtype in HALF_FLOATS else x


def _narrow(x: Array | None, dtype: np.dtype[Any]) -> Array | None:
    return x.astype(dtype) if x is not None and x.dtype == np.float32 else x


def sum_type(x: Array) -> np.dtype[Any] | None:
    """What to add `x` up in. In float32, four million times 0.1 is 4% short."""
    return np.dtype(np.float64) if x.dtype == np.float32 or x.dtype in HALF_FLOATS else None


def wide_sum(x: Array, axes: int | tuple[int, ...], keepdims: bool = True) -> Array:
    """The sum, in `sum_type`."""
    return reduced(np.add, x, axes, keepdims, dtype=sum_type(x))


def reduced(
    ufunc: np.ufunc, x: Array, axes: int | tuple[int, ...], keepdims: bool, **options: Any
) -> Array:
    """`ufunc.reduce`, which by itself spends some 30 ns on each row, however short."""
    last = x.ndim - 1
    if x.size < MANY or x.shape[-1] > _SHORT_AXIS or axes not in (-1, last, (last,)):
        return np.asarray(ufunc.reduce(x, axes, keepdims=keepdims, **options))
    result: Array = ufunc.reduce(x[..., :0], -1, keepdims=True, **options)
    for column in range(x.shape[-1]):
        ufunc(result, x[..., column, None], out=result)
    return result if keepdims else result[..., 0]


def integers(values: Array | Iterable[int]) -> list[int]:
    """A list that came as a tensor in one opset, and as an attribute in another."""
    return values.ravel().tolist() if isinstance(values, np.ndarray) else list(values)


def scalar(x: Array, name: str) -> Any:
    """The one element of an operand, as a Python value."""
    if x.size != 1:
        raise ValueError(f"{name} must hold one value, but has shape {x.shape}")
    return x.item()


def normalize_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ValueError(f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def check_indices(indices: Array, axis: int, size: int) -> int:
    """Returns the lowest index, or 0 if there is none."""
    if not indices.size:
        return 0
    lowest = indices.min()
    for index in (lowest, indices.max()):
        if not -size <= index < size:
            raise IndexError(f"index {index} is out of bounds for axis {axis} with size {size}")
    return int(lowest)


def along(axis: int, index: Any) -> tuple[Any, ...]:
    """The subscript that applies `index` to one axis, counted from the front."""
    return (slice(None),) * axis + (index,)


def spread(vector: Array, axis: int, rank: int) -> Array:
    """A vector shaped to broadcast along one axis, counted from the front, of a tensor."""
    return vector.reshape((vector.size,) + (1,) * (rank - axis - 1))


def filled(shape: Iterable[int], value: Any, dtype: np.dtype[Any]) -> Array:
    """A new result whose size comes from values, and so is held to the allocation limit."""
    return np.full(result_shape(shape, dtype), value, dtype)


def result_shape(shape: Iterable[int], dtype: np.dtype[Any]) -> tuple[int, ...]:
    """Check a shape that comes from values before anything of its size is allocated."""
    dimensions = tuple(shape)
    check_allocation(dimensions, dtype, "the result")
    return dimensions
