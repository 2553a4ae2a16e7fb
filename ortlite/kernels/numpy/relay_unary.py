"""TVM Relay's unary operators. A sparse operand stays sparse where 0 is taken to 0."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ortlite.framework.arrays import Array
from ortlite.framework.element_types import STRING, code_of, dtype_of, zeros
from ortlite.kernels.numpy.activations import sigmoid
from ortlite.kernels.numpy.common import scalar, widened
from ortlite.kernels.numpy.unary import erf
from ortlite.kernels.registry import dense_or_sparse
from ortlite.kernels.sparse.entries import Operand, dense, map_entries

DOMAIN = "ai.ortlite"

_INT32 = code_of(np.dtype(np.int32))

Elementwise = Callable[[Array], Array]


def _real(function: Elementwise) -> Elementwise:
    """A function of real numbers: integers are taken as float64."""
    narrow_safe = widened(function)
    return lambda x: narrow_safe(x.astype(np.float64) if x.dtype.kind in "biu" else x)


def _rounding(function: Elementwise) -> Elementwise:
    return lambda x: x.copy() if x.dtype.kind in "biu" else function(x)


def _round_half_away(x: Array) -> Array:
    whole = np.trunc(x)  # Adding 0.5 first would round 0.49999997 up.
    return np.where(np.abs(x - whole) >= 0.5, whole + np.sign(x), whole)


def _fast(name: str, exact: Elementwise) -> Elementwise:
    def approximate(x: Array) -> Array:
        if x.dtype != np.float32:
            return exact(x)
        from ortlite.codegen.jit import ExecutionForbiddenError
        from ortlite.kernels.cpu.elementwise.approximations import approximate

        try:
            return approximate(name, x)
        except ExecutionForbiddenError:
            return exact(x)

    return _real(approximate)


_ELEMENTWISE: dict[str, Elementwise] = {
    "abs": np.abs,
    "acos": _real(np.arccos),
    "acosh": _real(np.arccosh),
    "asin": _real(np.arcsin),
    "asinh": _real(np.arcsinh),
    "atan": _real(np.arctan),
    "atanh": _real(np.arctanh),
    "bitwise_not": np.invert,
    "ceil": _rounding(np.ceil),
    "copy": np.copy,
    "cos": _real(np.cos),
    "cosh": _real(np.cosh),
    "erf": _real(erf),
    "exp": _real(np.exp),
    "fast_erf": _fast("erf", erf),
    "fast_exp": _fast("exp", np.exp),
    "fast_tanh": _fast("tanh", np.tanh),
    "floor": _rounding(np.floor),
    "isfinite": np.isfinite,
    "isinf": np.isinf,
    "isnan": np.isnan,
    "log": _real(np.log),
    "log10": _real(np.log10),
    "log2": _real(np.log2),
    "logical_not": np.logical_not,
    "negative": np.negative,
    "ones_like": np.ones_like,
    "round": _rounding(_round_half_away),
    "rsqrt": _real(lambda x: 1 / np.sqrt(x)),
    "sigmoid": _real(sigmoid),
    "sign": lambda x: np.where(np.isnan(x), x.dtype.type(0), np.sign(x)),
    "sin": _real(np.sin),
    "sinh": _real(np.sinh),
    "sqrt": _real(np.sqrt),
    "tan": _real(np.tan),
    "tanh": _real(np.tanh),
    "trunc": _rounding(np.trunc),
    "zeros_like": lambda x: zeros(x.shape, x.dtype),
}


def _register_elementwise(name: str, function: Elementwise) -> None:
    @dense_or_sparse(name, domain=DOMAIN)
    def elementwise(x: Operand) -> Operand:
        if x.dtype == STRING and name not in ("copy", "zeros_like"):
            raise ValueError("it is not defined for strings")
        try:
            return map_entries(function, x)
        except TypeError:  # NumPy has no loop for the type
            raise ValueError(f"it is not defined for {x.dtype}; convert x with astype()") from None


for _name, _function in _ELEMENTWISE.items():
    _register_elementwise(_name, _function)


@dense_or_sparse("clip", domain=DOMAIN)
def clip(x: Operand, a_min: Operand, a_max: Operand) -> Operand:
    low, high = _bound(a_min, "a_min", x.dtype), _bound(a_max, "a_max", x.dtype)
    return map_entries(lambda values: np.maximum(np.minimum(values, high), low), x)


def _bound(bound: Operand, name: str, dtype: np.dtype[Any]) -> Array:
    value = scalar(dense(bound), name)
    if dtype.kind in "iu":  # A bound beyond the type's range must not wrap round into it.
        value = min(max(value, np.iinfo(dtype).min), np.iinfo(dtype).max)
    return np.array(value, dtype)


@dense_or_sparse("fixed_point_multiply", domain=DOMAIN)
def fixed_point_multiply(x: Operand, *, multiplier: int, shift: int) -> Operand:
    if x.dtype != np.int32:
        raise ValueError("x must be int32; pass x.astype(np.int32)")
    if not -(2**31) <= multiplier < 2**31:
        raise ValueError(f"the multiplier {multiplier} does not fit int32")
    if not -32 <= shift <= 32:
        raise ValueError(f"shift is {shift}, but must be from -32 to 32")
    left, right = max(shift, 0), 31 + max(-shift, 0)

    def multiply(values: Array) -> Array:
        rounded = (values.astype(np.int64) << left) * multiplier + (1 << (right - 1))
        return np.asarray(rounded >> right).astype(np.int32)

    return map_entries(multiply, x)


@dense_or_sparse("shape_of", domain=DOMAIN)
def shape_of(x: Operand, *, dtype: int = _INT32) -> Array:
    return _counts(x.shape, dtype)


@dense_or_sparse("ndarray_size", domain=DOMAIN)
def ndarray_size(x: Operand, *, dtype: int = _INT32) -> Array:
    return _counts(x.size, dtype)


def _counts(counts: int | tuple[int, ...], code: int) -> Array:
    exact = np.array(counts, np.int64)
    result = exact.astype(dtype_of(code))
    if np.any(result != exact):
        raise ValueError(f'{counts} does not fit {result.dtype}; pass dtype="int64"')
    return result
