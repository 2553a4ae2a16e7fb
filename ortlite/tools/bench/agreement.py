"""How far two engines' results are apart."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np


def relative_error(actual: Any, expected: Any) -> float:
    """The largest relative L2 error of any tensor in two results of the same structure.

    It is infinite if they differ in structure, in text, or in where they are not finite.
    """
    if isinstance(expected, Mapping):
        if not isinstance(actual, Mapping) or actual.keys() != expected.keys():
            return math.inf
        return relative_error(np.array([actual[key] for key in expected]), [*expected.values()])
    if isinstance(actual, list | tuple):
        if not isinstance(expected, list | tuple) or len(actual) != len(expected):
            return math.inf
        return max(map(relative_error, actual, expected), default=0.0)
    actual, expected = np.asarray(actual), np.asarray(expected)
    if actual.shape != expected.shape:
        return math.inf
    if actual.dtype.kind in "OUS" or expected.dtype.kind in "OUS":
        return 0.0 if np.array_equal(actual, expected) else math.inf
    wide = np.complex128 if expected.dtype.kind == "c" else np.float64
    actual, expected = actual.astype(wide), expected.astype(wide)
    finite = np.isfinite(actual) & np.isfinite(expected)
    if not np.array_equal(actual[~finite], expected[~finite], equal_nan=True):
        return math.inf
    difference = float(np.linalg.norm(actual[finite] - expected[finite]))
    return difference / (float(np.linalg.norm(expected[finite])) or 1.0)
