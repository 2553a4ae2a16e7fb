"""Tile, GatherElements and reshapes that copy, between generated kernels."""

import numpy as np
import pytest

import ortlite
from tests.support.models import make_model, node
from tests.support.twins import any_shape, check_twin, whole_numbers

pytestmark = pytest.mark.usefixtures("guard_pages")


def between_kernels(op_type, x, parameter, perm, *, fed=False, **attributes):
    """The operand is a kernel's result, in the layout that `perm` gives it."""
    nodes = [
        node("Neg", "x", "negated"),
        node("Transpose", "negated", "turned", perm=perm),
        node(op_type, "turned p", "moved", **attributes),
        node("Abs", "moved"),
    ]
    feeds = {"x": np.ascontiguousarray(x.transpose(np.argsort(perm)))}
    feeds |= {"p": parameter} if fed else {}
    return make_model(nodes, any_shape(feeds), weights={} if fed else {"p": parameter}), feeds


def random_case(seed):
    rng = np.random.default_rng(seed)
    shape = rng.choice([1, 2, 3, 6, 18], rng.integers(1, 5))
    return rng, whole_numbers(rng, shape) + rng.random(shape, np.float32)


def stays_in_the_region(op_type, x, parameter, rng, **attributes):
    perm = rng.permutation(x.ndim).tolist()
    model, feeds = between_kernels(op_type, x, parameter, perm, **attributes)
    return [row.op_type for row in check_twin(model, feeds, threads=2)] == ["Neg", "Abs"]


@pytest.mark.parametrize("seed", range(16))
def test_gather_elements(seed):
    rng, x = random_case(seed)
    axis = int(rng.integers(-x.ndim, x.ndim))
    shape = [rng.integers(1, length + 1) for length in x.shape]
    shape[axis] = rng.integers(1, 30)
    indices = rng.integers(-x.shape[axis], x.shape[axis], shape)
    assert stays_in_the_region("GatherElements", x, indices, rng, axis=axis)


@pytest.mark.parametrize("seed", range(16))
def test_tile(seed):
    rng, x = random_case(seed)
    assert stays_in_the_region("Tile", x, rng.integers(1, 4, x.ndim), rng)


@pytest.mark.parametrize("seed", range(32))
def test_a_reshape_that_joins_two_axes(seed):
    rng, x = random_case(seed)
    axis = rng.integers(x.ndim)
    shape = np.array([*x.shape[:axis], -1, *x.shape[axis + 2 :]])
    assert stays_in_the_region("Reshape", x, shape, rng)


def test_indices_that_are_fed_are_left_to_numpy():
    x = np.arange(6, dtype=np.float32).reshape(2, 3)
    model, feeds = between_kernels("GatherElements", x, np.array([[1, 0]]), [1, 0], fed=True)
    assert ("GatherElements", "numpy") in [(r.op_type, r.kind) for r in check_twin(model, feeds)]


@pytest.mark.parametrize("indices", [[[0, 2, 0]], [[0, -3, 0]], [[0, 0, 0, 0]], [0]])
def test_indices_outside_the_operand_are_refused(indices):
    x = np.ones((2, 3), np.float32)
    model, feeds = between_kernels("GatherElements", x, np.array(indices), [1, 0])
    with pytest.raises(ortlite.Error, match="GatherElements node"):
        ortlite.InferenceSession(model).run(None, feeds)
