"""The corners of operators, with optimisation and without: as ONNX or ONNX Runtime defines them."""

import itertools

import numpy as np
import pytest

import ortlite
from tests.support.operator_cases import case, check_sessions, f32, floats, ints, strings

MICROSOFT = {"domain": "com.microsoft", "tolerance": 1e-4}
SAME = ("SAME_UPPER", "SAME_LOWER")


def test_one_causal_query_sees_both_keys():
    operands = f32([[[1]]]), f32([[[1], [1]]]), f32([[[0], [3]]])
    attention = case("MultiHeadAttention", *operands, num_heads=1, unidirectional=1, **MICROSOFT)
    check_sessions(attention, [f32([[[1.5]]])])


@pytest.mark.parametrize("seed", range(30))
def test_unidirectional_attention(seed):
    rng = np.random.default_rng(seed)
    queries, keys, past = *rng.integers(1, 6, 2).tolist(), 2 * (seed % 5 == 0)
    q, k, v = (rng.standard_normal((2, n, 6), np.float32) for n in (queries, keys, keys))
    flags = rng.integers(-1, 3, (2, past + keys), np.int32)
    flags[:, 0] = 1
    mask = [None, flags, rng.integers(1, keys + 1, 2, np.int32)][seed % 3]
    bias = floats(1, 2, queries, past + keys) if seed % 2 else None
    cache = [floats(2, 2, past, 3)] * past
    options = {"num_heads": 2, "unidirectional": 1, "outputs": 3 if past else 1, **MICROSOFT}
    check_sessions(case("MultiHeadAttention", q, k, v, None, mask, bias, *cache, **options))


@pytest.mark.parametrize("fed", [1, None])
@pytest.mark.parametrize("mask", [None, ints([[1, 1, 0], [1, 0, 0]], np.int32)])
def test_embeddings_without_segments(mask, fed):
    tokens = ints([[4, 0, 2], [1, 1, 3]], np.int32)
    rest = floats(5, 8), floats(4, 8), None, floats(8), floats(8, low=0), mask
    embedding = case("EmbedLayerNormalization", tokens, None, *rest, outputs=2, **MICROSOFT)
    check_sessions(embedding, fed=fed)


@pytest.mark.parametrize("width", [0, 32])
def test_a_rotary_width_without_rotation(width):
    options = {"num_heads": 2, "rotary_embedding_dim": width, **MICROSOFT}
    check_sessions(case("Attention", floats(2, 3, 4), floats(4, 12), floats(12), **options), fed=1)


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize("width", [0, 4])
@pytest.mark.parametrize("x", [floats(2, 3, 16), floats(2, 2, 3, 8)], ids=["joined", "split"])
def test_rotary_embeddings(x, width, interleaved):
    caches = floats(7, width // 2 or 4), floats(7, width // 2 or 4, low=-1)
    positions = ints([[0, 5, 2], [6, 1, 1]])
    options = {"rotary_embedding_dim": width, "interleaved": interleaved}
    check_sessions(case("RotaryEmbedding", x, *caches, positions, num_heads=2, **options), None, 23)
    options |= {"num_heads": 2 if width else 0, **MICROSOFT}
    for where in (positions, ints([3])):
        check_sessions(case("RotaryEmbedding", x, where, *caches, **options))


@pytest.mark.parametrize("step", [-2, -1, 1])
def test_slice_clamps_its_bounds(step):
    x, bounds = f32(range(5)), (-(2**63), -6, -1, 2, 5, 2**31 - 1, 2**63 - 1)
    for start, end in itertools.product(bounds, repeat=2):
        first, last = (n + 5 * (n < 0) for n in (start, end))
        highest = 5 if step > 0 else 4
        first, last = min(max(first, 0), highest), min(max(last, highest - 5), highest)
        operands = (ints([n]) for n in (start, end, 0, step))
        check_sessions(case("Slice", x, *operands), [f32(range(first, last, step))], fed=1)


@pytest.mark.parametrize("auto_pad", SAME)
def test_a_transposed_convolution_with_same_multiplies_the_size(auto_pad):
    x = floats(2, 3, 5)
    for taps, stride, dilation in itertools.product((1, 2, 3), (1, 2, 4), (1, 2)):
        options = {"strides": [stride], "dilations": [dilation], "auto_pad": auto_pad}
        convolution = case("ConvTranspose", x, floats(3, 4, taps), **options)
        (reached,) = convolution.in_ort()  # It leaves out what no tap reaches.
        expected = np.pad(reached, [(0, 0), (0, 0), (0, 5 * stride - reached.shape[2])])
        check_sessions(convolution, [expected], fed=1)


@pytest.mark.parametrize("op_type", ["MaxPool", "AveragePool", "LpPool"])
@pytest.mark.parametrize("auto_pad", SAME)
def test_pooling_with_same_pads_for_the_dilated_window(op_type, auto_pad):
    for size, taps, stride, dilation in itertools.product((7, 8), (2, 3), (1, 2), (2, 3)):
        total = (-(-size // stride) - 1) * stride + (taps - 1) * dilation + 1 - size
        start = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
        x = floats(2, 3, size)
        padded = np.pad(x, [(0, 0), (0, 0), (start, total - start)], constant_values=np.nan)
        windows = np.lib.stride_tricks.sliding_window_view(padded, (taps - 1) * dilation + 1, 2)
        windows = windows[:, :, ::stride, ::dilation]
        expected = {
            "MaxPool": np.nanmax(windows, -1),
            "AveragePool": np.nanmean(windows, -1),
            "LpPool": np.sqrt(np.nansum(windows**2, -1)),
        }[op_type]
        options = {"kernel_shape": [taps], "strides": [stride], "dilations": [dilation]}
        check_sessions(case(op_type, x, auto_pad=auto_pad, **options), [expected])


@pytest.mark.parametrize("seed", range(60))
def test_a_window_larger_than_the_input(seed):
    rng = np.random.default_rng(seed)
    height, stride, pad = (int(rng.integers(*span)) for span in ((1, 5), (1, 5), (2,)))
    taps = height + pad + int(rng.integers(1, 2 * stride))
    options = {"kernel_shape": [taps, 2], "strides": [stride, 2], "pads": [pad, 0, 0, 0]}
    options |= [{}, {"outputs": 2}, {}, {"count_include_pad": 1}, {}][seed % 5]
    op_type = ["MaxPool", "MaxPool", "AveragePool", "AveragePool", "LpPool"][seed % 5]
    x = floats(2, 3, height, int(rng.integers(1, 7)))
    for version in (11, 19) if op_type == "AveragePool" else (19,):
        check_sessions(case(op_type, x, ceil_mode=seed % 2, **options), version=version)


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize(("version", "share"), [(7, 0.75), (18, 0.75), (19, 1)])
def test_an_average_counts_the_overhang_before_opset_19(rank, version, share):
    options = {"kernel_shape": [4] * rank, "strides": [2] * rank, "count_include_pad": 1}
    average = case("AveragePool", np.ones((1, 1, *[3] * rank), np.float32), **options)
    check_sessions(average, version=version)
    assert average.run(version)[0].item() == share**rank


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_clip_without_a_bound_stops_at_the_largest_finite_number(dtype):
    x = np.array([-np.inf, -2, 0.5, 3, np.inf, np.nan], dtype)
    for pair in itertools.product((None, -1, -np.inf, np.nan), (None, 2, np.inf, np.nan)):
        bounds = (None if bound is None else np.array(bound, dtype) for bound in pair)
        check_sessions(case("Clip", x, *bounds))


IMAGE = floats(2, 3, 4, 5)


@pytest.mark.parametrize(
    "each",
    [
        case("Affine", IMAGE),
        case("Affine", IMAGE, alpha=2.0, beta=-1.0),
        case("ImageScaler", IMAGE, scale=0.5, bias=[1.0, -2.0, 3.0]),
        case("Scale", IMAGE, scale=3.0),
        case("ScaledTanh", IMAGE, alpha=2.0, beta=0.5),
        case("ParametricSoftplus", IMAGE, alpha=2.0, beta=0.5),
        case("Crop", IMAGE, border=[1, 0, 2, 1]),
        case("Crop", IMAGE, border=[1, 0, 2, 1], scale=[2, 3]),
        case("DynamicSlice", IMAGE, ints([1]), ints([-1]), ints([3])),
        case("MeanVarianceNormalization", IMAGE),
        case("MeanVarianceNormalization", IMAGE, across_channels=1, normalize_variance=0),
    ],
    ids=str,
)
def test_operators_that_onnx_dropped(each):
    check_sessions(each, version=8)


@pytest.mark.parametrize(
    ("each", "fault"),
    [
        (case("ImageScaler", IMAGE, bias=[1.0]), "a bias for each channel"),
        (case("Crop", IMAGE, border=[3, 0, 3, 0]), "do not fit the image"),
        (case("Affine", ints([1])), "must be one of"),
    ],
)
def test_their_bad_operands_are_refused(each, fault):
    with pytest.raises(ortlite.Error, match=fault):
        each.run()


def test_a_turkish_i_keeps_its_dot():
    for action, word, expected in (("UPPER", "izmir", "İZMİR"), ("LOWER", "İKİ I", "iki \u0131")):
        options = {"case_change_action": action, "locale": "tr_TR.UTF-8"}
        check_sessions(case("StringNormalizer", strings([word]), **options), [strings([expected])])
