"""A slice that is always empty does not keep a model off the generated kernels."""

import numpy as np
import pytest

from tests.support.models import make_model, node
from tests.support.twins import check_twin, whole_numbers


@pytest.mark.parametrize(
    ("turned", "parts"), [(6, "front rest"), (6, "rest front rest"), (4, "front rest")]
)
def test_the_rest_of_a_rotary_embedding(turned, parts):
    steps = [
        node("Abs", "x", "head"),
        node("Slice", "head start turned last", "part"),
        node("Slice", "head turned end last", "rest"),
        node("Neg", "part", "front"),
        node("Concat", parts, axis=-1),
    ]
    bounds = {"start": 0, "turned": turned, "end": 2**63 - 1, "last": -1}
    weights = {name: np.int64([value]) for name, value in bounds.items()}
    model = make_model(steps, {"x": (np.float32, ["tokens", 6])}, weights=weights)
    rng = np.random.default_rng(0)
    check_twin(model, *({"x": whole_numbers(rng, (count, 6))} for count in (1, 5)))


@pytest.mark.parametrize(("parts", "axis"), [("none none", 1), ("none none none", 0)])
def test_a_concat_of_nothing_keeps_its_shape(parts, axis):
    steps = [node("Slice", "x one one one", "none"), node("Concat", parts, axis=axis)]
    feeds = {"x": np.ones((2, 3), np.float32)}
    check_twin(make_model(steps, feeds, weights={"one": np.int64([1])}), feeds, falls_back=None)
