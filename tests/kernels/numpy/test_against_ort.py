"""Every NumPy kernel against ONNX Runtime, at the old opsets that onnx's own cases leave out."""

import itertools

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto

from tests.support.models import assert_same
from tests.support.operator_cases import (
    case,
    check_against_ort,
    check_in_precision,
    f32,
    floats,
    ints,
    strings,
)

X = floats(2, 3, 5)
Y = floats(3, 1, low=0.5)
IMAGE = floats(2, 4, 5, 7)
EDGES = f32([0.0, -0.0, 0.5, -0.5, 1.5, 2.5, -40, 40, np.inf, -np.inf, np.nan])
TIES = f32([[3, 1, 3, 0, 1], [2, 2, 2, 2, 2], [0, 5, 0, 5, 4]])
WHOLE = ints([[-7, 7, -8, 0], [9, -9, 2**53 + 1, 5]])
SCALAR, EMPTY = f32(1.5), floats(2, 0, 3)
WORDS = strings([" a b  c ", "Monday", "", "x-y"])
ML = {"domain": "ai.onnx.ml"}
MICROSOFT = {"domain": "com.microsoft", "tolerance": 1e-4}


def elementwise():
    unary = "Abs Asinh Atan Ceil Cos Cosh Elu Erf Exp Floor Gelu HardSigmoid HardSwish Identity"
    unary += " LeakyRelu Mish Neg Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus"
    for op_type in [*unary.split(), "Softsign", "Tan", "Tanh", "ThresholdedRelu", "Celu", "Swish"]:
        yield from (case(op_type, x) for x in (X, SCALAR))
    for op_type in ("Ceil", "Round", "IsNaN", "IsInf", "Sigmoid", "Softplus", "LeakyRelu", "Tanh"):
        yield case(op_type, EDGES)
    for op_type in ("Acos", "Asin", "Atanh", "Log", "Sqrt"):
        yield case(op_type, floats(7, low=0.1, high=0.9))
    yield case("Acosh", Y + 1)
    yield case("IsInf", EDGES, detect_negative=0)
    for op_type, alpha in itertools.product(("LeakyRelu", "Elu", "Celu", "Selu"), (0.3, 2.0)):
        yield case(op_type, X, alpha=alpha)
    yield case("Shrink", X, bias=0.3, lambd=1.0)
    yield case("Gelu", X, approximate="tanh")
    for op_type in ("Add", "Sub", "Mul", "Div", "PRelu", "Greater", "Less", "LessOrEqual"):
        yield case(op_type, X, Y)
    yield case("Add", SCALAR, SCALAR)
    yield case("Equal", WHOLE, WHOLE[:1])
    yield case("Equal", strings(["a", "b"]), strings("b"), since=19)
    yield case("Div", WHOLE, ints([2, -2, 3, 4]))
    yield case("Mod", WHOLE, ints([2, -2, 3, 4]))
    yield case("Mod", X, Y, fmod=1)
    for exponent in (2, 3, 0.5, -1, [[[[2]]]]):
        yield case("Pow", np.abs(X), f32(exponent))
    yield case("Pow", X, ints([2, 3, -1, 0, 1]), since=12)
    yield case("Pow", ints([2, -3, 1, 5]), ints([10, 3, -2, -1]), since=12)
    yield case("Pow", ints([2, 9]), f32([3, 0.5]), since=12)
    for op_type in ("Max", "Min", "Sum", "Mean"):
        yield case(op_type, X, -X, X * X)
        yield case(op_type, X, Y, SCALAR, since=8)
    yield from (case(op_type, X > 0, Y > 1.5) for op_type in ("And", "Or", "Xor"))
    yield case("Where", X > 0, Y, SCALAR)
    yield case("Where", Y > 1.5, strings(["a", "b"]), strings("c"))
    yield case("Clip", X, min=-1.0, until=10)
    yield case("Clip", EDGES[:-1], until=10)
    yield case("Clip", X, None, SCALAR, since=11)
    yield case("Clip", X, SCALAR, f32(-1), since=11)
    for to in ("INT64", "BOOL", "FLOAT16", "INT8"):
        yield case("Cast", X, to=getattr(TensorProto, to))
    for x in (X, EDGES, WHOLE, X > 0, f32([1e20, 1e-7, 100])):
        yield case("Cast", x, to=TensorProto.STRING, since=9)
    yield case("Cast", strings(["-1.5", "1e3", "INF", "NaN"]), to=TensorProto.FLOAT, since=9)
    yield case("Cast", strings(["9007199254740993", "-4"]), to=TensorProto.INT64, since=9)
    yield case("CastLike", WHOLE, ints(0, np.int32))
    yield case("Dropout", X)


def reductions():
    for name in "Sum Max Min Mean Prod L1 L2 SumSquare LogSum LogSumExp".split():  # noqa: SIM905
        op_type, change = f"Reduce{name}", 13 if name == "Sum" else 18
        x = np.abs(X) if name == "LogSum" else X
        yield case(op_type, x, tolerance=1e-4)
        yield case(op_type, x, axes=[0, -1], keepdims=0, until=change - 1)
        yield case(op_type, x, ints([-2]), keepdims=0, since=change)
        yield case(op_type, x, ints([]), noop_with_empty_axes=1, since=change)
        yield case(op_type, SCALAR)
        yield case(op_type, EMPTY, ints([1]), since=change)
    for op_type in ("ReduceSum", "ReduceMean", "ReduceMax", "ReduceL2"):
        yield case(op_type, ints([[-7, 2], [4, 5]], np.int32), axes=[1], until=12)
    yield case("ReduceLogSumExp", X * 100, axes=[1], until=17)
    for op_type in ("ArgMax", "ArgMin"):
        yield case(op_type, TIES, axis=1, keepdims=0)
        yield case(op_type, TIES[0], keepdims=0)
        yield case(op_type, TIES, axis=-1, select_last_index=1, since=12)
    for exclusive, reverse in itertools.product((0, 1), repeat=2):
        yield case("CumSum", X, ints(-2), exclusive=exclusive, reverse=reverse)
    for op_type in ("Softmax", "LogSoftmax", "Hardmax"):
        yield from (case(op_type, X, **axis) for axis in ({}, {"axis": 0}, {"axis": -1}))
    yield case("Softmax", X * 100, axis=1)
    yield case("Softmax", EMPTY, axis=1)
    yield case("TopK", TIES, k=3, outputs=2, until=9)
    yield case("TopK", floats(100, 3), ints([4]), axis=0, outputs=2, since=10)
    yield case("TopK", np.round(floats(3, 100)), ints([4]), largest=0, outputs=2, since=11)
    yield case("TopK", ints([[-(2**63), 4, 2**63 - 1]]), ints([3]), outputs=2, since=11)
    for axis, order in itertools.product(({}, {"axis": 1}), (0, 1)):
        yield case("Unique", TIES[:, [4, 0, 1, 2]], sorted=order, outputs=4, **axis)
    yield case("Unique", strings(["b", "a", "b"]), outputs=4)


def products():
    for a, b in (((2, 3, 5), (5, 4)), ((5,), (2, 5, 4)), ((5,), (5,)), ((2, 1, 3, 5), (4, 5, 2))):
        yield case("MatMul", floats(*a), floats(*b))
    yield case("MatMul", floats(2, 3, 0), floats(0, 4))
    yield case("Gemm", floats(5, 3), floats(4, 5), Y, transA=1, transB=1, alpha=0.5, beta=2.0)
    yield case("Gemm", floats(3, 5), floats(5, 4), since=11)
    yield case("Einsum", X, floats(2, 5, 4), equation="...ij, ...jk -> ...ki")
    yield case("Einsum", floats(4, 4), equation="ii")
    yield case("Det", floats(2, 3, 3), tolerance=1e-4)


def shapes():
    yield from (case(op_type, x) for op_type in ("Shape", "Size") for x in (X, SCALAR))
    yield case("Shape", IMAGE, start=-3, end=9, since=15)
    yield case("Reshape", X, ints([0, -1]))
    yield case("Reshape", EMPTY, ints([0, 7]), allowzero=1, since=14)
    yield from (case("Flatten", X, axis=axis) for axis in (0, 2, 3))
    yield case("Squeeze", floats(1, 3, 1))
    yield case("Squeeze", floats(1, 3, 1), axes=[2], until=12)
    yield case("Squeeze", floats(1, 3, 1), ints([-3]), since=13)
    yield case("Unsqueeze", X, axes=[4, 0], until=12)
    yield case("Unsqueeze", X, ints([-1]), since=13)
    yield case("Unsqueeze", SCALAR, ints([0]), since=13)
    yield case("Transpose", X, perm=[1, 2, 0])
    yield case("Concat", X, EMPTY[..., :1].repeat(5, 2), X, axis=1)
    yield case("Split", IMAGE, axis=1, outputs=2, until=17)
    yield case("Split", X, axis=2, split=[1, 0, 4], outputs=3, until=12)
    yield case("Split", X, ints([4, 1]), axis=-1, outputs=2, since=13)
    yield case("Split", X, axis=2, num_outputs=3, outputs=3, since=18)
    yield case("Slice", X, starts=[1, -9], ends=[9, -1], axes=[2, 0], until=9)
    for start, end, step in ((-1, -(2**63), -2), (-9, -9, -1), (9, 1, -1), (1, 2**63 - 1, 3)):
        yield case("Slice", X, ints([start]), ints([end]), ints([-1]), ints([step]), since=10)
    yield case("Expand", Y, ints([2, 1, 4]))
    yield case("Expand", X, ints([1]))
    yield from (case("Tile", X, ints(repeats)) for repeats in ([2, 1, 3], [1, 0, 1]))
    yield case("DepthToSpace", floats(1, 8, 2, 3), blocksize=2)
    yield case("DepthToSpace", floats(1, 8, 2, 3), blocksize=2, mode="CRD", since=11)
    yield case("SpaceToDepth", floats(2, 3, 4, 6), blocksize=2)
    for mode in ("constant", "reflect", "edge"):
        yield case("Pad", X, pads=[0, 1, 2, 0, 2, 1], mode=mode, value=7.0, until=10)
        yield case("Pad", X, ints([0, 1, -1, 0, -1, 2]), SCALAR, mode=mode, since=11)
    yield case("Pad", X, ints([2, 3]), None, ints([-1]), mode="wrap", since=19)
    yield case("ConstantOfShape", ints([2, 3]), value=ints([7]))
    yield case("ConstantOfShape", ints([]))
    for bounds in ((0, 5, 2), (10, 3, -3), (5, 0, 1)):
        yield from (case("Range", *map(make, bounds)) for make in (ints, f32))
    yield case("EyeLike", floats(3, 5), k=1)
    yield case("OneHot", ints([[0, -1], [9, 2]]), ints(3), f32([2, 5]), axis=1, since=11)
    yield case("OneHot", ints([2, 0]), ints([4]), f32([2, 5]))


def indexing():
    positions = ints([[[1, 0], [-1, 2]]])
    yield case("Gather", X, positions, axis=1)
    yield case("Gather", X.T, positions, axis=-2)
    yield case("Gather", strings(["a", "b"]), ints(1))
    yield case("Gather", WORDS[::2], ints(0))
    yield case("Gather", ints([4, 5]), ints(-1))
    yield case("GatherElements", X, positions, axis=2)
    yield case("GatherND", X, positions)
    yield case("GatherND", X, ints([[[2, 4]], [[-1, 0]]]), batch_dims=1, since=12)
    yield case("Scatter", X, positions, floats(1, 2, 2), axis=2, until=10)
    yield case("ScatterElements", X, positions, floats(1, 2, 2), axis=-1)
    yield case("ScatterND", X, positions, floats(1, 2, 5))
    for reduction in ("add", "mul", "max", "min"):
        options = {"reduction": reduction, "since": 18}
        yield case("ScatterElements", X, positions * 0, floats(1, 2, 2), axis=2, **options)
        yield case("ScatterND", X, positions * 0, floats(1, 2, 5), **options)
    yield case("Compress", X, np.array([False, True]), axis=2)
    yield case("Compress", X, X.ravel() > 0)
    yield from (case("NonZero", x) for x in (TIES, X > 9, SCALAR, f32(0)))
    yield from (case("Trilu", X, ints(k), upper=upper) for k in (-1, 2, 99) for upper in (0, 1))
    yield case("ReverseSequence", X, ints([2, 1, 2]))
    yield case("ReverseSequence", X, ints([2, 3]), batch_axis=0, time_axis=1)


def sequences():
    items = [X, X + 1, X + 2]
    yield case("SequenceConstruct", X, Y)
    yield case("SequenceLength", items)
    yield case("SequenceAt", items, ints(-3))
    for position in ((), (ints(-1),), (ints(0),)):
        yield case("SequenceInsert", items, Y, *position)
        yield case("SequenceErase", items, *position)
    yield from (case("ConcatFromSequence", items, axis=-1, new_axis=new) for new in (0, 1))
    yield case("SplitToSequence", X, axis=1, keepdims=0)
    yield from (case("SplitToSequence", X, ints(split), axis=-1) for split in (2, [1, 4]))


def normalizations():
    channels = [floats(4, low=0.5 + shift) for shift in (0, 0.1, 0.2, 0.3)]
    yield case("BatchNormalization", IMAGE, *channels, epsilon=0.1)
    spread = [floats(4, 5, 7, low=0.5 + shift) for shift in (0, 0.1, 0.2, 0.3)]
    yield case("BatchNormalization", IMAGE, *spread, spatial=0, until=8)
    yield case("InstanceNormalization", IMAGE, *channels[:2])
    yield case("GroupNormalization", IMAGE, *channels[:2], num_groups=2, since=21)
    yield case("LayerNormalization", X, floats(3, 5), floats(3, 5, low=0), axis=1)
    yield case("LayerNormalization", X + 100, floats(5), tolerance=1e-2)
    yield case("RMSNormalization", X, floats(5))
    yield case("MeanVarianceNormalization", IMAGE)
    yield from (case("LpNormalization", TIES * f32([[1], [0], [-1]]), p=p) for p in (1, 2))
    yield case("LRN", IMAGE, size=3, alpha=0.5)


def images():
    no_roi, grow, shrink = f32([]), f32([1, 1, 2, 1.5]), f32([1, 1, 0.6, 0.5])
    for mode in ("nearest", "linear"):
        yield case("Upsample", IMAGE, scales=grow.tolist(), mode=mode, until=8)
        yield case("Upsample", IMAGE, grow, mode=mode, since=9, until=9)
        for scales in (grow, shrink, f32([1, 1, 0.75, 2.5])):
            yield case("Resize", IMAGE, scales, mode=mode, until=10)
    transformations = ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric")
    for mode, how in itertools.product(("nearest", "linear", "cubic"), transformations):
        options = {"mode": mode, "coordinate_transformation_mode": how, "since": 11}
        yield case("Resize", IMAGE, no_roi, f32([1, 1, 0.7, 2.3]), **options)
        sizes = ints([2, 4, 8, 1])
        yield case("Resize", IMAGE, no_roi, no_roi, sizes, until=12, **options)
        yield case("Resize", IMAGE, None, None, sizes, **options | {"since": 13})
    for rounding in ("round_prefer_ceil", "floor", "ceil"):
        yield case("Resize", IMAGE, no_roi, shrink, nearest_mode=rounding, since=11)
    for mode, outside in itertools.product(("linear", "cubic"), (0, 1)):
        options = {"mode": mode, "exclude_outside": outside, "since": 18}
        yield case("Resize", IMAGE, None, shrink, antialias=1, **options)
    options = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 9.0}
    crop = (f32([0, 0, 0.2, -0.2, 1, 1, 0.9, 1.1]), None, ints([2, 4, 3, 6]))
    yield case("Resize", IMAGE, *crop, mode="linear", since=13, **options)
    options = {"keep_aspect_ratio_policy": "not_larger", "axes": [3, 2], "mode": "linear"}
    yield case("Resize", IMAGE, None, None, ints([10, 10]), since=18, **options)

    pixels = (floats(1, 2, 4, 5, low=0) * 85).astype(np.uint8)
    yield case("Resize", pixels, None, grow, since=13)
    yield case("Resize", pixels, None, shrink, mode="linear", antialias=1, since=18)

    yield case("GridSample", floats(1, 2, 3, 4, 5), floats(1, 2, 3, 2, 3) / 2, since=20)
    grid = floats(2, 3, 6, 2, low=-1.6, high=1.6)
    for padding, corners in itertools.product(("zeros", "border", "reflection"), (0, 1)):
        options = {"padding_mode": padding, "align_corners": corners, "tolerance": 1e-4}
        for old, new in (("nearest", "nearest"), ("bilinear", "linear"), ("bicubic", "cubic")):
            yield case("GridSample", IMAGE, grid, mode=old, until=19, **options)
            yield case("GridSample", IMAGE, grid, mode=new, since=20, **options)
    boxes, scores = floats(2, 60, 4, low=0), np.round(floats(2, 3, 60), 1)
    for centers in (0, 1):
        limits = (ints([9]), f32([0.3]), f32([0.5]))
        yield case("NonMaxSuppression", boxes, scores, *limits, center_point_box=centers)
    yield case("NonMaxSuppression", boxes, scores)
    rois = f32([[0, 1, 1, 11, 7], [1, 4, -3, 30, 5], [1, 6, 6, 6, 6]])
    yield case("MaxRoiPool", IMAGE, rois, pooled_shape=[2, 3], spatial_scale=0.5)
    rois = (f32([[1, 1, 11, 7], [4, -3, 30, 5], [6, 6, 6.5, 6.2]]), ints([0, 1, 1]))
    for mode, ratio in itertools.product(("avg", "max"), (0, 2)):
        options = {"output_height": 2, "output_width": 3, "spatial_scale": 0.5}
        yield case("RoiAlign", IMAGE, *rois, mode=mode, sampling_ratio=ratio, **options)
    yield case("RoiAlign", IMAGE, f32([[2, 2, 2, 2], [5, 4, 1, 1]]), ints([0, 1]))


def text():
    gaps = f32([[1, np.nan, 3], [np.nan, 0, 2]])
    yield case("StringSplit", WORDS, outputs=2)
    yield case("StringSplit", WORDS, maxsplit=1, outputs=2)
    yield case("StringSplit", WORDS, delimiter=" ", maxsplit=1, outputs=2)
    options = {"stopwords": ["monday"], "case_change_action": "UPPER", "locale": "C"}
    yield case("StringNormalizer", strings(["Monday", "tuesday", "x"]), **options)
    yield case("StringNormalizer", strings([["a b", "é monday", "Monday"]]), locale="C")
    table = {"keys_strings": ["x-y", "Monday"], "values_int64s": [4, 5], "since": 2}
    yield case("LabelEncoder", WORDS, **table, **ML)
    table = {"keys_int64s": [4, 5], "values_strings": ["a", "bc"], "since": 2}
    yield case("LabelEncoder", ints([[5, 6, 4]]), **table, **ML)
    table = {"keys_floats": [1.0, np.nan], "values_floats": [4.0, 5.0], "since": 4}
    yield case("LabelEncoder", gaps, **table, **ML)
    for x in (WORDS, ints([[1, 7, 0]])):
        yield case("LabelEncoder", x, classes_strings=["x-y", ""], until=1, **ML)
        yield case("CategoryMapper", x, cats_strings=["x-y", ""], cats_int64s=[7, 1], **ML)


def recurrent():
    x, lengths = floats(4, 3, 5), ints([4, 1, 2], np.int32)
    for (op_type, gates), direction in itertools.product(
        {"RNN": 1, "GRU": 3, "LSTM": 4}.items(), ("forward", "reverse", "bidirectional")
    ):
        passes, states = 1 + (direction == "bidirectional"), 1 + (op_type == "LSTM")
        weights = (floats(passes, 2 * gates, 5) / 3, floats(passes, 2 * gates, 2) / 3)
        rest = (floats(passes, 4 * gates), lengths, *[floats(passes, 3, 2)] * states)
        options = {"direction": direction, "hidden_size": 2, "outputs": 1 + states}
        yield case(op_type, x, *weights, **options)
        yield case(op_type, x, *weights, *rest, clip=1.5, **options)
        if op_type == "GRU":
            yield case(op_type, x, *weights, *rest, linear_before_reset=1, **options)
        if op_type == "LSTM":
            yield case(op_type, x, *weights, *rest, floats(passes, 6), **options)
            yield case(op_type, x, *weights, *rest, input_forget=1, **options)
            options["activations"] = ["HardSigmoid", "Softsign", "LeakyRelu"] * passes
            options |= {"activation_alpha": [0.3, 0.1] * passes, "activation_beta": [0.4] * passes}
            yield case(op_type, x, *weights, *rest, **options)


def transformers():
    q, k, v = floats(2, 4, 3, 8) / 2, floats(2, 2, 5, 8) / 2, floats(2, 2, 5, 6)
    yield case("Attention", q, k, v, floats(3, 5), softcap=2.0)
    yield case("Attention", q, k, v, floats(3, 10) > -2, k, v, outputs=3)
    yield case("Attention", *[floats(2, 3, 8)] * 3, q_num_heads=2, kv_num_heads=2, is_causal=1)
    tables = (floats(9, 2), floats(9, 2, low=0), ints([[0, 8, 2], [3, 3, 1]]))
    for interleaved in (0, 1):
        yield case("RotaryEmbedding", q, *tables, rotary_embedding_dim=4, interleaved=interleaved)

    bias = floats(5)
    yield from (case(op_type, X, **MICROSOFT) for op_type in ("Gelu", "FastGelu", "QuickGelu"))
    yield from (case(op_type, X, bias, **MICROSOFT) for op_type in ("BiasGelu", "FastGelu"))
    yield case("SkipLayerNormalization", X, X * X, bias, bias + 1, bias / 2, **MICROSOFT)
    yield case("FusedMatMul", X, floats(2, 4, 5), transB=1, alpha=0.5, **MICROSOFT)
    yield case("FusedMatMul", X, floats(3, 2, 4), transA=1, transBatchA=1, **MICROSOFT)
    tokens, mask = ints([[3, 1, 2], [0, 6, 0]], np.int32), ints([[1, 1, 1], [1, 1, 0]], np.int32)
    tables = (floats(7, 5), floats(4, 5), floats(2, 5), bias, bias + 1, mask)
    yield case("EmbedLayerNormalization", tokens, mask, *tables, outputs=2, **MICROSOFT)
    projection = (floats(2, 3, 4), floats(4, 12) / 3, floats(12))
    for masking in ((), (mask,), (mask.sum(1, np.int32),), (None, None, floats(1, 2, 3, 3))):
        yield case("Attention", *projection, *masking, num_heads=2, **MICROSOFT)
    options = {"num_heads": 2, "unidirectional": 1, "outputs": 2}
    yield case("Attention", *projection, None, floats(2, 2, 2, 4, 2), **options, **MICROSOFT)


FAMILIES = (
    *(elementwise, reductions, products, shapes, indexing, sequences),
    *(normalizations, images, text, recurrent, transformers),
)
CASES = [each for family in FAMILIES for each in family()]


@pytest.mark.parametrize("each", CASES, ids=str)
def test_agrees_with_ort(each):
    check_against_ort(each)


def test_operands_may_be_strided():
    def scattered(x):
        if not isinstance(x, np.ndarray) or x.ndim == 0:
            return x
        return np.flip(np.asfortranarray(np.flip(x).repeat(2, 0)))[::2]

    for each in {each.op_type: each for each in CASES}.values():
        strided = each.run(inputs=[scattered(x) for x in each.inputs])
        assert_same(strided, each.run(), rtol=1e-4, atol=1e-4)


def _is_all_float32(each):
    """Leaves out operators whose schemas lack one of the types, or fix some operand's."""
    fixed = ("Cast", "ConstantOfShape", "NonMaxSuppression", "Resize", "RotaryEmbedding", "Shrink")
    if each.domain == ML["domain"]:
        return False
    return each.op_type not in fixed and each.until > 100 and "Sequence" not in each.op_type


@pytest.mark.parametrize(
    "each", {each.op_type: each for each in CASES if _is_all_float32(each)}.values(), ids=str
)
def test_other_float_types(each):
    check_in_precision(each, np.float64, 1e-3)
    check_in_precision(each, np.float16, 4e-3)
    check_in_precision(each, ml_dtypes.bfloat16, 3e-2)
