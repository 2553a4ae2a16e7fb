"""Checks a copy, and finds the transfers that make it."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ortlite.data_transfer.transfer import DataTransfer
from ortlite.framework.allocator import Allocator
from ortlite.framework.device import CPU, Device
from ortlite.framework.sparse_tensor import SparseTensor, from_parts, parts_of
from ortlite.framework.status import (
    Error,
    StatusCode,
    check_type,
    invalid_argument,
    not_implemented,
    returns_status,
)
from ortlite.framework.tensor import Tensor, check_allocator


class DataTransferManager:
    """A set of transfers, at first empty. Its copies return a Status, and do not raise.

    Two devices with no transfer between them copy through the host.
    """

    def __init__(self) -> None:
        self._transfers: list[DataTransfer] = []

    @returns_status
    def register(self, transfer: DataTransfer) -> None:
        """Add a transfer. It takes precedence over earlier ones for the pairs that it serves."""
        check_type(transfer, DataTransfer, "a transfer")
        self._transfers.append(transfer)

    def find(self, source: Device | str, target: Device | str) -> DataTransfer | None:
        """The transfer that copies straight from one device to the other, if there is one."""
        source, target = Device.parse(source), Device.parse(target)
        for transfer in reversed(self._transfers):
            if transfer.can_copy(source, target):
                return transfer
        return None

    @returns_status
    def copy_tensor(self, source: Tensor, target: Tensor) -> None:
        """Copy into `target`, which has the same type and shape."""
        _copy(self._check_copy(source, target), source, target)

    @returns_status
    def copy_tensors(self, sources: Sequence[Tensor], targets: Sequence[Tensor]) -> None:
        """Copy each source into its target. Every pair is checked before any is copied."""
        if not isinstance(sources, Sequence) or not isinstance(targets, Sequence):
            raise invalid_argument("copy_tensors takes two lists of tensors")
        if len(sources) != len(targets):
            raise invalid_argument(f"there are {len(sources)} sources but {len(targets)} targets")
        routes = []
        for index, pair in enumerate(zip(sources, targets, strict=True)):
            try:
                routes.append(self._check_copy(*pair))
            except Error as error:
                raise Error(error.status.code, f"pair {index}: {error}") from None
        for route, source, target in zip(routes, sources, targets, strict=True):
            _copy(route, source, target)

    @returns_status
    def clone_tensor(self, source: Tensor, allocator: Allocator) -> Tensor:
        """A contiguous copy in new memory from `allocator`."""
        check_type(source, Tensor, "the source")
        return self._clone(source, allocator)

    @returns_status
    def copy_sparse_tensor(self, source: SparseTensor, allocator: Allocator) -> SparseTensor:
        """A copy of the same format in new memory from `allocator`."""
        check_type(source, SparseTensor, "the source")
        parts = [self._clone(part, allocator) for part in parts_of(source)]
        return from_parts(source.format, source.shape, *parts)

    def _clone(self, source: Tensor, allocator: Allocator) -> Tensor:
        check_allocator(allocator, source.dtype)
        route = self._route(source.device, allocator.device)
        target = Tensor.empty(source.shape, source.dtype, allocator)
        _copy(route, source, target)
        return target

    def _check_copy(self, source: Tensor, target: Tensor) -> list[DataTransfer]:
        check_type(source, Tensor, "the source")
        check_type(target, Tensor, "the target")
        if (source.dtype, source.shape) != (target.dtype, target.shape):
            raise invalid_argument(
                f"cannot copy {source.dtype} of shape {source.shape} "
                f"into {target.dtype} of shape {target.shape}"
            )
        if not target.writeable:
            raise invalid_argument("the target of the copy is read-only")
        return self._route(source.device, target.device)

    def _route(self, source: Device, target: Device) -> list[DataTransfer]:
        """One transfer, or one down to the host and one up from it."""
        if direct := self.find(source, target):
            return [direct]
        if (down := self.find(source, CPU)) and (up := self.find(CPU, target)):
            return [down, up]
        raise not_implemented(
            f"no transfer copies from {source} to {target}; register one with the manager"
        )


def _copy(route: list[DataTransfer], source: Tensor, target: Tensor) -> None:
    on_host = source.device.is_host, target.device.is_host
    if source.size == 0:
        return
    if len(route) == 1 and (all(on_host) or (source.is_contiguous and target.is_contiguous)):
        _call(route[0], source, target)
        return
    staging = Tensor.empty(source.shape, source.dtype)
    if source.device.is_host:
        np.copyto(staging.numpy(), source.numpy())
    else:
        _call(route[0], source, staging)
    if target.device.is_host:
        np.copyto(target.numpy(), staging.numpy())
    else:
        _call(route[-1], staging, target)


def _call(transfer: DataTransfer, source: Tensor, target: Tensor) -> None:
    try:
        transfer.copy(source, target)
    except (OSError, RuntimeError) as error:  # how drivers' bindings report a failure
        message = f"the copy from {source.device} to {target.device} failed: {error}"
        raise Error(StatusCode.DEVICE_ERROR, message) from None
