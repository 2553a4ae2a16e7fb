"""Operands large enough for the kernels' other paths, against plain NumPy or ONNX Runtime."""

import errno

import numpy as np
import pytest
from llvmlite import binding

import ortlite
from ortlite.codegen import jit
from ortlite.kernels.cpu.layout.ranking import best_positions
from ortlite.kernels.cpu.layout.scattering import reduce_rows
from ortlite.kernels.numpy.ranking import stable_order
from tests.support.guards import guarded
from tests.support.models import assert_same
from tests.support.operator_cases import case, check_against_ort, f32, floats, ints

COMBINERS = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}
REDUCTIONS = ["none", *COMBINERS, "mean"]


def draw(length, *shape):
    """Indices into an axis, with repeats and negative ones."""
    return np.random.default_rng(shape).integers(-length, length, shape)


def scattered(x, rows, updates, reduction):
    """One update at a time, with sums in 64 bits."""
    is_sum = reduction in ("add", "mean")
    result = x.astype(np.float64 if is_sum and x.dtype.kind == "f" else x.dtype)
    counts = np.ones((len(x), 1), int)
    for row, update in zip(rows, updates, strict=True):
        combine = COMBINERS.get(reduction, np.add)
        result[row] = update if reduction == "none" else combine(result[row], update)
        counts[row] += 1
    if reduction == "mean":
        result = result / counts if x.dtype.kind == "f" else result // counts
    return result.astype(x.dtype)


def graph(width, dtype=np.float32, edges=1000):
    x, updates = floats(301, width, low=-2, high=2), floats(edges, width, low=-2, high=2)
    if np.dtype(dtype).kind == "f":
        x[::7, 0] = updates[::11, -1] = np.nan
        updates[::13, 0] = np.inf
    return x.astype(dtype), draw(301, edges), updates.astype(dtype)


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int64])
def test_scatters_of_rows(reduction, dtype):
    x, rows, updates = graph(67, dtype)
    expected = scattered(x, rows, updates, reduction)
    expanded = np.broadcast_to(rows[:, None], updates.shape)
    for op_type, indices in [
        ("ScatterND", rows[:, None]),
        ("ScatterElements", expanded),
        ("ScatterElements", expanded.astype(np.int32)),
    ]:
        (actual,) = case(op_type, x, indices, updates, reduction=reduction).run()
        np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize("reduction", REDUCTIONS[1:])
@pytest.mark.parametrize("width", [3, 16, 33, 64, 129])
def test_the_scatter_kernel_stays_in_its_arrays(target, reduction, width):
    x, rows, updates = graph(width, edges=400)
    actual = reduce_rows(guarded(x), rows % len(x), guarded(updates), reduction)
    np.testing.assert_array_equal(actual, scattered(x, rows, updates, reduction))


@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize("form", ["distinct", "repeated", "all but one", "narrow"])
def test_elements_along_each_axis(axis, form):
    x = floats(20, 21, 22)
    indices = draw(x.shape[axis], 19, 21, 21 if form == "narrow" else 22)
    if form != "distinct":
        indices[...] = indices[..., :1]
    if form == "all but one":
        indices[-1, -1, -2:] = 0, 1
    check_against_ort(case("GatherElements", x, indices, axis=axis))
    updates = floats(*indices.shape)
    for reduction in ("none", "add", "max"):
        options = {"axis": axis, "reduction": reduction, "since": 18}
        check_against_ort(case("ScatterElements", x, indices, updates, **options))


def test_tuples_of_coordinates():
    x, indices = floats(3, 40, 50, 2), draw(40, 3, 900, 2)
    check_against_ort(case("GatherND", x, indices, batch_dims=1, since=12))
    check_against_ort(case("GatherND", x[0], indices))
    check_against_ort(case("GatherND", x[0].swapaxes(0, 1), indices))
    check_against_ort(case("ScatterND", x[0], indices, floats(3, 900, 2)))


def test_a_scatter_of_many_strings():
    x, rows, updates = (each.astype(str).astype(object) for each in graph(5, np.int64))
    rows = rows.astype(np.int64)
    (actual,) = case("ScatterND", x, rows[:, None], updates).run()
    assert (actual == scattered(x, rows, updates, "none")).all()


@pytest.mark.parametrize("index", [301, -302, 2**62])
def test_an_index_out_of_range_is_named(index):
    x, rows, updates = graph(67, edges=5000)
    rows[-1] = index
    expanded = np.broadcast_to(rows[:, None], updates.shape)
    for bad in [
        case("GatherND", x, rows[:, None]),
        case("GatherElements", x, expanded),
        case("ScatterND", x, rows[:, None], updates),
        case("ScatterElements", x, expanded, updates, reduction="add"),
    ]:
        with pytest.raises(ortlite.Error, match=f"index {index} .* axis 0 with size 301"):
            bad.run()


def test_a_coordinate_does_not_spill_into_the_next_row():
    indices = np.zeros((5000, 2), np.int64)
    indices[7, 1] = 4
    with pytest.raises(ortlite.Error, match=r"index 4 .* axis 1 with size 4"):
        case("GatherND", floats(3, 4), indices).run()


def ranked(x, count, largest):
    return (-x if largest else x).argsort(kind="stable")[..., :count]


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32])
@pytest.mark.parametrize("count", [1, 7, 128, 129])
@pytest.mark.parametrize("largest", [0, 1])
def test_top_k_with_ties(dtype, count, largest):
    x = (floats(61, 1103) * 9).round().astype(dtype)
    x[0].sort()
    if dtype != np.int32:
        x[1, ::3], x[2, 4:], x[3, 4:], x[4, 4:] = np.nan, np.nan, np.inf, -np.inf
    expected = ranked(x, count, largest).T
    values, positions = case("TopK", x.T, ints([count]), axis=0, largest=largest, outputs=2).run()
    np.testing.assert_array_equal(positions, expected, strict=True)
    np.testing.assert_array_equal(values, np.take_along_axis(x.T, expected, 0), strict=True)


@pytest.mark.parametrize("length", [3, 16, 37])
def test_the_ranking_kernel_stays_in_its_arrays(target, length):
    x = floats(5, length, low=1)
    for largest in (False, True):
        assert (best_positions(guarded(x), 3, largest) == ranked(x, 3, largest)).all()


def recurrent(op_type, hidden=19, **attributes):
    gates, states = (4, 2) if op_type == "LSTM" else (3, 1)
    weights = [floats(2, gates * hidden, n, low=-0.3, high=0.3) for n in (5, hidden)]
    bias, lengths = floats(2, 2 * gates * hidden, low=-1, high=1), ints([18, 0, 3], np.int32)
    firsts = [floats(2, 3, hidden, low=-n) for n in range(states)]
    attributes |= {"hidden_size": hidden, "direction": "bidirectional", "outputs": 1 + states}
    return case(op_type, floats(20, 3, 5), *weights, bias, lengths, *firsts, **attributes)


@pytest.mark.parametrize(
    "long",
    [
        recurrent("LSTM"),
        recurrent("LSTM", hidden=32),
        recurrent("LSTM", clip=0.5),
        recurrent("LSTM", input_forget=1),
        recurrent("LSTM", activations=["Sigmoid", "Tanh", "Tanh", "Sigmoid", "Tanh", "Relu"]),
        recurrent("GRU", linear_before_reset=1),
        recurrent("GRU"),
    ],
    ids=str,
)
def test_long_sequences(target, long):
    assert_same(long.run(), long.in_ort(), rtol=1e-5, atol=1e-5)


def test_a_process_that_may_not_generate_code(monkeypatch):
    x, rows, updates = graph(67)
    cases = [
        case("ScatterND", x, rows[:, None], updates, reduction="add"),
        case("TopK", updates, ints([3]), outputs=2),
        recurrent("LSTM"),
        case("NonMaxSuppression", crowded_boxes(300), floats(2, 3, 300), ints(70), f32(0.3)),
    ]
    expected = [each.run() for each in cases]
    refusals = []

    def refuse():
        refusals.append(OSError(errno.EACCES, "refused"))
        raise refusals[-1]

    monkeypatch.setattr(binding, "check_jit_execution", refuse)
    monkeypatch.setattr(jit, "_alive", {})
    jit._kernel.cache_clear()
    for each, results in zip(cases, expected, strict=True):
        refusals.clear()
        assert_same(each.run(), results, rtol=1e-5, atol=1e-5)
        assert refusals


def crowded_boxes(count):
    corners = floats(2, count, 2, low=0, high=20)
    return np.concatenate([corners, corners + floats(2, count, 2, low=2, high=5)], -1)


@pytest.mark.parametrize(
    "large",
    [
        *(
            case(op_type, floats(1500, 5), ints([-1]), keepdims=keep, since=18)
            for op_type in ("ReduceSum", "ReduceMax", "ReduceMin", "ReduceProd", "ReduceL2")
            for keep in (0, 1)
        ),
        case("ReduceSum", draw(99, 1500, 3).astype(np.int32), ints([1]), since=13),
        case("LogSoftmax", floats(1500, 5), since=13),
        case("LogSoftmax", floats(1500, 5).round(), since=13),
        *(
            case("CumSum", floats(40, 5, 31), ints(1), exclusive=exclusive, reverse=reverse)
            for exclusive in (0, 1)
            for reverse in (0, 1)
        ),
        case("NonZero", floats(70, 71).round()),
    ],
    ids=str,
)
def test_against_onnx_runtime(large):
    check_against_ort(large)


@pytest.mark.parametrize("most", [-1, 0, 1, 16, 41, 300, 2**63 - 1])
def test_suppression_of_many_boxes(target, most):
    boxes = crowded_boxes(300)
    boxes[:, ::7], boxes[:, ::11, 2:] = boxes[:, ::7, [2, 3, 0, 1]], boxes[:, ::11, :2]
    check_against_ort(case("NonMaxSuppression", boxes, floats(2, 3, 300), ints(most), f32(0.3)))


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.int8])
@pytest.mark.parametrize(("op_type", "search"), [("ArgMax", np.argmax), ("ArgMin", np.argmin)])
def test_the_search_across_planes(op_type, search, dtype):
    """With ties, places that a byte does not hold, and then NaN."""
    x = draw(100, 2, 300, 23, 25).astype(dtype)
    for _ in range(1 + (x.dtype.kind == "f")):
        (first,) = case(op_type, x, axis=1, keepdims=0).run()
        (last,) = case(op_type, x, axis=-3, select_last_index=1, since=12).run()
        np.testing.assert_array_equal(first, search(x, 1), strict=True)
        np.testing.assert_array_equal(last, 299 - search(x[:, ::-1], 1, keepdims=True), strict=True)
        x = np.where(x == 7, np.nan, x).astype(dtype) if x.dtype.kind == "f" else x


@pytest.mark.parametrize("shape", [(5000,), (3, 2000), (300, 17)])
def test_the_order_of_many_keys_keeps_ties_and_puts_nan_last(shape):
    rng = np.random.default_rng(0)
    special = [0.0, -0.0, np.inf, -np.inf, np.nan, -np.nan, 1e-45, -1e-45, 3e38, -3e38]
    keys = rng.choice(np.float32([*special, *rng.standard_normal(20)]), shape[::-1]).T
    np.testing.assert_array_equal(stable_order(keys), np.argsort(keys, kind="stable"), strict=True)
