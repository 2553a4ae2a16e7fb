"""ONNX's element types as NumPy dtypes, and what zero is in each."""

from __future__ import annotations

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
import numpy.typing as npt

from ortlite.framework.arrays import Array, Shape
from ortlite.framework.status import invalid_argument

DType: TypeAlias = np.dtype[Any]

STRING: DType = np.dtype(object)

# By TensorProto.DataType. Types narrower than a byte take a whole byte in memory.
_NAMES = {
    1: "float32",
    2: "uint8",
    3: "int8",
    4: "uint16",
    5: "int16",
    6: "int32",
    7: "int64",
    8: "object",
    9: "bool",
    10: "float16",
    11: "float64",
    12: "uint32",
    13: "uint64",
    14: "complex64",
    15: "complex128",
    16: "bfloat16",
    17: "float8_e4m3fn",
    18: "float8_e4m3fnuz",
    19: "float8_e5m2",
    20: "float8_e5m2fnuz",
    21: "uint4",
    22: "int4",
    23: "float4_e2m1fn",
    24: "float8_e8m0fnu",
    25: "uint2",
    26: "int2",
    27: "float6_e2m3fn",
    28: "float6_e3m2fn",
}
DTYPES: dict[int, DType] = {
    code: np.dtype(getattr(ml_dtypes, name, name)) for code, name in _NAMES.items()
}
_CODES = {dtype: code for code, dtype in DTYPES.items()}
HALF_FLOATS = (np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16))


def dtype_of(code: int) -> DType:
    """The dtype for a TensorProto.DataType code."""
    if code not in DTYPES:
        raise invalid_argument(f"{code} is not the code of an ONNX element type")
    return DTYPES[code]


def code_of(dtype: npt.DTypeLike) -> int:
    """The TensorProto.DataType code for a dtype."""
    return _CODES[element_type(dtype)]


def element_type(dtype: npt.DTypeLike) -> DType:
    """The dtype in which ortlite holds such elements: native byte order, strings as objects."""
    try:
        given = np.dtype(dtype)
    except (TypeError, ValueError):
        raise invalid_argument(f"{dtype!r} is not an element type") from None
    if given.kind in "UST":
        return STRING
    native = given if given.isnative else given.newbyteorder()
    if native not in _CODES:
        raise invalid_argument(f"{given} is not an ONNX element type; convert it with astype()")
    return native


def as_array(value: object, what: str) -> Array:
    """`np.asarray`, with its complaint about a ragged list as an Error."""
    try:
        return np.asarray(value)
    except (TypeError, ValueError) as error:
        raise invalid_argument(f"cannot make an array of {what}: {error}") from None


def as_element_array(value: object, what: str = "the data") -> Array:
    """A caller's data as an array of an ONNX element type, copied only if it has to be."""
    array = as_array(value, what)
    if array.dtype == STRING:
        for element in array.flat:
            if not isinstance(element, str):
                raise invalid_argument(
                    f"{what} must hold numbers or str, but holds a {type(element).__name__}"
                )
    elif array.dtype.kind == "S":
        array = np.asarray(np.char.decode(array, "utf-8", "surrogateescape"))
    return array.astype(element_type(array.dtype), copy=False)


def zeros(shape: Shape, dtype: DType) -> Array:
    """An array of what a sparse tensor leaves out: 0, or "" for strings."""
    return np.full(shape, "", STRING) if dtype == STRING else np.zeros(shape, dtype)


def nonzero_mask(array: Array) -> npt.NDArray[np.bool_]:
    """Where `array` is not zero. -0.0 and "" are zero; NaN is not."""
    if array.dtype == STRING:
        return np.asarray(array != "")
    if array.dtype in HALF_FLOATS:
        # NumPy would widen these one element at a time.
        return np.asarray(array.view(np.uint16) & 0x7FFF != 0)
    with np.errstate(invalid="ignore"):  # a signalling NaN
        return np.asarray(array != 0) if array.dtype.kind in "iufc" else array.astype(np.bool_)


def working_type(dtype: DType) -> DType:
    """The type to sum in: float32 for the narrower floating-point types."""
    return dtype if dtype.kind in "iu" or dtype.itemsize >= 4 else np.dtype(np.float32)
