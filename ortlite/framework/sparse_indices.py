"""Checks a caller's sparse arrays, and brings them into the form that SparseTensor promises.

Input that is already in order, the usual case, costs a few passes and one copy of the indices.
"""

from __future__ import annotations

import math
from typing import Literal, TypeAlias, get_args

import numpy as np

from ortlite.framework.allocator import check_allocation
from ortlite.framework.arrays import Array, Shape
from ortlite.framework.element_types import STRING, DType, as_array
from ortlite.framework.status import invalid_argument

Duplicates: TypeAlias = Literal["error", "sum", "last"]


def compressed_index_type(shape: Shape, count: int) -> DType:
    """The type of the indices and the row pointer of CSR or BSR with `count` entries."""
    return np.dtype(np.int32 if max(*shape, count) < 2**31 else np.int64)


def block_grid(shape: Shape, block_shape: Shape) -> Shape:
    """How many blocks lie along each side of a matrix."""
    if len(block_shape) != 2 or min(block_shape) < 1:
        raise invalid_argument(f"a block's shape is two positive sizes, not {block_shape}")
    if math.prod(block_shape) >= 2**31:
        raise invalid_argument(f"a block of {block_shape} has more elements than int32 can count")
    if shape[0] % block_shape[0] or shape[1] % block_shape[1]:
        raise invalid_argument(f"blocks of {block_shape} do not divide the shape {shape}")
    return shape[0] // block_shape[0], shape[1] // block_shape[1]


def to_positions(coordinates: Array, shape: Shape) -> Array:
    """Row-major flat positions for int64 coordinates `[count, rank]`."""
    positions = np.zeros(len(coordinates), np.int64)
    for axis, size in enumerate(shape):
        positions *= size
        positions += coordinates[:, axis]
    return positions


def to_coordinates(positions: Array, shape: Shape) -> Array:
    """The inverse of `to_positions`."""
    coordinates = np.empty((len(positions), len(shape)), np.int64)
    for axis in reversed(range(len(shape))):
        quotient = positions // max(shape[axis], 1)
        coordinates[:, axis] = positions - quotient * shape[axis]
        positions = quotient
    return coordinates


def expand_rows(indices: Array, indptr: Array, columns: int) -> Array:
    """The flat position of each entry of compressed rows."""
    starts = np.arange(len(indptr) - 1, dtype=np.int64) * columns
    positions = np.repeat(starts, np.diff(indptr))
    positions += indices
    return positions


def compress_rows(positions: Array, shape: Shape) -> tuple[Array, Array]:
    """The column indices and the row pointer for sorted flat positions in a matrix."""
    rows, columns = shape
    check_allocation((rows + 1,), np.int64, "the row pointer")
    index_type = compressed_index_type(shape, len(positions))
    starts = np.arange(rows + 1, dtype=np.int64) * columns
    indptr = np.searchsorted(positions, starts)
    # Narrowing wraps both terms alike, so the difference is right and needs no int64 scratch.
    indices = positions.astype(index_type)
    indices -= np.repeat(starts[:-1].astype(index_type), np.diff(indptr))
    return indices, indptr.astype(index_type, copy=False)


def sort_positions(positions: Array) -> tuple[Array, Array]:
    """Flat positions in order, and where each was. Equal ones keep their order."""
    bits = len(positions).bit_length()
    if int(positions.max(initial=0)).bit_length() + bits > 63:
        order = np.argsort(positions, kind="stable")
        return positions[order], order
    # Sorting values is vectorised, and several times quicker than any argsort.
    keys = positions.astype(np.int64, copy=False) << bits
    keys |= np.arange(len(keys))
    keys.sort()
    return keys >> bits, keys & ((1 << bits) - 1)


def canonical_coo(
    values: Array, indices: object, shape: Shape, duplicates: Duplicates
) -> tuple[Array, Array]:
    """Values and a private copy of the indices, in order and without repeats."""
    _check_policy(duplicates)
    given = as_indices(indices, "the indices")
    if given.ndim not in (1, 2) or (given.ndim == 2 and given.shape[1] != len(shape)):
        raise invalid_argument(
            f"the indices have shape {given.shape}, but for the shape {shape} "
            f"they must be [nnz] or [nnz, {len(shape)}]"
        )
    check_count(values, given)
    if given.ndim == 1:
        _check_range(given, math.prod(shape), "index", f"the shape is {shape}")
    else:
        for axis in range(len(shape)):
            check_axis(given[:, axis], axis, shape)

    own = given.astype(np.int64, order="C")
    positions = own if own.ndim == 1 else to_positions(own, shape)
    if (positions[1:] > positions[:-1]).all():
        return values, own
    positions, values = _sort_entries(positions, values, shape, duplicates)
    return values, positions if own.ndim == 1 else to_coordinates(positions, shape)


def canonical_rows(
    values: Array, indices: object, indptr: object, shape: Shape, duplicates: Duplicates
) -> tuple[Array, Array, Array]:
    """As `canonical_coo`, for CSR, or for BSR if `values` holds blocks."""
    _check_policy(duplicates)
    blocked = values.ndim == 3
    grid = block_grid(shape, values.shape[1:]) if blocked else shape
    columns, pointer = as_indices(indices, "the indices"), as_indices(indptr, "the row pointer")
    if columns.ndim != 1:
        raise invalid_argument(f"the indices must be 1-D, but have shape {columns.shape}")
    check_count(values, columns)
    count = len(columns)
    index_type = compressed_index_type(shape, count)
    if pointer.size == 0 and count == 0:  # how ONNX Runtime writes an empty matrix
        check_allocation((grid[0] + 1,), index_type, "the row pointer")
        pointer = np.zeros(grid[0] + 1, index_type)
    check_row_pointer(pointer, grid[0], count)
    context = f"the shape is {shape}" + (f", or {grid} in blocks" if blocked else "")
    _check_range(columns, grid[1], "block column" if blocked else "column", context)

    columns, pointer = columns.astype(index_type), pointer.astype(index_type)
    in_order = np.empty(count + 1, np.bool_)
    np.greater(columns[1:], columns[:-1], out=in_order[1:count])
    in_order[pointer] = True  # a row may start with any column
    if in_order.all():
        return values, columns, pointer
    positions = expand_rows(columns, pointer, grid[1])
    positions, values = _sort_entries(positions, values, grid, duplicates)
    return values, *compress_rows(positions, grid)


def as_indices(value: object, what: str) -> Array:
    array = as_array(value, what)
    if array.dtype.kind in "iu":
        return array
    if array.size == 0:  # NumPy reads [] as float64
        return np.empty(array.shape, np.int64)
    raise invalid_argument(f"{what} must hold integers, not {array.dtype}")


def _check_policy(duplicates: object) -> None:
    if not isinstance(duplicates, str) or duplicates not in get_args(Duplicates):
        raise invalid_argument(f"duplicates must be 'error', 'sum' or 'last', not {duplicates!r}")


def check_count(values: Array, indices: Array) -> None:
    if len(values) != len(indices):
        noun = "blocks" if values.ndim == 3 else "values"
        raise invalid_argument(f"there are {len(values)} {noun} but {len(indices)} indices")


def check_axis(indices: Array, axis: int, shape: Shape) -> None:
    name = ("row", "column")[axis] if len(shape) == 2 else f"axis-{axis} index"
    _check_range(indices, shape[axis], name, f"the shape is {shape}")


def _check_range(indices: Array, size: int, name: str, context: str) -> None:
    if indices.size and (int(indices.min()) < 0 or int(indices.max()) >= size):
        entry = int(np.argmax((indices < 0) | (indices >= size)))
        raise invalid_argument(f"entry {entry} has {name} {indices[entry]}, but {context}")


def check_row_pointer(pointer: Array, rows: int, count: int) -> None:
    if pointer.shape != (rows + 1,):
        raise invalid_argument(
            f"the row pointer has shape {pointer.shape}, but {rows} rows need {rows + 1} entries"
        )
    if pointer[0] != 0:
        raise invalid_argument(f"the row pointer must start at 0, not at {pointer[0]}")
    falls = pointer[1:] < pointer[:-1]
    if falls.any():
        row = int(falls.argmax())
        raise invalid_argument(
            f"the row pointer falls from {pointer[row]} to {pointer[row + 1]} in row {row}"
        )
    if pointer[-1] != count:
        raise invalid_argument(
            f"the row pointer ends at {pointer[-1]}, but there are {count} entries"
        )


def _sort_entries(
    positions: Array, values: Array, shape: Shape, duplicates: Duplicates
) -> tuple[Array, Array]:
    positions, order = sort_positions(positions)
    values = values[order]
    repeats = positions[1:] == positions[:-1]
    if not repeats.any():
        return positions, values
    if duplicates == "error":
        first = int(repeats.argmax())
        place = tuple(to_coordinates(positions[first : first + 1], shape)[0].tolist())
        raise invalid_argument(
            f"entries {order[first]} and {order[first + 1]} are duplicates, both at {place}; "
            "pass duplicates='sum' or 'last' to merge them"
        )
    if duplicates == "last":
        lasts = np.append(~repeats, True)
        return positions[lasts], values[lasts]
    if values.dtype == STRING:
        raise invalid_argument("duplicate strings cannot be summed; pass duplicates='last'")
    firsts = np.flatnonzero(np.append(True, ~repeats))
    with np.errstate(over="ignore", invalid="ignore"):
        return positions[firsts], np.add.reduceat(values, firsts, axis=0, dtype=values.dtype.type)
