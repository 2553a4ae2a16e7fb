"""A weight in int8, rounded so that its errors cancel on the inputs that it gets."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import scipy.linalg

from ortlite.compress.solver import pull_of
from ortlite.framework.arrays import Array

STEPS = 127  # on either side of zero
LEAST_SCALE = 1e-30  # of a token, so that one of all zeros is not divided by zero

_BLOCK = 128  # features whose errors are passed on together
_OUTLIER = 2  # times the median feature's peak


@dataclass(frozen=True, eq=False)
class Integers:
    """`x @ weight` is about `(x * damping) @ codes * scales`."""

    codes: Array
    scales: Array
    damping: Array | None = None

    def product(self, x: Array) -> Array:
        """With `x` rounded as a run rounds it."""
        codes, scales = round_rows(x if self.damping is None else x * self.damping)
        return np.asarray(codes @ self.codes.astype(np.float32) * scales * self.scales)


def round_rows(x: Array) -> tuple[Array, Array]:
    """Whole numbers in float32, and each row's scale."""
    scales = np.maximum(np.abs(x).max(axis=-1, keepdims=True) / STEPS, np.float32(LEAST_SCALE))
    return np.rint(x / scales), scales


def outlier_damping(x: Array) -> Array:
    """A factor for each feature, with which the large ones do not take a token's whole range.

    The weight takes on half of the excess. After Xiao et al., "SmoothQuant", 2023.
    """
    sizes = np.abs(x)
    sizes /= np.maximum(sizes.mean(axis=1, keepdims=True), LEAST_SCALE)
    peaks = np.quantile(sizes, 0.99, axis=0)
    usual = _OUTLIER * np.median(peaks[peaks > 0]) if peaks.any() else 1.0
    return np.asarray(np.maximum(peaks / usual, 1) ** -0.5, np.float32)


def round_weight(weight: Array, x: Array, damping: Array | None = None) -> Integers:
    """`weight` is [features, results], and `x` has rows of its inputs. Zeros stay zero."""
    if damping is not None:
        weight, x = weight / damping[:, None], x * damping
    exact, scales = np.ascontiguousarray(weight), np.abs(weight).max(axis=0) / STEPS
    scales[scales == 0] = 1
    rows, _ = round_rows(x)  # So a token with huge activations counts no more than another.
    codes = _with_feedback(exact / scales, rows.T @ rows, len(rows))
    return Integers(codes.astype(np.int8), scales, damping)


def _with_feedback(exact: Array, gram: Array, rows: int) -> Array:
    """Each feature makes up for the errors of those before it, and the strongest go first.

    After Frantar et al., "GPTQ", 2023.
    """
    # A zero can make up for nothing, so the more there are, the less is left to later features.
    trust = (1 - pull_of(len(gram), rows)) * np.mean(exact != 0) ** 0.1
    energy = gram.diagonal() + 0.01 * gram.diagonal().mean() + 1
    gram = gram * trust
    gram[np.diag_indices(len(gram))] = energy
    rising = np.argsort(energy, kind="stable")
    factor = scipy.linalg.cholesky(gram[np.ix_(rising, rising)], check_finite=False)
    feedback = np.ascontiguousarray((factor / factor.diagonal()[:, None])[::-1, ::-1])
    wanted = exact[rising[::-1]]
    codes, errors = np.empty_like(exact), np.empty_like(exact)
    for start in range(0, len(wanted), _BLOCK):
        block = slice(start, start + _BLOCK)
        mended = wanted[block] + feedback[block, :start] @ errors[:start]
        for index, row in enumerate(mended, start):
            row += feedback[index, start:index] @ errors[start:index]
            chosen = np.rint(row).clip(-STEPS, STEPS) * (wanted[index] != 0)
            codes[rising[-1 - index]], errors[index] = chosen, wanted[index] - chosen
    return codes
