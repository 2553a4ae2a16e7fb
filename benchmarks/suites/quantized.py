"""Int8 models beside ONNX Runtime and OpenVINO, all on the same file."""

import importlib.util
import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks import quantized, starts
from benchmarks.convolutional import image_feeds, resnet
from benchmarks.figures import Figure
from benchmarks.first_runs import new_session
from benchmarks.models import bert, minilm, token_feeds
from ortlite.codegen.quads import Dot
from ortlite.tools.bench.agreement import relative_error
from ortlite.tools.bench.comparison import compare
from ortlite.tools.bench.engines import ONNX_RUNTIME, ORTLITE, Engine, Feeds
from ortlite.tools.inspection import report_weights

OPENVINO = Engine("OpenVINO", "benchmarks.openvino_session")


class Work(NamedTuple):
    model: Callable[[float], Path]
    original: Callable[[float], Path]  # in float32
    zeros: float
    feeds: Callable[[int], Feeds]  # from the batch's size
    at_least: float | None = None  # for one sequence or image, on one thread


def speed(work: Work, batch: int = 1, threads: int = 1) -> Figure:
    model, feeds = work.model(work.zeros), work.feeds(batch)
    others = [OPENVINO] if importlib.util.find_spec("openvino") else []
    engines = [ORTLITE, *others, ONNX_RUNTIME]
    ours, *peers = compare(model, [feeds], threads=threads, engines=engines, seconds=5.0)
    times = " and ".join(f"{peer.engine}'s {peer.seconds * 1e3:.4g} ms" for peer in peers[::-1])
    note = f"{ours.seconds * 1e3:.4g} ms with {Dot.current().value} against {times}"
    if others and peers[0].speedup > 1:
        note += f"; {ours.speedup / peers[0].speedup:.2f} × OpenVINO, the faster peer"
    target = work.at_least if batch == threads == 1 else None
    error, tolerance = _agreement(model, work.original(work.zeros), feeds)
    return Figure(ours.speedup, "× ORT", target, note=note, error=error, tolerance=tolerance)


def _agreement(model: Path, original: Path, feeds: Feeds) -> tuple[float, float]:
    """The error against ONNX Runtime in its mode that does not saturate, and what to tolerate.

    One code that rounds the other way changes every later rounding. Two correct results are then
    as far apart as two independent errors of quantising.
    """
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.x64quantprecision", "1")
    expected = onnxruntime.InferenceSession(model, options).run(None, feeds)[0]
    actual = new_session(ORTLITE, model).run(None, feeds)[0]
    unrounded = onnxruntime.InferenceSession(original).run(None, feeds)[0]
    return relative_error(actual, expected), math.sqrt(2) * relative_error(unrounded, expected)


def resident_memory(*, later: bool) -> Figure:
    return starts.resident_memory(quantized.bert(0.9), token_feeds(1, 128), 0.7, later=later)


def packed_size() -> Figure:
    model = quantized.bert(0.9)
    rows = [row for row in new_session(ORTLITE, model).explain() if row.kind == "sparse"]
    entries = sum(weight.nonzeros for weight in report_weights(model, rows) if weight.steps)
    packed = sum(row.weight_bytes for row in rows)
    note = f"{packed / 1e6:.1f} MB for {entries:,} non-zeros in {len(rows)} steps"
    return Figure(packed / entries if rows else math.inf, "bytes", at_most=2.5, note=note)


_TOKENS, _IMAGES = partial(token_feeds, length=128), partial(image_feeds, size=224)
_SENTENCES = partial(token_feeds, length=32)

WORK = {
    "bert-90%": Work(quantized.bert, bert, 0.9, _TOKENS, 2.6),
    "bert-80%": Work(quantized.bert, bert, 0.8, _TOKENS, 1.7),
    "bert-unpruned": Work(quantized.bert, bert, 0.0, _TOKENS, 1.0),
    "minilm-90%": Work(quantized.minilm, minilm, 0.9, _TOKENS, 2.3),
    "minilm-published": Work(lambda _: quantized.published_minilm(), minilm, 0.0, _TOKENS, 1.0),
    "resnet-90%": Work(quantized.resnet, resnet, 0.9, _IMAGES, 1.8),
    "resnet-unpruned": Work(quantized.resnet, resnet, 0.0, _IMAGES, 0.85),
}
BATCHES = {
    "bert-90%-32x32": WORK["bert-90%"]._replace(feeds=_SENTENCES),
    "minilm-90%-32x128": WORK["minilm-90%"],
    "minilm-published-32x128": WORK["minilm-published"],
    "resnet-90%-32x224": WORK["resnet-90%"],
}

CASES = {
    **{f"1thread-{name}": partial(speed, work) for name, work in WORK.items()},
    **{f"2threads-{name}": partial(speed, work, threads=2) for name, work in WORK.items()},
    **{f"batch-{name}": partial(speed, work, batch=32) for name, work in BATCHES.items()},
    **starts.both_starts({"memory-bert-90%-resident": resident_memory}),
    "memory-bert-90%-bytes-per-non-zero": packed_size,
}
