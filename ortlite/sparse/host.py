"""Conversions and rearrangements in host memory. They raise, and make no dense copy unasked."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ortlite.framework.allocator import check_allocation
from ortlite.framework.arrays import Array, Shape
from ortlite.framework.element_types import nonzero_mask, zeros
from ortlite.framework.sparse_indices import (
    block_grid,
    compress_rows,
    expand_rows,
    sort_positions,
    to_coordinates,
    to_positions,
)
from ortlite.framework.sparse_tensor import SparseTensor, check_rank, from_arrays, parts_of
from ortlite.framework.status import invalid_argument
from ortlite.sparse.scan import scan_blocks, scan_flat, scan_rows


def densify(tensor: SparseTensor, what: str = "the dense copy of a sparse tensor") -> Array:
    """A new dense array. If it is too large, the Error names `what`."""
    check_allocation(tensor.shape, tensor.dtype, what)
    dense = zeros(tensor.shape, tensor.dtype)
    scatter(tensor, dense)
    return dense


def scatter(tensor: SparseTensor, dense: Array) -> None:
    """Write the stored values into a contiguous array of the tensor's shape."""
    if tensor.format == "bsr":
        height, width = tensor.block_shape
        rows, columns = block_grid(tensor.shape, tensor.block_shape)
        tiles = dense.reshape(rows, height, columns, width)
        tiles[_block_rows(tensor), :, tensor.indices.numpy()] = tensor.values.numpy()
    else:
        positions, values = linear_entries(tensor)
        dense.reshape(-1)[positions] = values


def count_nonzeros(source: Array | SparseTensor) -> int:
    """Zeros that a sparse tensor stores do not count."""
    stored = source.values.numpy() if isinstance(source, SparseTensor) else source
    return int(np.count_nonzero(nonzero_mask(stored)))


def linear_entries(source: Array | SparseTensor) -> tuple[Array, Array]:
    """Sorted int64 flat positions, and their values. Either may be a view: do not change them.

    COO and CSR give every stored entry; BSR and a dense array give their non-zeros.
    """
    if not isinstance(source, SparseTensor):
        values, positions = scan_flat(source)
        return positions, values
    values, indices = source.values.numpy(), source.indices.numpy()
    if source.format == "coo":
        return (indices if indices.ndim == 1 else to_positions(indices, source.shape)), values
    if source.format == "csr":
        return expand_rows(indices, source.indptr.numpy(), source.shape[1]), values
    return _block_entries(source)


def from_linear_entries(positions: Array, values: Array, shape: Shape) -> SparseTensor:
    """COO from flat positions that are in range, sorted and unique. Checks nothing."""
    return from_arrays("coo", shape, values, positions)


def from_unsorted(positions: Array, values: Array, shape: Shape) -> SparseTensor:
    """The same, from positions in any order."""
    positions, order = sort_positions(positions)
    return from_linear_entries(positions, values[order], shape)


def reshaped(x: Array | SparseTensor, shape: Shape) -> Array | SparseTensor:
    if not isinstance(x, SparseTensor):
        return x.reshape(shape)
    return x if shape == x.shape else from_linear_entries(*linear_entries(x), shape)


def transposed(x: Array | SparseTensor, perm: Sequence[int] | None = None) -> SparseTensor:
    """As `np.transpose`, but the result is COO."""
    shape = outline(x).transpose(perm).shape
    positions, values = linear_entries(x)
    if x.ndim < 2 or positions.size == 0:
        return from_linear_entries(positions, values, shape)
    coordinates = np.unravel_index(positions, x.shape)
    axes = reversed(range(x.ndim)) if perm is None else perm
    moved = np.ravel_multi_index([coordinates[axis] for axis in axes], shape)
    return from_unsorted(moved, values, shape)


def outline(x: Array | SparseTensor) -> Array:
    """An array of x's shape that takes no memory, for functions that look only at shapes."""
    return np.broadcast_to(np.False_, x.shape)


def with_values(tensor: SparseTensor, values: Array) -> SparseTensor:
    """The same structure with other values, of any type, shaped as `tensor.values`."""
    structure = (part.numpy() for part in parts_of(tensor)[1:])
    return from_arrays(tensor.format, tensor.shape, values.reshape(tensor.values.shape), *structure)


def as_coo(source: Array | SparseTensor, *, linear_index: bool = True) -> SparseTensor:
    """`source` as COO, with flat positions or with coordinates."""
    if not isinstance(linear_index, int | np.integer | np.bool_):
        raise invalid_argument(f"linear_index must be True or False, not {linear_index!r}")
    positions, values = linear_entries(source)
    indices = positions if linear_index else to_coordinates(positions, source.shape)
    return from_arrays("coo", source.shape, values, indices)


def as_csr(source: Array | SparseTensor) -> SparseTensor:
    """`source` as CSR; itself if it already is."""
    check_rank("csr", source.shape)
    if not isinstance(source, SparseTensor):
        return from_arrays("csr", source.shape, *scan_rows(source))
    if source.format == "csr":
        return source
    positions, values = linear_entries(source)
    return from_arrays("csr", source.shape, values, *compress_rows(positions, source.shape))


def as_bsr(source: Array | SparseTensor, block_shape: Shape) -> SparseTensor:
    """`source` as BSR; itself if it already is, with such blocks."""
    check_rank("bsr", source.shape)
    grid = block_grid(source.shape, block_shape)
    if not isinstance(source, SparseTensor):
        return from_arrays("bsr", source.shape, *scan_blocks(source, block_shape))
    if source.block_shape == block_shape:
        return source
    height, width = block_shape
    positions, values = linear_entries(source)
    rows, columns = to_coordinates(positions, source.shape).T
    places, owners = np.unique(rows // height * grid[1] + columns // width, return_inverse=True)
    check_allocation((len(places), height, width), source.dtype, "the blocks of a BSR tensor")
    blocks = zeros((len(places), height, width), source.dtype)
    blocks[owners, rows % height, columns % width] = values
    return from_arrays("bsr", source.shape, blocks, *compress_rows(places, grid))


def _block_rows(tensor: SparseTensor) -> Array:
    counts = np.diff(tensor.indptr.numpy())
    return np.repeat(np.arange(len(counts), dtype=np.int64), counts)


def _block_entries(tensor: SparseTensor) -> tuple[Array, Array]:
    blocks = tensor.values.numpy()
    height, width = tensor.block_shape
    owners, rows, columns = np.nonzero(nonzero_mask(blocks))
    block_columns = tensor.indices.numpy().astype(np.int64)
    corners = _block_rows(tensor) * (height * tensor.shape[1]) + block_columns * width
    positions = corners[owners] + rows * tensor.shape[1] + columns
    positions, order = sort_positions(positions)
    return positions, blocks[owners, rows, columns][order]


def read_only(value: Any) -> Any:
    """A view of a host value that cannot be written through, nor can any view of that view."""
    if isinstance(value, np.ndarray):
        value = value.view()
        value.setflags(False)  # by position: the keyword costs more than the view
    elif isinstance(value, SparseTensor) and value.device.is_host:
        return with_values(value, read_only(value.values.numpy()))
    return value
