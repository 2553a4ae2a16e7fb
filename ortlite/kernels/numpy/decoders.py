"""The fused operators that ONNX Runtime's tools put in decoders."""

import math
from typing import Literal

import numpy as np

from ortlite.framework.arrays import Array
from ortlite.graph.extensions import INTERNAL
from ortlite.kernels.broadcasting import check_broadcast
from ortlite.kernels.numpy.activations import softmax
from ortlite.kernels.numpy.attention import (
    merge_heads,
    rotary_embedding,
    shared_product,
    split_heads,
)
from ortlite.kernels.numpy.common import scalar, widen, widened
from ortlite.kernels.numpy.microsoft import DOMAIN
from ortlite.kernels.numpy.normalization import rms_normalization
from ortlite.kernels.registry import kernel


@kernel("SimplifiedLayerNormalization")
def simplified_layer_normalization(
    x: Array, scale: Array, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Array:
    return rms_normalization(x, scale, axis=axis, epsilon=epsilon)


@kernel("SkipSimplifiedLayerNormalization", domain=DOMAIN)
def skip_simplified_layer_normalization(
    x: Array, skip: Array, scale: Array, bias: Array | None = None, *, epsilon: float = 1e-12
) -> tuple[Array, ...]:
    total = widen(x) + widen(skip) if bias is None else widen(x) + widen(skip) + widen(bias)
    inverse = 1 / np.sqrt(np.square(total).mean(-1, np.float32, keepdims=True) + epsilon)
    y = rms_normalization(total, scale, epsilon=epsilon)
    return y.astype(x.dtype, copy=False), np.zeros_like(inverse), inverse, total.astype(x.dtype)


@kernel("AppendToCache", domain=INTERNAL)
def append_to_cache(past: Array, new: Array, starts: Array, length: Array) -> Array:
    """For each sequence: its past up to its start, the new rows, and zeros up to `length`."""
    count = int(scalar(length, "the cache's length"))
    check_cache(past.shape, new.shape, starts.tolist(), count)
    present = np.zeros((*new.shape[:2], count, new.shape[3]), new.dtype)
    for sequence, start in enumerate(starts.tolist()):
        present[sequence, :, :start] = past[sequence, :, :start]
        present[sequence, :, start : start + new.shape[2]] = new[sequence]
    return present


def check_cache(past: tuple[int, ...], new: tuple[int, ...], starts: list[int], count: int) -> None:
    if len(past) != 4 or past[:2] + past[3:] != new[:2] + new[3:] or len(starts) != new[0]:
        raise ValueError("the past, the new keys or values and seqlens_k do not fit one another")
    if not all(0 <= start <= past[2] and start + new[2] <= count for start in starts):
        raise ValueError("seqlens_k counts more tokens than the past and the input hold")


@kernel("GroupQueryAttention", domain=DOMAIN)
@widened
def group_query_attention(
    query: Array,
    key: Array | None,
    value: Array | None,
    past_key: Array | None,
    past_value: Array | None,
    last_positions: Array,
    total_length: Array,
    cos: Array | None = None,
    sin: Array | None = None,
    positions: Array | None = None,
    attention_bias: Array | None = None,
    head_sink: Array | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    softcap: float = 0.0,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = 0,
    causal: Literal[1] = 1,
    qk_output: Literal[0] = 0,
    sliding_window_cache: Literal[0] = 0,
) -> tuple[Array, Array, Array]:
    """Sequences are padded on the right, and the past may have room to spare."""
    if query.ndim != 3 or (key is None) != (value is None):
        raise ValueError("the query must be [batch, tokens, hidden], and key and value go together")
    if key is None or value is None:
        heads = split_heads(query, num_heads + 2 * kv_num_heads)
        q, k, v = np.split(heads, [num_heads, num_heads + kv_num_heads], 1)
    else:
        q, k, v = map(split_heads, (query, key, value), (num_heads, kv_num_heads, kv_num_heads))
    total = int(scalar(total_length, "total_sequence_length"))
    starts = np.maximum(last_positions.reshape(len(q)).astype(np.int64) + 1 - q.shape[2], 0)
    places = starts[:, None] + np.arange(q.shape[2])
    if do_rotary:
        if cos is None or sin is None:
            raise ValueError("do_rotary needs cos_cache and sin_cache")
        options = {"interleaved": rotary_interleaved, "rotary_embedding_dim": 2 * cos.shape[-1]}
        turns = places if positions is None else positions
        q, k = (rotary_embedding(x, cos, sin, turns, **options) for x in (q, k))
    pasts = [k[:, :, :0] if past is None else past for past in (past_key, past_value)]
    length = np.array(max(total, pasts[0].shape[2]))
    k, v = (append_to_cache(*pair, starts, length) for pair in zip(pasts, (k, v), strict=True))

    scores = shared_product(q, k[:, :, :total].swapaxes(2, 3))
    scores *= scale or 1 / math.sqrt(q.shape[3])
    if softcap > 0:
        scores = softcap * np.tanh(scores / softcap)
    if attention_bias is not None:
        check_broadcast("the attention bias", attention_bias.shape, scores.shape)
        scores += attention_bias
    behind = places[:, None, :, None] - np.arange(total)
    hidden = (behind < 0) | ((local_window_size >= 0) & (behind >= local_window_size))
    scores = np.where(hidden, np.float32(-np.inf), scores)
    if head_sink is not None or smooth_softmax == 1:  # one more key, which has no value
        sink = np.zeros(num_heads, scores.dtype) if head_sink is None else head_sink
        sinks = np.broadcast_to(sink[:, None, None], (*scores.shape[:3], 1))
        scores = np.concatenate([scores, sinks], -1)
    weights = np.where(hidden, np.float32(0), softmax(scores)[..., :total])  # Some see no key.
    return merge_heads(shared_product(weights, v[:, :, :total])), k, v
