"""Timing in which no run repeats a shape."""

import importlib
import time
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ortlite.tools.bench.agreement import relative_error
from ortlite.tools.bench.engines import Engine, Feeds

WARM_UP = 5  # runs that are not timed


class Runs(NamedTuple):
    seconds: np.ndarray  # a row for each timed run, a column for each contender
    error: float  # the largest, of the first contender against the last


def first_runs(
    contenders: Sequence[tuple[Engine, Path]],
    feeds: Sequence[Feeds],
    rehearsed: Collection[int] = (),
) -> Runs:
    """New sessions take turns on one thread, on each of `feeds` once, in a seeded order.

    The contenders whose numbers are in `rehearsed` run them all beforehand.
    """
    sessions = [new_session(*contender) for contender in contenders]
    for number in rehearsed:
        for each in feeds:
            sessions[number].run(None, each)
    rounds, error = [], 0.0
    for place in np.random.default_rng(0).permutation(len(feeds)):
        outputs, seconds = [], []
        for session in sessions:
            start = time.perf_counter()
            outputs.append(session.run(None, feeds[place]))
            seconds.append(time.perf_counter() - start)
        rounds.append(seconds)
        error = max(error, relative_error(outputs[0], outputs[-1]))
    return Runs(np.array(rounds[WARM_UP:]), error)


def new_session(engine: Engine, model: Path, threads: int = 1):
    module = importlib.import_module(engine.module)
    options = module.SessionOptions()
    options.intra_op_num_threads = threads
    return module.InferenceSession(str(model), options)
