"""Spells composite float32 operators in the basic ones, which generated kernels take and fuse.

So a weight inside one reaches the sparse kernel, and the nodes around it stay in one region.
"""

from __future__ import annotations

import functools

import numpy as np
from onnx import TensorProto

from ortlite.graph.facts import require
from ortlite.graph.ir import Graph
from ortlite.kernels.numpy.microsoft import DOMAIN as MICROSOFT
from ortlite.optimizer.expand import decoders, quantized_composites
from ortlite.optimizer.expand.attention import (
    attention,
    multi_head_attention,
    projected_attention,
    rotary_embedding,
)
from ortlite.optimizer.expand.einsum import einsum
from ortlite.optimizer.expand.spelling import Speller, Spelling, integers, respell


def spell_composites(graph: Graph) -> None:
    respell(graph, _SPELLINGS)


def _gelu(emit: Speller, x: str, bias: str = "", *, approximate: str = "none") -> str:
    emit.require_float32(x, bias)
    return emit("Gelu", emit.biased(x, bias), approximate=approximate)


def _quick_gelu(emit: Speller, x: str, *, alpha: float = 1.702) -> str:
    emit.require_float32(x)
    return emit("Mul", x, emit("Sigmoid", emit("Mul", x, alpha)))


def _fused_matmul(emit: Speller, a: str, b: str, *, alpha: float = 1.0, **flags: int) -> str:
    def arranged(x: str, side: str) -> str:
        order = list(range(len(emit.shape(x))))
        if flags.get(f"transBatch{side}"):
            require(len(order) > 2)
            order.insert(-1, order.pop(0))
        if flags.get(f"trans{side}"):
            order[-2:] = reversed(order[-2:])
        return x if order == sorted(order) else emit("Transpose", x, perm=order)

    emit.require_float32(a, b)
    product = emit("MatMul", arranged(a, "A"), arranged(b, "B"))
    return product if alpha == 1 else emit("Mul", product, alpha)


def _skip_layer_normalization(
    emit: Speller,
    x: str,
    skip: str,
    scale: str,
    shift: str = "",
    bias: str = "",
    *,
    epsilon: float = 1e-12,
) -> tuple[str, ...]:
    emit.require_float32(x, skip, scale, shift, bias)
    total = emit.biased(x, skip, bias)
    return emit("LayerNormalization", total, scale, shift, epsilon=epsilon), "", "", total


def _embed_layer_normalization(
    emit: Speller,
    tokens: str,
    segments: str,
    token_table: str,
    position_table: str,
    segment_table: str,
    scale: str,
    shift: str,
    mask: str = "",
    positions: str = "",
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> tuple[str, ...]:
    emit.require_float32(token_table, position_table, segment_table, scale, shift)
    require(len(emit.shape(tokens)) == 2)
    total = emit.biased(
        emit("Gather", token_table, tokens),
        emit("Gather", position_table, positions or emit.positions(tokens, 1)),
        segments and segment_table and emit("Gather", segment_table, segments),
    )
    if mask:
        present = emit("Cast", emit("Equal", mask, np.ones((), np.int32)), to=TensorProto.INT32)
        lengths = emit("ReduceSum", present, integers(1), keepdims=0)
    else:
        lengths = emit("ConstantOfShape", emit.size(tokens, 0), value=np.zeros(1, np.int32))
    return emit("LayerNormalization", total, scale, shift, epsilon=epsilon), lengths, total


_SPELLINGS: dict[tuple[str, str], Spelling] = {
    ("", "Attention"): attention,
    ("", "Einsum"): einsum,
    ("", "RotaryEmbedding"): rotary_embedding,
    ("", "SimplifiedLayerNormalization"): decoders.simplified_normalization,
    (MICROSOFT, "Attention"): projected_attention,
    (MICROSOFT, "BiasGelu"): _gelu,
    (MICROSOFT, "EmbedLayerNormalization"): _embed_layer_normalization,
    (MICROSOFT, "FastGelu"): functools.partial(_gelu, approximate="tanh"),
    (MICROSOFT, "FusedMatMul"): _fused_matmul,
    (MICROSOFT, "Gelu"): _gelu,
    (MICROSOFT, "GroupQueryAttention"): decoders.group_query_attention,
    (MICROSOFT, "MatMulNBits"): decoders.low_bit_product,
    (MICROSOFT, "MultiHeadAttention"): multi_head_attention,
    (MICROSOFT, "QuickGelu"): _quick_gelu,
    (MICROSOFT, "RotaryEmbedding"): decoders.rotary_embedding_by_position,
    (MICROSOFT, "SkipLayerNormalization"): _skip_layer_normalization,
    (MICROSOFT, "SkipSimplifiedLayerNormalization"): decoders.skip_simplified_normalization,
    **quantized_composites.SPELLINGS,
}
