"""Operands that no kernel may answer: sizes past the allocation limit, and bad indices."""

import pytest

from ortlite import Error, StatusCode
from tests.support.operator_cases import case, f32, floats, ints

X, HUGE = floats(2, 3), 2**40


@pytest.mark.parametrize(
    "each",
    [
        case("Expand", X, ints([HUGE, 1, 1])),
        case("Tile", X, ints([HUGE, 1])),
        case("Range", ints(0), ints(HUGE), ints(1)),
        case("Range", f32(0), f32(1), f32(1e-12)),
        case("ConstantOfShape", ints([HUGE, HUGE])),
        case("Pad", X, ints([0, 0, HUGE, 0])),
        case("Pad", X, ints([0, 0, HUGE, 0]), mode="edge"),
        case("OneHot", ints([1]), ints(HUGE), f32([0, 1])),
        case("Resize", X, None, f32([1, HUGE])),
        case("Resize", X, None, None, ints([HUGE, 3])),
        case("RandomNormal", shape=[HUGE]),
        case("Multinomial", X, sample_size=HUGE),
        case("RoiAlign", X[None, None], f32([[0, 0, 1e7, 1e7]]), ints([0])),
    ],
    ids=str,
)
def test_a_result_past_the_limit_is_never_allocated(each):
    with pytest.raises(Error, match=r"node 'n'.*one allocation is limited") as caught:
        each.run()
    assert caught.value.status.code is StatusCode.OUT_OF_MEMORY


@pytest.mark.parametrize(
    ("each", "fault"),
    [
        (case("Gather", X, ints([0, 2])), "index 2 is out of bounds"),
        (case("Gather", X.T, ints(-4)), "index -4 is out of bounds"),
        (case("Gather", floats(2, 0), ints([5])), "index 5 is out of bounds"),
        (case("GatherElements", X, ints([[3]]), axis=1), "index 3 is out of bounds"),
        (case("GatherND", X, ints([[1, 3]])), "index 3 is out of bounds"),
        (case("GatherND", X, ints([[1, 1, 1]])), "more coordinates"),
        (case("ScatterElements", X, ints([[2]]), f32([[1]])), "index 2 is out of bounds"),
        (case("ScatterND", X, ints([[1]]), f32([[1]])), r"must have shape \(1, 3\)"),
        (case("TensorScatter", X[..., None], floats(2, 2, 1), ints([0, 2])), "index 3 is out"),
        (case("SequenceAt", [X], ints(1)), "position 1 is out of range for a sequence of 1"),
        (case("Reshape", X, ints([-2, 3])), "below -1"),
        (case("Reshape", X, ints([6, 1, 0])), "a dimension that the data lacks"),
        (case("Expand", X, ints([2, 2])), r"\(2, 3\) does not broadcast to \(2, 2\)"),
        (case("Slice", X, ints([0]), ints([1]), ints([0]), ints([0])), "step cannot be zero"),
        (case("Slice", X, ints([0, 0]), ints([1, 1]), ints([1, -1])), "axis 1 is listed twice"),
        (case("Split", X, ints([1, 1]), axis=1, outputs=2), "do not make up axis 1 of 3"),
        (case("Pad", X, ints([0, -5, 0, 1])), "negative size"),
        (case("TopK", X, ints([4]), outputs=2), "k is 4, but axis 1 has 3"),
        (case("ReduceSum", X, ints([2])), "axis 2 is out of range for rank 2"),
        (case("ArgMax", X, axis=2, select_last_index=1), "axis 2 is out of range for rank 2"),
        (case("DepthToSpace", X[None, None], blocksize=0), "divide into blocks of size 0"),
        (case("SpaceToDepth", X[None, None], blocksize=2), "divide into blocks of size 2"),
        (case("GRU", X[None], X[None], X[None], hidden_size=-1), "hidden_size is -1, but R's is 3"),
        (case("Range", ints(0), ints(1), ints(0)), "delta is 0"),
        (case("Div", ints([1]), ints([0])), "divided by zero"),
        (case("RNN", X[None], floats(1, 2, 4), floats(1, 2, 2)), r"W must have shape \(1, 2, 3\)"),
    ],
    ids=lambda value: getattr(value, "op_type", ""),
)
def test_the_error_names_the_fault(each, fault):
    with pytest.raises(Error, match=f"{each.op_type} node 'n': .*{fault}"):
        each.run()
