"""Elementwise mathematics of one operand."""

from collections.abc import Callable

import numpy as np

from ortlite.framework.arrays import Array
from ortlite.kernels.numpy.common import widened
from ortlite.kernels.registry import kernel

_UNARY: dict[str, Callable[[Array], Array]] = {
    "Abs": np.abs,
    "Acos": np.arccos,
    "Acosh": np.arccosh,
    "Asin": np.arcsin,
    "Asinh": np.arcsinh,
    "Atan": np.arctan,
    "Atanh": np.arctanh,
    "BitwiseNot": np.invert,
    "Ceil": np.ceil,
    "Cos": np.cos,
    "Cosh": np.cosh,
    "Exp": np.exp,
    "Expm1": np.expm1,
    "Floor": np.floor,
    "IsNaN": np.isnan,
    "Log": np.log,
    "Log1p": np.log1p,
    "Neg": np.negative,
    "Not": np.logical_not,
    "Reciprocal": np.reciprocal,
    "Round": np.rint,
    "Sign": np.sign,
    "Sin": np.sin,
    "Sinh": np.sinh,
    "Sqrt": np.sqrt,
    "Tan": np.tan,
    "Tanh": np.tanh,
}


def _register_unary(op_type: str, function: Callable[[Array], Array]) -> None:
    @kernel(op_type)
    def unary(x: Array) -> Array:
        return function(x)


for _op_type, _function in _UNARY.items():
    _register_unary(_op_type, _function)


@kernel("Erf")
@widened
def erf(x: Array) -> Array:
    from scipy import special

    result: Array = special.erf(x)
    return result.astype(x.dtype, copy=False)


@kernel("IsInf")
def is_inf(x: Array, *, detect_negative: int = 1, detect_positive: int = 1) -> Array:
    return np.isinf(x) & np.where(np.signbit(x), bool(detect_negative), bool(detect_positive))
