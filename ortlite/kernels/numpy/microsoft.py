"""The fused operators that ONNX Runtime's optimiser leaves in transformer encoders."""

import functools
from collections.abc import Sequence
from typing import Literal

import numpy as np

from ortlite.framework.arrays import Array
from ortlite.kernels.broadcasting import check_broadcast
from ortlite.kernels.numpy.activations import gelu, swish
from ortlite.kernels.numpy.attention import attention, rotary_embedding
from ortlite.kernels.numpy.common import scalar, widened
from ortlite.kernels.numpy.gathers import gather
from ortlite.kernels.numpy.linear_algebra import matmul
from ortlite.kernels.numpy.normalization import layer_normalization
from ortlite.kernels.registry import kernel

DOMAIN = "com.microsoft"


def _biased(x: Array, bias: Array | None) -> Array:
    if bias is None:
        return x
    check_broadcast("the bias", bias.shape, x.shape)
    return np.asarray(x + bias)


@kernel("Gelu", domain=DOMAIN)
@kernel("BiasGelu", domain=DOMAIN)
@widened
def bias_gelu(x: Array, bias: Array | None = None) -> Array:
    return gelu(_biased(x, bias))


@kernel("FastGelu", domain=DOMAIN)
@widened
def fast_gelu(x: Array, bias: Array | None = None) -> Array:
    return gelu(_biased(x, bias), approximate="tanh")


@kernel("QuickGelu", domain=DOMAIN)
def quick_gelu(x: Array, *, alpha: float = 1.702) -> Array:
    return swish(x, alpha=alpha)


@kernel("FusedMatMul", domain=DOMAIN)
@widened
def fused_matmul(
    a: Array,
    b: Array,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Array:
    def arranged(x: Array, transposes: int, batch_is_inside: int) -> Array:
        x = np.moveaxis(x, 0, -2) if batch_is_inside else x
        return x.swapaxes(-1, -2) if transposes and x.ndim > 1 else x

    return alpha * matmul(arranged(a, transA, transBatchA), arranged(b, transB, transBatchB))


@kernel("SkipLayerNormalization", domain=DOMAIN)
def skip_layer_normalization(
    x: Array,
    skip: Array,
    scale: Array,
    shift: Array | None = None,
    bias: Array | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Array, ...]:
    total = _biased(x + skip, bias)
    return *layer_normalization(total, scale, shift, epsilon=epsilon), total


@kernel("EmbedLayerNormalization", domain=DOMAIN)
def embed_layer_normalization(
    tokens: Array,
    segments: Array | None,
    token_table: Array,
    position_table: Array,
    segment_table: Array | None,
    scale: Array,
    shift: Array,
    mask: Array | None = None,
    positions: Array | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> tuple[Array, Array, Array]:
    positions = np.arange(tokens.shape[1]) if positions is None else positions
    total = _biased(gather(token_table, tokens), gather(position_table, positions))
    if segments is not None and segment_table is not None:
        total += gather(segment_table, segments)
    lengths = np.zeros(len(tokens)) if mask is None else (mask == 1).sum(1)
    y, _, _ = layer_normalization(total, scale, shift, epsilon=epsilon)
    return y, lengths.astype(np.int32), total


@kernel("RotaryEmbedding", domain=DOMAIN)
def rotary_embedding_by_position(
    x: Array,
    positions: Array,
    cos: Array,
    sin: Array,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,  # which ONNX Runtime ignores too
    is_packed_batching: Literal[0] = 0,
) -> Array:
    if positions.ndim < 2:  # the first of consecutive ones
        positions = scalar(positions, "a starting position") + np.arange(x.shape[-2])
    width = rotary_embedding_dim or 2 * cos.shape[-1]
    return rotary_embedding(
        *(x, cos[:, : width // 2], sin[:, : width // 2], positions),
        interleaved=interleaved,
        num_heads=num_heads or x.shape[-1] // (2 * cos.shape[-1]),
        rotary_embedding_dim=rotary_embedding_dim,
    )


@kernel("Attention", domain=DOMAIN)
@widened
def projected_attention(
    x: Array,
    weights: Array,
    bias: Array | None = None,
    mask: Array | None = None,
    past: Array | None = None,
    attention_bias: Array | None = None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    scale: float = 0.0,
    mask_filter_value: float = -10000.0,
    unidirectional: int = 0,
    do_rotary: Literal[0] = 0,
    rotary_embedding_dim: int = 0,
    past_present_share_buffer: Literal[0] = 0,
    output_count: int,
) -> tuple[Array, ...]:
    cuts = np.cumsum(qkv_hidden_sizes[:2]).tolist() or 3
    query, key, value = np.split(_biased(matmul(x, weights), bias), cuts, -1)
    y, *present = multi_head_attention(
        query,
        key,
        value,
        None,
        mask,
        attention_bias,
        *(() if past is None else past),
        num_heads=num_heads,
        scale=scale,
        mask_filter_value=mask_filter_value,
        unidirectional=unidirectional,
    )
    return (y, np.stack(present)) if output_count > 1 else (y,)


@kernel("MultiHeadAttention", domain=DOMAIN)
@widened
def multi_head_attention(
    query: Array,
    key: Array,
    value: Array,
    bias: Array | None = None,
    mask: Array | None = None,
    attention_bias: Array | None = None,
    past_key: Array | None = None,
    past_value: Array | None = None,
    *,
    num_heads: int,
    scale: float = 0.0,
    mask_filter_value: float = -10000.0,
    unidirectional: int = 0,
) -> tuple[Array, ...]:
    if query.ndim != 3:
        raise ValueError("the query must be [batch, tokens, hidden]")
    if bias is not None:  # Keys and values that are split into heads have theirs already.
        biases = np.split(bias, [query.shape[2], 2 * query.shape[2]])
        query, key, value = (
            _biased(x, part) if x.ndim == 3 else x
            for x, part in zip((query, key, value), biases, strict=True)
        )
    past = 0 if past_key is None else past_key.shape[2]
    keys = np.arange(past + key.shape[-2])
    penalties = []
    if attention_bias is not None:  # Unlike ONNX's mask, it may not stop short of the last key.
        scores = (len(query), num_heads, query.shape[1], len(keys))
        check_broadcast("the attention bias", attention_bias.shape, scores)
        penalties.append(np.broadcast_to(attention_bias, scores))
    if unidirectional:  # Unlike in ONNX's Attention, the last query sees every key.
        hidden = keys > past + np.arange(query.shape[1])[:, None]
        hidden[-1:] = False
        penalties.append(np.where(hidden, -np.inf, 0))
    if mask is not None:
        if mask.shape == (len(query),):  # a length for each sequence
            mask = keys < mask[:, None]
        if mask.ndim not in (2, 3) or (len(mask), mask.shape[-1]) != (len(query), len(keys)):
            raise ValueError("the mask must hold lengths, or be [batch, (queries,) keys]")
        penalty = np.where(mask > 0, 0, mask_filter_value).reshape(len(query), 1, -1, len(keys))
        penalties.append(penalty)
    return attention(
        query,
        key,
        value,
        functools.reduce(np.add, penalties) if penalties else None,
        past_key,
        past_value,
        q_num_heads=num_heads,
        kv_num_heads=num_heads,
        scale=scale or None,
    )[:3]
