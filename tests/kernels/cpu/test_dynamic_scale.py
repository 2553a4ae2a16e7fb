"""DynamicQuantizeLinear's scale and zero point, against ONNX Runtime."""

import numpy as np
import pytest

import ortlite
from tests.support.models import assert_same, make_model, node, run_ort
from tests.support.twins import check_twin, kernels

pytestmark = pytest.mark.usefixtures("guard_pages", "target")

RNG = np.random.default_rng(0)
OUTPUTS = ["y", "scale", "zero"]
MODEL = make_model([node("DynamicQuantizeLinear", "x", OUTPUTS)], {"x": ("f", None)}, OUTPUTS)


@pytest.mark.parametrize(
    "arrange",
    [
        lambda x: x,
        lambda x: x.T,
        lambda x: x[:, 1:],
        lambda x: x[::-1, ::2],
        lambda x: np.broadcast_to(x[:, :1], x.shape),
    ],
)
def test_the_extremes_are_found_wherever_they_lie(arrange):
    session = ortlite.InferenceSession(MODEL, ortlite.SessionOptions(intra_op_num_threads=2))
    for shape in [(1, 2), (3, 63), (2, 65), (2, 16385), (700, 67), (5, 9), (3, 40001)]:
        x = RNG.uniform(-1, 1, shape).astype(np.float32)
        x[-1, -1], x[RNG.integers(shape[0]), RNG.integers(shape[1])] = 7, -3
        feeds = {"x": arrange(x)}
        assert_same(session.run(None, feeds), run_ort(MODEL, {"x": feeds["x"].copy()}))
        assert kernels(session.explain())[0] == "DynamicQuantizeLinear"


@pytest.mark.parametrize("place", [0, 17, 16384, 39999])
@pytest.mark.parametrize(("value", "scale"), [(np.nan, np.nan), (-np.inf, np.inf)])
def test_a_value_that_is_not_finite_spoils_the_scale(value, scale, place):
    x = RNG.standard_normal(40000, np.float32)
    x[place] = value
    model = make_model(MODEL.graph.node, {"x": x}, ["scale"])
    check_twin(model, {"x": x})
    assert_same(ortlite.InferenceSession(model).run(None, {"x": x}), [np.float32(scale)])
