"""A dense tensor in the memory of any device."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable
from typing import Any

import numpy as np
import numpy.typing as npt

from ortlite.framework.allocator import HOST, MAX_RANK, Allocator, Buffer, check_allocation
from ortlite.framework.arrays import Array, Shape
from ortlite.framework.device import Device
from ortlite.framework.element_types import STRING, DType, as_element_array, element_type, zeros
from ortlite.framework.status import Error, check_type, invalid_argument, not_implemented

# DLPack's DLDeviceType. The host can read 1 (its own memory) and 3 (memory pinned for CUDA).
_DLPACK_KINDS = {1: "cpu", 2: "cuda", 3: "cpu", 4: "opencl"}


class Tensor:
    """Elements of one type in one allocator's memory, which goes back when nothing uses it.

    Make one with `from_numpy`, `from_dlpack` or `empty`. On the host it may be strided; on a
    device it is contiguous.
    """

    __slots__ = ("__weakref__", "_allocator", "_dtype", "_shape", "_storage", "_writeable")

    _storage: Array | Buffer  # an array exactly when on the host
    _allocator: Allocator
    _dtype: DType
    _shape: Shape
    _writeable: bool

    def __init__(self, *_: object, **__: object) -> None:
        raise invalid_argument("make a Tensor with Tensor.from_numpy, from_dlpack or empty")

    @staticmethod
    def from_numpy(array: npt.ArrayLike) -> Tensor:
        """A host tensor that shares the array's memory, unless it is byte-swapped or text."""
        return wrap(as_element_array(array, "a tensor's data"))

    @staticmethod
    def empty(shape: Iterable[int], dtype: npt.DTypeLike, allocator: Allocator = HOST) -> Tensor:
        """A tensor of uninitialised numbers, or of empty strings."""
        shape, dtype = as_shape(shape), element_type(dtype)
        check_allocator(allocator, dtype)
        if allocator.device.is_host:
            check_allocation(shape, dtype, "a tensor")
        if dtype == STRING:  # Python owns strings
            return wrap(zeros(shape, STRING), allocator)
        buffer = allocator.allocate(math.prod(shape) * dtype.itemsize)
        return Tensor.from_buffer(buffer, dtype, shape)

    @staticmethod
    def from_buffer(buffer: Buffer, dtype: npt.DTypeLike, shape: Iterable[int]) -> Tensor:
        """A contiguous tensor of numbers at the start of `buffer`."""
        check_type(buffer, Buffer, "the buffer")
        shape, dtype = as_shape(shape), element_type(dtype)
        if dtype == STRING:
            raise invalid_argument("a buffer cannot hold strings; use Tensor.from_numpy")
        if math.prod(shape) * dtype.itemsize > buffer.nbytes:
            raise invalid_argument(f"{dtype} of shape {shape} does not fit {buffer.nbytes} bytes")
        if buffer.device.is_host:
            return wrap(buffer.as_array(dtype, shape), buffer.allocator)
        return _assemble(buffer, buffer.allocator, dtype, shape, writeable=True)

    @staticmethod
    def from_dlpack(source: Any, allocator: Allocator | None = None) -> Tensor:
        """A tensor that shares another library's array. One on a device needs its `allocator`."""
        device = dlpack_device(source)
        try:
            if device.is_host:
                return Tensor.from_numpy(np.from_dlpack(source))
            if allocator is None or allocator.device != device:
                raise invalid_argument(
                    f"the array is on {device}; pass allocator=get_allocator('{device}')"
                )
            return Tensor.from_buffer(*allocator.adopt(source))
        except (BufferError, RuntimeError) as error:
            raise invalid_argument(f"cannot share this array through DLPack: {error}") from None

    @property
    def shape(self) -> Shape:
        return self._shape

    @property
    def dtype(self) -> DType:
        return self._dtype

    @property
    def ndim(self) -> int:
        return len(self._shape)

    @property
    def size(self) -> int:
        return math.prod(self._shape)

    @property
    def nbytes(self) -> int:
        return self.size * self._dtype.itemsize

    @property
    def allocator(self) -> Allocator:
        return self._allocator

    @property
    def device(self) -> Device:
        return self._allocator.device

    @property
    def writeable(self) -> bool:
        return self._writeable

    @property
    def is_contiguous(self) -> bool:
        return isinstance(self._storage, Buffer) or self._storage.flags.c_contiguous

    @property
    def buffer(self) -> Buffer:
        """The memory of a contiguous tensor of numbers, for a transfer or a kernel."""
        if isinstance(self._storage, Buffer):
            return self._storage
        if self._dtype == STRING or not self.is_contiguous:
            raise invalid_argument("only a contiguous tensor of numbers has a buffer")
        return Buffer(self._allocator, self._storage.reshape(-1).view(np.uint8), 0, self.nbytes)

    def numpy(self) -> Array:
        """A view of a host tensor, which keeps its memory alive."""
        if isinstance(self._storage, Buffer):
            raise self._not_on_host("be read as an array")
        return self._storage.view()

    def reshape(self, shape: Iterable[int]) -> Tensor:
        """The same elements in another shape: a view, unless the strides forbid one."""
        shape = as_shape(shape)
        if math.prod(shape) != self.size:
            raise invalid_argument(f"cannot reshape a tensor of shape {self._shape} to {shape}")
        storage = self._storage
        if not isinstance(storage, Buffer):
            storage = storage.reshape(shape)
        return _assemble(storage, self._allocator, self._dtype, shape, self._writeable)

    def __array__(self, dtype: npt.DTypeLike | None = None, copy: bool | None = None) -> Array:
        return np.asarray(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        if isinstance(self._storage, Buffer):
            array = self._allocator.view(self._storage, self._dtype, self._shape)
        else:
            array = self._storage
        try:
            return array.__dlpack__(**options)
        except BufferError as error:
            raise not_implemented(f"cannot share {self!r} through DLPack: {error}") from None

    def __dlpack_device__(self) -> tuple[int, int]:
        for code, kind in _DLPACK_KINDS.items():
            if kind == self.device.kind:
                return code, self.device.index
        raise not_implemented(f"DLPack does not know the device {self.device}")

    def __reduce__(self) -> tuple[Any, ...]:
        if isinstance(self._storage, Buffer):
            raise self._not_on_host("be pickled")
        return Tensor.from_numpy, (self._storage,)

    def __repr__(self) -> str:
        return f"Tensor(shape={self._shape}, dtype={self._dtype}, device={self.device})"

    def _not_on_host(self, action: str) -> Error:
        return invalid_argument(
            f"a tensor on {self.device} cannot {action}; "
            "copy it to the host with ortlite.to_device(tensor, 'cpu')"
        )


def _assemble(
    storage: Array | Buffer, allocator: Allocator, dtype: DType, shape: Shape, writeable: bool
) -> Tensor:
    tensor = object.__new__(Tensor)
    tensor._storage, tensor._allocator, tensor._writeable = storage, allocator, writeable
    tensor._dtype, tensor._shape = dtype, shape
    return tensor


def wrap(array: Array, allocator: Allocator = HOST) -> Tensor:
    """A tensor over an array that is known to have an ONNX element type."""
    # The view keeps its shape whatever the caller does to the array's.
    return _assemble(array.view(), allocator, array.dtype, array.shape, array.flags.writeable)


def read_only(tensor: Tensor) -> Tensor:
    """A view that neither NumPy nor a transfer will write through."""
    storage = tensor._storage
    if not isinstance(storage, Buffer):
        storage = storage.view()
        storage.flags.writeable = False
    return _assemble(storage, tensor.allocator, tensor.dtype, tensor.shape, writeable=False)


def as_shape(shape: Iterable[int]) -> Shape:
    """A caller's shape as a tuple of sizes."""
    try:
        sizes = tuple(map(operator.index, shape))
    except TypeError:
        raise invalid_argument(f"a shape is a sequence of integers, not {shape!r}") from None
    if sizes and min(sizes) < 0:
        raise invalid_argument(f"the shape {sizes} has a negative size")
    if len(sizes) > MAX_RANK:
        raise invalid_argument(f"the shape has {len(sizes)} dimensions; the limit is {MAX_RANK}")
    if math.prod(filter(None, sizes)) >= 2**63:
        raise invalid_argument(f"the shape {sizes} has more elements than int64 can count")
    return sizes


def check_allocator(allocator: Allocator, dtype: DType, what: str = "the allocator") -> None:
    """Raise unless `allocator` is one, and can hold elements of this type."""
    if isinstance(allocator, str):
        raise invalid_argument(f"{what} must be an Allocator; pass get_allocator({allocator!r})")
    check_type(allocator, Allocator, what)
    if dtype == STRING and not allocator.device.is_host:
        raise invalid_argument(f"strings live on the CPU only, not on {allocator.device}")


def dlpack_device(source: Any) -> Device:
    """Where another library's array is."""
    if not hasattr(source, "__dlpack_device__"):
        raise invalid_argument(f"a {type(source).__name__} does not speak DLPack")
    code, index = source.__dlpack_device__()
    if code not in _DLPACK_KINDS:
        raise not_implemented(f"DLPack's device type {int(code)} is not supported")
    kind = _DLPACK_KINDS[code]
    return Device(kind, 0 if kind == "cpu" else int(index))
