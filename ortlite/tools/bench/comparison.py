"""Engines side by side on one model."""

import contextlib
import os
from collections.abc import Sequence
from dataclasses import dataclass

from ortlite.tools.bench.agreement import relative_error
from ortlite.tools.bench.engines import ONNX_RUNTIME, ORTLITE, Engine, EngineProcess, Feeds, Memory
from ortlite.tools.bench.timing import alternate
from ortlite.tools.progress import Progress, silent


@dataclass(frozen=True)
class Measurement:
    """One engine's figures. `speedup` and `error` are relative to the last engine."""

    engine: str
    seconds: float
    speedup: float
    error: float
    first_result_seconds: float
    memory: Memory | None


def compare(
    model: str | os.PathLike[str],
    feeds: Sequence[Feeds],
    *,
    threads: int,
    engines: Sequence[Engine] = (ORTLITE, ONNX_RUNTIME),
    seconds: float = 2.0,
    progress: Progress = silent,
) -> list[Measurement]:
    """Run `feeds` in turn on each engine, in its own process, in alternation."""
    with contextlib.ExitStack() as stack:
        processes = []
        for index, engine in enumerate(engines):
            progress(f"loading in {engine.name}", index / len(engines))
            processes.append(stack.enter_context(EngineProcess(engine, model, feeds, threads)))
        memories = [process.memory() for process in processes]
        outputs = [process.outputs() for process in processes]
        timings = alternate([process.turn for process in processes], seconds, progress)
    return [
        Measurement(
            process.engine.name,
            timing.seconds,
            timing.speedup,
            relative_error(output, outputs[-1]),
            process.first_result_seconds,
            memory,
        )
        for process, timing, output, memory in zip(
            processes, timings, outputs, memories, strict=True
        )
    ]
