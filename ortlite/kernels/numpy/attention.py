"""Attention and RotaryEmbedding."""

import math
from typing import Literal

import numpy as np

from ortlite.framework.arrays import Array
from ortlite.kernels.broadcasting import check_broadcast
from ortlite.kernels.numpy.activations import softmax
from ortlite.kernels.numpy.common import widened
from ortlite.kernels.registry import kernel


def split_heads(x: Array, heads: int) -> Array:
    """[batch, tokens, hidden] as [batch, heads, tokens, size]. Rank 4 is so already."""
    if x.ndim == 4:
        return x
    if x.ndim != 3 or heads < 1 or x.shape[2] % heads:
        raise ValueError(f"an operand of shape {x.shape} does not divide into {heads} heads")
    return x.reshape(*x.shape[:2], heads, x.shape[2] // heads).swapaxes(1, 2)


def merge_heads(x: Array) -> Array:
    batch, heads, tokens, size = x.shape
    return x.swapaxes(1, 2).reshape(batch, tokens, heads * size)


def shared_product(a: Array, b: Array) -> Array:
    """a @ b for each head, where each head of b serves a group of neighbouring heads of a."""
    batch, heads, rows, inner = a.shape
    if len(b) != batch or heads % b.shape[1] or b.shape[2] != inner:
        raise ValueError("the batches, heads or sizes of query, key and value do not fit")
    product = a.reshape(batch, b.shape[1], heads // b.shape[1] * rows, inner) @ b
    return product.reshape(batch, heads, rows, b.shape[3])


@kernel("Attention")
@widened
def attention(
    query: Array,
    key: Array,
    value: Array,
    mask: Array | None = None,
    past_key: Array | None = None,
    past_value: Array | None = None,
    key_lengths: Array | None = None,
    *,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    is_causal: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
    softmax_precision: int = 0,
    qk_matmul_output_mode: Literal[0, 1, 2, 3] = 0,
) -> tuple[Array, Array, Array, Array]:
    q = split_heads(query, q_num_heads)
    k, v = split_heads(key, kv_num_heads), split_heads(value, kv_num_heads)
    position = np.arange(q.shape[2])[:, None]  # of each query among the keys
    if past_key is not None and past_value is not None:
        position = position + past_key.shape[2]
        k, v = np.concatenate([past_key, k], 2), np.concatenate([past_value, v], 2)
    elif past_key is not None or past_value is not None:
        raise ValueError("past_key and past_value must be given together")
    keys = np.arange(k.shape[2])
    visible = np.array(True)
    if key_lengths is not None:
        lengths = key_lengths.reshape(len(q), 1, 1, 1)
        position, visible = position + lengths - q.shape[2], keys < lengths
    if is_causal or right_window_size >= 0:
        visible = visible & (keys - position <= (0 if is_causal else right_window_size))
    if left_window_size >= 0:
        visible = visible & (position - keys <= left_window_size)

    scale = 1 / math.sqrt(q.shape[3]) if scale is None else scale
    raw = shared_product(q * scale, k.swapaxes(2, 3))
    capped = softcap * np.tanh(raw / softcap) if softcap > 0 else raw
    biased = capped
    if mask is not None:
        bias = _as_bias(mask, len(keys), q.dtype)
        check_broadcast("the mask", bias.shape, raw.shape)
        biased = capped + bias
    if not visible.all():
        biased = np.where(visible, biased, -np.inf)
    weights = softmax(biased)
    weights[biased.max(-1, initial=-np.inf) == -np.inf] = 0  # a query that sees nothing gives zeros
    y = shared_product(weights, v).astype(q.dtype, copy=False)
    scores = (raw, capped, biased, weights)[qk_matmul_output_mode]
    return y if query.ndim == 4 else merge_heads(y), k, v, scores


def _as_bias(mask: Array, keys: int, dtype: np.dtype[np.floating]) -> Array:
    bias = (np.where(mask, 0, -np.inf) if mask.dtype == bool else mask).astype(dtype, copy=False)
    if bias.ndim and bias.shape[-1] < keys:
        hidden = np.full((*bias.shape[:-1], keys - bias.shape[-1]), -np.inf, dtype)
        return np.concatenate([bias, hidden], -1)
    return bias


@kernel("RotaryEmbedding")
@widened
def rotary_embedding(
    x: Array,
    cos: Array,
    sin: Array,
    positions: Array | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Array:
    heads = split_heads(x, num_heads)
    width = rotary_embedding_dim or heads.shape[3]
    if positions is not None:
        if positions.min(initial=0) < 0:
            raise IndexError(f"position {positions.min()} is negative")
        cos, sin = cos[positions], sin[positions]
    if width > heads.shape[3] or cos.shape != sin.shape or 2 * cos.shape[-1] != width:
        raise ValueError(f"each cache must hold half of the {width} values that a head rotates")
    cos, sin = cos[..., None, :, :], sin[..., None, :, :]
    check_broadcast("the cache", cos.shape, (*heads.shape[:3], width // 2))
    if interleaved:
        real, imaginary = slice(0, width, 2), slice(1, width, 2)
    else:
        real, imaginary = slice(width // 2), slice(width // 2, width)
    y = heads.copy("K")
    y[..., real] = cos * heads[..., real] - sin * heads[..., imaginary]
    y[..., imaginary] = sin * heads[..., real] + cos * heads[..., imaginary]
    return y if x.ndim == 4 else merge_heads(y)
