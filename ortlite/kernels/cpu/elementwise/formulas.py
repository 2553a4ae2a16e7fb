"""The functions and reductions of an Expression, on vectors. A boolean is a Mask."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ortlite.codegen import functions
from ortlite.codegen.halves import from_half, to_half
from ortlite.codegen.values import Float, Int, Mask

F = TypeVar("F", bound=Callable[..., Any])

# Inputs by position and attributes by keyword, as for NumPy kernels.
FORMULAS: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": Float.rounded_product,  # so that a*b - a*b is 0, and a Floor steps where it should
    "Div": operator.truediv,
    "Neg": operator.neg,
    "Abs": abs,
    "Sqrt": Float.sqrt,
    "Floor": Float.floor,
    "Ceil": Float.ceil,
    "Round": Float.round,
    "Exp": functions.exp,
    "Log": functions.log,
    "Sin": functions.sin,
    "Cos": functions.cos,
    "Erf": functions.erf,
    "Tanh": functions.tanh,
    "Sigmoid": functions.sigmoid,
    "Softplus": functions.softplus,
    "Reciprocal": lambda x: 1.0 / x,
    "Relu": lambda x: x.at_least(0.0),
    "Softsign": lambda x: x / (abs(x) + 1.0),
    "Mish": lambda x: x * functions.tanh(functions.softplus(x)),
    "PRelu": lambda x, slope: (x * slope).where(x < 0.0, x),
    "Where": lambda condition, x, y: x.where(condition, y),
    "Sum": lambda *operands: functools.reduce(operator.add, operands),
    "Max": lambda *operands: functools.reduce(_maximum, operands),
    "Min": lambda *operands: functools.reduce(_minimum, operands),
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "Equal": Float.equals,
    "IsNaN": Float.is_nan,
    "Not": operator.invert,
    "And": operator.and_,
    "Or": operator.or_,
    # Parts of other operators.
    "product": operator.mul,
    "at_least": Float.at_least,
    "at_most": Float.at_most,
    "is_nonzero": lambda x: ~x.equals(0.0),
}


def _formula(name: str) -> Callable[[F], F]:
    def register(function: F) -> F:
        FORMULAS[name] = function
        return function

    return register


@_formula("LeakyRelu")
def _leaky_relu(x: Float, *, alpha: float = 0.01) -> Float:
    return (x * alpha).where(x < 0.0, x)


@_formula("HardSigmoid")
def _hard_sigmoid(x: Float, *, alpha: float = 0.2, beta: float = 0.5) -> Float:
    return (x * alpha + beta).at_least(0.0).at_most(1.0)


@_formula("HardSwish")
def _hard_swish(x: Float) -> Float:
    return x * _hard_sigmoid(x, alpha=1 / 6)


@_formula("Swish")
def _swish(x: Float, *, alpha: float = 1.0) -> Float:
    return x / (functions.exp(x * -alpha) + 1.0)


@_formula("Gelu")
def _gelu(x: Float, *, approximate: str = "none") -> Float:
    if approximate == "tanh":
        step = functions.tanh(x * (x * x * 0.044715 + 1.0) * math.sqrt(2 / math.pi))
    else:
        step = functions.erf(x * math.sqrt(0.5))
    return x * (step * 0.5 + 0.5)


@_formula("power")
def _power(x: Float, *, exponent: float) -> Float:
    whole = int(abs(exponent))
    if whole:
        result = functools.reduce(Float.rounded_product, [x] * whole)
    else:  # Unlike a square root, a power drops the sign of -0 and -inf.
        result = x.where((x < 0.0) & (x > -math.inf), abs(x)).sqrt()
    return result if exponent > 0 else 1.0 / result


@_formula("to_float")
def _to_float(condition: Mask, one: Float) -> Float:
    return one.where(condition, 0.0)


@_formula("rounded")
def _rounded(x: Float, *, to: np.dtype[Any]) -> Float:
    return from_half(Int(x.builder, to_half(x, to)), to)


def _maximum(a: Float, b: Float) -> Float:
    return b.where(b.is_nan(), a.at_least(b))


def _minimum(a: Float, b: Float) -> Float:
    return b.where(b.is_nan(), a.at_most(b))


class Reduction(NamedTuple):
    start: float
    combine: Callable[[Float, Float], Float]
    averages: bool = False

    @property
    def is_sum(self) -> bool:
        return self.combine is operator.add


REDUCTIONS = {
    "ReduceSum": Reduction(0.0, operator.add),
    "ReduceMean": Reduction(0.0, operator.add, averages=True),
    "ReduceMax": Reduction(-math.inf, _maximum),
    "ReduceMin": Reduction(math.inf, _minimum),
    "peak": Reduction(-math.inf, Float.at_least),  # passes over NaN, which Softmax's sum carries
}
