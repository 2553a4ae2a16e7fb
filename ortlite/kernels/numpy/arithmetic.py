"""Elementwise operators of two or more operands: arithmetic, comparison and logic."""

import functools
from typing import Literal

import ml_dtypes
import numpy as np

from ortlite.framework.arrays import Array
from ortlite.kernels.numpy.common import widen, widened
from ortlite.kernels.registry import kernel

_BINARY: dict[str, np.ufunc] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Equal": np.equal,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "And": np.logical_and,
    "Or": np.logical_or,
    "Xor": np.logical_xor,
    "BitwiseAnd": np.bitwise_and,
    "BitwiseOr": np.bitwise_or,
    "BitwiseXor": np.bitwise_xor,
}


def _register_binary(op_type: str, ufunc: np.ufunc) -> None:
    @kernel(op_type)
    def binary(a: Array, b: Array) -> Array:
        result: Array = ufunc(a, b)
        return result


for _op_type, _ufunc in _BINARY.items():
    _register_binary(_op_type, _ufunc)


def _check_divisor(b: Array) -> None:
    if not b.all():
        raise ValueError("an integer is divided by zero")


@kernel("Div")
def divide(a: Array, b: Array) -> Array:
    if a.dtype.kind not in "iu":
        return a / b
    _check_divisor(b)
    return np.asarray((a - np.fmod(a, b)) // b)  # ONNX rounds toward zero, NumPy toward -inf


@kernel("Mod")
def modulo(a: Array, b: Array, *, fmod: Literal[0, 1] = 0) -> Array:
    if a.dtype.kind in "iu":
        _check_divisor(b)
    return np.fmod(a, b) if fmod else np.mod(a, b)


@kernel("Pow")
@widened
def power(base: Array, exponent: Array) -> Array:
    if base.dtype.kind == "f":
        if exponent.size == 1 and exponent.ndim <= base.ndim and exponent.item() in (2, 3):
            return base * base if exponent.item() == 2 else base * base * base
        return np.power(base, widen(exponent)).astype(base.dtype, copy=False)
    if exponent.dtype.kind in "iu" and exponent.min(initial=0) >= 0:
        return np.asarray(np.power(base, exponent.astype(base.dtype)))  # exact beyond 2**53
    return np.power(base.astype(np.float64), exponent.astype(np.float64)).astype(base.dtype)


@kernel("BitShift")
def bit_shift(x: Array, amount: Array, *, direction: Literal["LEFT", "RIGHT"]) -> Array:
    return x << amount if direction == "LEFT" else x >> amount


@kernel("Max")
def maximum(first: Array, *others: Array) -> Array:
    return functools.reduce(np.maximum, others, first)


@kernel("Min")
def minimum(first: Array, *others: Array) -> Array:
    return functools.reduce(np.minimum, others, first)


@kernel("Sum")
@widened
def total(first: Array, *others: Array) -> Array:
    return functools.reduce(np.add, others, first)


@kernel("Mean")
@widened
def mean(first: Array, *others: Array) -> Array:
    return total(first, *others) / (1 + len(others))


@kernel("Where")
def where(condition: Array, x: Array, y: Array) -> Array:
    return np.where(condition, x, y)


@kernel("Clip", since=11)
def clip(x: Array, low: Array | None = None, high: Array | None = None) -> Array:
    """An absent bound is the type's largest finite number. One that is NaN bounds nothing."""
    if x.dtype.kind not in "iu":
        largest = np.asarray(ml_dtypes.finfo(x.dtype).max)  # type: ignore[no-untyped-call]
        low, high = -largest if low is None else low, largest if high is None else high
    for bound, limit in ((low, np.maximum), (high, np.minimum)):
        if bound is not None and not np.isnan(bound := bound.reshape(())):
            x = limit(x, bound)
    return x


_FLOAT32_MAX = float(np.finfo(np.float32).max)


@kernel("Clip")
def clip_1(x: Array, *, min: float = -_FLOAT32_MAX, max: float = _FLOAT32_MAX) -> Array:
    return np.clip(widen(x), min, max).astype(x.dtype, copy=False)
