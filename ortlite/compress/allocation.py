"""Where the zeros go: to the layers that are slow and insensitive."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from ortlite.compress.cost import product_cost
from ortlite.compress.sensitivity import Profile
from ortlite.framework.arrays import Array
from ortlite.kernels.cpu.products.packing import BREAK_EVEN_DENSITY

MOST_ZEROS = 0.99
_FEWEST_ZEROS = 1 - BREAK_EVEN_DENSITY + 0.01
_MOST_TO_MAKE_UP = 0.8
_LEVELS = np.linspace(_FEWEST_ZEROS, 0.995, 108)
LEAST_GAIN = 1.1
_TIME_ALLOWED = 1.05  # of that with the same share in every layer


class Allocator:
    """Each layer has a choice of levels: as it is, or sparse enough for its kernel to win."""

    def __init__(
        self, profiles: Sequence[Profile], other_cost: float = 0.0, int8: Array | None = None
    ) -> None:
        """`int8` tells which layers run in integers, pruned or not."""
        self._other_cost = other_cost
        self._int8 = np.zeros((len(profiles), 1), bool) if int8 is None else int8[:, None]
        self._rows = np.array([[each.rows] for each in profiles])
        self._sizes = np.array([[each.layer.weight.size] for each in profiles], float)
        self._present = np.array([[np.mean(each.layer.weight == 0)] for each in profiles])
        self._levels = np.hstack([self._present, np.tile(_LEVELS, (len(profiles), 1))])
        self._times = self._time(self._levels)
        self._errors = np.array([[0, *each.error(_LEVELS)] for each in profiles])
        self._first_errors = self._errors[:, 1].copy()
        pays = (self._levels > self._present) & (self._times < self._times[:, :1])
        self._errors[:, 1:][~pays[:, 1:]] = np.inf
        self._fewest = np.where(pays, self._levels, 1).min(axis=1)

    def for_share(self, share: float) -> Array:
        """The least error with that share of zeros in all, at about an even spread's speed."""
        counts = self._levels * self._sizes / self._sizes.sum()
        limit = _TIME_ALLOWED * self._time(np.maximum(self._present, share)).sum()
        saved = 1 - self._times / self._times[:, 0].sum()

        def spread(haste: float) -> Array:
            worth = counts + haste * (saved - saved[:, :1])
            price = _least(lambda price: self.share(self._choose(price * worth)) >= share)
            return self._trimmed(self._choose(price * worth), share)

        return spread(_least(lambda haste: self._time(spread(haste)[:, None]).sum() <= limit, 1e3))

    def for_speedup(self, speedup: float) -> Array:
        """The least error with which the products are that many times as fast."""
        worth = -self._times / self._times[:, 0].sum()
        price = _least(lambda price: self.speedup(self._choose(price * worth)) >= speedup)
        return self._choose(price * worth)

    def share(self, zeros: Array) -> float:
        return float(zeros @ self._sizes[:, 0] / self._sizes.sum())

    def speedup(self, zeros: Array) -> float:
        return float(self._times[:, 0].sum() / self._time(zeros[:, None]).sum())

    def is_worthwhile(self, zeros: Array) -> bool:
        """Whether the whole model gains enough to make up for being changed."""
        before, after = self._times[:, 0].sum(), self._time(zeros[:, None]).sum()
        return bool(before + self._other_cost >= LEAST_GAIN * (after + self._other_cost))

    def error(self, zeros: Array) -> float:
        """The sum of the errors that the layers would each cause alone."""
        nearest = np.abs(self._levels - zeros[:, None]).argmin(axis=1, keepdims=True)
        return float(np.take_along_axis(self._errors, nearest, 1).sum())

    def _choose(self, gains: Array) -> Array:
        best = (self._errors - gains).argmin(axis=1, keepdims=True)
        return np.take_along_axis(self._levels, best, 1)[:, 0]

    def _trimmed(self, zeros: Array, share: float) -> Array:
        """Levels are steps, and overshoot. Keep every pruned layer on its kernel, if possible."""
        present = self._present[:, 0]
        floor = np.minimum(zeros, np.maximum(present, self._fewest))
        if self.share(floor) <= share:
            return self._between(floor, zeros, share)
        # Too many layers are pruned. Spare the most sensitive, and let the others make up for it.
        for index in np.argsort(-self._first_errors, kind="stable"):
            fewer = np.where(np.arange(len(floor)) == index, present, floor)
            ceiling = np.where(fewer > present, np.maximum(fewer, _MOST_TO_MAKE_UP), present)
            if self.share(ceiling) >= share and self.share(floor := fewer) <= share:
                return self._between(floor, ceiling, share)
        return self._between(present, floor, share)

    def _between(self, low: Array, high: Array, share: float) -> Array:
        along = (share - self.share(low)) / max(self.share(high - low), 1e-12)
        return np.asarray(low + min(along, 1) * (high - low))

    def _time(self, zeros: Array) -> Array:
        return product_cost(self._sizes, self._rows, zeros, self._int8)


def _least(suffices: Callable[[float], bool], most: float = 1e20) -> float:
    """The least number that suffices, by bisection of its logarithm; `most` if none does."""
    low, high = np.log(most) - 90, np.log(most)
    for _ in range(22):
        middle = (low + high) / 2
        low, high = (low, middle) if suffices(np.exp(middle)) else (middle, high)
    return float(np.exp(high))
