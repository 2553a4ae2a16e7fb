import numpy as np
import pytest

from tests.support.models import make_model, node, sparse_initializer
from tests.support.twins import check_twin, kernels, whole_numbers


def layer(store, weight_shape, x_shape, declared=True):
    rng = np.random.default_rng(0)
    shapes = {"w": weight_shape, "bias": 24, "gain": 24}
    weights = {name: store(whole_numbers(rng, shape, 0.1)) for name, shape in shapes.items()}
    nodes = [
        node("MatMul", "x w", "product"),
        node("Add", "bias product", "sums"),
        node("LayerNormalization", "sums gain bias"),
    ]
    feeds = {"x": whole_numbers(rng, x_shape)}
    inputs = feeds if declared else {"x": (np.float32, None)}
    return check_twin(make_model(nodes, inputs, weights=weights), feeds, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("store", [np.asarray, sparse_initializer])
def test_a_layer_is_two_kernels_however_its_weights_are_stored(store):
    rows = layer(store, (1, 32, 24), (2, 5, 32))
    assert [row.kind for row in rows] == ["sparse", "dense"]
    assert rows[0].weights[0] == "w"


@pytest.mark.parametrize(("weight", "x"), [((1, 32, 24), (5, 32)), ((2, 32, 24), (2, 5, 32))])
def test_a_weight_keeps_the_axes_that_shape_the_product(weight, x):
    assert layer(np.asarray, weight, x)[0].kind == "dense"


def test_the_last_axis_is_reduced_whatever_the_rank():
    rows = layer(np.asarray, (32, 24), (2, 5, 32), declared=False)
    assert kernels(rows) == ["MatMul", "LayerNormalization"]
