"""Conversions between element types."""

from typing import Any, Literal

import ml_dtypes
import numpy as np

from ortlite.framework.arrays import Array
from ortlite.framework.element_types import STRING, dtype_of
from ortlite.kernels.registry import kernel

RoundMode = Literal["up", "down", "nearest"]

_NATIVE = frozenset(map(np.dtype, "?efd" + np.typecodes["AllInteger"]))
_SCALE = np.dtype(ml_dtypes.float8_e8m0fnu)


@kernel("Cast", since=6)
def cast(x: Array, *, to: int, saturate: int = 1, round_mode: RoundMode = "up") -> Array:
    return convert(x, dtype_of(to), bool(saturate), round_mode)


@kernel("CastLike")
def cast_like(x: Array, like: Array, *, saturate: int = 1, round_mode: RoundMode = "up") -> Array:
    return convert(x, like.dtype, bool(saturate), round_mode)


@kernel("BitCast")
def bit_cast(x: Array, *, to: int) -> Array:
    dtype = dtype_of(to)
    if dtype.itemsize != x.itemsize:
        raise ValueError(f"{x.dtype} and {dtype} differ in width")
    return x.view(dtype)


def convert(
    x: Array, dtype: np.dtype[Any], saturate: bool = True, round_mode: RoundMode = "up"
) -> Array:
    """`x.astype(dtype)` by ONNX's rules, for every pair of element types."""
    if x.dtype == dtype:
        return x
    if x.dtype in _NATIVE and dtype in _NATIVE:
        return x.astype(dtype)
    if x.dtype == STRING:
        return convert(_parse(x, dtype), dtype, saturate, round_mode)
    if x.dtype not in _NATIVE:  # ml_dtypes does not convert between all of its own types
        x = x.astype(np.int8 if "int" in x.dtype.name else np.float32)
    if dtype == STRING:
        return _format(x)
    if dtype == _SCALE:
        return _to_power_of_two(x, saturate, round_mode)
    if saturate and dtype.name.startswith("float8"):
        largest = float(ml_dtypes.finfo(dtype).max)  # type: ignore[no-untyped-call]
        x = np.clip(x, -largest, largest)
    return np.asarray(x).astype(dtype)


def _parse(strings: Array, dtype: np.dtype[Any]) -> Array:
    if dtype.kind in "iu" and all(text.lstrip("+-").isdigit() for text in strings.flat):
        return strings.astype(np.uint64 if dtype == np.uint64 else np.int64)  # keeps every digit
    return strings.astype(np.float64)


def _format(x: Array) -> Array:
    if x.dtype.kind == "f":
        special = {"nan": "NaN", "inf": "INF", "-inf": "-INF"}
        texts = [special.get(text, text) for text in map("{:.8g}".format, x.ravel().tolist())]
    else:
        texts = [str(int(number)) for number in x.flat]
    return np.array(texts, object).reshape(x.shape)


def _to_power_of_two(x: Array, saturate: bool, round_mode: RoundMode) -> Array:
    """float8e8m0 is a bare exponent: 2**-127 to 2**127, and NaN."""
    magnitude = np.abs(x.astype(np.float64))
    fraction, exponent = np.frexp(magnitude)  # fraction is in [0.5, 1)
    rounds_up = {"up": fraction > 0.5, "down": False, "nearest": fraction >= 0.75}[round_mode]
    code = exponent + 126 + rounds_up
    code = np.where(magnitude == 0, -1, np.where(np.isinf(magnitude), 255, code))
    code = np.clip(code, 0, 254) if saturate else np.where((code < 0) | (code > 254), 255, code)
    return np.asarray(np.where(np.isnan(magnitude), 255, code).astype(np.uint8).view(_SCALE))
