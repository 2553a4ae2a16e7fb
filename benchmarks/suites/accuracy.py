"""What `ortlite compress` costs in accuracy and time, and gains in speed. ORT's int8 is a peer."""

from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.compressed import compressed, quantized, score
from benchmarks.figures import Figure
from benchmarks.models import pruned
from benchmarks.scored_runs import scored_runs
from benchmarks.tasks import BERT, DISTILBERT, MINILM, RESNET, Task
from ortlite.tools.bench.engines import ONNX_RUNTIME, ORTLITE, Engine

# Settings that are to be 1.7 times as fast as ONNX Runtime's int8, and the points they may lose.
HEADLINES = [(MINILM, "--zeros 0.75 --int8", 1), (DISTILBERT, "--zeros 0.75 --int8", 1.5)]

# A task, the command's options, and the most points that may be lost.
SETTINGS = [
    *HEADLINES,
    (MINILM, "", 1),
    (MINILM, "--int8", 1),
    (MINILM, "--zeros 0.8 --int8", 1),
    (MINILM, "--zeros 0.85 --int8 --recover", 1),
    (MINILM, "--zeros 0.8", 2),
    (MINILM, "--zeros 0.9", 4),
    (MINILM, "--zeros 0.8 --recover", 0.5),
    (MINILM, "--zeros 0.9 --recover", 2),
    (DISTILBERT, "", 1),
    (DISTILBERT, "--zeros 0.8 --int8", 1.5),
    (DISTILBERT, "--zeros 0.7", 1.5),
    (DISTILBERT, "--zeros 0.8 --recover", 1),
    (DISTILBERT, "--zeros 0.9 --recover", 2.5),
    (RESNET, "", 1),
    (RESNET, "--zeros 0.6", 2),
    (RESNET, "--zeros 0.75 --recover", 3),
]


def loss(task: Task, options: str, at_most: float) -> Figure:
    model, report = compressed(task, options)
    figure = _loss(task, model, ORTLITE)
    note = f"{figure.note} at {report['zeros']:.1%} zeros, in {report['cpu_seconds']:.0f} CPU s"
    return Figure(figure.value, figure.unit, at_most=at_most, note=note)


def speed(task: Task, options: str) -> Figure:
    at_least = 1.5 if not options and task is not RESNET else None
    return _beside(task, options, (ONNX_RUNTIME, task.model()), "× ORT", at_least)


def beside_int8(task: Task, options: str, at_least: float | None, **work: int) -> Figure:
    return _beside(task, options, (ONNX_RUNTIME, quantized(task)), "× ORT int8", at_least, **work)


def int8_loss(task: Task) -> Figure:
    return _loss(task, quantized(task), ONNX_RUNTIME)


def int8_speed(task: Task) -> Figure:
    seconds = scored_runs(task, [(ONNX_RUNTIME, quantized(task)), (ONNX_RUNTIME, task.model())])
    return _speedup(seconds, "× ORT")


def magnitude_loss(task: Task, zeros: float) -> Figure:
    return _loss(task, _by_magnitude(task, zeros), ORTLITE)


def beside_magnitude(task: Task, zeros: float) -> Figure:
    model, _ = compressed(task, f"--zeros {zeros}")
    seconds = scored_runs(task, [(ORTLITE, model), (ORTLITE, _by_magnitude(task, zeros))])
    figure = _speedup(seconds, "")
    return Figure(1 / figure.value, "× time", at_most=1.1, note=figure.note)


def minutes(task: Task, options: str, at_most: float) -> Figure:
    """Of the run that made the cached model."""
    _, report = compressed(task, options)
    note = f"{report['cpu_seconds'] / 60:.1f} of CPU time"
    return Figure(report["wall_seconds"] / 60, "minutes", at_most=at_most, note=note)


def memory(task: Task, options: str, at_most: float) -> Figure:
    return Figure(compressed(task, options)[1]["peak_bytes"] / 1e9, "GB", at_most=at_most)


def _by_magnitude(task: Task, zeros: float) -> Path:
    op_types = ("MatMul", "Gemm", "Conv")
    return pruned(f"{task.name}-magnitude", task.model(), zeros, op_types=op_types)


def _loss(task: Task, model: Path, engine: Engine) -> Figure:
    before, after = score(task, task.model(), ONNX_RUNTIME), score(task, model, engine)
    return Figure(before - after, "points", note=f"{after:.2f} against {before:.2f}")


def _beside(
    task: Task,
    options: str,
    peer: tuple[Engine, Path],
    unit: str,
    at_least: float | None = None,
    **work: int,
) -> Figure:
    seconds = scored_runs(task, [(ORTLITE, compressed(task, options)[0]), peer], **work)
    return _speedup(seconds, unit, at_least)


def _speedup(seconds: np.ndarray, unit: str, at_least: float | None = None) -> Figure:
    """The median over the rounds. The total also holds what a first long sentence costs."""
    ours, theirs = seconds.T
    note = (
        f"{np.median(ours) * 1e3:.3g} ms against {np.median(theirs) * 1e3:.3g} ms; "
        f"{theirs.sum() / ours.sum():.2f} in all"
    )
    return Figure(float(np.median(theirs / ours)), unit, at_least, note=note)


def _name(task: Task, options: str) -> str:
    return "-".join([task.name, *(options.replace("--", "").split() or ["default"])])


_BY_MAGNITUDE = [(MINILM, 0.8), (DISTILBERT, 0.7), (RESNET, 0.6)]
_WORK = {"": {}, "-batch-32": {"batch": 32}, "-2-threads": {"threads": 2}}

CASES = {
    **{f"{_name(task, how)}-loss": partial(loss, task, how, most) for task, how, most in SETTINGS},
    **{f"{_name(task, how)}-speed": partial(speed, task, how) for task, how, _ in SETTINGS},
    **{
        f"{_name(task, how)}-speed-beside-int8{name}": partial(
            beside_int8, task, how, 1.7 if how and not work else None, **work
        )
        for task, headline, _ in HEADLINES
        for how in ("", headline)
        for name, work in _WORK.items()
    },
    **{
        f"{task.name}-{name}": case
        for task, zeros in _BY_MAGNITUDE
        for name, case in [
            ("ort-int8-loss", partial(int8_loss, task)),
            ("ort-int8-speed", partial(int8_speed, task)),
            (f"magnitude-{zeros}-loss", partial(magnitude_loss, task, zeros)),
            (f"beside-magnitude-{zeros}", partial(beside_magnitude, task, zeros)),
        ]
    },
    "minilm-zeros-0.8-minutes": partial(minutes, MINILM, "--zeros 0.8", 3),
    "minilm-zeros-0.8-recover-minutes": partial(minutes, MINILM, "--zeros 0.8 --recover", 15),
    "bert-zeros-0.8-minutes": partial(minutes, BERT, "--zeros 0.8", 20),
    "bert-zeros-0.8-memory": partial(memory, BERT, "--zeros 0.8", 4),
}
