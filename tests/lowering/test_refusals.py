"""What no generated kernel takes still runs, and explain() says why."""

import numpy as np
import pytest

from tests.support.models import make_model, node, sparse_proto
from tests.support.twins import check_twin, kernels, whole_numbers

X = whole_numbers(np.random.default_rng(0), (1, 2, 6))
WEIGHTS = {
    "w": whole_numbers(np.random.default_rng(1), (2, 2, 1)),
    "infinite": np.float32([1, np.inf, 2, 3]).reshape(2, 2, 1),
    "b": np.float32([3, -2]),
    "five": np.float32(5),
    "scales": np.float32([1, 1, 2]),
}


@pytest.mark.parametrize(
    ("refused", "why"),
    [
        (node("ConvTranspose", "x w b", "t", strides=[9]), "strides"),
        (node("ConvTranspose", "x infinite b", "t"), "inf or NaN"),
        (node("ConvTranspose", "x fed", "t"), "only as a constant"),
        (node("MaxPool", "x", "t where", kernel_shape=[2]), "no indices"),
        (node("Resize", ["x", "", "scales"], "t", mode="linear"), "nearest"),
        (node("Pow", "x five", "t"), "exponents"),
        (node("ReduceSum", "x", "t"), "one axis"),
    ],
    ids=lambda each: getattr(each, "op_type", each),
)
def test_the_reason_is_given_and_the_work_after_it_is_still_generated(refused, why):
    feeds = {"x": X, "fed": WEIGHTS["w"]}
    rows = check_twin(make_model([refused, node("Relu", "t")], feeds, weights=WEIGHTS), feeds)
    assert [row.kind for row in rows] == ["numpy", "dense"]
    assert why in rows[0].reason


def test_a_nearly_empty_weight_is_not_packed():
    weight = sparse_proto(np.float32([2, -3]), np.array([[0, 1], [9999, 7]]), (10_000, 10_000))
    feeds = {"x": whole_numbers(np.random.default_rng(2), (2, 10_000))}
    nodes = [node("MatMul", "x w", "t"), node("Add", "t x", "u"), node("Mul", "u five")]
    rows = check_twin(make_model(nodes, feeds, weights={"w": weight, "five": np.float32(5)}), feeds)
    assert kernels(rows) == ["MatMul", "Mul"]
    assert "as it is stored" in rows[0].reason
