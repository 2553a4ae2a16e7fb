"""Elementwise operators. Whether a result stays sparse follows from what they do to zero."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from ortlite.framework.sparse_tensor import SparseTensor
from ortlite.kernels.registry import Function, extends
from ortlite.kernels.sparse.entries import Operand, combine, map_entries

UNARY = """Abs Asin Asinh Atan Atanh Cast Ceil Celu Clip Elu Erf Expm1 Floor Gelu HardSwish IsInf
IsNaN LeakyRelu Log1p Mish Neg Relu Round Selu Shrink Sign Sin Sinh Softsign Sqrt Swish Tan Tanh
ThresholdedRelu""".split()  # noqa: SIM905
BINARY = """Add And BitwiseAnd BitwiseOr BitwiseXor Div Equal Greater GreaterOrEqual Less
LessOrEqual Max Min Mul Or Pow PRelu Sub Sum Xor""".split()  # noqa: SIM905


@extends(*UNARY)
def unary(function: Function, x: Operand, *bounds: Any, **attributes: Any) -> Any:
    if not isinstance(x, SparseTensor) or any(isinstance(b, SparseTensor) for b in bounds):
        return NotImplemented
    return map_entries(lambda values: function(values, *bounds, **attributes), x)


@extends(*BINARY)
def binary(function: Function, *operands: Operand, **attributes: Any) -> Any:
    if attributes.get("broadcast"):  # before opset 7, which aligned shapes in its own way
        return NotImplemented
    pairwise = functools.partial(combine, functools.partial(function, **attributes))
    return functools.reduce(pairwise, operands)


@extends("CastLike")
def cast_like(function: Function, x: Operand, like: Operand, **attributes: Any) -> Operand:
    example = np.empty(0, like.dtype)
    return map_entries(lambda values: function(values, example, **attributes), x)
