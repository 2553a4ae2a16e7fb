"""The operators that ONNX Runtime's tools put in decoders, in basic nodes."""

from __future__ import annotations

import math

import numpy as np
from onnx import TensorProto

from ortlite.graph.extensions import INTERNAL
from ortlite.graph.facts import require
from ortlite.kernels.numpy.microsoft import DOMAIN as MICROSOFT
from ortlite.optimizer.expand.attention import (
    heads_like,
    rotary_embedding,
    shared_heads,
    split_heads,
)
from ortlite.optimizer.expand.spelling import Speller, integers


def simplified_normalization(emit: Speller, x: str, scale: str, **attributes: float) -> str:
    emit.require_float32(x, scale)
    return emit.node("", "RMSNormalization", [x, scale], attributes, version=23)


def skip_simplified_normalization(
    emit: Speller, x: str, skip: str, scale: str, bias: str = "", *, epsilon: float = 1e-12
) -> tuple[str, ...]:
    emit.require_float32(x, skip, bias)
    total = emit.biased(x, skip, bias)
    return simplified_normalization(emit, total, scale, epsilon=epsilon), "", "", total


def low_bit_product(emit: Speller, *inputs: str, **attributes: int) -> str:
    """Without its bias, which then joins the epilogue."""
    require(len(inputs) == 6 and inputs[5] and emit.shape(inputs[5]) == (attributes["N"],))
    emit.require_float32(inputs[0], inputs[5])
    return emit.biased(emit.node(MICROSOFT, "MatMulNBits", inputs[:5], attributes), inputs[5])


def rotary_embedding_by_position(
    emit: Speller,
    x: str,
    positions: str,
    cos: str,
    sin: str,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    **_: float,  # options that the kernel ignores
) -> str:
    width = 2 * emit.fixed_size(cos, -1)
    require(width and len(emit.shape(cos)) == 2 and emit.dtype(positions) == np.int64)
    if len(emit.shape(positions)) < 2:  # the first of consecutive ones
        positions = emit("Add", emit.reshape(positions, 1, 1), emit.positions(x, -2))
    if len(emit.shape(x)) == 3:
        num_heads = num_heads or emit.fixed_size(x, 2) // width
    return rotary_embedding(
        emit,
        *(x, cos, sin, positions),
        interleaved=interleaved,
        num_heads=num_heads,
        rotary_embedding_dim=rotary_embedding_dim,
    )


def group_query_attention(
    emit: Speller,
    query: str,
    key: str,
    value: str,
    past_key: str,
    past_value: str,
    last_positions: str,
    total_length: str,
    cos: str = "",
    sin: str = "",
    positions: str = "",
    attention_bias: str = "",
    head_sink: str = "",
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    softcap: float = 0.0,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = 0,
    **_: int,  # options that the kernel only takes when they have no effect
) -> tuple[str, str, str]:
    """What follows from the lengths alone is the same in every layer, so clean-up merges it."""
    require(
        past_key and past_value and bool(key) == bool(value) and min(num_heads, kv_num_heads) > 0
    )
    require(not head_sink and smooth_softmax != 1 and local_window_size != 0)
    require(len(emit.shape(query)) == 3)
    emit.require_float32(query, key, value, past_key, past_value, attention_bias)
    if key:
        q = split_heads(emit, query, num_heads)
        k, v = (split_heads(emit, x, kv_num_heads) for x in (key, value))
    else:
        counts = [num_heads, kv_num_heads, kv_num_heads]
        heads, edges = split_heads(emit, query, sum(counts)), np.cumsum([0, *counts]).tolist()
        q, k, v = (emit.slice(heads, edges[n], edges[n + 1], axis=1) for n in range(3))
    total, last = (
        emit("Reshape", emit("Cast", x, to=TensorProto.INT64), integers(length))
        for x, length in ((total_length, 1), (last_positions, -1))
    )
    starts = emit("Max", emit("Sub", last, emit("Sub", emit.size(q, 2), integers(1))), integers(0))
    places = emit("Add", emit("Unsqueeze", starts, integers(1)), emit.positions(q, 2))
    if do_rotary:
        options = {
            "interleaved": rotary_interleaved,
            "rotary_embedding_dim": 2 * emit.fixed_size(cos, -1),
        }
        q, k = (rotary_embedding(emit, x, cos, sin, positions or places, **options) for x in (q, k))
    length = emit("Max", total, emit.size(past_key, 2))
    presents = [
        emit.node(INTERNAL, "AppendToCache", [past, new, starts, length], {}, "GroupQueryAttention")
        for past, new in ((past_key, k), (past_value, v))
    ]
    k, v = (shared_heads(emit, emit.slice(x, 0, total, axis=2), q) for x in presents)

    scores = emit("MatMul", q, emit("Transpose", k, perm=[0, 1, 3, 2]))
    scores = emit("Mul", scores, scale or 1 / math.sqrt(max(emit.fixed_size(q, 3), 1)))
    if softcap > 0:
        scores = emit("Mul", emit("Tanh", emit("Div", scores, softcap)), softcap)
    scores = emit.biased(scores, attention_bias)
    zero, one = np.array(0, np.int64), np.array(1, np.int64)
    keys = emit("Range", zero, emit("Squeeze", total), one)
    behind = emit("Sub", emit("Unsqueeze", places, integers(1, 3)), keys)
    hidden = emit("Less", behind, zero)
    if local_window_size >= 0:
        is_far = emit("GreaterOrEqual", behind, np.array(local_window_size, np.int64))
        hidden = emit("Or", hidden, is_far)
    y = emit("MatMul", emit("Softmax", emit("Where", hidden, -math.inf, scores)), v)
    return heads_like(emit, y, query), presents[0], presents[1]
