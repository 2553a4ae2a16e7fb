"""Timing on a task's scored samples as they come: each runs once, and none is rehearsed."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from benchmarks.first_runs import WARM_UP
from benchmarks.tasks import Feeds, Task
from ortlite.tools.bench.engines import Engine, EngineProcess

_ROUNDS = 20
_MOST_ELEMENTS = 10_000_000  # of all samples together, which leaves some dozens of pictures


def scored_runs(
    task: Task, contenders: Sequence[tuple[Engine, Path]], *, batch: int = 1, threads: int = 1
) -> np.ndarray:
    """The mean seconds of a run: a row for each round, and a column for each contender.

    Each has a new process. They take turns on the same stretch of samples, in a seeded order.
    """
    samples = task.feeds()
    samples = [samples[index] for index in np.random.default_rng(0).permutation(len(samples))]
    samples = samples[: _MOST_ELEMENTS // sum(x.size for x in samples[0].values())]
    starts = range(0, len(samples) - batch + 1, batch)
    feeds = [_padded(samples[start : start + batch]) for start in starts]
    first, timed = feeds[:WARM_UP], feeds[WARM_UP:]
    stretches = [timed[start::_ROUNDS] for start in range(min(_ROUNDS, len(timed)))]
    with contextlib.ExitStack() as stack:
        engines = [stack.enter_context(EngineProcess(*each, first, threads)) for each in contenders]
        for engine in engines:
            engine.run(first[1:])  # Loading ran the very first.
        return np.array([[each.run(some) / len(some) for each in engines] for some in stretches])


def _padded(samples: Sequence[Feeds]) -> Feeds:
    """One batch. Zeros fill each sentence up to the longest, and its mask hides them."""
    if len(samples) == 1:
        return samples[0]
    return {
        name: np.concat([np.pad(x, [(0, 0), (0, longest - x.shape[1])]) for x in arrays])
        for name in samples[0]
        for arrays in [[sample[name] for sample in samples]]
        for longest in [max(x.shape[1] for x in arrays)]
    }
