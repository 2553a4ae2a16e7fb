"""Any convolution problem, as a function."""

from __future__ import annotations

from typing import Any

from ortlite.framework.device import CPU
from ortlite.framework.sparse_tensor import SparseTensor
from ortlite.framework.status import invalid_argument
from ortlite.kernels import convolve as host
from ortlite.kernels.convolution_problem import FORWARD, ConvolutionProblem
from ortlite.sparse.everyday import as_tensor, to_device

__all__ = ["ConvolutionProblem", "convolve"]


def convolve(problem: ConvolutionProblem | str, a: Any, b: Any) -> Any:
    """Compute the D of a problem, or of an identifier, from its A and B.

    In ConvolutionForward and ConvolutionBackwardData, the weight B may be a SparseTensor. The
    result is an ndarray, or a Tensor on the device of an operand that is on one.
    """
    if isinstance(problem, str):
        problem = ConvolutionProblem.from_identifier(problem)
    if not isinstance(problem, ConvolutionProblem):
        raise invalid_argument(
            f"the problem is a {type(problem).__name__}; pass a ConvolutionProblem or an identifier"
        )
    first, second = as_tensor(a), as_tensor(b)
    if isinstance(first, SparseTensor):
        raise invalid_argument("A is sparse, but only a weight may be; pass ortlite.to_dense(a)")
    if first.dtype != second.dtype:
        raise invalid_argument(
            f"A is {first.dtype}, but B is {second.dtype}; give both one element type"
        )
    device = second.device if first.device == CPU else first.device
    if device != CPU and problem.operation == FORWARD:
        from ortlite.kernels.device import relay

        return relay.convolve(problem, first, second, second.shape, device)
    second = to_device(second, CPU)
    weight = second if isinstance(second, SparseTensor) else second.numpy()
    result = host.convolve(problem, to_device(first, CPU).numpy(), weight)
    return result if device == CPU else to_device(result, device)
