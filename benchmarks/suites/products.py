"""A single MatMul through `run()`, on one thread."""

import statistics
from collections.abc import Callable, Iterable
from functools import partial

from benchmarks.cache import cached
from benchmarks.figures import Figure, memory_of
from benchmarks.synthetic import BERT_WEIGHT_SHAPES, huge_product, product, product_feeds
from ortlite.tools.bench.agreement import relative_error
from ortlite.tools.bench.comparison import Measurement, compare
from ortlite.tools.bench.engines import ORTLITE, EngineProcess

DECODER_HEAD = (1536, 49152)  # far larger than any cache
_TOLERANCES = {"float32": 1e-4, "float16": 1e-3}


def compared(
    shape: tuple[int, int], percent: int, rows: int, dtype: str = "float32"
) -> Measurement:
    name = f"product-{shape[0]}x{shape[1]}-{percent}" + f"-{dtype}" * (dtype != "float32")
    model = cached(name, partial(product, shape, percent / 100, dtype=dtype))
    return compare(model, [product_feeds(rows, shape[0], dtype)], threads=1, seconds=3.0)[0]


def speed(percent: int, rows: int, at_least: float | None = None, dtype: str = "float32") -> Figure:
    """The geometric mean over BERT-base's three shapes of weight."""
    results = {f"{k}x{n}": compared((k, n), percent, rows, dtype) for k, n in BERT_WEIGHT_SHAPES}
    return _figure(results, statistics.geometric_mean, at_least, dtype)


def one_row(shape: tuple[int, int], percents: Iterable[int], at_least: float) -> Figure:
    """The slowest of these shares of zeros."""
    results = {f"{percent}%": compared(shape, percent, 1) for percent in percents}
    return _figure(results, min, at_least, "float32")


def _figure(
    results: dict[str, Measurement],
    summary: Callable[[Iterable[float]], float],
    at_least: float | None,
    dtype: str,
) -> Figure:
    return Figure(
        summary(result.speedup for result in results.values()),
        "× ORT",
        at_least,
        note=", ".join(f"{name} {result.speedup:.2f}" for name, result in results.items()),
        error=max(result.error for result in results.values()),
        tolerance=_TOLERANCES[dtype],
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
    "768x3072-any-zeros-1row": partial(one_row, (768, 3072), range(0, 100, 10), at_least=0.9),
    "1536x49152-50%-1row": partial(one_row, DECODER_HEAD, [50], at_least=1.3),
    "1536x49152-70%-1row": partial(one_row, DECODER_HEAD, [70], at_least=1.9),
    "1536x49152-90%-1row": partial(one_row, DECODER_HEAD, [90], at_least=5.0),
    "float16-128rows": partial(speed, 0, 128, at_least=1.0, dtype="float16"),
    "float16-1row": partial(speed, 0, 1, at_least=1.0, dtype="float16"),
    "100000x100000-memory": huge_weight_memory,
}
