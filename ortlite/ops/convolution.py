"""Any convolution problem, as a function."""

from __future__ import annotations

import numpy.typing as npt

from ortlite.framework.arrays import Array
from ortlite.framework.element_types import as_element_array
from ortlite.framework.sparse_tensor import SparseTensor
from ortlite.framework.status import invalid_argument
from ortlite.kernels import convolve as host
from ortlite.kernels.convolution_problem import ConvolutionProblem

__all__ = ["ConvolutionProblem", "convolve"]


def convolve(
    problem: ConvolutionProblem | str, a: npt.ArrayLike, b: npt.ArrayLike | SparseTensor
) -> Array:
    """Compute the D of a problem, or of an identifier, from its A and B.

    In ConvolutionForward and ConvolutionBackwardData, the weight B may be a SparseTensor.
    """
    if isinstance(problem, str):
        problem = ConvolutionProblem.from_identifier(problem)
    if not isinstance(problem, ConvolutionProblem):
        raise invalid_argument(
            f"the problem is a {type(problem).__name__}; pass a ConvolutionProblem or an identifier"
        )
    if isinstance(a, SparseTensor):
        raise invalid_argument("A is sparse, but only a weight may be; pass ortlite.to_dense(a)")
    weight = b if isinstance(b, SparseTensor) else as_element_array(b)
    return host.convolve(problem, as_element_array(a), weight)
