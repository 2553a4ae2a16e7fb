"""Engines side by side on one model."""

import contextlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ortlite.tools.bench.agreement import relative_error
from ortlite.tools.bench.engines import ONNX_RUNTIME, ORTLITE, Engine, EngineProcess, Feeds, Memory
from ortlite.tools.bench.generation import Pace, race, random_prompts
from ortlite.tools.bench.timing import Timing, alternate
from ortlite.tools.decoder import Decoder
from ortlite.tools.progress import Progress, silent


class Generation(NamedTuple):
    """A prompt of about that many random tokens, and how many are to follow it."""

    decoder: Decoder
    prompt: int
    tokens: int


@dataclass(frozen=True)
class Measurement:
    """One engine's figures. `speedup` and `error` are relative to the last engine."""

    engine: str
    seconds: float
    speedup: float
    error: float
    first_result_seconds: float
    memory: Memory | None
    pace: Pace | None = None  # of a decoder, whose `seconds` are those of a whole text


def compare(
    model: str | os.PathLike[str],
    feeds: Sequence[Feeds],
    *,
    threads: int,
    engines: Sequence[Engine] = (ORTLITE, ONNX_RUNTIME),
    seconds: float = 2.0,
    generation: Generation | None = None,
    progress: Progress = silent,
) -> list[Measurement]:
    """Run `feeds` in turn on each engine, in its own process, in alternation.

    With `generation`, that is timed in their place.
    """
    with contextlib.ExitStack() as stack:
        processes = []
        for index, engine in enumerate(engines):
            progress(f"loading in {engine.name}", index / len(engines))
            processes.append(stack.enter_context(EngineProcess(engine, model, feeds, threads)))
        memories = [process.memory() for process in processes]
        outputs = [process.outputs() for process in processes]
        paces: Sequence[Pace | None] = [None] * len(processes)
        if generation:
            decoder, prompt, tokens = generation
            contenders, prompts = [x.generate for x in processes], random_prompts(decoder, prompt)
            paces = raced = race(decoder, contenders, prompts, tokens, seconds, progress)
            timings = [Timing(pace.seconds, pace.speedup) for pace in raced]
        else:
            timings = alternate([process.turn for process in processes], seconds, progress)
    return [
        Measurement(
            process.engine.name,
            timing.seconds,
            timing.speedup,
            relative_error(output, outputs[-1]),
            process.first_result_seconds,
            memory,
            pace,
        )
        for process, timing, output, memory, pace in zip(
            processes, timings, outputs, memories, paces, strict=True
        )
    ]
