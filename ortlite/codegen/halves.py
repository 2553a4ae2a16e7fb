"""float16 and bfloat16, which are only stored: arithmetic on them is in float32.

Where the processor cannot convert, LLVM would call a C library that is not linked in. So there the
conversions are written out in integer arithmetic.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ortlite.codegen.ir import F16, F32, I16, I32, Operand
from ortlite.codegen.target import current_target, host_triple
from ortlite.codegen.values import Float, Int

_BIAS_GAP = (127 - 15) << 23  # between the exponents of float32 and float16
_SMALLEST_NORMAL, _OVERFLOW = 2.0**-14, 2.0**16  # of float16


def from_half(stored: Int, dtype: np.dtype[Any]) -> Float:
    """The values of 16-bit patterns."""
    builder = stored.builder
    if dtype == np.float16 and _converts_float16():
        return Float(builder, Float(builder, stored.cast("bitcast", F16)).cast("fpext", F32))
    bits = stored.like(stored.cast("zext", I32))
    if dtype != np.float16:
        return (bits << 16).as_float()
    size = bits & 0x7FFF
    normal = (size << 13) + _BIAS_GAP
    subnormal = (size.to_float() * 2.0**-24).as_bits()
    result = subnormal.where(size < 0x0400, normal.where(size < 0x7C00, normal + _BIAS_GAP))
    return (result | ((bits & 0x8000) << 16)).as_float()


def to_half(value: Float, dtype: np.dtype[Any]) -> Operand:
    """The 16-bit patterns of the nearest values, ties to even. NaN stays NaN."""
    if dtype == np.float16 and _converts_float16():
        return value.like(value.cast("fptrunc", F16)).cast("bitcast", I16)
    size = abs(value)
    if dtype == np.float16:
        # Adding 0.5 rounds to a multiple of 2**-24, and leaves that in the low bits.
        subnormal = (size + 0.5).as_bits() & 0xFFFF
        normal = _rounded(size.as_bits() - _BIAS_GAP, 13).where(size < _OVERFLOW, 0x7C00)
        bits = subnormal.where(size < _SMALLEST_NORMAL, normal).where(~value.is_nan(), 0x7E00)
    else:
        bits = _rounded(size.as_bits(), 16).where(~value.is_nan(), 0x7FC0)
    return (bits | ((value.as_bits() >> 16) & 0x8000)).cast("trunc", I16)


def _rounded(bits: Int, dropped: int) -> Int:
    return (bits + ((1 << (dropped - 1)) - 1) + ((bits >> dropped) & 1)) >> dropped


def _converts_float16() -> bool:
    return current_target().has("f16c") or host_triple().startswith(("aarch64", "arm64"))
