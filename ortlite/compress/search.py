"""Finds the fastest setting within a budget, in few tries, since each is a whole fit."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from ortlite.compress.allocation import Allocator
from ortlite.framework.arrays import Array

_SPEEDUPS = np.geomspace(1.15, 10, 45)  # of the products alone
_FIRST = 2.2
_MOST_TRIES = 4
_WORTH_A_TRY = 1.08  # times the best speed so far
_AIM = 0.9  # of the budget


def search(allocator: Allocator, attempt: Callable[[Array], float]) -> None:
    """Call `attempt` with each layer's share of zeros. It returns the share of the budget used.

    A setting is tried only if it is faster than all that have stayed within the budget.
    """
    by_speedup = {
        allocator.speedup(zeros): zeros for zeros in map(allocator.for_speedup, _SPEEDUPS)
    }
    speedups = sorted(
        speedup for speedup in by_speedup if allocator.is_worthwhile(by_speedup[speedup])
    )
    settings = [by_speedup[speedup] for speedup in speedups]
    errors = np.log([allocator.error(zeros) + 1e-30 for zeros in settings])
    good, bad = -1, len(settings)
    index = int(np.searchsorted(speedups, _FIRST))
    used: dict[int, float] = {}
    while bad - good > 1 and (len(used) < _MOST_TRIES or good < 0):
        # Nothing is given up before the mildest setting has failed too.
        index = min(max(index, good + 1), bad - 1) if len(used) < _MOST_TRIES else 0
        share = attempt(settings[index])
        good, bad = (index, bad) if share <= 1 else (good, index)
        used[index] = math.log(np.clip(share, 0.05, 1e3) / _AIM)
        if good in used and bad in used:
            along = max(used[good] / (used[good] - used[bad]), 0)
            aim = errors[good] + along * (errors[bad] - errors[good])
        else:  # The loss is taken to be in proportion to the predicted error.
            aim = errors[index] - used[index]
        index = int(np.searchsorted(errors, aim, "right")) - 1
        if good >= 0 and speedups[max(index, 0)] < _WORTH_A_TRY * speedups[good]:
            return
