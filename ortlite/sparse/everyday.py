"""Conversions that take any kind of array, use the shared allocators, and raise."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, TypeVar, cast, get_args, overload

import numpy.typing as npt

from ortlite.allocators.shared import get_allocator
from ortlite.data_transfer.default import default_manager
from ortlite.framework.allocator import HOST, Allocator
from ortlite.framework.device import Device
from ortlite.framework.sparse_tensor import Format, SparseTensor, is_scipy_sparse
from ortlite.framework.status import invalid_argument
from ortlite.framework.tensor import Tensor, as_shape, dlpack_device, wrap
from ortlite.sparse.host import as_bsr, as_coo, as_csr, densify

AnyTensor = TypeVar("AnyTensor", bound=Tensor | SparseTensor)


def to_sparse(
    x: Any,
    format: Format = "csr",
    *,
    block_shape: Iterable[int] | None = None,
    linear_index: bool = True,
) -> SparseTensor:
    """`x` in a sparse format, on the device where it is. It may share memory with a sparse `x`.

    "bsr" needs `block_shape`, unless `x` is BSR. `linear_index` chooses the indices of "coo".
    """
    if not isinstance(format, str) or format not in get_args(Format):
        raise invalid_argument(f"the format must be 'coo', 'csr' or 'bsr', not {format!r}")
    if block_shape is not None and format != "bsr":
        raise invalid_argument(f"block_shape is for the format 'bsr', not for {format!r}")
    tensor = as_tensor(x)
    host = _place(tensor, HOST)
    source = host.numpy() if isinstance(host, Tensor) else host
    if format == "coo":
        result = as_coo(source, linear_index=linear_index)
    elif format == "csr":
        result = as_csr(source)
    elif block_shape is not None:
        result = as_bsr(source, as_shape(block_shape))
    elif isinstance(source, SparseTensor) and source.format == "bsr":
        result = source
    else:
        raise invalid_argument("the format 'bsr' needs a block_shape, such as (4, 4)")
    return _place(result, tensor.allocator)


def to_dense(x: Any) -> Tensor:
    """`x` as a dense Tensor, on the device where it is. A dense `x` is not copied."""
    tensor = as_tensor(x)
    if isinstance(tensor, Tensor):
        return tensor
    return _place(wrap(densify(_place(tensor, HOST))), tensor.allocator)


@overload
def to_device(x: SparseTensor, device: str | Device | Allocator) -> SparseTensor: ...
@overload
def to_device(x: Tensor | npt.NDArray[Any], device: str | Device | Allocator) -> Tensor: ...
@overload
def to_device(x: object, device: str | Device | Allocator) -> Tensor | SparseTensor: ...
def to_device(x: object, device: str | Device | Allocator) -> Tensor | SparseTensor:
    """`x` in the memory that `get_allocator(device)` or an allocator gives; sparse if it was.

    What is already there is not copied.
    """
    tensor = as_tensor(x)
    if isinstance(device, Allocator):
        allocator = device
    elif tensor.device == Device.parse(device):
        return tensor
    else:
        # A download goes into plain memory, so that the system gets it back when it is dropped.
        allocator = HOST if Device.parse(device) == HOST.device else get_allocator(device)
    return tensor if tensor.allocator is allocator else _clone(tensor, allocator)


def as_tensor(x: Any) -> Tensor | SparseTensor:
    """A tensor over an ndarray, a scipy matrix, a list or another library's array."""
    if isinstance(x, Tensor | SparseTensor):
        return x
    if is_scipy_sparse(x):
        return SparseTensor.from_scipy(x)
    if hasattr(x, "__dlpack_device__") and not hasattr(x, "__array_interface__"):
        device = dlpack_device(x)
        return Tensor.from_dlpack(x, None if device.is_host else get_allocator(device))
    return Tensor.from_numpy(x)


def _place(tensor: AnyTensor, allocator: Allocator) -> AnyTensor:
    return tensor if tensor.device == allocator.device else _clone(tensor, allocator)


def _clone(tensor: AnyTensor, allocator: Allocator) -> AnyTensor:
    if isinstance(tensor, SparseTensor):
        return cast(AnyTensor, default_manager().copy_sparse_tensor(tensor, allocator).value)
    return cast(AnyTensor, default_manager().clone_tensor(tensor, allocator).value)
