"""What a transfer must do, and the one within host memory."""

from __future__ import annotations

import abc

import numpy as np

from ortlite.framework.device import Device
from ortlite.framework.tensor import Tensor


class DataTransfer(abc.ABC):
    """Copies between the memories of some pairs of devices."""

    @abc.abstractmethod
    def can_copy(self, source: Device, target: Device) -> bool:
        """Whether this transfer serves that direction."""

    @abc.abstractmethod
    def copy(self, source: Tensor, target: Tensor) -> None:
        """Copy the elements, or raise an Error. Host memory must be done with on return.

        The manager passes tensors of one type and shape, never empty, and contiguous unless both
        are on the host.
        """


class HostTransfer(DataTransfer):
    """From host memory to host memory, with any strides and overlap."""

    def can_copy(self, source: Device, target: Device) -> bool:
        return source.is_host and target.is_host

    def copy(self, source: Tensor, target: Tensor) -> None:
        np.copyto(target.numpy(), source.numpy())
