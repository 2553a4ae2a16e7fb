"""TVM Relay's sparse operators. They are checked here, and run where their operands are.

The matrix comes as the three arrays of CSR or BSR, or as one SparseTensor.
"""

import math
from typing import Literal, TypeAlias

import numpy as np

from ortlite.devices.driver import WARP
from ortlite.framework.arrays import Array, Shape
from ortlite.framework.device import CPU, Device
from ortlite.framework.element_types import nonzero_mask
from ortlite.framework.sparse_tensor import SparseTensor, parts_of
from ortlite.framework.tensor import Tensor
from ortlite.kernels.convolution_problem import FORWARD, ConvolutionProblem
from ortlite.kernels.convolve import convolve
from ortlite.kernels.numpy.relay_unary import DOMAIN
from ortlite.kernels.registry import dense_or_sparse
from ortlite.kernels.sparse.entries import combine
from ortlite.kernels.sparse.products import product
from ortlite.sparse.everyday import to_dense, to_device
from ortlite.sparse.host import as_csr, from_linear_entries, linear_entries, reshaped, transposed

Dense: TypeAlias = Array | Tensor  # a Tensor is on a device
Given: TypeAlias = Dense | SparseTensor


@dense_or_sparse("sparse_dense", domain=DOMAIN)
def sparse_dense(
    dense: Given,
    data: Given,
    indices: Given | None = None,
    indptr: Given | None = None,
    *,
    sparse_lhs: int = 0,
) -> Dense:
    matrix = _matching(dense, data, indices, indptr, _features(dense))
    if sparse_lhs and dense.ndim != 2:
        raise ValueError("with sparse_lhs, the dense operand must be a matrix")
    return _multiply(dense, matrix, _device(dense, data, indices, indptr), bool(sparse_lhs))


@dense_or_sparse("sparse_dense_padded", domain=DOMAIN)
def sparse_dense_padded(
    dense: Given, data: Given, indices: Given | None = None, indptr: Given | None = None
) -> Dense:
    matrix = _matching(dense, data, indices, indptr, _features(dense))
    if indptr is not None:
        matrix = without_padding(matrix, _on_host(indptr))
    return _multiply(dense, matrix, _device(dense, data, indices, indptr), padded=True)


@dense_or_sparse("sparse_transpose", domain=DOMAIN)
def sparse_transpose(
    data: Given,
    indices: Given | None = None,
    indptr: Given | None = None,
    *,
    columns: int | None = None,
) -> tuple[Dense, ...]:
    matrix = read_matrix(data, indices, indptr, columns)
    if (device := _device(data, indices, indptr)) != CPU:
        from ortlite.kernels.device import relay

        return relay.sparse_transpose(matrix, device)
    values, *structure = (part.numpy() for part in parts_of(as_csr(transposed(matrix))))
    wanted = structure[0].dtype if indices is None else indices.dtype
    fits = np.iinfo(wanted).max >= max(matrix.shape[0], matrix.nnz)
    return values.copy(), *(part.astype(wanted if fits else np.int64) for part in structure)


@dense_or_sparse("sparse_add", domain=DOMAIN)
def sparse_add(
    dense: Given, data: Given, indices: Given | None = None, indptr: Given | None = None
) -> Dense:
    if dense.ndim != 2:
        raise ValueError("the dense operand must be a matrix")
    matrix = _matching(dense, data, indices, indptr, dense.shape[1])
    if matrix.shape != dense.shape:
        raise ValueError(f"the sparse matrix is {matrix.shape}, but the dense one {dense.shape}")
    if (device := _device(dense, data, indices, indptr)) != CPU:
        from ortlite.kernels.device import relay

        return relay.sparse_add(_as_dense(dense), matrix, device)
    return _on_host(combine(np.add, _on_host(dense), matrix))


@dense_or_sparse("sparse_conv2d", domain=DOMAIN)
def sparse_conv2d(
    dense: Given,
    data: Given,
    indices: Given | None = None,
    indptr: Given | None = None,
    *,
    layout: Literal["NHWC", "NCHW"] = "NHWC",
    kernel_size: Literal[1, 3] = 1,
) -> Dense:
    if dense.ndim != 4:
        raise ValueError(f"the dense operand must have rank 4, as {layout}")
    channels = dense.shape[layout.index("C")]
    _check_types(dense, data)
    matrix, shape = read_filters(data, indices, indptr, channels, layout, kernel_size)
    pads = (kernel_size // 2,) * 2
    weight_format = "KYXC" if layout == "NHWC" else "KCYX"
    problem = ConvolutionProblem(
        FORWARD, layout, weight_format, layout, pad_start=pads, pad_end=pads
    )
    if (device := _device(dense, data, indices, indptr)) != CPU:
        from ortlite.kernels.device import relay

        return relay.convolve(problem, _as_dense(dense), matrix, shape, device)
    return convolve(problem, _on_host(dense), reshaped(matrix, shape))


def read_matrix(
    data: Given, indices: Given | None, indptr: Given | None, columns: int | None
) -> SparseTensor:
    """The validated sparse operand. Three arrays make a square matrix unless `columns` is given."""
    if indices is None and indptr is None and data.ndim == 2:
        if columns not in (None, data.shape[1]):
            raise ValueError(f"the sparse matrix has {data.shape[1]} columns, but needs {columns}")
        return data if isinstance(data, SparseTensor) else as_csr(_on_host(data))
    if indices is None or indptr is None:
        raise ValueError("pass the sparse matrix as data, indices and indptr, or as one matrix")
    if data.ndim not in (1, 3):
        raise ValueError("data must be [entries] for CSR, or [blocks, rows, columns] for BSR")
    if indptr.ndim != 1 or indptr.size == 0:
        raise ValueError("indptr must be a vector with one entry more than there are rows")
    rows = (indptr.size - 1) * (data.shape[1] if data.ndim == 3 else 1)
    build = SparseTensor.from_bsr if data.ndim == 3 else SparseTensor.from_csr
    shape = (rows, rows if columns is None else columns)
    return build(_on_host(data), _on_host(indices), _on_host(indptr), shape, duplicates="sum")


def read_filters(
    data: Given, indices: Given | None, indptr: Given | None, channels: int, layout: str, size: int
) -> tuple[SparseTensor, Shape]:
    """The matrix of `sparse_conv2d`, and its shape as a KYXC or KCYX weight."""
    if data.ndim == 2 and indices is not None:
        data = _on_host(data)[:, :, None]
    matrix = read_matrix(data, indices, indptr, channels * size * size)
    inner = (size, size, channels) if layout == "NHWC" else (channels, size, size)
    return matrix, (matrix.shape[0], *inner)


def without_padding(matrix: SparseTensor, indptr: Array) -> SparseTensor:
    """The matrix without its stored zeros, which would turn an inf in column 0 into NaN."""
    counts: Array = np.diff(indptr.astype(np.int64))
    if (uneven := np.flatnonzero(counts % WARP)).size:
        raise ValueError(
            f"row {uneven[0]} has {counts[uneven[0]]} entries, not a multiple of {WARP}; "
            "pad the matrix with ortlite.sparse.pad_rows"
        )
    positions, values = linear_entries(matrix)
    kept = nonzero_mask(values)
    return as_csr(from_linear_entries(positions[kept], values[kept], matrix.shape))


def _matching(
    dense: Given, data: Given, indices: Given | None, indptr: Given | None, columns: int
) -> SparseTensor:
    _check_types(dense, data)
    return read_matrix(data, indices, indptr, columns)


def _check_types(dense: Given, data: Given) -> None:
    if dense.dtype != data.dtype or dense.dtype.kind in "Ob":
        raise ValueError(
            f"the dense operand is {dense.dtype} and the sparse one {data.dtype}, but they need "
            "one numeric type"
        )


def _features(dense: Given) -> int:
    if dense.ndim == 0:
        raise ValueError("the dense operand cannot be a scalar")
    return dense.shape[-1]


def _multiply(
    dense: Given, matrix: SparseTensor, device: Device, left: bool = False, padded: bool = False
) -> Dense:
    if device != CPU:
        from ortlite.kernels.device import relay

        return relay.sparse_dense(_as_dense(dense), matrix, device, sparse_lhs=left, padded=padded)
    x = dense if isinstance(dense, SparseTensor) else _on_host(dense)
    if left:
        return _on_host(product(matrix, x, transpose_b=True))
    rows = reshaped(x, (math.prod(x.shape[:-1]), x.shape[-1]))
    result = _on_host(product(rows, matrix, transpose_b=True))
    return result.reshape(*x.shape[:-1], matrix.shape[0])


def _device(*operands: Given | None) -> Device:
    devices = (x.device for x in operands if isinstance(x, Tensor | SparseTensor))
    return next((device for device in devices if device != CPU), CPU)


def _as_dense(x: Given) -> Dense:
    return to_dense(x) if isinstance(x, SparseTensor) else x


def _on_host(x: Given) -> Array:
    return x if isinstance(x, np.ndarray) else to_dense(to_device(x, CPU)).numpy()
