"""The sparse matrix that best maps a layer's inputs to its targets, found by ADMM."""

from __future__ import annotations

import numpy as np
import scipy.linalg

from ortlite.framework.arrays import Array

# The penalty rises, so that the mask moves freely at first and then settles.
_PENALTIES = (0.08, 0.2, 0.5, 1.2)
_STEPS = 7  # at each penalty


class Solver:
    """Minimises |X Wᵀ - Y|², plus a pull to the original weight that makes up for scarce rows.

    Features are scaled to one size, so that an element's magnitude says what it is worth. After
    Boža, "Fast and Effective Weight Update for Pruned Large Language Models", 2024.
    """

    def __init__(self, gram: Array, cross: Array, original: Array, rows: int) -> None:
        energy = gram.diagonal()
        # The floor keeps a feature that hardly ever fired from getting a huge weight.
        floor = 0.01 * np.median(energy[energy > 0]) if energy.any() else 1.0
        self._scale = np.sqrt(energy + floor, dtype=np.float32)
        pull = pull_of(len(gram), rows)
        self._gram = gram / self._scale / (self._scale[:, None] / (1 - pull))
        self._gram[np.diag_indices(len(gram))] += pull
        self._original = np.ascontiguousarray(original * self._scale)
        self._target = cross * ((1 - pull) / self._scale) + pull * self._original
        self._sparse, self._dual = self._original, np.zeros_like(self._original)
        self._penalty, self._inverse = 0.0, self._gram

    @property
    def weight(self) -> Array:
        weight: Array = self._sparse / self._scale
        return weight

    def solve(self, zeros: float) -> Array:
        """The weight with that share of zeros."""
        if zeros == 0:
            factor = scipy.linalg.cho_factor(self._gram, check_finite=False)
            self._sparse = scipy.linalg.cho_solve(factor, self._target.T, check_finite=False).T
            return self.weight
        for penalty in _PENALTIES:
            for _ in range(_STEPS):
                self.step(zeros, penalty)
        return self.weight

    def step(self, zeros: float, penalty: float) -> None:
        if penalty != self._penalty:
            self._dual *= self._penalty / penalty
            shifted = self._gram.copy()
            shifted[np.diag_indices(len(shifted))] += penalty
            self._inverse = _inverse(shifted)
            self._penalty = penalty
        wanted = self._sparse - self._dual
        wanted *= penalty
        wanted += self._target
        self._dual += wanted @ self._inverse
        self._sparse = self._dual * _largest(self._dual, zeros)
        self._dual -= self._sparse

    def error(self) -> float:
        """The squared change in the layer's results, against those of the original weight."""
        change = self._sparse - self._original
        return float(np.vdot(change @ self._gram, change))


def pull_of(features: int, rows: int) -> float:
    """How much the original weight counts, from 0 to 1, against the samples.

    With fewer rows than features, a fit would serve only what it saw, such as some of the classes.
    """
    scarcity = min(features / max(rows, 1), 10)
    damping = 0.01 + 0.1 * scarcity + scarcity**3
    return damping / (1 + damping)


def _inverse(matrix: Array) -> Array:
    factor, _ = scipy.linalg.cho_factor(matrix.T, overwrite_a=True, check_finite=False)
    upper = np.triu(scipy.linalg.lapack.spotri(factor, overwrite_c=True)[0])
    inverse: Array = upper + np.triu(upper, 1).T
    return inverse


def _largest(matrix: Array, zeros: float) -> Array:
    """A mask of all but that share of the elements. Those that tie with a dropped one go too."""
    sizes = np.abs(matrix)
    count = round(zeros * sizes.size)
    mask: Array = sizes > (np.partition(sizes, count - 1, axis=None)[count - 1] if count else 0)
    return mask
