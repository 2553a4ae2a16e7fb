"""Activation functions, and the Softmax family."""

import math
from collections.abc import Callable
from typing import Literal

import numpy as np

from ortlite.framework.arrays import Array
from ortlite.kernels.numpy.common import normalize_axis, reduced, spread, wide_sum, widened
from ortlite.kernels.numpy.shapes import flatten
from ortlite.kernels.numpy.unary import erf
from ortlite.kernels.registry import kernel


@kernel("Relu")
def relu(x: Array) -> Array:
    return np.asarray(np.maximum(x, x.dtype.type(0)))


@kernel("LeakyRelu")
@widened
def leaky_relu(x: Array, *, alpha: float = 0.01) -> Array:
    if 0 < alpha <= 1:  # several times faster than a choice by mask
        scaled = np.asarray(x * alpha)
        return np.maximum(x, scaled, out=scaled)
    return np.where(x < 0, x * alpha, x)


@kernel("PRelu")
def parametric_relu(x: Array, slope: Array) -> Array:
    return np.where(x < 0, x * slope, x)


@kernel("ThresholdedRelu")
@widened
def thresholded_relu(x: Array, *, alpha: float = 1.0) -> Array:
    return np.where(x > alpha, x, 0)


@kernel("Elu")
@widened
def elu(x: Array, *, alpha: float = 1.0) -> Array:
    return np.where(x < 0, alpha * np.expm1(x), x)


@kernel("Selu")
@widened
def selu(x: Array, *, alpha: float = 1.6732631922, gamma: float = 1.0507010221) -> Array:
    return gamma * elu(x, alpha=alpha)


@kernel("Celu")
@widened
def celu(x: Array, *, alpha: float = 1.0) -> Array:
    return np.maximum(x, 0) + np.minimum(alpha * np.expm1(x / alpha), 0)


@kernel("Sigmoid")
@widened
def sigmoid(x: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-x)))


@kernel("HardSigmoid")
@widened
def hard_sigmoid(x: Array, *, alpha: float = 0.2, beta: float = 0.5) -> Array:
    return np.clip(alpha * x + beta, 0, 1)


@kernel("HardSwish")
@widened
def hard_swish(x: Array) -> Array:
    return x * hard_sigmoid(x, alpha=1 / 6)


@kernel("Swish")
@widened
def swish(x: Array, *, alpha: float = 1.0) -> Array:
    return x * sigmoid(alpha * x)


@kernel("Softplus")
@widened
def softplus(x: Array) -> Array:
    return np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))


@kernel("Softsign")
@widened
def softsign(x: Array) -> Array:
    return np.asarray(x / (1 + np.abs(x)))


@kernel("Mish")
@widened
def mish(x: Array) -> Array:
    return x * np.tanh(softplus(x))


@kernel("Shrink")
@widened
def shrink(x: Array, *, bias: float = 0.0, lambd: float = 0.5) -> Array:
    shrunk = np.where(x < -lambd, x + bias, np.where(x > lambd, x - bias, 0))
    return shrunk.astype(x.dtype, copy=False)


@kernel("Gelu")
@widened
def gelu(x: Array, *, approximate: Literal["none", "tanh"] = "none") -> Array:
    if approximate == "tanh":
        return np.asarray(
            0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
        )
    return np.asarray(0.5 * x * (1 + erf(x * math.sqrt(0.5))))


@kernel("GeGLU")
@widened
def gelu_gate(gate: Array, x: Array, *, approximate: Literal["none", "tanh"] = "none") -> Array:
    return _gated(gelu(gate, approximate=approximate), x)


@kernel("SwiGLU")
@widened
def swish_gate(gate: Array, x: Array, *, alpha: float = 1.0) -> Array:
    return _gated(swish(gate, alpha=alpha), x)


def _gated(gate: Array, x: Array) -> Array:
    if gate.shape != x.shape:
        raise ValueError("the gate and the value must have one shape")
    return gate * x


def _below_peak(x: Array, axis: int) -> Array:
    axis = normalize_axis(axis, x.ndim)
    return np.asarray(x - reduced(np.maximum, x, axis, True, initial=-np.inf))


@kernel("Softmax", since=13)
@widened
def softmax(x: Array, *, axis: int = -1) -> Array:
    weights = _below_peak(x, axis)
    np.exp(weights, out=weights)
    weights /= wide_sum(weights, axis).astype(x.dtype)
    return weights


@kernel("LogSoftmax", since=13)
@widened
def log_softmax(x: Array, *, axis: int = -1) -> Array:
    shifted = _below_peak(x, axis)
    # Without the peak's own 1 in the sum, a near-certain class keeps its tiny logarithm.
    peaks = shifted == 0
    weights = np.exp(shifted)
    np.copyto(weights, 0, where=peaks)
    others = wide_sum(weights, axis)
    if np.count_nonzero(peaks) != others.size or np.isnan(others).any():  # some peaks may tie
        others += wide_sum(peaks, axis) - 1
    shifted -= np.log1p(others).astype(x.dtype)
    return shifted


@kernel("Hardmax", since=13)
def hardmax(x: Array, *, axis: int = -1) -> Array:
    axis = normalize_axis(axis, x.ndim)
    if x.size == 0:
        return x
    positions = spread(np.arange(x.shape[axis]), axis, x.ndim)
    return np.asarray((positions == x.argmax(axis, keepdims=True)).astype(x.dtype))


def _register_flattening(op_type: str, function: Callable[..., Array]) -> None:
    """Before opset 13, these operators treat all axes from `axis` on as one."""

    @kernel(op_type)
    def flattening(x: Array, *, axis: int = 1) -> Array:
        return function(flatten(x, axis=normalize_axis(axis, x.ndim))).reshape(x.shape)


_register_flattening("Softmax", softmax)
_register_flattening("LogSoftmax", log_softmax)
_register_flattening("Hardmax", hardmax)
