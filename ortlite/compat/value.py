"""OrtValue: any value of a model, on any device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from ortlite.allocators import get_allocator
from ortlite.compat import errors
from ortlite.compat.device import named_device
from ortlite.compat.errors import RuntimeException, named_errors
from ortlite.compat.sparse_tensor import SparseTensor
from ortlite.data_transfer import default_manager
from ortlite.framework import sparse_tensor as core
from ortlite.framework.arrays import Array
from ortlite.framework.device import CPU
from ortlite.framework.element_types import DType, code_of, dtype_of, element_type
from ortlite.framework.status import check_type
from ortlite.framework.tensor import Tensor, dlpack_device
from ortlite.graph.ir import ValueType
from ortlite.runtime.signature import type_name
from ortlite.runtime.snapshots import snapshot_of
from ortlite.sparse.everyday import to_device

ElementType: TypeAlias = npt.DTypeLike | int


class OrtValue:
    """Make one with a factory, or get one from `run_with_ort_values` or an IOBinding."""

    def __init__(self, value: Any) -> None:
        self._value = Tensor.from_numpy(value) if isinstance(value, np.ndarray) else value

    @classmethod
    @named_errors
    def ortvalue_from_numpy(
        cls, numpy_obj: Array, /, device_type: str = "cpu", device_id: int = 0
    ) -> OrtValue:
        """On the CPU it shares the array's memory."""
        device = named_device(device_type, device_id)
        tensor = Tensor.from_numpy(np.asarray(numpy_obj, order="C"))  # A strided array is copied.
        return cls(tensor if device.is_host else to_device(tensor, device))

    @classmethod
    @named_errors
    def ortvalue_from_numpy_with_onnx_type(cls, data: Array, /, onnx_element_type: int) -> OrtValue:
        """The array's bits as another type of the same size, such as uint16 as bfloat16."""
        check_type(data, np.ndarray, "data")
        dtype = dtype_of(onnx_element_type)
        if dtype.itemsize != data.itemsize or dtype.hasobject or data.dtype.hasobject:
            raise RuntimeException(f"the bits of {data.dtype} cannot be read as {dtype}")
        return cls(data.view(dtype))

    @classmethod
    @named_errors
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: ElementType,
        device_type: str = "cpu",
        device_id: int = 0,
    ) -> OrtValue:
        """An uninitialised tensor, of a NumPy type or an ONNX type code."""
        allocator = get_allocator(named_device(device_type, device_id))
        return cls(Tensor.empty(shape, as_dtype(element_type), allocator))

    @staticmethod
    def ort_value_from_sparse_tensor(sparse_tensor: SparseTensor) -> OrtValue:
        return OrtValue(sparse_tensor._tensor)

    @classmethod
    @named_errors
    def from_dlpack(cls, data: Any, /) -> OrtValue:
        """A tensor that shares another library's array."""
        return cls(Tensor.from_dlpack(data, get_allocator(dlpack_device(data))))

    def has_value(self) -> bool:
        return self._value is not None

    def is_tensor(self) -> bool:
        return isinstance(self._value, Tensor)

    def is_sparse_tensor(self) -> bool:
        return isinstance(self._value, core.SparseTensor)

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._value, list) and not any(isinstance(x, dict) for x in self._value)

    def data_type(self) -> str:
        return type_name(_type_of(self._value))

    def element_type(self) -> int:
        """ONNX's code for the type of the elements."""
        return code_of(self._any_tensor().dtype)

    def shape(self) -> list[int]:
        return list(self._any_tensor().shape)

    def device_name(self) -> str:
        return self._any_tensor().device.kind

    def tensor_size_in_bytes(self) -> int:
        return self._tensor().nbytes

    @named_errors
    def data_ptr(self) -> int:
        """The address of a contiguous tensor on the CPU or in CUDA."""
        tensor = self._tensor()
        if not tensor.is_contiguous and snapshot_of(tensor.numpy()):  # a cache that has grown
            tensor = self._value = Tensor.from_numpy(tensor.numpy().copy())
        if tensor.device.kind == "cuda":
            return int(tensor.allocator.view(tensor.buffer, tensor.dtype, tensor.shape).data.ptr)
        if not tensor.device.is_host:
            raise errors.NotImplemented(
                f"there are no raw pointers into {tensor.device}; bind the OrtValue itself"
            )
        return tensor.buffer.address

    @named_errors
    def numpy(self) -> Array:
        """A view of a tensor on the CPU; a copy of one on a device."""
        tensor = self._tensor()
        return np.asarray(tensor if tensor.device.is_host else to_device(tensor, CPU))

    def as_sparse_tensor(self) -> SparseTensor:
        if not isinstance(self._value, core.SparseTensor):
            raise self._is_not("a sparse tensor")
        return SparseTensor(self._value)

    @named_errors
    def update_inplace(self, data: Array | OrtValue) -> None:
        """Overwrite the elements with as many of the same type."""
        source = data._tensor() if isinstance(data, OrtValue) else Tensor.from_numpy(data)
        target = self._tensor()
        if source.dtype != target.dtype or source.size != target.size:
            raise RuntimeException(f"cannot update {target!r} from {source!r}")
        default_manager().copy_tensor(source.reshape(target.shape), target).raise_if_error()

    def __array__(self, dtype: npt.DTypeLike | None = None, copy: bool | None = None) -> Array:
        return np.asarray(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return self._tensor().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._tensor().__dlpack_device__()

    def _tensor(self) -> Tensor:
        if not isinstance(self._value, Tensor):
            raise self._is_not("a dense tensor")
        return self._value

    def _any_tensor(self) -> Tensor | core.SparseTensor:
        return self._value if isinstance(self._value, core.SparseTensor) else self._tensor()

    def _is_not(self, wanted: str) -> RuntimeException:
        return RuntimeException(f"this OrtValue holds a {self.data_type()}, not {wanted}")


def as_dtype(given: ElementType) -> DType:
    return dtype_of(given) if isinstance(given, int) else element_type(given)


def unwrap(feed: Any) -> Any:
    """A feed as the core takes it."""
    if isinstance(feed, OrtValue):
        return feed._value
    return feed._tensor if isinstance(feed, SparseTensor) else feed


def wrap_sparse(result: Any) -> Any:
    """A result of the core, as ONNX Runtime's `run` gives it."""
    return SparseTensor(result) if isinstance(result, core.SparseTensor) else result


def _type_of(value: Any) -> ValueType:
    if value is None:
        return ValueType("optional")
    if isinstance(value, list):
        return ValueType("sequence", element=_type_of(value[0]) if value else None)
    if isinstance(value, dict):
        keys = np.dtype(object if any(isinstance(key, str) for key in value) else np.int64)
        return ValueType("map", keys, element=ValueType(dtype=np.dtype(np.float32)))
    is_sparse = isinstance(value, core.SparseTensor)
    return ValueType("sparse_tensor" if is_sparse else "tensor", value.dtype)
