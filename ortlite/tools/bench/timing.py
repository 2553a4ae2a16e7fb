"""Timing in alternation, so that a change in the machine's speed hits every contender alike."""

import functools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ortlite.tools.bench.worker import take_turn
from ortlite.tools.progress import Progress, silent

_FEWEST_ROUNDS = 5


class Timing(NamedTuple):
    """Medians over the rounds: of the time, and of the last contender's time divided by it."""

    seconds: float
    speedup: float


def alternate(
    turns: Sequence[Callable[[], float]], seconds: float, progress: Progress = silent
) -> list[Timing]:
    """Call each of `turns`, which return a time, round after round for about `seconds`."""
    rounds: list[list[float]] = []
    start = time.perf_counter()
    while (elapsed := time.perf_counter() - start) < seconds or len(rounds) < _FEWEST_ROUNDS:
        progress("timing", min(elapsed / seconds, len(rounds) / _FEWEST_ROUNDS))
        rounds.append([turn() for turn in turns])
    return [
        Timing(
            statistics.median(times[index] for times in rounds),
            statistics.median(times[-1] / times[index] for times in rounds),
        )
        for index in range(len(turns))
    ]


def time_functions(*calls: Callable[[], object], seconds: float = 2.0) -> list[Timing]:
    """Time functions in this process, which is fair only if each uses a single thread."""
    for call in calls:
        call()
    return alternate([functools.partial(take_turn, call) for call in calls], seconds)
