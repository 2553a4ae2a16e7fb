"""Copies of tensors between the memories of devices."""

from ortlite.data_transfer.default import default_manager
from ortlite.data_transfer.manager import DataTransferManager
from ortlite.data_transfer.transfer import DataTransfer, HostTransfer

__all__ = ["DataTransfer", "DataTransferManager", "HostTransfer", "default_manager"]
