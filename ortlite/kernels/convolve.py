"""Run a ConvolutionProblem on the host, in any of its formats."""

from __future__ import annotations

import numpy as np

from ortlite.framework.arrays import Array, Shape
from ortlite.framework.sparse_tensor import SparseTensor
from ortlite.framework.status import invalid_argument
from ortlite.kernels.convolution_problem import BACKWARD_WEIGHTS, FORWARD, ConvolutionProblem
from ortlite.kernels.numpy.convolution import backward_data, backward_weights, forward
from ortlite.sparse.host import from_linear_entries, linear_entries


def convolve(problem: ConvolutionProblem, a: Array, b: Array | SparseTensor) -> Array:
    """D, for operands A and B in the problem's formats. A sparse weight stays sparse."""
    counts = problem.loop_counts(a.shape, b.shape)
    if a.dtype != b.dtype:
        raise invalid_argument(f"A is {a.dtype}, but B is {b.dtype}; give both one element type")
    if not np.can_cast(a.dtype, np.complex128) or a.dtype == bool:
        raise invalid_argument(f"the operands are {a.dtype}, but a convolution takes numbers")
    a, b = a.transpose(problem.a.order), _transpose(b, problem.b.order)
    if problem.operation != BACKWARD_WEIGHTS:
        d = (forward if problem.operation == FORWARD else backward_data)(counts, a, b)
    elif isinstance(b, SparseTensor):
        raise invalid_argument(f"B is sparse, but in {BACKWARD_WEIGHTS} it must be dense")
    else:
        d = backward_weights(counts, a, b)
    return np.ascontiguousarray(d.transpose(np.argsort(problem.d.order)))


def _transpose(operand: Array | SparseTensor, order: Shape) -> Array | SparseTensor:
    if not isinstance(operand, SparseTensor):
        return operand.transpose(order)
    if list(order) == sorted(order):
        return operand
    positions, values = linear_entries(operand)
    coordinates = np.unravel_index(positions, operand.shape)
    shape = tuple(operand.shape[axis] for axis in order)
    moved = np.ravel_multi_index([coordinates[axis] for axis in order], shape)
    ascending = np.argsort(moved)
    return from_linear_entries(moved[ascending], values[ascending], shape)
