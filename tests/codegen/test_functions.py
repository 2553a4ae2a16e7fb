import numpy as np
import pytest
from scipy import special

from ortlite.codegen import functions
from ortlite.codegen.jit import generated
from tests.support.guards import guarded

ORACLES = {
    "exp": np.exp,
    "log": np.log,
    "sin": np.sin,
    "cos": np.cos,
    "erf": special.erf,
    "tanh": np.tanh,
    "sigmoid": special.expit,
    "softplus": lambda x: np.logaddexp(0, x),
}
SPECIAL = [0.0, -0.0, np.inf, -np.inf, np.nan, 1.0, 1e-42, 3e38, -3e38, 88.7, 88.8, -1e4]


@generated
def mapping(code, name):
    source, result, count = code.floats(), code.floats(), code.integer()
    for offset, mask in code.vectors(count):
        x = (source + offset).load(code.lanes, mask)
        (result + offset).store(getattr(functions, name)(x), mask)


def apply(name, x):
    x = guarded(np.asarray(x, np.float32))
    result = guarded(np.zeros_like(x))
    mapping(name)(x, result, x.size)
    return result


@pytest.mark.parametrize("name", ORACLES)
def test_matches_float64(name, target):
    magnitudes = np.concatenate([np.geomspace(1e-30, 1e30, 3001), np.linspace(0, 90, 20002)])
    x = np.concatenate([magnitudes, -magnitudes, SPECIAL]).astype(np.float32)
    with np.errstate(all="ignore"):
        expected = ORACLES[name](x.astype(np.float64)).astype(np.float32)
    np.testing.assert_allclose(apply(name, x), expected, rtol=6e-7, atol=2e-38)


@pytest.mark.parametrize("name", ["sin", "cos"])
def test_angles_next_to_a_quarter_turn(name):
    x = np.float32(np.pi / 2 * np.arange(200000))
    np.testing.assert_allclose(apply(name, x), ORACLES[name](x.astype(np.float64)), rtol=6e-7)


def test_exact_where_models_rely_on_it():
    assert apply("exp", [0, -1e4, -np.inf]).tolist() == [1, 0, 0]
    assert apply("erf", [-5, 5, 0]).tolist() == [-1, 1, 0]
    assert apply("tanh", [-10, 1e30, 0]).tolist() == [-1, 1, 0]


@generated
def scaled(code, halvings):
    source, result, count = code.floats(), code.floats(), code.integer()
    function = functions.scaled_exp(code.vector(halvings))
    for offset, mask in code.vectors(count):
        (result + offset).store(function((source + offset).load(code.lanes, mask)), mask)


@pytest.mark.parametrize("halvings", [0.0, 9.0, functions.MOST_HALVINGS, -functions.MOST_HALVINGS])
def test_scaled_exponentials_keep_their_ratios(halvings, target):
    drops = np.append(np.linspace(0, -82, 20001), [-84, -1e4, -3e38, -np.inf, np.nan])
    x = (drops + halvings * np.log(2)).astype(np.float32)
    y = np.zeros_like(x)
    scaled(halvings)(x, y, x.size)
    assert 0.93 < y[0] < 0.95
    np.testing.assert_allclose(y[:-5] / y[0], np.exp(x[:-5].astype(float) - x[0]), rtol=1e-6)
    np.testing.assert_array_equal(y[-5:], [0, 0, 0, 0, np.nan])


def neighbours(low, high):
    """Every float32 from `low` up to `high`."""
    return np.arange(*np.float32([low, high]).view(np.int32), dtype=np.int32).view(np.float32)


@pytest.mark.parametrize(("name", "low", "edge"), [("erf", 3.5, 3.92), ("tanh", 7, 9)])
def test_saturation_never_overshoots(name, low, edge, target):
    x = np.append(neighbours(low, edge + 0.1), np.float32([3.9195516, 8.99925, 3e38, np.inf]))
    for sign in (1, -1):
        y = sign * apply(name, sign * x)
        assert y.max() == 1
        assert (y[x > edge + 1e-4] == 1).all()


def test_other_functions_stay_in_their_ranges(target):
    x = np.random.default_rng(0).integers(2**32, size=1 << 20, dtype=np.uint32).view(np.float32)
    x = x[~np.isnan(x)]
    assert 0 <= apply("sigmoid", x).min() < apply("sigmoid", x).max() <= 1
    assert 0 <= apply("exp", -abs(x)).min() < apply("exp", -abs(x)).max() <= 1
    assert (apply("softplus", x) >= np.maximum(x, 0)).all()
