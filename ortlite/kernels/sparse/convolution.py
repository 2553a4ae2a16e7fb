"""Convolution with a sparse weight, where no generated kernel takes the node."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from ortlite.framework.arrays import Array
from ortlite.kernels.numpy.convolution import conv, conv_transpose
from ortlite.kernels.registry import sparse_kernel
from ortlite.kernels.sparse.entries import dense


def _keeping_the_weight_sparse(dense_kernel: Callable[..., Array]) -> Callable[..., Array]:
    @functools.wraps(dense_kernel)
    def run(x: Any, w: Any, b: Any = None, **attributes: Any) -> Array:
        return dense_kernel(dense(x), w, dense(b), **attributes)

    return run


sparse_kernel("Conv")(_keeping_the_weight_sparse(conv))
sparse_kernel("ConvTranspose")(_keeping_the_weight_sparse(conv_transpose))
