"""Start-up time and memory, at 90% zeros."""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnx

import ortlite
from benchmarks import starts
from benchmarks.figures import Figure, memory_of
from benchmarks.models import bert, minilm, token_feeds
from ortlite.allocators import get_allocator
from ortlite.tools.bench.engines import ORTLITE, EngineProcess
from ortlite.tools.bench.timing import time_functions


def first_result(model: Callable[[], Path], at_most: float | None, *, later: bool) -> Figure:
    return starts.first_result(model(), token_feeds(1, 128), at_most, later=later)


def resident_memory(*, later: bool) -> Figure:
    return starts.resident_memory(bert(0.9, sparse=True), token_feeds(1, 128), 0.7, later=later)


def packed_size() -> Figure:
    model = bert(0.9, sparse=True)
    entries = sum(math.prod(t.values.dims) for t in onnx.load(model).graph.sparse_initializer)
    rows = [row for row in _session(model).explain() if row.kind == "sparse"]
    packed = sum(row.weight_bytes for row in rows)
    note = f"{packed / 1e6:.1f} MB for {entries:,} non-zeros in {len(rows)} steps"
    return Figure(packed / entries if rows else math.inf, "bytes", at_most=7, note=note)


def memory_drift() -> Figure:
    """Resident memory after 2,000 runs of random shapes, over that after the first 500."""
    shapes = np.random.default_rng(0).integers([1, 1], [5, 97], (2000, 2)).tolist()
    feeds = [token_feeds(*shape) for shape in shapes]
    with EngineProcess(ORTLITE, minilm(0.9), feeds[:1], threads=0) as process:
        process.run(feeds[:500])
        early = memory_of(process).resident / 1e6
        process.run(feeds[500:])
        late = memory_of(process).resident / 1e6
    return Figure(late / early, "×", at_most=1.05, note=f"{early:.0f} MB, then {late:.0f} MB")


def tenfold_batch_time() -> Figure:
    session = _session(bert(0.9, sparse=True))
    small, large = time_functions(
        partial(session.run, None, token_feeds(1, 128)),
        partial(session.run, None, token_feeds(10, 128)),
        seconds=12.0,
    )
    note = f"{small.seconds * 1e3:.0f} ms, then {large.seconds * 1e3:.0f} ms"
    return Figure(small.speedup, "×", at_most=11, note=note)


def tenfold_batch_workspace() -> Figure:
    """What a session keeps of the arena after a run."""
    session, arena = _session(bert(0.9, sparse=True)), get_allocator("cpu")

    def megabytes(batch: int) -> float:
        session.release_memory()
        before = arena.stats().bytes_in_use
        session.run(None, token_feeds(batch, 128))
        return (arena.stats().bytes_in_use - before) / 1e6

    small, large = megabytes(1), megabytes(10)
    return Figure(large / small, "×", at_most=11, note=f"{small:.1f} MB, then {large:.1f} MB")


def _session(model) -> ortlite.InferenceSession:
    options = ortlite.SessionOptions()
    options.intra_op_num_threads = 1
    return ortlite.InferenceSession(model, options)


CASES = {
    **starts.both_starts(
        {
            "bert-first-result-stored-dense": partial(first_result, partial(bert, 0.9), 3),
            "bert-first-result-stored-sparse": partial(
                first_result, partial(bert, 0.9, sparse=True), 3
            ),
            "minilm-first-result": partial(first_result, partial(minilm, 0.9), None),
            "bert-resident-memory": resident_memory,
        }
    ),
    "bert-bytes-per-non-zero": packed_size,
    "bert-tenfold-batch-time": tenfold_batch_time,
    "bert-tenfold-batch-workspace": tenfold_batch_workspace,
    "minilm-memory-over-2000-shapes": memory_drift,
}
