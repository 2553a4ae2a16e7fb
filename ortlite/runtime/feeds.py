"""From what a caller passes to the values of a run, checked against the model's inputs."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ortlite.framework.arrays import Array, Shape
from ortlite.framework.device import CPU
from ortlite.framework.sparse_tensor import SparseTensor, is_scipy_sparse
from ortlite.framework.status import Error, invalid_argument
from ortlite.framework.tensor import Tensor
from ortlite.graph.ir import ValueType
from ortlite.sparse.everyday import to_device
from ortlite.sparse.host import densify, read_only

# Checks one feed and returns its value for the run. Arrays come back as read-only views.
FeedReader = Callable[[Any], Any]


@dataclass(frozen=True)
class Input:
    """An input of a model, or an element of one, and the forms in which a run can use it."""

    name: str
    declared: ValueType
    keep_sparse: bool = True
    keep_on_device: bool = False
    is_element: bool = False

    def __str__(self) -> str:
        return f"{'an element of ' if self.is_element else ''}input {self.name!r}"


def feed_reader(wanted: Input) -> FeedReader:
    declared, what = wanted.declared, str(wanted)
    if declared.is_tensor:
        return _TensorReader(wanted).read
    element = replace(wanted, declared=declared.element or ValueType())
    if declared.kind == "optional":
        read = feed_reader(element)
        return lambda feed: None if feed is None else read(feed)
    read_element = feed_reader(replace(element, is_element=True))

    def read_sequence(feed: Any) -> list[Any]:
        if not isinstance(feed, list | tuple):
            raise _wrong_class(what, feed, "a sequence; pass a list")
        return [read_element(item) for item in feed]

    def read_map(feed: Any) -> dict[Any, Any]:
        if not isinstance(feed, Mapping):
            raise _wrong_class(what, feed, "a map; pass a dict")
        keys = _from_python(f"a key of {what}", list(feed), declared.dtype).tolist()
        return {key: read_element(item)[()] for key, item in zip(keys, feed.values(), strict=True)}

    return read_sequence if declared.kind == "sequence" else read_map


class _TensorReader:
    def __init__(self, wanted: Input) -> None:
        declared = wanted.declared
        self._wanted = wanted
        self._what = str(wanted)
        self._dtype = declared.dtype
        self._shape = declared.shape
        self._is_numeric = declared.dtype is not None and not declared.dtype.hasobject
        self._accepted_shape: Shape | None = None

    def read(self, feed: Any) -> Array | SparseTensor | Tensor:
        is_ready = type(feed) is np.ndarray and feed.dtype is self._dtype and feed.flags.aligned
        if not (is_ready and self._is_numeric):
            feed = self._convert(feed)
            self._check_type(feed)
        if feed.shape != self._accepted_shape:
            if self._shape == () and feed.shape == (1,) and not isinstance(feed, SparseTensor):
                feed = feed.reshape(())  # see scalars.py
            self._check_shape(feed.shape)
            self._accepted_shape = feed.shape
        value: Array | SparseTensor | Tensor = read_only(feed)
        return value

    def _convert(self, feed: Any) -> Array | SparseTensor | Tensor:
        if is_scipy_sparse(feed):
            try:
                feed = SparseTensor.from_scipy(feed)
            except Error as error:
                raise Error(error.status.code, f"{self._what}: {error}") from None
        if isinstance(feed, SparseTensor):
            if not self._wanted.keep_sparse:
                return densify(to_device(feed, CPU), f"with sparse_kernels 'off', {self._what}")
            return feed if self._wanted.keep_on_device else to_device(feed, CPU)
        if isinstance(feed, Tensor):
            if self._wanted.keep_on_device and not feed.device.is_host:
                return feed
            return self._normalize(to_device(feed, CPU).numpy())
        if isinstance(feed, np.ndarray | np.generic):
            return self._normalize(np.asarray(feed))
        if isinstance(feed, list | tuple | int | float | str):
            return _from_python(self._what, feed, self._dtype)
        if not hasattr(feed, "__array__"):
            raise _wrong_class(self._what, feed, "a tensor; pass a NumPy array or a scipy matrix")
        try:
            return self._normalize(np.asarray(feed))
        except (TypeError, ValueError, RuntimeError) as error:
            raise invalid_argument(f"{self._what} cannot become an array: {error}") from error

    def _normalize(self, array: Array) -> Array:
        if array.dtype.kind in "OSUT" and not self._is_numeric:
            return _strings(self._what, array)
        if not array.dtype.isnative:
            return array.astype(array.dtype.newbyteorder())
        return array if array.flags.aligned else array.copy()

    def _check_type(self, feed: Array | SparseTensor | Tensor) -> None:
        if self._dtype is None or feed.dtype == self._dtype:
            return
        if self._dtype.hasobject:
            raise invalid_argument(f"{self._what} is {feed.dtype}, but the model takes strings")
        module = "np" if hasattr(np, self._dtype.name) else "ml_dtypes"
        name = self._wanted.name if self._wanted.name.isidentifier() else "array"
        raise invalid_argument(
            f"{self._what} is {feed.dtype}, but the model takes {self._dtype}; "
            f"pass {name}.astype({module}.{self._dtype})"
        )

    def _check_shape(self, shape: Shape) -> None:
        if self._shape is None:
            return
        if len(shape) != len(self._shape):
            fault = f"its rank must be {len(self._shape)}, not {len(shape)}"
            raise self._wrong_shape(shape, self._shape, fault)
        for axis, (size, declared) in enumerate(zip(shape, self._shape, strict=True)):
            if isinstance(declared, int) and size != declared:
                fault = f"axis {axis} must be {declared}, not {size}"
                raise self._wrong_shape(shape, self._shape, fault)

    def _wrong_shape(self, shape: Shape, declared: tuple[object, ...], fault: str) -> Error:
        return invalid_argument(
            f"{self._what} has shape {shape}, but the model takes {declared}; {fault}"
        )


def _from_python(what: str, feed: Any, dtype: np.dtype[Any] | None) -> Array:
    """Python's numbers have no width, so they take the model's type if they fit it."""
    try:
        if dtype is not None and dtype.hasobject:
            return _strings(what, np.array(feed, dtype=object))
        natural = np.array(feed)
    except (TypeError, ValueError) as error:
        raise invalid_argument(f"{what} cannot become an array: {error}") from error
    if dtype is None:
        return natural
    if natural.dtype.kind in "OSUMm" or (natural.dtype.kind == "c" and dtype.kind != "c"):
        raise invalid_argument(f"{what} holds values that are not {dtype} numbers")
    with np.errstate(all="ignore"):
        array = natural.astype(dtype)
    if ("int" in dtype.name or dtype.kind == "b") and (array != natural).any():
        misfit = natural[array != natural][0]
        raise invalid_argument(f"{what} holds {misfit}, which the model's {dtype} cannot")
    return array


def _strings(what: str, array: Array) -> Array:
    strings = np.empty(array.shape, dtype=object)
    strings.reshape(-1)[:] = [_string(what, item) for item in array.reshape(-1).tolist()]
    return strings


def _string(what: str, item: object) -> str:
    if isinstance(item, str):
        return item
    if not isinstance(item, bytes):
        raise invalid_argument(f"{what} holds {type(item).__name__}, but the model takes strings")
    try:
        return item.decode()
    except UnicodeDecodeError:
        raise invalid_argument(f"{what} holds bytes that are not UTF-8; pass str") from None


def _wrong_class(what: str, feed: object, wanted: str) -> Error:
    given = "None" if feed is None else f"a {type(feed).__name__}"
    return invalid_argument(f"{what} is {given}, but the model takes {wanted}")
