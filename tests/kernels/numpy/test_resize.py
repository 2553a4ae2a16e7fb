"""Resize where rounding decides: against exact fractions, and against ONNX Runtime."""

import math
from fractions import Fraction

import numpy as np
import pytest

from tests.support.models import assert_same
from tests.support.operator_cases import case, check_sessions, f32, ints

HALF = Fraction(1, 2)
ROUNDINGS = {
    "round_prefer_floor": lambda source: math.ceil(source - HALF),
    "round_prefer_ceil": lambda source: math.floor(source + HALF),
    "floor": math.floor,
    "ceil": math.ceil,
}
TRANSFORMATIONS = {
    "half_pixel": lambda p, old, new, scale: (p + HALF) / scale - HALF,
    "pytorch_half_pixel": lambda p, old, new, scale: (new > 1) * ((p + HALF) / scale - HALF),
    "half_pixel_symmetric": lambda p, old, new, scale: (
        HALF * old * (1 - new / (scale * old)) + (p + HALF) / scale - HALF
    ),
    "asymmetric": lambda p, old, new, scale: p / scale,
    "align_corners": lambda p, old, new, scale: Fraction(p * (old - 1), max(new - 1, 1)),
}


def row(count, dtype=np.float32):
    return np.arange(count).astype(dtype).reshape(1, 1, 1, -1)


def nearest(old, transformation, rounding, *, size=None, scale=None):
    modes = {"coordinate_transformation_mode": transformation, "nearest_mode": rounding}
    target = [f32([1, 1, 1, scale])] if size is None else [None, ints([1, 1, 1, size])]
    return case("Resize", row(old), None, *target, **modes)


def exactly(old, new, scale, transformation, rounding):
    sources = (TRANSFORMATIONS[transformation](p, old, new, scale) for p in range(new))
    return f32([[[[ROUNDINGS[rounding](source) for source in sources]]]]).clip(0, old - 1)


def test_known_ties():
    picked = [0, 2, 4, 5, 7, 9, 10, 12, 14, 16, 17, 19, 21]
    resize = nearest(22, "half_pixel", "round_prefer_floor", size=13)
    check_sessions(resize, [f32([[[picked]]])], fed=1)
    resize = nearest(28, "half_pixel", "round_prefer_ceil", size=2)
    check_sessions(resize, [f32([[[[7, 21]]]])], fed=1)


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("transformation", TRANSFORMATIONS)
def test_sizes_decide_ties_exactly(transformation, rounding):
    for old, new in np.random.default_rng(0).integers(1, 60, (60, 2)).tolist():
        expected = exactly(old, new, Fraction(new, old), transformation, rounding)
        check_sessions(nearest(old, transformation, rounding, size=new), [expected], fed=1)


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("transformation", TRANSFORMATIONS)
def test_scales_pick_what_ort_picks(transformation, rounding):
    for scale in (0.3, 1 / 3, 0.5, 0.6, 0.7, 13 / 22, 1.1, 1.2, 4 / 3, 1.5, 2.2, 2.6, 3):
        resize = nearest(50, transformation, rounding, scale=scale)
        (expected,) = resize.in_ort()
        if transformation == "half_pixel_symmetric":  # where its rounding errors add up
            stored = Fraction(float(f32(scale)))
            expected = exactly(50, expected.size, stored, transformation, rounding)
        check_sessions(resize, [expected], fed=1)


def test_positions_along_a_long_axis_keep_their_fractions():
    count = 3_000_001
    x, scales = row(count, np.int32), f32([1, 1, 1, 3])
    modes = {"coordinate_transformation_mode": "asymmetric"}
    picked = case("Resize", x, None, scales, nearest_mode="floor", **modes).run()
    assert_same(picked, [x.repeat(3, -1)])
    (blended,) = case("Resize", f32(x % 2), None, scales, mode="linear", **modes).run()
    assert_same(blended.ravel()[-9:-3], f32([0, 1, 2, 3, 2, 1]) / 3, atol=1e-6)


def test_a_scale_counts_even_if_the_size_stays():
    expected = np.clip((row(8, np.float64) + 0.5) / 1.1 - 0.5, 0, 7)
    resize = case("Resize", row(8), None, f32([1, 1, 1, 1.1]), mode="linear")
    check_sessions(resize, [f32(expected)], fed=1)


@pytest.mark.parametrize("mode", ["linear", "cubic"])
@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_integers_are_rounded_and_saturate(mode, dtype):
    limits = np.iinfo(dtype)
    x = np.random.default_rng(0).choice([limits.min, 3, 100, limits.max], (1, 2, 5, 6))
    rest = (None, None, ints([1, 2, 9, 13]))
    (real,) = case("Resize", f32(x), *rest, mode=mode).in_ort()
    for (y,) in case("Resize", x.astype(dtype), *rest, mode=mode).in_sessions():
        assert y.dtype == dtype
        assert np.abs(y - real.clip(limits.min, limits.max)).max() < 0.501
