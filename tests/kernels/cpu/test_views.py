import numpy as np
import pytest

from ortlite.plan.views import View
from tests.support.models import make_model, node
from tests.support.twins import any_shape, check_twin, kernels

LARGE = 2**40


def test_reshape_is_a_view_exactly_when_numpy_says_so():
    rng = np.random.default_rng(1)
    outcomes = set()
    for _ in range(500):
        whole = np.arange(720).reshape(rng.permutation([1, 4, 6, 5, 6]))
        array = whole[:, :: rng.integers(1, 3)].transpose(
            np.argsort(np.arange(5) + 2 * rng.random(5))
        )
        first = rng.choice([n for n in range(1, 31) if array.size % n == 0])
        shape = tuple(rng.permutation([first, 1, array.size // first]).tolist())
        view = View(0, 0, array.shape, tuple(s // 8 for s in array.strides)).reshape(shape)
        expected = array.reshape(shape)
        assert (view is not None) == np.shares_memory(expected, whole)
        if view is not None:
            assert (np.tensordot(view.strides, np.indices(shape), 1) == expected).all()
        outcomes.add(view is None)
    assert outcomes == {False, True}


@pytest.mark.usefixtures("guard_pages")
@pytest.mark.parametrize(
    ("op_type", "parameters", "attributes", "outputs"),
    [
        ("Transpose", [], {}, "v"),
        ("Transpose", [], {"perm": [0, 2, 1]}, "v"),
        ("Reshape", [[0, -1]], {}, "v"),
        ("Flatten", [], {"axis": 2}, "v"),
        ("Unsqueeze", [[-1, 1]], {}, "v"),
        ("Slice", [[1, 2], [LARGE, -1], [1, 2], [1, 3]], {}, "v"),
        ("Slice", [[-1], [-LARGE], [2], [-1]], {}, "v"),
        ("Split", [[4, 15]], {"axis": 1}, "u v"),
        ("Expand", [[2, 1, 1, 1]], {}, "v"),
        ("Gather", [-2], {"axis": 2}, "v"),
        ("Concat", ["t", "a"], {"axis": -2}, "v"),
    ],
)
def test_rearrangements_between_kernels(target, op_type, parameters, attributes, outputs):
    weights = {f"p{n}": np.array(p) for n, p in enumerate(parameters) if not isinstance(p, str)}
    inputs = ["a", *(weights or parameters)]
    nodes = [
        node("Transpose", "x", "t", perm=[2, 0, 1]),
        node("Neg", "t", "a"),
        node(op_type, inputs, outputs, **attributes),
        node("Abs", "v"),
    ]
    feeds = {"x": np.arange(19 * 35 * 3, dtype=np.float32).reshape(19, 35, 3)}
    rows = check_twin(make_model(nodes, any_shape(feeds), ["y", "v", "a"], weights), feeds)
    assert kernels(rows) == [row.op_type for row in rows] == ["Neg", "Abs"]
