"""Random operators have no oracle, so their distributions are checked, with fixed seeds."""

import numpy as np
import pytest
from onnx import TensorProto

import ortlite
from tests.support.models import assert_same
from tests.support.operator_cases import case, f32

COUNT = 40_000
LIKE = np.zeros(COUNT, np.float64)
WEIGHTS = f32([[0.1, 0.2, 0.7]])


@pytest.mark.parametrize(
    ("each", "dtype", "mean", "variance"),
    [
        (case("RandomNormal", shape=[COUNT], mean=2.0, scale=0.5), np.float32, 2, 0.25),
        (case("RandomNormalLike", LIKE), np.float64, 0, 1),
        (case("RandomUniform", shape=[COUNT], low=-1.0, high=2.0), np.float32, 0.5, 0.75),
        (case("RandomUniformLike", LIKE, dtype=TensorProto.FLOAT16), np.float16, 0.5, 1 / 12),
        (case("Bernoulli", LIKE + 0.2), np.float64, 0.2, 0.16),
        (case("Multinomial", np.log(WEIGHTS) + 3, sample_size=COUNT), np.int32, 1.6, 0.44),
    ],
    ids=lambda value: getattr(value, "op_type", ""),
)
def test_distribution(each, dtype, mean, variance):
    each.attributes["seed"] = 1.5
    (drawn,) = each.run()
    assert (drawn.dtype, drawn.size) == (dtype, COUNT)
    assert drawn.mean(dtype=float) == pytest.approx(mean, abs=0.02)
    assert drawn.var(dtype=float) == pytest.approx(variance, rel=0.03)


def test_a_seed_repeats_across_sessions_but_not_across_runs():
    def two_runs(**seed):
        session = ortlite.InferenceSession(case("RandomNormal", shape=[5], **seed).model(21)[0])
        return [session.run(None, {})[0] for _ in range(2)]

    seeded = two_runs(seed=7.0)
    assert_same(two_runs(seed=7.0), seeded)
    for other in (seeded[1], two_runs(seed=8.0)[0], two_runs()[0]):
        assert (other != seeded[0]).any()
    assert (two_runs()[0] != two_runs()[0]).any()
