"""Run a ConvolutionProblem on the host, in any of its formats."""

from __future__ import annotations

import contextlib

import numpy as np

from ortlite.codegen.jit import ExecutionForbiddenError
from ortlite.framework.arrays import Array, Shape
from ortlite.framework.sparse_tensor import SparseTensor
from ortlite.framework.status import invalid_argument
from ortlite.kernels.convolution_problem import (
    BACKWARD_WEIGHTS,
    FORWARD,
    ConvolutionProblem,
    LoopCounts,
)
from ortlite.kernels.cpu.operation import Operation
from ortlite.kernels.cpu.products.non_finite import Zeros
from ortlite.kernels.cpu.single import run_single
from ortlite.kernels.cpu.spatial.convolution import Convolution, suits_patches
from ortlite.kernels.cpu.spatial.transposed import TransposedConvolution, phases_of
from ortlite.kernels.numpy.convolution import backward_data, backward_weights, forward
from ortlite.kernels.sparse.weights import is_finite
from ortlite.plan.views import UnbindableError
from ortlite.sparse.host import transposed


def convolve(problem: ConvolutionProblem, a: Array, b: Array | SparseTensor) -> Array:
    """D, for operands A and B of one element type, in the problem's formats."""
    counts = problem.loop_counts(a.shape, b.shape)
    if not np.can_cast(a.dtype, np.complex128) or a.dtype == bool:
        raise invalid_argument(f"the operands are {a.dtype}, but a convolution takes numbers")
    a, b = a.transpose(problem.a.order), _in_order(b, problem.b.order)
    if problem.operation != BACKWARD_WEIGHTS:
        d = _apply_weight(counts, a, b, is_forward=problem.operation == FORWARD)
    elif isinstance(b, SparseTensor):
        raise invalid_argument(f"B is sparse, but in {BACKWARD_WEIGHTS} it must be dense")
    else:
        d = backward_weights(counts, a, b)
    return np.ascontiguousarray(d.transpose(np.argsort(problem.d.order)))


def _in_order(operand: Array | SparseTensor, order: Shape) -> Array | SparseTensor:
    if list(order) == sorted(order):
        return operand
    if isinstance(operand, SparseTensor):
        return transposed(operand, order)
    return operand.transpose(order)


def _apply_weight(
    counts: LoopCounts, x: Array, weight: Array | SparseTensor, *, is_forward: bool
) -> Array:
    with contextlib.suppress(UnbindableError, ExecutionForbiddenError):
        if (operation := _generated(counts, weight, is_forward=is_forward)) is not None:
            return run_single(operation, [x])
    return (forward if is_forward else backward_data)(counts, x, weight)


def _generated(
    counts: LoopCounts, weight: Array | SparseTensor, *, is_forward: bool
) -> Operation | None:
    """A dense weight is not searched for zeros: each call packs it anew."""
    if weight.dtype != np.float32 or not suits_patches(weight, counts.groups):
        return None
    sparse = isinstance(weight, SparseTensor)
    zeros = Zeros.ABSENT if sparse else Zeros.PRUNED
    if is_forward:
        return Convolution(
            "B", weight, counts.groups, lambda *_: counts, sparse=sparse, zeros=zeros
        )
    strides = [axis.stride for axis in counts.axes]
    phases = phases_of(weight.shape[2:], strides, [axis.dilation for axis in counts.axes])
    if phases is None or not is_finite(weight):
        return None
    return TransposedConvolution(
        "B", weight, counts.groups, phases, lambda *_: counts, sparse=sparse, zeros=zeros
    )
