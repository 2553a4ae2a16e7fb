"""IOBinding: inputs and outputs that are set once, in memory of the caller's choice."""

from __future__ import annotations

import ctypes
import math
import numbers
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ortlite.compat import errors
from ortlite.compat.device import named_device
from ortlite.compat.errors import RuntimeException, named_errors
from ortlite.compat.value import ElementType, OrtValue, as_dtype, unwrap, wrap_sparse
from ortlite.devices.cuda import CUDADriver
from ortlite.devices.discovery import DRIVERS, get_driver
from ortlite.framework.device import CPU, Device
from ortlite.framework.sparse_tensor import SparseTensor
from ortlite.framework.status import check_type
from ortlite.framework.tensor import Tensor, as_shape
from ortlite.runtime.session import InferenceSession
from ortlite.runtime.snapshots import result_at
from ortlite.sparse.everyday import to_device


class IOBinding:
    """Get one from `InferenceSession.io_binding()`. Inputs are read when the run starts."""

    def __init__(self, session: InferenceSession) -> None:
        inputs = session.get_inputs() + session.get_overridable_initializers()
        self._input_names = [each.name for each in inputs]
        self._session = session
        self._feeds: dict[str, Any] = {}
        self._targets: dict[str, Device | OrtValue] = {}
        self._results: dict[str, OrtValue] = {}

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        if name not in self._input_names:
            raise RuntimeException(f"the model has no input {name!r}; it takes {self._input_names}")
        self._feeds[name] = unwrap(arr_on_cpu)

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self.bind_cpu_input(name, ortvalue)

    @named_errors
    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: ElementType,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        """Read the input at an address on the CPU or in CUDA, which the caller must keep valid."""
        device = named_device(device_type, device_id)
        self.bind_cpu_input(name, _at_address(name, device, element_type, shape, buffer_ptr))

    @named_errors
    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: ElementType | None = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """Have the output made on a device; with `buffer_ptr`, written at that address."""
        device = named_device(device_type, device_id)
        if buffer_ptr is None:
            self._bind(name, device)
        elif element_type is None or shape is None:
            raise errors.InvalidArgument(f"a buffer for {name!r} needs its element_type and shape")
        else:
            self._bind(name, _at_address(name, device, element_type, shape, buffer_ptr))

    @named_errors
    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        """Have the output written into `ortvalue`, which must have its type and shape."""
        check_type(ortvalue, OrtValue, f"the buffer for {name!r}")
        self._bind(name, ortvalue)

    def get_outputs(self) -> list[OrtValue]:
        """In the order of binding, each output's buffer or result; empty while it has neither."""
        return [self._results.get(name, OrtValue(None)) for name in self._targets]

    @named_errors
    def copy_outputs_to_cpu(self) -> list[Any]:
        if waiting := [name for name in self._targets if name not in self._results]:
            raise RuntimeException(
                f"output {waiting[0]!r} has no value yet; call run_with_iobinding() first"
            )
        return [
            value.numpy().copy() if value.is_tensor() else wrap_sparse(_moved(unwrap(value), CPU))
            for value in self.get_outputs()
        ]

    def clear_binding_inputs(self) -> None:
        self._feeds.clear()

    def clear_binding_outputs(self) -> None:
        self._targets.clear()
        self._results.clear()

    @named_errors
    def synchronize_inputs(self) -> None:
        """Wait for the session's device, and those of the inputs, to finish their work."""
        _synchronize(self._session, self._feeds.values())

    @named_errors
    def synchronize_outputs(self) -> None:
        """Wait for the session's device, and those of the outputs, to finish their work."""
        _synchronize(self._session, map(unwrap, self._results.values()))

    def _bind(self, name: str, target: Device | OrtValue) -> None:
        self._targets[name] = target
        if isinstance(target, OrtValue):
            self._results[name] = target
        else:
            self._results.pop(name, None)

    def _output_device(self) -> Device | None:
        """The device that some output is wanted on, if any is."""
        if not self._targets:
            raise RuntimeException("no output is bound; call bind_output() first")
        devices = (
            x if isinstance(x, Device) else x._tensor().device for x in self._targets.values()
        )
        return next((device for device in devices if not device.is_host), None)

    def _deliver(self, results: list[Any]) -> None:
        values = dict(zip(self._targets, map(OrtValue, results), strict=True))
        for name, target in self._targets.items():  # before any buffer is overwritten
            if isinstance(target, OrtValue):
                _check_fit(name, values[name], target)
        for name, target in self._targets.items():
            if isinstance(target, OrtValue):
                target.update_inplace(values[name])
            else:
                self._results[name] = OrtValue(_moved(unwrap(values[name]), target))


def _synchronize(session: InferenceSession, values: Iterable[Any]) -> None:
    devices = {value.device for value in values if isinstance(value, Tensor | SparseTensor)}
    for device in {session._executor.device, *devices}:
        if device.kind in DRIVERS:
            get_driver(device).synchronize()


def _moved(value: Any, device: Device) -> Any:
    is_elsewhere = isinstance(value, Tensor | SparseTensor) and value.device != device
    return to_device(value, device) if is_elsewhere else value


def _check_fit(name: str, result: OrtValue, target: OrtValue) -> None:
    if result.data_type() != target.data_type() or result.shape() != target.shape():
        raise RuntimeException(
            f"output {name!r} is a {result.data_type()} of shape {result.shape()}, but it is "
            f"bound to a {target.data_type()} of shape {target.shape()}"
        )


def _at_address(
    name: str, device: Device, element_type: ElementType, shape: Sequence[int], address: int
) -> OrtValue:
    if device.kind == "opencl":
        raise errors.NotImplemented(
            f"{name!r} cannot be bound to a raw pointer, since OpenCL has none; bind an OrtValue"
        )
    dtype, sizes = as_dtype(element_type), as_shape(shape)
    nbytes = math.prod(sizes) * dtype.itemsize
    if nbytes == 0:
        return OrtValue(to_device(np.empty(sizes, dtype), device))
    if dtype.hasobject or not isinstance(address, numbers.Integral) or address <= 0:
        raise errors.InvalidArgument(f"{name!r} cannot be {dtype} at the address {address!r}")
    if not device.is_host and isinstance(driver := get_driver(device), CUDADriver):
        return OrtValue.from_dlpack(driver.at_address(int(address), dtype, sizes))
    if (present := result_at(int(address))) is not None and not present.flags.c_contiguous:
        if (present.dtype, present.shape) != (dtype, sizes):
            raise errors.InvalidArgument(
                f"the address for {name!r} is that of a cache of {present.dtype} and the shape "
                f"{present.shape}, which is not contiguous; copy it with np.ascontiguousarray"
            )
        return OrtValue(present)
    memory = (ctypes.c_char * nbytes).from_address(int(address))
    return OrtValue(np.frombuffer(memoryview(memory), dtype).reshape(sizes))
