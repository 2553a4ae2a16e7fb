"""The manager that the process shares."""

from __future__ import annotations

from ortlite.data_transfer.device import device_transfers
from ortlite.data_transfer.manager import DataTransferManager
from ortlite.data_transfer.transfer import HostTransfer

_manager = DataTransferManager()
for _transfer in (*device_transfers(), HostTransfer()):
    _manager.register(_transfer)


def default_manager() -> DataTransferManager:
    """The manager behind sessions and `to_device`. It serves the host, OpenCL and CUDA."""
    return _manager
