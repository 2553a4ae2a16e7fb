"""From the values of a run to results that belong to the caller alone."""

from __future__ import annotations

from typing import Any

import numpy as np

from ortlite.framework.allocator import check_allocation
from ortlite.framework.arrays import Array, owner_of
from ortlite.framework.device import Device
from ortlite.framework.sparse_tensor import SparseTensor, from_arrays, parts_of
from ortlite.framework.tensor import Tensor
from ortlite.graph.ir import ValueType
from ortlite.runtime.snapshots import snapshot_of
from ortlite.sparse.everyday import to_device
from ortlite.sparse.host import as_coo, densify

_SLACK_BYTES = 4096


def result(name: str, value: Any, declared: ValueType, taken: set[int]) -> Any:
    """The output `name`, dense or sparse as declared. `taken` has earlier results' memory."""
    if isinstance(value, np.ndarray):
        return as_coo(value) if declared.kind == "sparse_tensor" else _own(value, taken)
    if isinstance(value, SparseTensor):
        if declared.kind != "sparse_tensor":
            return densify(value, f"output {name!r}, which the model declares dense,")
        parts = (part.numpy().copy() for part in parts_of(value))
        return from_arrays(value.format, value.shape, *parts)
    if isinstance(value, list):
        element = declared.element or ValueType()
        return [result(name, item, element, taken) for item in value]
    if isinstance(value, dict):
        return dict(value)
    return value


def placed(value: Any, device: str | Device) -> Any:
    """A result as a Tensor or SparseTensor on `device`. Sequences, maps and strings stay."""
    if isinstance(value, np.ndarray | Tensor | SparseTensor) and not value.dtype.hasobject:
        return to_device(value, device)
    return value


def _own(array: Array, taken: set[int]) -> Array:
    """`array`, or a copy if it is shared. Feeds, constants and views of them are read-only."""
    owner = owner_of(array)
    flags = array.flags
    if flags.writeable and (snapshot := snapshot_of(array)) and snapshot.hand_over(array):
        return array
    pins_much_more = owner is not array and owner.nbytes > 2 * array.nbytes + _SLACK_BYTES
    if not (flags.writeable and flags.c_contiguous) or pins_much_more or id(owner) in taken:
        check_allocation(array.shape, array.dtype, "an output")  # it may be a broadcast view
        return array.copy()
    taken.add(id(owner))
    return array
