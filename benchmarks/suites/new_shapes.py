"""The first run at an input length, which includes binding the model to it. One thread."""

import statistics
import time
from functools import partial

import ortlite
from benchmarks.convolutional import piper, piper_feeds
from benchmarks.figures import Figure
from benchmarks.models import minilm, token_feeds
from ortlite.tools.bench.agreement import relative_error


def first_runs(model, feeds_of_length, lengths: range, tolerance: float = 1e-4) -> Figure:
    import onnxruntime

    sessions = []
    for engine in (ortlite, onnxruntime):
        options = engine.SessionOptions()
        options.intra_op_num_threads = 1
        sessions.append(engine.InferenceSession(str(model(0.9)), options))

    rounds, error = [], 0.0
    for length in lengths:
        feeds, seconds, outputs = feeds_of_length(length), [], []
        for session in sessions:
            start = time.perf_counter()
            outputs.append(session.run(None, feeds))
            seconds.append(time.perf_counter() - start)
        rounds.append(seconds)
        error = max(error, relative_error(*outputs))
    ours, theirs = (statistics.median(times) * 1e3 for times in zip(*rounds, strict=True))
    speedup = statistics.median(theirs / ours for ours, theirs in rounds)
    note = f"{ours:.4g} ms against {theirs:.4g} ms"
    return Figure(speedup, "× ORT", note=note, error=error, tolerance=tolerance)


CASES = {
    "minilm-90%-1x4..64": partial(first_runs, minilm, partial(token_feeds, 1), range(4, 65)),
    "piper-90%": partial(first_runs, piper, piper_feeds, range(30, 50), tolerance=5e-4),
}
