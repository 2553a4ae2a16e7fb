"""Random operators.

Each node draws from a `random_state` of its own, which the dispatcher starts from the node's
`seed`. So runs differ from one another, and a seeded model repeats from one session to the next.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from ortlite.framework.arrays import Array
from ortlite.framework.element_types import code_of, dtype_of
from ortlite.kernels.numpy.activations import softmax
from ortlite.kernels.numpy.common import result_shape, scalar
from ortlite.kernels.registry import kernel

if TYPE_CHECKING:  # numpy.random is slow to import, and few models need it
    from numpy.random import RandomState

_DRAWN = np.dtype(np.float64)


@kernel("RandomNormal")
def random_normal(
    *,
    shape: Sequence[int],
    dtype: int = 1,
    mean: float = 0.0,
    scale: float = 1.0,
    random_state: RandomState,
) -> Array:
    drawn = random_state.standard_normal(result_shape(shape, _DRAWN))
    return np.asarray(mean + scale * drawn).astype(dtype_of(dtype))


@kernel("RandomUniform")
def random_uniform(
    *,
    shape: Sequence[int],
    dtype: int = 1,
    low: float = 0.0,
    high: float = 1.0,
    random_state: RandomState,
) -> Array:
    return random_state.uniform(low, high, result_shape(shape, _DRAWN)).astype(dtype_of(dtype))


@kernel("RandomNormalLike")
def random_normal_like(
    x: Array, *, dtype: int = 0, mean: float = 0.0, scale: float = 1.0, random_state: RandomState
) -> Array:
    dtype = dtype or code_of(x.dtype)
    return random_normal(
        shape=x.shape, dtype=dtype, mean=mean, scale=scale, random_state=random_state
    )


@kernel("RandomUniformLike")
def random_uniform_like(
    x: Array, *, dtype: int = 0, low: float = 0.0, high: float = 1.0, random_state: RandomState
) -> Array:
    dtype = dtype or code_of(x.dtype)
    return random_uniform(shape=x.shape, dtype=dtype, low=low, high=high, random_state=random_state)


@kernel("Bernoulli")
def bernoulli(p: Array, *, dtype: int = 0, random_state: RandomState) -> Array:
    drawn = random_state.random_sample(p.shape) < p.astype(_DRAWN)
    return drawn.astype(dtype_of(dtype) if dtype else p.dtype)


@kernel("Multinomial")
def multinomial(
    logits: Array, *, dtype: int = 6, sample_size: int = 1, random_state: RandomState
) -> Array:
    if logits.ndim != 2 or logits.shape[1] == 0:
        raise ValueError("the input must be a batch of rows, each with at least one class")
    drawn = random_state.random_sample(result_shape((len(logits), sample_size), _DRAWN))
    edges = softmax(logits.astype(_DRAWN)).cumsum(1)[:, :-1]
    classes = [row.searchsorted(draws, "right") for row, draws in zip(edges, drawn, strict=True)]
    return np.array(classes, dtype_of(dtype)).reshape(drawn.shape)


@kernel("Dropout", since=12)
def dropout(
    x: Array,
    ratio: Array | None = None,
    training_mode: Array | None = None,
    *,
    random_state: RandomState,
) -> tuple[Array, Array]:
    if training_mode is None or not scalar(training_mode, "training_mode"):
        return x, np.broadcast_to(True, x.shape)
    dropped = 0.5 if ratio is None else scalar(ratio, "ratio")
    if not 0 <= dropped < 1:
        raise ValueError(f"ratio is {dropped}, but must be at least 0 and below 1")
    kept = random_state.random_sample(x.shape) >= dropped
    return (x.astype(_DRAWN) * kept / (1 - dropped)).astype(x.dtype), kept


@kernel("Dropout", since=10)
def dropout_10(x: Array, *, ratio: float = 0.5) -> tuple[Array, Array]:
    return x, np.broadcast_to(True, x.shape)


@kernel("Dropout", since=7)
def dropout_7(x: Array, *, ratio: float = 0.5) -> tuple[Array, Array]:
    return x, np.broadcast_to(x.dtype.type(1), x.shape)
