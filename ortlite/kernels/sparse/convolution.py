"""Convolution with a sparse weight, where no generated kernel takes the node."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ortlite.framework.arrays import Array
from ortlite.kernels.numpy.convolution import conv, conv_transpose
from ortlite.kernels.registry import sparse_kernel
from ortlite.kernels.sparse.entries import dense
from ortlite.kernels.sparse.weights import StoredWeight, is_finite, pattern


def _keeping_the_weight_sparse(dense_kernel: Callable[..., Array]) -> Callable[..., Array]:
    @functools.wraps(dense_kernel)
    def run(x: Any, w: Any, b: Any = None, **attributes: Any) -> Array:
        x = dense(x)
        y = dense_kernel(x, w, dense(b), **attributes)
        if isinstance(w, StoredWeight) and not is_finite(x):
            convolve = functools.partial(dense_kernel, **attributes)
            y[_meets_pruned(convolve, x, w, attributes.get("group", 1))] = np.nan
        return y

    return run


def _meets_pruned(convolve: Callable[..., Array], x: Array, w: StoredWeight, groups: int) -> Array:
    """The outputs whose window holds more of inf and NaN than the weight's entries meet."""
    marks = ~np.isfinite(x)
    met = convolve(marks.astype(np.float64), pattern(w))
    by_group = marks.reshape(len(x), groups, -1, *x.shape[2:]).sum(2, np.float64)
    present = convolve(by_group, np.broadcast_to(1.0, (groups, 1, *w.shape[2:])))
    return met < present.repeat(met.shape[1] // groups, axis=1)


sparse_kernel("Conv")(_keeping_the_weight_sparse(conv))
sparse_kernel("ConvTranspose")(_keeping_the_weight_sparse(conv_transpose))
