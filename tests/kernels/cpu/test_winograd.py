"""Dense 3x3 convolution by Winograd's method, through a session."""

from unittest import mock

import numpy as np
import pytest

import ortlite
from ortlite.kernels.cpu.spatial import convolution
from ortlite.kernels.numpy.convolution import conv
from tests.support.models import make_model, node
from tests.support.twins import any_shape, check_twin, whole_numbers

pytestmark = pytest.mark.usefixtures("guard_pages")


@pytest.fixture(autouse=True)
def taken():
    with mock.patch.object(convolution, "add_winograd", wraps=convolution.add_winograd) as spy:
        yield
    assert spy.called


def layer(w, pads, *, epilogue=False):
    x = any_shape({"x": np.zeros((1, 1, 1, 1), np.float32)})
    if not epilogue:
        return make_model([node("Conv", "x w", pads=pads)], x, weights={"w": w})
    nodes = [node("Conv", "x w b", "sum", pads=pads), node("Relu", "sum")]
    return make_model(nodes, x, weights={"w": w, "b": np.arange(len(w), dtype=np.float32)})


@pytest.mark.usefixtures("target")
@pytest.mark.parametrize(
    ("rows", "channels", "pads", "epilogue"),
    [(32, 32, [1] * 4, True), (67, 45, [0, 2, 1, 0], False), (131, 97, [0] * 4, True)],
)
def test_whole_numbers_are_exact(rows, channels, pads, epilogue):
    random = np.random.default_rng(rows)
    model = layer(whole_numbers(random, (rows, channels, 3, 3)), pads, epilogue=epilogue)
    sizes = [(1, 8, 8), (2, 9, 13), (1, 15, 35), (1, 8, 67), (3, 11, 8)]
    feeds = [{"x": whole_numbers(random, (n, channels, h, w))} for n, h, w in sizes]
    check_twin(model, *feeds, threads=1 + rows % 2)


def test_rounding_is_that_of_a_plain_sum():
    random = np.random.default_rng(0)
    w = random.standard_normal((40, 64, 3, 3), np.float32)
    x = np.abs(random.standard_normal((1, 64, 14, 14), np.float32))
    (y,) = ortlite.InferenceSession(layer(w, [1] * 4)).run(None, {"x": x})
    exact = conv(x.astype(np.float64), w.astype(np.float64), pads=[1] * 4)
    assert np.linalg.norm(y - exact) < 5e-7 * np.linalg.norm(exact)


def test_a_huge_input_disturbs_only_the_windows_that_hold_it():
    random = np.random.default_rng(0)
    w, x = whole_numbers(random, (32, 32, 3, 3)), whole_numbers(random, (1, 32, 9, 9))
    x[0, 3, 4, 5] = 1e30
    (y,) = ortlite.InferenceSession(layer(w, [1] * 4)).run(None, {"x": x})
    elsewhere = np.ones(y.shape, bool)
    elsewhere[..., 3:6, 4:7] = False
    np.testing.assert_array_equal(y[elsewhere], conv(x, w, pads=[1] * 4)[elsewhere])


@pytest.mark.parametrize("value", [np.inf, -np.inf, np.nan])
def test_infinities_stay_what_they_are(value):
    random = np.random.default_rng(0)
    w, x = whole_numbers(random, (32, 32, 3, 3)), whole_numbers(random, (1, 32, 7, 7))
    x[0, 31, 6, 6] = value
    check_twin(layer(w, [1] * 4, epilogue=True), {"x": x}, falls_back=True)
