import numpy as np
import pytest

from tests.support.models import make_model, node
from tests.support.twins import any_shape, check_twin, kernels

pytestmark = pytest.mark.usefixtures("guard_pages")

HEADS, SIZE = 3, 10
CLOSE = {"rtol": 1e-4, "atol": 2e-5}
CONSTANTS = {
    "split": np.array([0, 0, HEADS, SIZE]),
    "merge": np.array([0, 0, -1]),
    "scale": np.float32(0.3),
    "zero": np.float32(0),
    "lowest": np.float32(-np.inf),
}
SPELLINGS = {
    "eager": [
        node("MatMul", "q k", "raw"),
        node("Div", "raw scale", "scaled"),
        node("Add", "scaled mask", "scores"),
        node("Softmax", "scores", "p"),
    ],
    "sdpa": [
        node("Mul", "q scale", "scaled_q"),
        node("Mul", "scale k", "scaled_k"),
        node("MatMul", "scaled_q scaled_k", "raw"),
        node("Add", "raw mask", "scores"),
        node("Softmax", "scores", "maybe"),
        node("IsNaN", "maybe", "lost"),
        node("Where", "lost zero maybe", "p"),
    ],
    "masked_fill": [
        node("Less", "mask zero", "hidden"),
        node("MatMul", "q k", "raw"),
        node("Where", "hidden lowest raw", "scores"),
        node("Softmax", "scores", "p"),
    ],
}


def layer(middle, outputs=("y",)):
    rng = np.random.default_rng(1)
    nodes, weights = [], dict(CONSTANTS)
    for name, source, perm in [
        ("q", "x", [0, 2, 1, 3]),
        ("k", "z", [0, 2, 3, 1]),
        ("v", "z", [0, 2, 1, 3]),
    ]:
        weights[f"w{name}"] = rng.standard_normal((7, HEADS * SIZE), np.float32) / 3
        nodes += [
            node("MatMul", f"{source} w{name}", f"{name}_flat"),
            node("Reshape", f"{name}_flat split", f"{name}_heads"),
            node("Transpose", f"{name}_heads", name, perm=perm),
        ]
    nodes += [
        *middle,
        node("MatMul", "p v", "mixed"),
        node("Transpose", "mixed", "tokens", perm=[0, 2, 1, 3]),
        node("Reshape", "tokens merge"),
    ]
    return make_model(nodes, any_shape(feeds(1, 1, 1)), outputs, weights)


def feeds(batch, queries, keys, mask_shape=None):
    """The mask hides every key from one query, or from a whole sequence."""
    rng = np.random.default_rng(queries)
    mask = np.where(rng.random(mask_shape or (batch, 1, 1, keys)) < 0.3, -np.inf, 0)
    if batch > 1 or mask_shape:
        mask[-1, :, -1] = -np.inf
    x, z = (rng.standard_normal((batch, length, 7), np.float32) for length in (queries, keys))
    return {"x": x, "z": z, "mask": mask.astype(np.float32)}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_is_one_kernel(target, spelling):
    cases = [
        feeds(1, 1, 1),
        feeds(2, 1, 19),
        feeds(3, 45, 45),
        feeds(1, 129, 197, (1, HEADS, 129, 197)),
        feeds(2, 9, 5, (2, 1, 9, 5)),
        feeds(1, 4, 5, (2, 1, 4, 5)),  # The mask broadcasts the scores.
    ]
    rows = check_twin(layer(SPELLINGS[spelling]), *cases, threads=2, **CLOSE)
    assert kernels(rows) == ["MatMul", "MatMul", "MatMul", "Attention"]


@pytest.mark.parametrize("exposed", ["raw", "scores", "p"])
def test_an_intermediate_that_is_also_an_output(exposed):
    rows = check_twin(layer(SPELLINGS["eager"], ["y", exposed]), feeds(2, 21, 13), **CLOSE)
    assert "Attention" not in kernels(rows)


@pytest.mark.parametrize("axis", [1, 2])
def test_a_softmax_along_another_axis(axis):
    middle = [node("MatMul", "q k", "scores"), node("Softmax", "scores", "p", axis=axis)]
    assert "Attention" not in kernels(check_twin(layer(middle), feeds(2, 13, 13), **CLOSE))


def test_a_scale_that_is_not_a_scalar_stays_where_it_is():
    middle = [
        node("Mul", "q mask", "masked"),
        node("MatMul", "masked k", "scores"),
        node("Softmax", "scores", "p"),
    ]
    case = {
        **feeds(2, SIZE, SIZE),
        "mask": np.linspace(0, 1, SIZE, dtype=np.float32).reshape(1, 1, 1, -1),
    }
    assert kernels(check_twin(layer(middle), case, **CLOSE)).count("Mul") == 1
