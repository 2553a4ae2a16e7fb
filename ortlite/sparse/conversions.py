"""Conversions from any device to any device, each of which returns a Status.

A source on a device comes down into memory from `cpu_allocator`, and is converted on the host. The
result lies in new memory from `dst_allocator`, and shares nothing with the source.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial

from ortlite.data_transfer.manager import DataTransferManager
from ortlite.framework.allocator import Allocator
from ortlite.framework.arrays import Array
from ortlite.framework.element_types import zeros
from ortlite.framework.sparse_tensor import Format, SparseTensor
from ortlite.framework.status import check_type, invalid_argument, returns_status
from ortlite.framework.tensor import Tensor, as_shape, check_allocator
from ortlite.sparse.host import as_bsr, as_coo, as_csr, scatter


@returns_status
def dense_tensor_to_sparse_coo(
    manager: DataTransferManager,
    src: Tensor,
    cpu_allocator: Allocator,
    dst_allocator: Allocator,
    linear_index: bool = True,
) -> SparseTensor:
    """COO of any rank, with flat positions `[nnz]` or else coordinates `[nnz, rank]`."""
    convert = partial(as_coo, linear_index=linear_index)
    return _to_sparse(manager, src, Tensor, cpu_allocator, dst_allocator, convert)


@returns_status
def dense_tensor_to_sparse_csr(
    manager: DataTransferManager, src: Tensor, cpu_allocator: Allocator, dst_allocator: Allocator
) -> SparseTensor:
    """CSR of a matrix."""
    return _to_sparse(manager, src, Tensor, cpu_allocator, dst_allocator, as_csr)


@returns_status
def dense_tensor_to_sparse_bsr(
    manager: DataTransferManager,
    src: Tensor,
    cpu_allocator: Allocator,
    dst_allocator: Allocator,
    block_shape: Iterable[int],
) -> SparseTensor:
    """BSR of a matrix: each block that has a non-zero. The blocks must divide the matrix."""
    convert = partial(as_bsr, block_shape=as_shape(block_shape))
    return _to_sparse(manager, src, Tensor, cpu_allocator, dst_allocator, convert)


@returns_status
def sparse_tensor_to_sparse_coo(
    manager: DataTransferManager,
    src: SparseTensor,
    cpu_allocator: Allocator,
    dst_allocator: Allocator,
    linear_index: bool = True,
) -> SparseTensor:
    """COO from any sparse format, with no dense step."""
    convert = partial(as_coo, linear_index=linear_index)
    return _to_sparse(manager, src, SparseTensor, cpu_allocator, dst_allocator, convert)


@returns_status
def sparse_tensor_to_sparse_csr(
    manager: DataTransferManager,
    src: SparseTensor,
    cpu_allocator: Allocator,
    dst_allocator: Allocator,
) -> SparseTensor:
    """CSR from a matrix in any sparse format, with no dense step."""
    return _to_sparse(manager, src, SparseTensor, cpu_allocator, dst_allocator, as_csr)


@returns_status
def sparse_tensor_to_sparse_bsr(
    manager: DataTransferManager,
    src: SparseTensor,
    cpu_allocator: Allocator,
    dst_allocator: Allocator,
    block_shape: Iterable[int],
) -> SparseTensor:
    """BSR from a matrix in any sparse format, with no dense step."""
    convert = partial(as_bsr, block_shape=as_shape(block_shape))
    return _to_sparse(manager, src, SparseTensor, cpu_allocator, dst_allocator, convert)


@returns_status
def sparse_coo_to_dense_tensor(
    manager: DataTransferManager,
    src: SparseTensor,
    cpu_allocator: Allocator,
    dst_allocator: Allocator,
) -> Tensor:
    """The dense form of a COO tensor."""
    return _to_dense(manager, src, "coo", cpu_allocator, dst_allocator)


@returns_status
def sparse_csr_to_dense_tensor(
    manager: DataTransferManager,
    src: SparseTensor,
    cpu_allocator: Allocator,
    dst_allocator: Allocator,
) -> Tensor:
    """The dense form of a CSR matrix."""
    return _to_dense(manager, src, "csr", cpu_allocator, dst_allocator)


@returns_status
def sparse_bsr_to_dense_tensor(
    manager: DataTransferManager,
    src: SparseTensor,
    cpu_allocator: Allocator,
    dst_allocator: Allocator,
) -> Tensor:
    """The dense form of a BSR matrix."""
    return _to_dense(manager, src, "bsr", cpu_allocator, dst_allocator)


def _check_arguments(
    manager: DataTransferManager,
    src: Tensor | SparseTensor,
    src_type: type,
    cpu_allocator: Allocator,
    dst_allocator: Allocator,
) -> None:
    check_type(manager, DataTransferManager, "manager")
    check_type(src, src_type, "src")
    check_type(cpu_allocator, Allocator, "cpu_allocator")
    if not cpu_allocator.device.is_host:
        raise invalid_argument(f"cpu_allocator is on {cpu_allocator.device}, not on the CPU")
    check_allocator(dst_allocator, src.dtype, "dst_allocator")


def _to_sparse(
    manager: DataTransferManager,
    src: Tensor | SparseTensor,
    src_type: type,
    cpu_allocator: Allocator,
    dst_allocator: Allocator,
    convert: Callable[[Array | SparseTensor], SparseTensor],
) -> SparseTensor:
    _check_arguments(manager, src, src_type, cpu_allocator, dst_allocator)
    if isinstance(src, Tensor):
        dense = src if src.device.is_host else manager.clone_tensor(src, cpu_allocator).value
        result = convert(dense.numpy())
    else:
        result = convert(_on_host(manager, src, cpu_allocator))
    return manager.copy_sparse_tensor(result, dst_allocator).value


def _to_dense(
    manager: DataTransferManager,
    src: SparseTensor,
    format: Format,
    cpu_allocator: Allocator,
    dst_allocator: Allocator,
) -> Tensor:
    _check_arguments(manager, src, SparseTensor, cpu_allocator, dst_allocator)
    if src.format != format:
        raise invalid_argument(
            f"src is {src.format.upper()}, not {format.upper()}; "
            f"call sparse_{src.format}_to_dense_tensor"
        )
    ends_on_host = dst_allocator.device.is_host
    dense = Tensor.empty(src.shape, src.dtype, dst_allocator if ends_on_host else cpu_allocator)
    dense.numpy()[...] = zeros((), src.dtype)
    scatter(_on_host(manager, src, cpu_allocator), dense.numpy())
    return dense if ends_on_host else manager.clone_tensor(dense, dst_allocator).value


def _on_host(manager: DataTransferManager, src: SparseTensor, allocator: Allocator) -> SparseTensor:
    return src if src.device.is_host else manager.copy_sparse_tensor(src, allocator).value
