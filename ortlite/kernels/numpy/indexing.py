"""The Gather and Scatter families."""

from ortlite.framework.arrays import Array
from ortlite.kernels.registry import kernel


@kernel("Gather")
def gather(x: Array, indices: Array, *, axis: int = 0) -> Array:
    return x.take(indices, axis)
