"""Long sums and large offsets, against float64."""

import numpy as np
import pytest
from scipy import special

import ortlite
from tests.support.models import assert_same
from tests.support.operator_cases import case, f32, floats, ints

COUNT = 4_000_000


@pytest.mark.parametrize(("shape", "axis"), [((1, COUNT), 1), ((COUNT, 2), 0)])
def test_four_million_tenths(shape, axis):
    (y,) = case("ReduceSum", np.full(shape, 0.1, np.float32), ints([axis])).run()
    assert_same(y, np.full_like(y, 400_000), rtol=1e-6)


def sums(x):
    return x.sum(0, keepdims=True)


DOWN_COLUMNS = [
    ("ReduceMean", [ints([0])], {}, lambda x: sums(x) / len(x)),
    ("ReduceL1", [ints([0])], {}, sums),
    ("ReduceL2", [ints([0])], {}, lambda x: np.sqrt(sums(x * x))),
    ("ReduceSumSquare", [ints([0])], {}, lambda x: sums(x * x)),
    ("ReduceLogSum", [ints([0])], {}, lambda x: np.log(sums(x))),
    ("ReduceLogSumExp", [ints([0])], {}, lambda x: np.log(sums(np.exp(x)))),
    ("CumSum", [ints(0)], {}, lambda x: x.cumsum(0)),
    ("CumSum", [ints(0)], {"exclusive": 1}, lambda x: x.cumsum(0) - x),
    ("Softmax", [], {"axis": 0}, lambda x: special.softmax(x, 0)),
    ("LogSoftmax", [], {"axis": 0}, lambda x: special.log_softmax(x, 0)),
    ("LpNormalization", [], {"axis": 0, "p": 1}, lambda x: x / sums(x)),
    ("LpNormalization", [], {"axis": 0}, lambda x: x / np.sqrt(sums(x * x))),
    ("Einsum", [], {"equation": "ij->j"}, lambda x: x.sum(0)),
]


@pytest.mark.parametrize(("op_type", "operands", "attributes", "exact"), DOWN_COLUMNS)
def test_sums_down_columns(op_type, operands, attributes, exact):
    x = np.random.default_rng(0).choice(f32([0.1, 0.3]), (500_000, 2))
    actual = case(op_type, x, *operands, **attributes).run()
    assert_same(actual, [f32(exact(x.astype(np.float64)))], rtol=1e-6)


def test_long_windows_and_scattered_sums():
    count = 20_000
    x = np.full((1, count, 2), 0.1, np.float32).swapaxes(1, 2)
    assert_same(case("GlobalAveragePool", x).run(), [x[..., :1]], rtol=1e-6)
    assert_same(case("AveragePool", x, kernel_shape=[count]).run(), [x[..., :1]], rtol=1e-6)
    assert_same(case("GlobalLpPool", x, p=1).run(), [count * x[..., :1]], rtol=1e-6)
    scatter = case("ScatterElements", f32([0]), ints([0] * count), x[0, 0], reduction="add")
    assert_same(scatter.run(), [f32([2000])], rtol=1e-6)


def standard_scores(x, axes):
    wide = x.astype(np.float64)
    centered = wide - wide.mean(axes, keepdims=True)
    return f32(centered / np.sqrt(wide.var(axes, keepdims=True) + 1e-5))


def test_instance_normalization_of_a_large_plane():
    x = np.resize(f32([30.25, 30]), (1, 1, 2048, 2048))
    actual = case("InstanceNormalization", x, f32([1]), f32([0])).run()
    assert_same(actual, [standard_scores(x, (2, 3))], atol=1e-6)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("offset", [100.1, 30000, -1e6])
@pytest.mark.parametrize("spread", [0, np.arange(768), np.arange(768) % 4, floats(40, 768)])
def test_a_large_mean_does_not_drown_the_spread(order, offset, spread):
    x = np.array(np.full((40, 768), offset) + spread, np.float32, order=order)
    gain = np.ones(768, np.float32)
    assert_same(case("LayerNormalization", x, gain).run(), [standard_scores(x, 1)], atol=1e-5)
    grouped = case("GroupNormalization", x, gain, 0 * gain, num_groups=1)
    assert_same(grouped.run(), [standard_scores(x, 1)], atol=1e-5)
    statistics = [gain[:40], 0 * gain[:40]] * 2
    batch = case("BatchNormalization", x.T, *statistics, training_mode=1, outputs=3)
    assert_same(batch.run()[0], standard_scores(x, 1).T, atol=1e-5)


@pytest.mark.parametrize("op_type", ["Erf", "Tanh"])
def test_saturating_functions_stay_within_one(op_type):
    x = f32([3.9195516, 8.99925, np.inf, *np.linspace(2, 12, 200_000)])
    (y,) = case(op_type, np.concatenate([x, -x])).run()
    assert np.abs(y).max() == 1


@pytest.mark.parametrize(
    "each",
    [
        case("Gemm", floats(1, 2), floats(2, 4), floats(3, 4)),
        case("Gemm", floats(1, 2), floats(2, 4), floats(3, 4), beta=0.0),
        case("Gemm", floats(3, 2), floats(2, 1), floats(4)),
        case("Gemm", floats(3, 2), floats(2, 4), floats(1, 3, 4)),
        case("LayerNormalization", floats(1, 8), floats(3, 8)),
        case("LayerNormalization", floats(1, 8), floats(8), floats(3, 8)),
        case("RMSNormalization", floats(1, 8), floats(3, 8)),
    ],
    ids=str,
)
def test_a_bias_or_gain_may_not_enlarge_the_result(each):
    with pytest.raises(ortlite.Error, match="does not broadcast to"):
        each.run()
