"""Loads and stores of 16-bit floats, against NumPy's and ml_dtypes' casts."""

import numpy as np
import pytest

from ortlite.codegen.jit import generated
from ortlite.framework.element_types import HALF_FLOATS
from tests.support.guards import guarded

pytestmark = [
    pytest.mark.usefixtures("target"),
    pytest.mark.parametrize("dtype", HALF_FLOATS, ids=str),
    pytest.mark.parametrize("by_vectors", [False, True], ids=["scalars", "vectors"]),
    pytest.mark.filterwarnings("ignore:.*encountered in:RuntimeWarning"),
]


@generated
def convert(code, source_type, result_type, by_vectors):
    source, result, count = code.floats(source_type), code.floats(result_type), code.integer()
    if by_vectors:
        for offset, mask in code.vectors(count):
            (result + offset).store((source + offset).load(code.lanes, mask), mask)
    else:
        with code.loop(0, count) as index:
            result[index] = source[index]


def check(values, dtype, by_vectors):
    source, result = guarded(values), guarded(np.zeros(values.size, dtype))
    convert(values.dtype, result.dtype, by_vectors)(source, result, values.size)
    expected = values.astype(dtype).astype(np.float32)
    np.testing.assert_array_equal(result.astype(np.float32), expected)
    np.testing.assert_array_equal(np.signbit(result.astype(np.float32)), np.signbit(expected))


def every_value(dtype):
    return np.arange(1 << 16, dtype=np.uint16).view(dtype)


def test_every_value_loads_exactly(dtype, by_vectors):
    check(np.resize(every_value(dtype), (1 << 16) + 3), np.float32, by_vectors)


def test_stores_round_to_even(dtype, by_vectors):
    exact = every_value(dtype).astype(np.float64)
    ties = np.append((exact[1:] + exact[:-1]) / 2, [65520, -65520]).astype(np.float32)
    near = [np.nextafter(ties, np.float32(side)) for side in (-np.inf, np.inf)]
    anything = np.random.default_rng(0).integers(1 << 32, size=99_998, dtype=np.uint32)
    extremes = np.array([0x7F800001, 0x7FFFFFFF, 0xFFFFFFFF, 0x7F7FFFFF, 1], np.uint32)
    patterns = [anything.view(np.float32), extremes.view(np.float32)]
    check(np.concatenate([exact.astype(np.float32), ties, *near, *patterns]), dtype, by_vectors)
