"""Generating text: a prompt of a new length, then greedy tokens. The engines take turns."""

import itertools
import multiprocessing
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import generation, llama_cpp, starts
from benchmarks.cache import UnavailableError
from benchmarks.figures import Figure
from benchmarks.first_runs import new_session
from benchmarks.generation import greedy, prompt, smollm2, transcribe, whisper
from ortlite.tools.bench.agreement import relative_error
from ortlite.tools.bench.engines import ONNX_RUNTIME, ORTLITE
from ortlite.tools.bench.worker import Worker, wait_until_idle

ENGINES = (ORTLITE, ONNX_RUNTIME)
TOKENS = 64
WARM_UP, TIMED = (21, 34), (26, 41, 30)  # the lengths of prompts
ROUNDED = 0.5  # the tolerance where activations are rounded to 8 bits, layer after layer
_TURN = 8  # steps

Stream = Iterator[np.ndarray]


def text(
    model: Callable[[], Path], at_least: float | None, *, threads: int = 1, exact: bool = True
) -> Figure:
    sessions = [new_session(engine, model(), threads) for engine in ENGINES]

    def streams(length: int) -> list[Stream]:
        return [greedy(session, prompt(length)) for session in sessions]

    return _compared(streams, at_least, threads, exact=exact)


def speech(zeros: float, at_least: float) -> Figure:
    paths = whisper("encoder_model", zeros), whisper("decoder_model_merged", zeros)
    pairs = [[new_session(engine, path) for path in paths] for engine in ENGINES]
    return _compared(lambda seed: [transcribe(*pair, seed) for pair in pairs], at_least, 1)


def beside_llama_cpp(model: Callable[[], Path], kind: str, threads: int) -> Figure:
    """By the wall clock. llama-bench feeds random tokens, so there are no results to compare."""
    session, rounds = new_session(ORTLITE, model(), threads), []
    for length in WARM_UP:
        list(itertools.islice(greedy(session, prompt(length)), 4))
    for length in TIMED:
        start = time.perf_counter()
        list(itertools.islice(greedy(session, prompt(length)), TOKENS))
        ours = time.perf_counter() - start
        wait_until_idle()
        rounds.append((ours, llama_cpp.seconds(kind, length, TOKENS, threads)))
    ours, theirs = np.median(rounds, axis=0)
    note = f"{TOKENS / ours:.0f} tokens/s against {TOKENS / theirs:.0f} in {kind}, with the prompt"
    return Figure(theirs / ours, "× llama.cpp", note=note)


def long_cache() -> Figure:
    streams = [greedy(new_session(engine, smollm2()), prompt(1500)) for engine in ENGINES]
    _take_turns(streams, 4, 1)
    seconds, logits = _take_turns(streams, 3 * _TURN, 1)
    ours, theirs = np.median(seconds, axis=1)
    note = f"{ours * 1e3:.4g} ms against {theirs * 1e3:.4g} ms"
    return Figure(theirs / ours, "× ORT", 1.3, note=note, error=relative_error(*logits))


def first_prompt(model: Callable[[], Path], *, later: bool) -> Figure:
    inputs = generation.input_shapes(new_session(ONNX_RUNTIME, model()))
    return starts.first_result(model(), generation.step_feeds(inputs, prompt(30)), 1.5, later=later)


def memory_growth() -> Figure:
    """Over 60 prompts, after 30 others of the same range of lengths.

    In this process, results would wander through the holes that earlier cases left in the heap.
    """
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        early, late = pool.submit(_resident_mebibytes, generation.smollm2_4_bits()).result()
    note = f"{early:.0f} MiB, then {late:.0f} MiB"
    return Figure(late / early, "× memory", at_most=1.05, note=note)


def _resident_mebibytes(model: Path) -> list[float]:
    session, resident = new_session(ORTLITE, model), []
    for lengths in np.split(np.random.default_rng(0).permutation(np.arange(4, 94)), [30]):
        for length in lengths:
            list(itertools.islice(greedy(session, prompt(int(length))), 6))
        if (sizes := Worker().memory()) is None:
            raise UnavailableError("a process's memory is measured on Linux only")
        resident.append(sizes[0] / 2**20)
    return resident


def _compared(
    streams: Callable[[int], list[Stream]],
    at_least: float | None,
    threads: int,
    *,
    exact: bool = True,
) -> Figure:
    """If `exact`, every token's logits must agree; otherwise the first one's, roughly."""
    for length in WARM_UP:
        _take_turns(streams(length), 4, threads)
    runs = [_take_turns(streams(length), TOKENS, threads) for length in TIMED]
    seconds = np.array([each for each, _ in runs])  # by prompt, engine and token
    ours, theirs = np.array([each for _, each in runs]).swapaxes(0, 1)
    totals = seconds.sum(axis=2)
    first, later = np.median(seconds[..., 0], axis=0), np.median(seconds[..., 1:], axis=(0, 2))
    same = np.mean(ours.argmax(-1) == theirs.argmax(-1))
    note = (
        f"first token {first[0] * 1e3:.4g} ms against {first[1] * 1e3:.4g}; "
        f"{1 / later[0]:.0f} tokens/s against {1 / later[1]:.0f}; {same:.0%} the same"
    )
    error = relative_error(ours, theirs) if exact else relative_error(ours[:, 0], theirs[:, 0])
    speedup = statistics.median(totals[:, 1] / totals[:, 0])
    tolerance = 5e-4 if exact else ROUNDED
    return Figure(speedup, "× ORT", at_least, note=note, error=error, tolerance=tolerance)


def _take_turns(streams: Sequence[Stream], count: int, threads: int) -> tuple[np.ndarray, list]:
    """The seconds and the logits, for each stream and token."""
    clock = time.process_time if threads == 1 else time.perf_counter
    seconds, logits = np.zeros((len(streams), count)), [[] for _ in streams]
    for first in range(0, count, _TURN):
        for number, stream in enumerate(streams):
            for step in range(first, min(first + _TURN, count)):
                start = clock()
                logits[number].append(next(stream))
                seconds[number, step] = clock() - start
            if threads > 1:
                wait_until_idle()
    return seconds, logits


_SMOLLM2 = {
    "unpruned": (smollm2, 1.0, True),
    "50%": (partial(smollm2, 0.5), 1.15, True),
    "70%": (partial(smollm2, 0.7), 1.4, True),
    "int8": (generation.smollm2_int8, 1.1, False),
    "4-bits": (generation.smollm2_4_bits, 1.1, True),
    "4-bits-level-4": (partial(generation.smollm2_4_bits, 4), 1.1, False),
}

CASES = {
    **{
        f"smollm2-{name}-1-thread": partial(text, model, at_least, exact=exact)
        for name, (model, at_least, exact) in _SMOLLM2.items()
    },
    **{
        f"smollm2-{name}-2-threads": partial(text, model, None, threads=2, exact=exact)
        for name, (model, _, exact) in _SMOLLM2.items()
    },
    **{
        f"llama-cpp-{name}-{label}": partial(beside_llama_cpp, _SMOLLM2[name][0], kind, threads)
        for name, kind in (("unpruned", "F32"), ("int8", "Q8_0"), ("4-bits", "Q4_0"))
        for threads, label in ((1, "1-thread"), (2, "2-threads"))
    },
    "smollm2-step-after-1500": long_cache,
    **starts.both_starts(
        {
            f"{name}-load-and-first-prompt": partial(first_prompt, model)
            for name, model in [
                ("smollm2", smollm2),
                ("smollm2-int8", generation.smollm2_int8),
                ("smollm2-4-bits", generation.smollm2_4_bits),
                ("gpt2", generation.gpt2),
            ]
        }
    ),
    "smollm2-memory-over-prompts": memory_growth,
    "gpt2-unpruned": partial(text, generation.gpt2, 1.0),
    "whisper-unpruned": partial(speech, 0.0, 0.8),
    "whisper-70%": partial(speech, 0.7, 1.0),
}
