"""Relay's dynamic operators. As in NumPy, a result may be a view of `x`."""

from __future__ import annotations

from typing import Any, Literal

import numpy.typing as npt

from ortlite.ops.calling import call_on_host, integer, type_code


def reshape(x: Any, newshape: Any) -> Any:
    """Each entry moves one step along x's dimensions: 0 copies the one there, -1 is inferred, and
    -3 merges two."""
    return call_on_host("reshape", {"x": x, "newshape": newshape})


def tile(x: Any, reps: Any) -> Any:
    """x repeated along each axis. The ranks may differ, as in `np.tile`."""
    return call_on_host("tile", {"x": x, "reps": reps})


def broadcast_to(x: Any, shape: Any) -> Any:
    """x stretched to a shape, as a read-only view."""
    return call_on_host("broadcast_to", {"x": x, "shape": shape})


def zeros(shape: Any, dtype: npt.DTypeLike) -> Any:
    """An array of zeros."""
    return call_on_host("zeros", {"shape": shape}, dtype=type_code(dtype))


def ones(shape: Any, dtype: npt.DTypeLike) -> Any:
    """An array of ones."""
    return call_on_host("ones", {"shape": shape}, dtype=type_code(dtype))


def full(value: Any, shape: Any, dtype: npt.DTypeLike | None = None) -> Any:
    """An array filled with a scalar, by default of that scalar's type."""
    return call_on_host("full", {"value": value, "shape": shape}, dtype=type_code(dtype))


def one_hot(
    indices: Any, on: Any, off: Any, depth: Any, axis: int = -1, dtype: npt.DTypeLike | None = None
) -> Any:
    """A new axis of size `depth`, `on` at each index. One out of range gives all `off`."""
    operands = {"indices": indices, "on": on, "off": off, "depth": depth}
    return call_on_host("one_hot", operands, axis=integer(axis, "axis"), dtype=type_code(dtype))


def strided_slice(
    x: Any, begin: Any, end: Any, strides: Any = None, slice_mode: Literal["end", "size"] = "end"
) -> Any:
    """Python's slices on the leading axes.

    In mode "size", `end` holds lengths, a negative one means "to the end", and strides are ignored.
    """
    operands = {"x": x, "begin": begin, "end": end, "strides": strides}
    return call_on_host("strided_slice", operands, slice_mode=slice_mode)


def sparse_to_dense(indices: Any, values: Any, default: Any, shape: Any) -> Any:
    """An array of `default`, with `values` at `indices`: [n, rank], or 0-D or 1-D for a vector.

    The last of repeated indices wins.
    """
    operands = {"indices": indices, "values": values, "default": default, "shape": shape}
    return call_on_host("sparse_to_dense", operands)


def expand_dims(x: Any, axis: Any, num_newaxis: int = 1) -> Any:
    """x with new axes of size 1 at `axis`."""
    count = integer(num_newaxis, "num_newaxis")
    return call_on_host("expand_dims", {"x": x, "axis": axis}, num_newaxis=count)


def squeeze(x: Any, axes: Any = None) -> Any:
    """x without those axes, which must have size 1; by default, without every such axis."""
    return call_on_host("squeeze", {"x": x, "axes": axes})
