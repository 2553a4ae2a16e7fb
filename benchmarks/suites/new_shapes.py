"""Every run at a length that the session has not seen, on one thread."""

import statistics
from functools import partial

import numpy as np

from benchmarks.convolutional import piper, piper_feeds
from benchmarks.figures import Figure
from benchmarks.first_runs import first_runs
from benchmarks.models import minilm, token_feeds
from ortlite.tools.bench.engines import ONNX_RUNTIME, ORTLITE

WORK = {
    "minilm-90%-1x4..48": (minilm, 0.9, partial(token_feeds, 1), range(4, 49), 3.3),
    "minilm-90%-1x4..256": (minilm, 0.9, partial(token_feeds, 1), range(4, 257), 3.3),
    "minilm-90%-32x4..48": (minilm, 0.9, partial(token_feeds, 32), range(4, 49), None),
    "piper-90%": (piper, 0.9, piper_feeds, range(20, 80), 3.0),
    "piper-unpruned": (piper, 0.0, piper_feeds, range(20, 80), 1.0),
}


def speed(model, zeros: float, feeds_of_length, lengths: range, at_least: float | None) -> Figure:
    path = model(zeros)
    runs = first_runs([(ORTLITE, path), (ONNX_RUNTIME, path)], list(map(feeds_of_length, lengths)))
    ours, theirs = runs.seconds.T
    note = (
        f"{np.median(ours) * 1e3:.4g} ms against {np.median(theirs) * 1e3:.4g} ms; "
        f"{theirs.sum() / ours.sum():.2f} in all"
    )
    speedup = statistics.median(theirs / ours)
    return Figure(speedup, "× ORT", at_least, note=note, error=runs.error, tolerance=5e-4)


def beside_repeat(model, zeros: float, feeds_of_length, lengths: range, _) -> Figure:
    """Two sessions take turns, and only the second has run these lengths before."""
    contender, feeds = (ORTLITE, model(zeros)), list(map(feeds_of_length, lengths))
    new, repeated = first_runs([contender, contender], feeds, rehearsed=[1]).seconds.T
    note = f"{np.median(new) * 1e3:.4g} ms against {np.median(repeated) * 1e3:.4g} ms"
    return Figure(statistics.median(new / repeated), "× time", at_most=1.15, note=note)


CASES = {
    **{name: partial(speed, *work) for name, work in WORK.items()},
    **{f"{name}-beside-repeat": partial(beside_repeat, *work) for name, work in WORK.items()},
}
