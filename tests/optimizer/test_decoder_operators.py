"""ONNX Runtime's operators for decoders, spelled out and on NumPy, against ONNX Runtime."""

import numpy as np
import pytest

import ortlite
from tests.support.decoders import MICROSOFT
from tests.support.models import assert_same, make_model, node, run_ort
from tests.support.twins import check_twin, kernels

pytestmark = pytest.mark.usefixtures("guard_pages")

RNG = np.random.default_rng(0)
CLOSE = {"rtol": 1e-4, "atol": 2e-5}
HEADS, SHARED, SIZE = 4, 2, 16


def floats(*shape):
    return RNG.standard_normal(shape, np.float32)


def model_of(op_type, feeds, outputs=("y",), weights=(), order=None, **attributes):
    """Only the last axis of an input of floats has a fixed length."""
    inputs = {
        name: (
            x.dtype,
            [
                n if at == x.ndim - 1 and x.dtype.kind == "f" else None
                for at, n in enumerate(x.shape)
            ],
        )
        for name, x in feeds.items()
    }
    names = (
        [*feeds, *weights]
        if order is None
        else [n if n in {*feeds, *weights} else "" for n in order]
    )
    nodes = [node(op_type, names, list(outputs), **attributes)]
    return make_model(nodes, inputs, list(filter(None, outputs)), weights)


def check(model, feeds):
    assert_same(ortlite.InferenceSession(model).run(None, feeds), run_ort(model, feeds), **CLOSE)
    return kernels(check_twin(model, feeds, **CLOSE))


def test_simplified_normalizations():
    x, skip, weights = floats(2, 3, 21), floats(2, 3, 21), {"scale": floats(21)}
    model = model_of("SimplifiedLayerNormalization", {"x": x}, weights=weights, epsilon=0.3)
    assert check(model, {"x": x}) == ["RMSNormalization"]
    feeds, weights = {"x": x, "skip": skip}, weights | {"bias": floats(21)}
    outputs = ["y", "", "", "sum"]
    model = model_of("SkipSimplifiedLayerNormalization", feeds, outputs, weights, **MICROSOFT)
    assert check(model, feeds)[-1] == "RMSNormalization"


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize(
    ("shape", "positions", "attributes"),
    [
        ((2, 3, 32), [[4, 0, 8], [1, 2, 3]], {}),
        ((2, 3, 32), [5], {"num_heads": 2, "rotary_embedding_dim": 8}),
        ((2, 4, 3, 8), [2], {}),
    ],
)
def test_rotary_embedding(shape, positions, attributes, interleaved):
    feeds = {"x": floats(*shape), "positions": np.array(positions)}
    weights = {"cos": floats(9, 4), "sin": floats(9, 4)}
    attributes = attributes | {"interleaved": interleaved} | MICROSOFT
    assert "Sub" in check(model_of("RotaryEmbedding", feeds, weights=weights, **attributes), feeds)


ORDER = ["q", "k", "v", "past_k", "past_v", "last", "total"]
ORDER += ["cos", "sin", "positions", "bias", "sink"]


def attention(new, past, lengths, *, packed=False, extra=(), **attributes):
    """`lengths` count each sequence's tokens, the new ones included."""
    batch, counts = len(lengths), {"q": HEADS, "k": SHARED, "v": SHARED}
    counts = {"q": sum(counts.values())} if packed else counts
    feeds = {name: floats(batch, new, count * SIZE) for name, count in counts.items()}
    if past is not None:
        feeds |= {name: floats(batch, SHARED, past, SIZE) for name in ("past_k", "past_v")}
    feeds |= {"last": np.array(lengths, np.int32) - 1, "total": np.array(max(lengths), np.int32)}
    feeds |= dict(extra)
    weights = {"cos": floats(80, 8), "sin": floats(80, 8)} if attributes.get("do_rotary") else {}
    attributes |= {"num_heads": HEADS, "kv_num_heads": SHARED} | MICROSOFT
    outputs = ["y", "present_k", "present_v"]
    return model_of("GroupQueryAttention", feeds, outputs, weights, ORDER, **attributes), feeds


GENERATED = {
    "prompt": lambda: attention(7, 0, [7, 7], do_rotary=1),
    "step": lambda: attention(1, 69, [70], packed=True, do_rotary=1, rotary_interleaved=1),
    "second prompt": lambda: attention(3, 5, [8], scale=0.4, softcap=1.5),
    "uneven step": lambda: attention(1, 8, [9, 4, 1], do_rotary=1),
    "room to spare": lambda: attention(1, 20, [6, 5]),
    "window": lambda: attention(6, 0, [6], local_window_size=3),
    "positions": lambda: attention(
        1, 4, [5, 5], do_rotary=1, extra={"positions": np.array([[9], [2]])}
    ),
    "bias": lambda: attention(3, 0, [3, 3], extra={"bias": floats(2, 1, 3, 3)}),
}
ON_NUMPY = {
    "no past": lambda: attention(3, None, [3]),
    "empty window": lambda: attention(3, 0, [3], local_window_size=0),
    "smooth": lambda: attention(1, 4, [5], smooth_softmax=1),
    "sinks": lambda: attention(3, 0, [3], extra={"sink": floats(HEADS)}),
}


@pytest.mark.parametrize("case", GENERATED | ON_NUMPY)
def test_group_query_attention(case):
    assert ("Attention" in check(*(GENERATED | ON_NUMPY)[case]())) == (case in GENERATED)


def test_a_prompt_that_is_padded_on_the_right():
    model, feeds = attention(5, 0, [5, 3], do_rotary=1)
    actual, expected = ortlite.InferenceSession(model).run(None, feeds), run_ort(model, feeds)
    for y, *presents in (actual, expected):  # What the padding gives is not specified.
        y[1, 3:] = presents[0][1, :, 3:] = presents[1][1, :, 3:] = 0
    assert_same(actual, expected, **CLOSE)


@pytest.mark.parametrize("wrong", [{"last": np.int32([5])}, {"last": np.int32([2, 2])}])
def test_lengths_that_the_cache_cannot_have_are_an_error(wrong):
    model, feeds = attention(1, 4, [5])
    with pytest.raises(ortlite.Error, match=r"GroupQueryAttention node.*seqlens_k"):
        ortlite.InferenceSession(model).run(None, feeds | wrong)
