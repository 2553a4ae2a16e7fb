import numpy as np
import pytest

import ortlite
from tests.support.models import make_model, node
from tests.support.twins import any_shape, check_twin, kernels

TABLE = np.arange(7 * 19, dtype=np.float32).reshape(7, 19)
EMBED = [node("Gather", "table ids", "rows"), node("Neg", "rows")]
INTEGERS = pytest.mark.parametrize("dtype", [np.int32, np.int64])


def embedding(ids, table=TABLE):
    return make_model(EMBED, any_shape({"ids": ids}), weights={"table": table})


def layouts(array):
    """The same shape with all kinds of strides."""
    repeated = np.broadcast_to(array[..., :1], array.shape)
    return [array, np.asfortranarray(array), array[::-1], array.repeat(2, -1)[..., ::2], repeated]


@INTEGERS
@pytest.mark.parametrize("shape", [(1,), (5,), (3, 1), (2, 3, 4), (2, 1000)])
@pytest.mark.parametrize("width", [1, 16, 19])
def test_rows_from_either_end(guard_pages, target, dtype, shape, width):
    ids = np.random.default_rng(0).integers(-7, 7, shape, dtype)
    model, feeds = embedding(ids, TABLE[:, :width]), [{"ids": each} for each in layouts(ids)]
    assert kernels(check_twin(model, *feeds, threads=2)) == ["Gather", "Neg"]


@pytest.mark.parametrize("memory", ["guard_pages", "workspace", "profiled"])
@pytest.mark.parametrize("index", [7, -8, 2**32, 2**63 - 1, -(2**63)])
def test_an_index_out_of_range_is_named_and_spoils_no_later_run(index, memory, request, tmp_path):
    if memory == "guard_pages":
        request.getfixturevalue(memory)
    options, ids = ortlite.SessionOptions(), np.array([[0, 6, -7]])
    options.enable_profiling = memory == "profiled"
    options.profile_file_prefix = str(tmp_path / "profile")
    session = ortlite.InferenceSession(embedding(ids), options)
    with pytest.raises(ortlite.Error, match=f"Gather.*index {index} "):
        session.run(None, {"ids": np.array([[0, index, 1]])})
    np.testing.assert_array_equal(session.run(None, {"ids": ids})[0], -TABLE[ids])
    assert kernels(session.explain()) == ["Gather", "Neg"]


def test_no_indices_give_no_rows():
    ids = np.zeros((2, 0), np.int64)
    check_twin(embedding(ids), {"ids": ids}, falls_back=True)


def test_a_gather_along_another_axis_is_not_an_embedding():
    nodes, feeds = [node("Gather", "table ids", "rows", axis=1), EMBED[1]], {"ids": np.arange(3)}
    model = make_model(nodes, any_shape(feeds), weights={"table": TABLE})
    assert kernels(check_twin(model, feeds)) == ["Neg"]


@INTEGERS
@pytest.mark.parametrize("also", [(), ("flat",), ("wide",), ("floats",)])
def test_a_mask_becomes_floats_before_its_views(guard_pages, dtype, also):
    nodes = [
        node("Unsqueeze", "mask axes", "flat"),
        node("Expand", "flat shape", "wide"),
        node("Cast", "wide", "floats", to=1),
        node("Neg", "floats"),
    ]
    limits = np.iinfo(dtype)
    mask = np.random.default_rng(0).integers(limits.min, limits.max, (2, 37), dtype)
    weights = {"axes": np.array([1]), "shape": np.array([1, 3, 1])}
    model = make_model(nodes, any_shape({"mask": mask}), ("y", *also), weights)
    rows = check_twin(model, *({"mask": each} for each in layouts(mask)))
    assert kernels(rows) == (["Neg"] if {"flat", "wide"} & {*also} else ["Cast", "Neg"])


def test_a_boolean_mask_becomes_floats_before_its_views(guard_pages, target):
    rng = np.random.default_rng(1)
    mask, x = rng.random((19, 37)) < 0.5, rng.normal(size=(3, 19, 37)).astype(np.float32)
    nodes = [node("Expand", "mask shape", "wide"), node("Where", "wide x zero")]
    weights = {"shape": np.array([3, 1, 1]), "zero": np.float32(0)}
    model = make_model(nodes, any_shape({"mask": mask, "x": x}), weights=weights)
    masks = [*layouts(mask), (mask * np.uint8(255)).view(bool)]
    rows = check_twin(model, *({"mask": each, "x": x} for each in masks))
    assert [(row.op_type, row.kind) for row in rows] == [("Cast", "dense"), ("Where", "dense")]


def test_a_comparison_that_several_kernels_read_is_stored_as_floats():
    nodes = [node("Less", "x zero", "c"), node("Where", "c x zero"), node("Where", "c zero x", "z")]
    feeds = {"x": TABLE - 50}
    rows = check_twin(make_model(nodes, feeds, ("y", "z"), {"zero": np.float32(0)}), feeds)
    assert [row.kind for row in rows] == ["dense"] * 3
