"""The attention operators and RotaryEmbedding in basic nodes. Those with a cache stay whole."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np
from onnx import TensorProto

from ortlite.graph.facts import require
from ortlite.optimizer.expand.spelling import Speller, integers

_LOWEST = float(np.finfo(np.float32).min)
_END = 2**63 - 1


def attention(
    emit: Speller,
    query: str,
    key: str,
    value: str,
    mask: str = "",
    *cache: str,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    is_causal: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
    is_microsoft: bool = False,  # Then a mask covers every key, and the last query sees them all.
    **_: int,  # the precision of a float32 Softmax, and what a fourth output holds
) -> tuple[str, str, str]:
    require(not any(cache) and max(left_window_size, right_window_size) < 0)
    emit.require_float32(query, key, value)
    q = split_heads(emit, query, q_num_heads)
    k, v = (split_heads(emit, _same_batch(emit, x, query), kv_num_heads) for x in (key, value))
    scores = emit("MatMul", q, emit("Transpose", shared_heads(emit, k, q), perm=[0, 1, 3, 2]))
    if scale is None:
        root = emit("Sqrt", emit("Cast", emit.size(q, 3), to=TensorProto.FLOAT))
    scores = emit("Mul", scores, emit("Reciprocal", root) if scale is None else scale)
    if softcap > 0:
        scores = emit("Mul", emit("Tanh", emit("Div", scores, softcap)), softcap)
    if mask:
        scores = emit.biased(scores, mask if is_microsoft else _bias(emit, mask, k))
    if is_causal:
        queries = emit.positions(q, 2)
        if is_microsoft:
            queries = emit.vector(emit.slice(queries, 0, -1), emit.size(k, 2))
        queries = emit("Unsqueeze", queries, integers(1))
        scores = emit("Where", emit("Greater", emit.positions(k, 2), queries), -math.inf, scores)
    weights = _softmax_or_zeros(emit, scores) if mask else emit("Softmax", scores)
    y = emit("MatMul", weights, shared_heads(emit, v, q))
    return heads_like(emit, y, query), k, v


def multi_head_attention(
    emit: Speller,
    query: str,
    key: str,
    value: str,
    bias: str = "",
    mask: str = "",
    attention_bias: str = "",
    *cache: str,
    num_heads: int,
    scale: float = 0.0,
    mask_filter_value: float = -10000.0,
    unidirectional: int = 0,
) -> tuple[str, str, str]:
    require(all(len(emit.shape(x)) == 3 for x in (query, key, value)))
    if bias:
        hidden = emit.fixed_size(query, 2)
        biases = _cut(emit, bias, hidden, hidden)
        query, key, value = map(emit.biased, (query, key, value), biases)
    if mask:
        penalty = emit("Where", _visible(emit, mask, key), 0.0, mask_filter_value)
        attention_bias = emit.sum(penalty, attention_bias)
    return attention(
        emit,
        *(query, key, value, attention_bias, *cache),
        q_num_heads=num_heads,
        kv_num_heads=num_heads,
        scale=scale or None,
        is_causal=unidirectional,
        is_microsoft=True,
    )


def projected_attention(
    emit: Speller,
    x: str,
    weights: str,
    bias: str = "",
    mask: str = "",
    past: str = "",
    attention_bias: str = "",
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    scale: float = 0.0,
    mask_filter_value: float = -10000.0,
    unidirectional: int = 0,
    **_: int,  # options that the kernel only takes when they have no effect
) -> str:
    total = emit.fixed_size(weights, -1)
    require(not past and (len(qkv_hidden_sizes) == 3 or (not qkv_hidden_sizes and total % 3 == 0)))
    projected = emit.biased(emit("MatMul", x, weights), bias)
    query, key, value = _cut(emit, projected, *(qkv_hidden_sizes[:2] or [total // 3] * 2))
    return multi_head_attention(
        emit,
        *(query, key, value, "", mask, attention_bias),
        num_heads=num_heads,
        scale=scale,
        mask_filter_value=mask_filter_value,
        unidirectional=unidirectional,
    )[0]


def rotary_embedding(
    emit: Speller,
    x: str,
    cos: str,
    sin: str,
    positions: str = "",
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> str:
    emit.require_float32(x, cos, sin)
    heads = split_heads(emit, x, num_heads)
    size = emit.fixed_size(heads, 3)
    width = rotary_embedding_dim or size
    half = width // 2
    require(0 < 2 * half == width <= size)
    require(all(emit.fixed_size(cache, -1) == half for cache in (cos, sin)))
    if positions:
        cos, sin = emit("Gather", cos, positions), emit("Gather", sin, positions)
    cos, sin = (emit("Unsqueeze", cache, integers(-3)) for cache in (cos, sin))
    real, imaginary, rest = _cut(emit, heads, half, half)
    if interleaved:
        real, imaginary = (emit.slice(heads, first, width, 2) for first in (0, 1))
    times = functools.partial(emit.one_way, "Mul")
    parts = [
        emit("Sub", times(real, cos), times(imaginary, sin)),
        emit("Add", times(real, sin), times(imaginary, cos)),
    ]
    if interleaved:
        pairs = emit("Concat", *[emit("Unsqueeze", part, integers(4)) for part in parts], axis=4)
        parts = [emit.reshape(pairs, 0, 0, 0, width)]
    return heads_like(emit, emit("Concat", *parts, *[rest] * (width < size), axis=3), x)


def _cut(emit: Speller, x: str, *lengths: int) -> list[str]:
    """Parts of these lengths along the last axis, and the rest."""
    edges = [0, *itertools.accumulate(lengths), _END]
    return [emit.slice(x, start, end) for start, end in itertools.pairwise(edges)]


def split_heads(emit: Speller, x: str, heads: int) -> str:
    """[batch, tokens, hidden] as [batch, heads, tokens, size]. Rank 4 is so already."""
    if len(emit.shape(x)) == 4:
        return x
    require(len(emit.shape(x)) == 3 and heads > 0)
    size = emit("Div", emit.size(x, 2), integers(heads))
    return emit("Transpose", emit.reshape(x, 0, 0, heads, size), perm=[0, 2, 1, 3])


def _same_batch(emit: Speller, x: str, query: str) -> str:
    """A Reshape that changes nothing, or fails where a MatMul would have broadcast."""
    if emit.shape(x)[:1] == emit.shape(query)[:1]:
        return x
    return emit.reshape(x, emit.size(query, 0), *[0] * (len(emit.shape(x)) - 1))


def heads_like(emit: Speller, y: str, model: str) -> str:
    if len(emit.shape(model)) == 4:
        return y
    hidden = emit("Mul", emit.size(y, 1), emit.size(y, 3))
    return emit.reshape(emit("Transpose", y, perm=[0, 2, 1, 3]), 0, 0, hidden)


def shared_heads(emit: Speller, x: str, query: str) -> str:
    """Each head of keys or values, repeated for the heads of the query that it serves."""
    if emit.shape(x)[1] == emit.shape(query)[1]:
        return x
    heads = emit.size(query, 1)
    repeats = emit.vector(emit("Div", heads, emit.size(x, 1)), 1, 1)
    repeated = emit("Expand", emit("Unsqueeze", x, integers(2)), repeats)
    return emit.reshape(repeated, 0, heads, emit.size(x, 2), emit.size(x, 3))


def _bias(emit: Speller, mask: str, keys: str) -> str:
    """What a mask adds to the scores. The keys past its end are hidden."""
    if emit.dtype(mask) == np.bool_:
        mask = emit("Where", mask, 0.0, -math.inf)
    shape = emit.shape(mask)
    if not shape or shape[-1] == emit.shape(keys)[2]:
        return mask
    missing = emit("Max", emit("Sub", emit.size(keys, 2), emit.size(mask, -1)), integers(0))
    return emit("Pad", mask, emit.vector(*[0] * (2 * len(shape) - 1), missing), -math.inf)


def _visible(emit: Speller, mask: str, key: str) -> str:
    """From lengths, or flags for each key. It is worked out in floats, as generated kernels can."""
    rank, numbers = len(emit.shape(mask)), emit("Cast", mask, to=TensorProto.FLOAT)
    require(1 <= rank <= 3)
    batch = emit.size(key, 0)
    if rank == 1:
        keys = emit("Cast", emit.positions(key, 1), to=TensorProto.FLOAT)
        return emit("Less", keys, emit.reshape(numbers, batch, 1, 1, 1))
    queries = emit.size(mask, 1) if rank == 3 else 1
    flags = emit.reshape(numbers, batch, 1, queries, emit.size(key, 1))
    return emit("Greater", flags, 0.0)


def _softmax_or_zeros(emit: Speller, scores: str) -> str:
    """Zeros for a query that sees nothing. The bounds do not touch any other row."""
    peak = emit("Max", emit("ReduceMax", scores, axes=[-1]), _LOWEST)
    weights = emit("Exp", emit("Sub", scores, peak))
    total = emit("Max", emit("ReduceSum", weights, integers(-1)), 0.5)
    return emit("Mul", weights, emit("Reciprocal", total))
