"""ONNX Runtime's SparseTensor, over ortlite's."""

from __future__ import annotations

import enum
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NoReturn

import numpy as np
import numpy.typing as npt

from ortlite.compat.device import OrtDevice
from ortlite.compat.errors import RuntimeException, named_errors
from ortlite.framework import sparse_tensor as core
from ortlite.framework.arrays import Array
from ortlite.framework.device import CPU
from ortlite.framework.status import check_type
from ortlite.framework.tensor import Tensor
from ortlite.graph.ir import ValueType
from ortlite.runtime.signature import type_name
from ortlite.sparse.everyday import to_device, to_sparse


class OrtSparseFormat(enum.IntEnum):
    ORT_SPARSE_UNDEFINED = 0
    ORT_SPARSE_COO = 1
    ORT_SPARSE_CSRC = 2
    ORT_SPARSE_BLOCK_SPARSE = 4


@dataclass(frozen=True)
class _CooView:
    _tensor: core.SparseTensor

    def indices(self) -> Array:
        return _indices(self._tensor.indices)


@dataclass(frozen=True)
class _CsrView:
    _tensor: core.SparseTensor

    def inner(self) -> Array:
        return _indices(self._tensor.indices)

    def outer(self) -> Array:
        return _indices(self._tensor.indptr)


class SparseTensor:
    """COO or CSR. The factories check the indices, sort the entries and add up repeated ones."""

    def __init__(self, sparse_tensor: core.SparseTensor) -> None:
        # ONNX Runtime's Python API has no way to make or to use blocks.
        is_blocked = sparse_tensor.format == "bsr"
        self._tensor = to_sparse(sparse_tensor, "csr") if is_blocked else sparse_tensor

    @classmethod
    @named_errors
    def sparse_coo_from_numpy(
        cls,
        dense_shape: Iterable[int],
        values: npt.ArrayLike,
        coo_indices: npt.ArrayLike,
        ort_device: OrtDevice,
    ) -> SparseTensor:
        """`coo_indices` holds flat positions `[nnz]`, or coordinates `[nnz, rank]`."""
        values, indices = np.asarray(values), np.asarray(coo_indices)
        if indices.ndim == 1 and indices.size == 2 * values.size > 0:  # coordinates, flattened
            indices = indices.reshape(-1, 2)
        tensor = core.SparseTensor.from_coo(values, indices, dense_shape, duplicates="sum")
        return cls(_placed(tensor, ort_device))

    @classmethod
    @named_errors
    def sparse_csr_from_numpy(
        cls,
        dense_shape: Iterable[int],
        values: npt.ArrayLike,
        inner_indices: npt.ArrayLike,
        outer_indices: npt.ArrayLike,
        ort_device: OrtDevice,
    ) -> SparseTensor:
        """`inner_indices` holds the columns, and `outer_indices` the row pointer."""
        tensor = core.SparseTensor.from_csr(
            values, inner_indices, outer_indices, dense_shape, duplicates="sum"
        )
        return cls(_placed(tensor, ort_device))

    def values(self) -> Array:
        return np.asarray(to_device(self._tensor.values, CPU))

    def dense_shape(self) -> list[int]:
        return list(self._tensor.shape)

    def data_type(self) -> str:
        return type_name(ValueType("sparse_tensor", self._tensor.dtype))

    def device_name(self) -> str:
        return self._tensor.device.kind

    def format(self) -> OrtSparseFormat:
        is_coo = self._tensor.format == "coo"
        return OrtSparseFormat.ORT_SPARSE_COO if is_coo else OrtSparseFormat.ORT_SPARSE_CSRC

    def as_coo_view(self) -> _CooView:
        """An object with `indices()`."""
        if self._tensor.format != "coo":
            raise self._no_view("COO")
        return _CooView(self._tensor)

    def as_csrc_view(self) -> _CsrView:
        """An object with `inner()` and `outer()`."""
        if self._tensor.format != "csr":
            raise self._no_view("CSR")
        return _CsrView(self._tensor)

    def as_blocksparse_view(self) -> NoReturn:
        raise self._no_view("block")

    @named_errors
    def to_cuda(self, ort_device: OrtDevice) -> SparseTensor:
        return SparseTensor(_placed(self._tensor, ort_device))

    def _no_view(self, wanted: str) -> RuntimeException:
        return RuntimeException(f"a {self._tensor.format.upper()} tensor has no {wanted} view")


def _placed(tensor: core.SparseTensor, device: OrtDevice) -> core.SparseTensor:
    check_type(device, OrtDevice, "ort_device")
    return to_device(tensor, device._device)


def _indices(tensor: Tensor) -> Array:
    return np.asarray(to_device(tensor, CPU), np.int64)
