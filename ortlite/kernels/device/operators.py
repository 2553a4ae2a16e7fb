"""The ONNX operators that a device runs, in float32.

A function here takes the node and then its inputs. Attributes have been checked already, by the
node's NumPy kernel.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import numpy as np

from ortlite.framework.arrays import Array
from ortlite.framework.status import invalid_argument
from ortlite.framework.tensor import Tensor
from ortlite.graph.ir import Node
from ortlite.kernels.broadcasting import broadcasts_one_way
from ortlite.kernels.device import convolution, elementwise, layout, products, reductions
from ortlite.kernels.device.products import Factor
from ortlite.kernels.numpy.common import integers, normalize_axis, scalar
from ortlite.kernels.onnx_convolution import check_bias, lower_conv

# What it is worth copying to the device for. "heavy": any operand. "light": a graph input.
# "layout": nothing, since it computes nothing. "shape": nothing; its result is on the host.
Cost = Literal["heavy", "light", "layout", "shape"]
F = TypeVar("F", bound=Callable[..., Tensor])

_OLDEST_OPSET = 7  # before it, broadcasting had other rules


@dataclass(frozen=True)
class Operator:
    """Without `run`, the NumPy kernel finds the result from the first input's shape alone."""

    cost: Cost
    run: Callable[..., Tensor] | None
    operands: int | None  # how many inputs are on the device, if not all; the rest are host arrays


_OPERATORS: dict[str, Operator] = {
    **dict.fromkeys(("Shape", "Size"), Operator("shape", None, 1)),
    **dict.fromkeys(
        ("Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"), Operator("layout", None, 1)
    ),
}


def find_operator(node: Node) -> Operator | None:
    if node.domain or node.version < _OLDEST_OPSET or any(node.outputs[1:]):
        return None
    return _OPERATORS.get(node.op_type)


def _operator(cost: Cost, *op_types: str, operands: int | None = None) -> Callable[[F], F]:
    def register(function: F) -> F:
        _OPERATORS.update(dict.fromkeys(op_types, Operator(cost, function, operands)))
        return function

    return register


@_operator("heavy", "MatMul")
def _matmul(node: Node, a: Factor, b: Factor) -> Tensor:
    return products.matmul(a, b)


@_operator("heavy", "Gemm")
def _gemm(node: Node, a: Factor, b: Factor, c: Tensor | None = None) -> Tensor:
    if len(b.shape) != 2:
        raise invalid_argument("B must be a matrix")
    if not a.shape or (len(a.shape) != 2 and node.version < 29):
        raise invalid_argument("A must be a matrix")
    get = node.attributes.get
    scaling = products.Scaling(get("alpha", 1.0), 0.0 if c is None else get("beta", 1.0), c)
    return products.gemm(a, b, bool(get("transA")), bool(get("transB")), scaling)


@_operator("heavy", "Conv")
def _conv(node: Node, x: Tensor, weight: Factor, bias: Tensor | None = None) -> Tensor:
    counts = lower_conv(x.shape, weight.shape, **node.attributes)
    if bias is not None:
        check_bias(bias.shape, counts.output_channels)
    return convolution.convolve(counts, x, weight, bias)


@_operator("light", *(elementwise.UNARY.keys() - {"GeluTanh"}), operands=1)
def _unary(node: Node, x: Tensor, low: Array | None = None, high: Array | None = None) -> Tensor:
    name = "GeluTanh" if node.attributes.get("approximate") == "tanh" else node.op_type
    if name == "Clip" and node.version >= 11:
        largest = float(np.finfo(np.float32).max)
        alpha = -largest if low is None else scalar(low, "min")
        beta = largest if high is None else scalar(high, "max")
        return elementwise.unary(name, x, alpha, beta)
    parameters = (node.attributes.get(*default) for default in elementwise.UNARY[name].defaults)
    return elementwise.unary(name, x, *parameters)


@_operator("light", *elementwise.BINARY, "Sum")
def _binary(node: Node, *operands: Tensor) -> Tensor:
    name = "Add" if node.op_type == "Sum" else node.op_type
    if broadcasts_one_way(node):
        layout.broadcast_strides(operands[1].shape, operands[0].shape)
    return functools.reduce(functools.partial(elementwise.binary, name), operands)


@_operator("light", "Softmax", "LogSoftmax")
def _softmax(node: Node, x: Tensor) -> Tensor:
    flattens = node.version < 13  # then it is over `axis` and every later one together
    axis = normalize_axis(node.attributes.get("axis", 1 if flattens else -1), x.ndim)
    stop = x.ndim if flattens else axis + 1
    return reductions.softmax(x, axis, stop, logarithm=node.op_type == "LogSoftmax")


@_operator("light", "LayerNormalization")
def _layer_norm(node: Node, x: Tensor, scale: Tensor, bias: Tensor | None = None) -> Tensor:
    axis = normalize_axis(node.attributes.get("axis", -1), x.ndim)
    return reductions.layer_norm(x, scale, bias, axis, node.attributes.get("epsilon", 1e-5))


@_operator("light", "ReduceMean", "ReduceSum", operands=1)
def _reduce(node: Node, x: Tensor, axes: Array | None = None) -> Tensor:
    get = node.attributes.get
    named: Any = get("axes", ()) if axes is None else axes
    reduced = {normalize_axis(axis, x.ndim) for axis in integers(named)}
    if not reduced and not get("noop_with_empty_axes"):
        reduced = set(range(x.ndim))
    mean = node.op_type == "ReduceMean"
    return reductions.reduce_sum(x, reduced, mean=mean, keepdims=bool(get("keepdims", 1)))


@_operator("light", "GlobalAveragePool")
def _global_average_pool(node: Node, x: Tensor) -> Tensor:
    return reductions.reduce_sum(x, range(2, x.ndim), mean=True, keepdims=True)


@_operator("layout", "Transpose")
def _transpose(node: Node, x: Tensor) -> Tensor:
    order = node.attributes.get("perm", range(x.ndim)[::-1])
    if sorted(order) != list(range(x.ndim)):
        raise invalid_argument(f"perm {list(order)} is no order of {x.ndim} axes")
    return layout.permute(x, order)
