"""`ortlite bench`."""

import argparse
import contextlib
import dataclasses
import importlib.util
import math
import warnings
from collections.abc import Mapping
from typing import Any

from ortlite.cli import options
from ortlite.cli.display import (
    count,
    finite,
    format_seconds,
    note,
    print_json,
    print_table,
    progress_bar,
)
from ortlite.framework.allocator import format_bytes
from ortlite.framework.status import invalid_argument
from ortlite.graph.load import load_model
from ortlite.runtime.process import available_cores
from ortlite.runtime.session import InferenceSession
from ortlite.tools.bench.comparison import Generation, Measurement, compare
from ortlite.tools.bench.engines import ONNX_RUNTIME, ORTLITE, Engine, EngineError
from ortlite.tools.bench.generation import random_prompts
from ortlite.tools.decoder import NoPromptError, find_decoder

_TOLERANCE = 1e-3
_PROMPT, _TOKENS = 32, 64


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    options.add_run_options(parser)
    parser.add_argument(
        "--seconds",
        type=_duration,
        default=3.0,
        metavar="S",
        help="time for at least this long (default: %(default)g)",
    )
    for option, default, text in [
        ("--prompt", _PROMPT, "the most tokens in a prompt"),
        ("--tokens", _TOKENS, "how many tokens to generate"),
    ]:
        meaning = f"for a decoder, {text} (default: {default})"
        parser.add_argument(option, type=_two_or_more, metavar="N", help=meaning)


def bench(arguments: argparse.Namespace) -> None:
    """Time a model, beside ONNX Runtime if that is installed.

    Each engine runs the same inputs on the same number of threads, in a process of its own, and
    they take turns. ONNX Runtime runs on the CPU. A decoder generates text after a random prompt,
    unless its inputs or their shapes are given.
    """
    if generation := _generation(arguments):
        decoder, prompt, tokens = generation
        note(f"timing {tokens} tokens, after seeded random prompts of up to {prompt}")
        feeds = decoder.feeds(next(iter(random_prompts(decoder, prompt))))
    else:
        feeds = options.feeds(arguments)
    threads = arguments.threads or available_cores()
    results = _measure(arguments, feeds, threads, generation)
    ours, compared = results[0], len(results) > 1
    if ours.error > _TOLERANCE:
        warnings.warn(f"the engines' results differ: relative error {ours.error:.1e}", stacklevel=1)
    if arguments.json:
        print_json(
            {
                "model": str(arguments.model),
                "threads": threads,
                "engines": [_as_json(result) for result in results],
                "speedup": ours.speedup if compared else None,
                "relative_error": finite(ours.error) if compared else None,
            }
            | ({"same_next_token": ours.pace.same_tokens} if ours.pace and compared else {})
        )
        return
    speeds = [">first token", ">tokens/s"] if generation else [">latency", ">runs/s"]
    print_table(
        ["engine", *speeds, ">first result", ">memory", ">peak memory"],
        (
            [
                result.engine,
                format_seconds(result.pace.first_token_seconds if result.pace else result.seconds),
                f"{result.pace.tokens_per_second if result.pace else 1 / result.seconds:,.1f}",
                format_seconds(result.first_result_seconds),
                format_bytes(result.memory.resident) if result.memory else "",
                format_bytes(result.memory.peak) if result.memory else "",
            ]
            for result in results
        ),
    )
    if compared:
        speed = f"{ours.speedup:.2f}x ONNX Runtime's speed"
        print(f"\nOn {count(threads, 'thread')}, ortlite has {speed}.")
        print(f"The relative L2 error between their results is {ours.error:.1e}.")
        if ours.pace:
            print(f"They agree on the next token {ours.pace.same_tokens:.0%} of the time.")


def _generation(arguments: argparse.Namespace) -> Generation | None:
    decoder = None
    if not arguments.input and not arguments.shape:
        graph = load_model(arguments.model).graph
        # One that takes no prompt can still be timed on a step of random inputs.
        with contextlib.suppress(NoPromptError):
            decoder = find_decoder(graph, lambda: InferenceSession(arguments.model))
    if decoder:
        return Generation(decoder, arguments.prompt or _PROMPT, arguments.tokens or _TOKENS)
    if arguments.prompt or arguments.tokens:
        raise invalid_argument(
            "--prompt and --tokens are for a decoder that takes a prompt, not --input or --shape"
        )
    return None


def _measure(
    arguments: argparse.Namespace,
    feeds: Mapping[str, Any],
    threads: int,
    generation: Generation | None,
) -> list[Measurement]:
    def measure(*engines: Engine) -> list[Measurement]:
        with progress_bar("loading") as progress:
            return compare(
                arguments.model,
                [feeds],
                threads=threads,
                engines=engines,
                seconds=arguments.seconds,
                generation=generation,
                progress=progress,
            )

    ours = dataclasses.replace(ORTLITE, providers=options.providers(arguments.device))
    if importlib.util.find_spec(ONNX_RUNTIME.module) is None:
        note("to compare with ONNX Runtime, run pip install onnxruntime")
        return measure(ours)
    try:
        return measure(ours, ONNX_RUNTIME)
    except EngineError as error:
        if error.engine is ours:
            raise
        warnings.warn(f"timing ortlite alone, since its peer failed. {error}", stacklevel=1)
        return measure(ours)


def _as_json(result: Measurement) -> dict[str, object]:
    pace = result.pace._asdict() if result.pace else {}
    return {
        "engine": result.engine,
        "latency_seconds": result.seconds,
        "runs_per_second": 1 / result.seconds,
        "first_result_seconds": result.first_result_seconds,
        "resident_bytes": result.memory and result.memory.resident,
        "peak_bytes": result.memory and result.memory.peak,
    } | {name: pace[name] for name in ("first_token_seconds", "tokens_per_second") if pace}


def _two_or_more(text: str) -> int:
    if (number := options.parse_count(text)) < 2:
        raise argparse.ArgumentTypeError(f"{text!r} is too few; give 2 or more")
    return number


def _duration(text: str) -> float:
    try:
        if 0 < (seconds := float(text)) < math.inf:
            return seconds
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive number of seconds")
