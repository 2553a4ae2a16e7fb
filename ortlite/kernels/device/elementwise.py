"""Elementwise arithmetic and activations in float32, each one line of C."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ortlite.framework.tensor import Tensor
from ortlite.kernels.device.launch import FLOAT32, Source, empty, groups_for, launch
from ortlite.kernels.device.layout import broadcast_shape, broadcast_strides, walk


class Unary(NamedTuple):
    """An expression in x, alpha and beta, and the attributes that give those two."""

    expression: str
    defaults: tuple[tuple[str, float], ...] = ()


_LIBRARY_FUNCTIONS = (
    *("Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Ceil", "Cos", "Cosh", "Erf"),
    *("Exp", "Floor", "Log", "Sin", "Sinh", "Sqrt", "Tan", "Tanh"),
)
_ALPHA = (("alpha", 1.0),)
_LARGEST = float(np.finfo(np.float32).max)

UNARY = {name: Unary(f"{name.lower()}(x)") for name in _LIBRARY_FUNCTIONS} | {
    "Abs": Unary("fabs(x)"),
    "Celu": Unary("x > 0 ? x : alpha * expm1(x / alpha)", _ALPHA),
    "Clip": Unary("at_most(at_least(x, alpha), beta)", (("min", -_LARGEST), ("max", _LARGEST))),
    "Elu": Unary("x < 0 ? alpha * expm1(x) : x", _ALPHA),
    "Gelu": Unary("0.5f * x * (1.0f + erf(x * 0.70710678f))"),
    "GeluTanh": Unary("0.5f * x * (1.0f + tanh(0.79788456f * (x + 0.044715f * x * x * x)))"),
    "HardSigmoid": Unary("hard_sigmoid(x, alpha, beta)", (("alpha", 0.2), ("beta", 0.5))),
    "HardSwish": Unary("x * hard_sigmoid(x, 1.0f / 6.0f, 0.5f)"),
    "LeakyRelu": Unary("x < 0 ? alpha * x : x", (("alpha", 0.01),)),
    "Mish": Unary("x * tanh(softplus(x))"),
    "Neg": Unary("-x"),
    "Reciprocal": Unary("1.0f / x"),
    "Relu": Unary("at_least(x, 0.0f)"),
    "Round": Unary("rint(x)"),
    "Selu": Unary(
        "beta * (x > 0 ? x : alpha * expm1(x))",
        (("alpha", 1.67326319217681884765625), ("gamma", 1.05070102214813232421875)),
    ),
    "Sigmoid": Unary("sigmoid(x)"),
    "Sign": Unary("x > 0 ? 1.0f : x < 0 ? -1.0f : x"),
    "Softplus": Unary("softplus(x)"),
    "Softsign": Unary("x / (1.0f + fabs(x))"),
    "Swish": Unary("x * sigmoid(alpha * x)", _ALPHA),
    "ThresholdedRelu": Unary("x > alpha ? x : 0.0f", _ALPHA),
}
BINARY = {
    "Add": "x + y",
    "Div": "x / y",
    "Max": "y != y ? y : at_least(x, y)",
    "Min": "y != y ? y : at_most(x, y)",
    "Mul": "x * y",
    "Pow": "y == 2.0f ? x * x : pow(x, y)",
    "PRelu": "x < 0 ? x * y : x",
    "Sub": "x - y",
}
SOURCE = Source(
    "elementwise.c",
    appendix="\n".join(
        [f"UNARY(apply_{name}, {unary.expression})" for name, unary in UNARY.items()]
        + [f"BINARY(apply_{name}, {expression})" for name, expression in BINARY.items()]
    ),
)


def unary(name: str, x: Tensor, alpha: float = 0.0, beta: float = 0.0) -> Tensor:
    y = empty(x.shape, FLOAT32, x.device)
    arguments = x, y, y.size, np.float32(alpha), np.float32(beta)
    launch(x.device, SOURCE, f"apply_{name}", groups_for(y.size), *arguments)
    return y


def binary(name: str, a: Tensor, b: Tensor) -> Tensor:
    shape = broadcast_shape(a.shape, b.shape)
    y = empty(shape, FLOAT32, a.device)
    geometry = walk(shape, broadcast_strides(a.shape, shape), broadcast_strides(b.shape, shape))
    launch(a.device, SOURCE, f"apply_{name}", groups_for(y.size), a, b, y, y.size, *geometry)
    return y
