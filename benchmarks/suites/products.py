"""A single MatMul through `run()`, on one thread."""

import statistics
from functools import partial

from benchmarks.cache import cached
from benchmarks.figures import Figure, memory_of
from benchmarks.synthetic import BERT_WEIGHT_SHAPES, huge_product, product, product_feeds
from ortlite.tools.bench.agreement import relative_error
from ortlite.tools.bench.comparison import compare
from ortlite.tools.bench.engines import ORTLITE, EngineProcess


def speed(percent: int, rows: int, at_least: float | None = None) -> Figure:
    """The geometric mean over BERT-base's three shapes of weight."""
    results = {}
    for shape in BERT_WEIGHT_SHAPES:
        name = "x".join(map(str, shape))
        model = cached(f"product-{name}-{percent}", partial(product, shape, percent / 100))
        results[name], _ = compare(model, [product_feeds(rows, shape[0])], threads=1, seconds=3.0)
    return Figure(
        statistics.geometric_mean(result.speedup for result in results.values()),
        "× ORT",
        at_least,
        note=", ".join(f"{name} {result.speedup:.2f}" for name, result in results.items()),
        error=max(result.error for result in results.values()),
    )


def huge_weight_memory() -> Figure:
    model, weight = huge_product(100_000, 1_000_000)
    feeds = product_feeds(16, 100_000)
    with EngineProcess(ORTLITE, model, [feeds], threads=1) as process:
        peak = memory_of(process).peak
        error = relative_error(process.outputs(), [[feeds["x"] @ weight]])
    return Figure(peak / 1e6, "MB", at_most=500, note="peak of the process", error=error)


CASES = {
    "90%-128rows": partial(speed, 90, 128, at_least=4.0),
    "90%-16rows": partial(speed, 90, 16),
    "90%-1row": partial(speed, 90, 1, at_least=1.5),
    "unpruned-128rows": partial(speed, 0, 128),
    "unpruned-1row": partial(speed, 0, 1),
    "100000x100000-memory": huge_weight_memory,
}
