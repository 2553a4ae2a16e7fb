"""Relay's unary operators. Given a SparseTensor, one that takes 0 to 0 returns a SparseTensor."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy.typing as npt

from ortlite.ops.calling import call, call_on_host, integer, type_code


def _elementwise(name: str, summary: str) -> Callable[[Any], Any]:
    def function(x: Any) -> Any:
        return call_on_host(name, {"x": x})

    function.__name__ = function.__qualname__ = name
    function.__doc__ = summary
    return function


abs = _elementwise("abs", "The absolute value.")
acos = _elementwise("acos", "The inverse cosine.")
acosh = _elementwise("acosh", "The inverse hyperbolic cosine.")
asin = _elementwise("asin", "The inverse sine.")
asinh = _elementwise("asinh", "The inverse hyperbolic sine.")
atan = _elementwise("atan", "The inverse tangent.")
atanh = _elementwise("atanh", "The inverse hyperbolic tangent.")
bitwise_not = _elementwise("bitwise_not", "Each bit inverted.")
ceil = _elementwise("ceil", "The nearest integer above.")
copy = _elementwise("copy", "A copy.")
cos = _elementwise("cos", "The cosine.")
cosh = _elementwise("cosh", "The hyperbolic cosine.")
erf = _elementwise("erf", "The error function.")
exp = _elementwise("exp", "e to the power x.")
fast_erf = _elementwise("fast_erf", "The fused kernels' erf, good to 1e-5.")
fast_exp = _elementwise("fast_exp", "The fused kernels' exp, good to 1e-5.")
fast_tanh = _elementwise("fast_tanh", "The fused kernels' tanh, good to 1e-5.")
floor = _elementwise("floor", "The nearest integer below.")
isfinite = _elementwise("isfinite", "Where x is neither infinite nor NaN.")
isinf = _elementwise("isinf", "Where x is infinite.")
isnan = _elementwise("isnan", "Where x is NaN.")
log = _elementwise("log", "The natural logarithm.")
log10 = _elementwise("log10", "The logarithm to base 10.")
log2 = _elementwise("log2", "The logarithm to base 2.")
logical_not = _elementwise("logical_not", "Where x is false.")
negative = _elementwise("negative", "-x.")
ones_like = _elementwise("ones_like", "Ones of x's shape and type.")
round = _elementwise("round", "The nearest integer; ties go away from zero.")
rsqrt = _elementwise("rsqrt", "1 / sqrt(x).")
sigmoid = _elementwise("sigmoid", "1 / (1 + exp(-x)).")
sign = _elementwise("sign", "-1, 0 or 1; NaN gives 0.")
sin = _elementwise("sin", "The sine.")
sinh = _elementwise("sinh", "The hyperbolic sine.")
sqrt = _elementwise("sqrt", "The square root.")
tan = _elementwise("tan", "The tangent.")
tanh = _elementwise("tanh", "The hyperbolic tangent.")
trunc = _elementwise("trunc", "The nearest integer toward zero.")
zeros_like = _elementwise("zeros_like", "Zeros of x's shape and type.")


def clip(x: Any, a_min: Any, a_max: Any) -> Any:
    """x held between two scalars, which are cast to its type. `a_min` wins if it is the larger."""
    return call_on_host("clip", {"x": x, "a_min": a_min, "a_max": a_max})


def fixed_point_multiply(x: Any, multiplier: int, shift: int) -> Any:
    """`x * multiplier * 2**(shift - 31)` of int32 values, with ties rounded up."""
    return call_on_host(
        "fixed_point_multiply",
        {"x": x},
        multiplier=integer(multiplier, "multiplier"),
        shift=integer(shift, "shift"),
    )


def shape_of(x: Any, dtype: npt.DTypeLike = "int32") -> Any:
    """The shape, as a vector on the host."""
    return call("shape_of", {"x": x}, dtype=type_code(dtype))


def ndarray_size(x: Any, dtype: npt.DTypeLike = "int32") -> Any:
    """The count of elements, stored or not, as a scalar on the host."""
    return call("ndarray_size", {"x": x}, dtype=type_code(dtype))
