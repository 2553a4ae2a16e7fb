"""Type names for host arrays, their addresses and their owners."""

import ctypes
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

Array: TypeAlias = npt.NDArray[Any]
Shape: TypeAlias = tuple[int, ...]

_pointer_at = ctypes.c_size_t.from_address
_OBJECT_HEADER = object.__basicsize__


def address_of(array: Array) -> int:
    """Reads the first field of NumPy's C struct: its Python spellings take several microseconds."""
    return _pointer_at(id(array) + _OBJECT_HEADER).value


def owner_of(array: Array) -> Array:
    """The array whose memory a view keeps alive. NumPy skips the views in between."""
    return array.base if isinstance(array.base, np.ndarray) else array
