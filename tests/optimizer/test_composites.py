"""Composite operators, spelled out, against ONNX Runtime."""

import numpy as np
import pytest

import ortlite
from tests.support.models import assert_same, make_model, node, prune, run_ort, sparse_initializer
from tests.support.twins import any_shape, check_twin, kernels

pytestmark = pytest.mark.usefixtures("guard_pages")

CLOSE = {"rtol": 1e-4, "atol": 2e-5}
MICROSOFT = {"domain": "com.microsoft"}


def floats(*shape):
    return np.random.default_rng([len(shape), *shape]).standard_normal(shape, np.float32)


def check(op_type, *operands, outputs="y", weights=(), sized=True, ort=True, **attributes):
    """The rows of a session of one node. An operand is a feed, a weight's name, or "" for none."""
    names = [x if isinstance(x, str) else f"x{place}" for place, x in enumerate(operands)]
    feeds = {name: x for name, x in zip(names, operands, strict=True) if not isinstance(x, str)}
    outputs = outputs.split(",")
    nodes = [node(op_type, names, outputs, **attributes)]
    inputs = feeds if sized else any_shape(feeds)
    model = make_model(nodes, inputs, list(filter(None, outputs)), weights, opset=23)
    if ort:
        actual = ortlite.InferenceSession(model).run(None, feeds)
        assert_same(actual, run_ort(model, feeds), **CLOSE)
    return check_twin(model, feeds, **CLOSE)


def stays_whole(rows, op_type):
    return [(row.op_type, row.kind) for row in rows] == [(op_type, "numpy")]


Q, K, V = floats(2, 4, 5, 6), floats(2, 4, 7, 6), floats(2, 4, 7, 3)
ATTENTION = {
    "plain": ((Q, K, V), {}),
    "scaled and capped": ((Q, K, V, floats(5, 7)), {"scale": 0.7, "softcap": 1.5}),
    "causal": ((Q, K, V), {"is_causal": 1}),
    "boolean mask": ((Q, K, V, floats(2, 1, 5, 7) > -0.5), {}),
    "shared heads": ((Q, K[:, :2], V[:, :2], floats(2, 4, 5, 7)), {}),
    "joined heads": (
        (floats(2, 5, 24), floats(2, 7, 12), floats(2, 7, 8)),
        {"q_num_heads": 4, "kv_num_heads": 2},
    ),
}


@pytest.mark.parametrize("sized", [True, False])
@pytest.mark.parametrize("case", ATTENTION)
def test_attention_is_one_kernel(case, sized):
    operands, attributes = ATTENTION[case]
    assert kernels(check("Attention", *operands, sized=sized, **attributes))[-1:] == ["Attention"]


@pytest.mark.parametrize("sized", [True, False])
def test_keys_past_the_mask_are_hidden_and_a_query_that_sees_none_gives_zeros(sized):
    mask = floats(5, 4) > 0
    mask[2] = False
    query = Q.copy()
    query[0, 0, 3, 0] = np.nan
    rows = check("Attention", query, K, V, mask, sized=sized, ort=False, is_causal=1)
    assert "Attention" in kernels(rows)


def test_no_keys_give_zeros():
    q, k, v = Q, K[:, :2, :0], V[:, :2, :0]
    feeds = {"q": q, "k": k, "v": v}
    model = make_model([node("Attention", "q k v")], any_shape(feeds), opset=23)
    (y,) = ortlite.InferenceSession(model).run(None, feeds)
    assert_same(y, np.zeros((2, 4, 5, 3), np.float32))


def test_attention_with_a_cache_or_with_scores_stays_whole():
    assert stays_whole(check("Attention", Q, K, V, "", K, V, outputs="y,k,v"), "Attention")
    assert stays_whole(check("Attention", Q, K, V, outputs="y,,,scores"), "Attention")
    wide = (x.astype(np.float64) for x in (Q, K, V))
    assert stays_whole(check("Attention", *wide, ort=False), "Attention")


MASKS = {
    "none": "",
    "lengths": np.int32([5, 2]),
    "keys": np.int32([[1, 1, 0, 1, 1], [1, 1, 0, 0, 0]]),
    "pairs": (floats(2, 5, 5) > -1).astype(np.int32),
}


@pytest.mark.parametrize("store", [np.asarray, sparse_initializer])
@pytest.mark.parametrize("mask", MASKS)
def test_a_packed_projection_reaches_the_sparse_kernel(mask, store):
    weights = {"w": store(prune(floats(32, 56), 0.9)), "b": floats(56)}
    options = {"num_heads": 2, "qkv_hidden_sizes": [16, 16, 24], **MICROSOFT}
    rows = check(
        "Attention",
        floats(2, 5, 32),
        "w",
        "b",
        MASKS[mask],
        weights=weights,
        sized=False,
        **options,
    )
    assert [row.weights[0] for row in rows if row.kind == "sparse"] == ["w"]
    assert kernels(rows)[-1] == "Attention"


@pytest.mark.parametrize("mask", MASKS)
def test_multi_head_attention(mask):
    operands = floats(2, 5, 8), floats(2, 5, 8)[::-1], floats(2, 5, 12), floats(28), MASKS[mask]
    options = {"num_heads": 2, "unidirectional": int(mask == "none"), **MICROSOFT}
    rows = check("MultiHeadAttention", *operands, floats(1, 2, 5, 5), **options)
    assert kernels(rows)[-1] == "Attention"


@pytest.mark.parametrize("interleaved", [0, 1])
def test_rotary_embedding(interleaved):
    positions = np.array([[0, 1, 2, 3, 4], [8, 0, 2, 2, 1]])
    for operands, attributes in [
        ((Q, floats(2, 5, 3), floats(2, 5, 3)[::-1]), {}),
        (
            (floats(2, 5, 12), floats(9, 2), floats(9, 2)[::-1], positions),
            {"num_heads": 2, "rotary_embedding_dim": 4},
        ),
    ]:
        rows = check("RotaryEmbedding", *operands, interleaved=interleaved, **attributes)
        assert kernels(rows)[-2:] == ["Sub", "Add"]


@pytest.mark.parametrize(
    ("equation", "a", "b"),
    [
        ("bik,kj->bij", (2, 5, 6), (6, 7)),
        ("bhid, bhjd -> bhij", (2, 3, 5, 6), (2, 1, 7, 6)),
        ("bfnd,ndh->bfh", (2, 5, 3, 4), (3, 4, 7)),
        ("bfh,hnd->bnfd", (2, 5, 7), (7, 3, 4)),
        ("bhld,lrd->bhlr", (2, 3, 5, 4), (5, 7, 4)),
        ("...ik,...jk", (2, 3, 5, 4), (3, 7, 4)),
        ("kj,ik", (4, 3), (5, 4)),
        ("bk,bk->b", (3, 4), (3, 4)),
        ("k,k->", (4,), (4,)),
    ],
)
def test_einsum_is_a_product(equation, a, b):
    rows = check("Einsum", floats(*a), floats(*b), equation=equation, ort="..." not in equation)
    assert kernels(rows) == ["MatMul"]


@pytest.mark.parametrize(
    ("equation", "a", "b"),
    [
        ("ii,ij->j", (3, 3), (3, 4)),
        ("ik,kj->j", (2, 3), (3, 4)),
        ("i,j->ij", (2,), (3,)),
        ("ik,kj->ij", (2, 1), (3, 4)),
        ("ink,nkj->ij", (2, 1, 3), (3, 1, 4)),
    ],
)
def test_other_einsums_stay_whole(equation, a, b):
    rows = check("Einsum", floats(*a), floats(*b), equation=equation, ort=False)
    assert stays_whole(rows, "Einsum")


@pytest.mark.parametrize("store", [np.asarray, sparse_initializer])
def test_the_weight_of_an_einsum_reaches_the_sparse_kernel(store):
    weights = {"w": store(prune(floats(40, 4, 8), 0.9))}
    rows = check("Einsum", "w", floats(2, 5, 4, 8), weights=weights, equation="hnd,bfnd->bfh")
    assert [row.weights for row in rows if row.kind == "sparse"] == [("w",)]


@pytest.mark.parametrize(
    ("op_type", "operands", "attributes"),
    [
        ("Gelu", [Q], {}),
        ("BiasGelu", [Q, floats(6)], {}),
        ("FastGelu", [Q, floats(6)], {}),
        ("QuickGelu", [Q], {"alpha": 1.5}),
        ("FusedMatMul", [Q, K], {"alpha": 0.5, "transB": 1}),
        ("FusedMatMul", [floats(6, 2, 4, 5), K], {"transA": 1, "transBatchA": 1, "transB": 1}),
        ("SkipLayerNormalization", [Q[0], Q[1], *floats(3, 6)], {"outputs": "y,,,sum"}),
        ("SkipLayerNormalization", [Q[0], Q[1], floats(6)], {"epsilon": 0.1}),
    ],
)
def test_fused_operators_of_onnx_runtime(op_type, operands, attributes):
    rows = check(op_type, *operands, **attributes, **MICROSOFT)
    assert len(kernels(rows)) == len(rows) <= 2


def test_statistics_keep_a_normalization_whole():
    operands, options = (Q[0], Q[1], floats(6)), {"outputs": "y,mean", "ort": False, **MICROSOFT}
    rows = check("SkipLayerNormalization", *operands, **options)
    assert stays_whole(rows, "SkipLayerNormalization")


@pytest.mark.parametrize("mask", ["", MASKS["keys"][1:].repeat(2, 0)])
def test_embed_layer_normalization(mask):
    tokens = np.int32([[1, 8, 0, 3, 3], [2, 2, 7, 5, 4]])
    tables = floats(9, 6), floats(7, 6), floats(2, 6), *floats(2, 6)
    options = {"outputs": "y,lengths,sum", **MICROSOFT}
    rows = check("EmbedLayerNormalization", tokens, tokens % 2, *tables, mask, **options)
    assert "LayerNormalization" in kernels(rows)
