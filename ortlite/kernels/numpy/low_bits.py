"""ONNX Runtime's operators on weights of 2, 4 or 8 bits, with a scale for each block of them."""

from typing import Literal

import numpy as np

from ortlite.framework.arrays import Array
from ortlite.framework.rounding import divide_up
from ortlite.framework.sparse_tensor import SparseTensor
from ortlite.kernels.broadcasting import check_broadcast
from ortlite.kernels.numpy.common import normalize_axis, widen
from ortlite.kernels.numpy.microsoft import DOMAIN
from ortlite.kernels.registry import dense_or_sparse, kernel
from ortlite.kernels.sparse.entries import Operand, dense, map_entries
from ortlite.kernels.sparse.products import matmul

Bits = Literal[2, 4, 8]

_WIDENED_AT_ONCE = 1 << 22  # weights


def codes_of(packed: Array, bits: int) -> Array:
    """A byte for each code along the last axis. The lowest bits come first."""
    if packed.dtype != np.uint8:
        raise TypeError(f"packed values must be uint8, not {packed.dtype}")
    shifts = np.arange(0, 8, bits, dtype=np.uint8)
    codes = (packed[..., None] >> shifts) & np.uint8(2**bits - 1)
    return codes.reshape(*packed.shape[:-1], packed.shape[-1] * len(shifts))


def bytes_of(codes: Array, bits: int) -> Array:
    """The reverse of `codes_of`. Zeros fill the last byte."""
    count = 8 // bits
    result = np.zeros((*codes.shape[:-1], divide_up(codes.shape[-1], count)), np.uint8)
    for place in range(count):
        part = codes[..., place::count]
        result[..., : part.shape[-1]] |= part << np.uint8(place * bits)
    return result


def unsigned(codes: Array, bits: int) -> Array:
    """A uint8 for each code. Signed ones are raised by half their range."""
    if codes.dtype.name.startswith("u"):
        return codes.astype(np.uint8, copy=False)
    return codes.astype(np.int8, copy=False).view(np.uint8) + np.uint8(2 ** (bits - 1))


def block_count(length: int, block_size: int) -> int:
    if block_size < 16 or block_size & (block_size - 1):
        raise ValueError(f"block_size is {block_size}; use a power of two from 16 on")
    return divide_up(length, block_size)


def zero_points_of(stored: Array, rows: int, blocks: int, bits: int) -> Array:
    """One for each block. Integers are stored packed, row by row."""
    if stored.dtype != np.uint8:
        return stored.reshape(rows, blocks)
    return codes_of(stored.reshape(rows, divide_up(blocks * bits, 8)), bits)[:, :blocks]


@dense_or_sparse("MatMulNBits", domain=DOMAIN)
def matmul_n_bits(
    x: Operand,
    weight: Array,
    scales: Array,
    zero_points: Array | None = None,
    blocks_of_inputs: Array | None = None,
    bias: Array | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: Bits = 4,
    accuracy_level: int = 0,  # the least that the model asks for; float32 meets every level
    weight_prepacked: Literal[0] = 0,
) -> Array:
    parameters = weight, scales, zero_points, blocks_of_inputs, bias
    if any(isinstance(each, SparseTensor) for each in parameters):
        return NotImplemented  # type: ignore[no-any-return]
    if min(K, N) < 1:
        raise ValueError("K and N must be positive")
    if x.shape[-1:] != (K,):
        raise ValueError(f"the input's last dimension must be {K}, to fit a {K} by {N} weight")
    blocks = block_count(K, block_size)
    weight, scales = weight.reshape(N, blocks * block_size * bits // 8), scales.reshape(N, blocks)
    if zero_points is None:
        zero_points = np.broadcast_to(np.float32(2 ** (bits - 1)), (N, blocks))
    zero_points = zero_points_of(zero_points, N, blocks, bits)
    which = np.arange(K) // block_size if blocks_of_inputs is None else blocks_of_inputs[:K]
    y, step = np.empty((*x.shape[:-1], N), np.float32), max(_WIDENED_AT_ONCE // K, 1)
    wide = map_entries(widen, x)
    for first in range(0, N, step):
        rows = slice(first, first + step)
        part = codes_of(weight[rows], bits)[:, :K].astype(np.float32)
        part -= zero_points[rows].take(which, 1)
        part *= scales[rows].take(which, 1)
        y[..., rows] = dense(matmul(wide, part.T))
    if bias is not None:
        check_broadcast("the bias", bias.shape, (N,))
        y += widen(bias)
    return y.astype(x.dtype, copy=False)


@kernel("GatherBlockQuantized", domain=DOMAIN)
def gather_block_quantized(
    table: Array,
    indices: Array,
    scales: Array,
    zero_points: Array | None = None,
    *,
    bits: Bits = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Array:
    """An index out of range gives zeros."""
    if table.dtype.name not in ("uint8", "int4", "uint4"):
        raise TypeError("the table must be uint8, int4 or uint4")
    axis, along = (normalize_axis(each, table.ndim) for each in (gather_axis, quantize_axis))
    is_packed, shape = table.dtype == np.uint8, list(table.shape)
    if is_packed:
        shape[-1] *= 8 // bits
        if axis == table.ndim - 1 and bits < 8:
            raise ValueError("the axis of packed values cannot be gathered")
    expected = [block_count(n, block_size) if at == along else n for at, n in enumerate(shape)]
    if list(scales.shape) != expected:
        raise ValueError(f"the scales must have shape {tuple(expected)}")

    is_valid = (indices >= -shape[axis]) & (indices < shape[axis])
    picks = np.where(is_valid, indices, 0).ravel() % max(shape[axis], 1)

    def picked(of_blocks: Array) -> Array:
        return of_blocks.take(picks // block_size if axis == along else picks, axis)

    def spread(of_blocks: Array) -> Array:
        if axis == along:
            return of_blocks
        return of_blocks.take(np.arange(shape[along]) // block_size, along)

    codes = table.take(picks, axis)
    y = (codes_of(codes, bits) if is_packed else codes).astype(np.float32)
    if zero_points is not None:
        zeros = picked(zero_points)
        zeros = codes_of(zeros, bits) if is_packed else zeros
        y -= spread(zeros.astype(np.float32))
    elif is_packed:
        y -= 2 ** (bits - 1)
    y *= spread(picked(scales))
    np.moveaxis(y, axis, 0)[~is_valid.ravel()] = 0
    return y.reshape(*shape[:axis], *indices.shape, *shape[axis + 1 :]).astype(scales.dtype)
