"""`ortlite bench`."""

import argparse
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
from ortlite.runtime.process import available_cores
from ortlite.tools.bench.comparison import Measurement, compare
from ortlite.tools.bench.engines import ONNX_RUNTIME, ORTLITE, Engine, EngineError

_TOLERANCE = 1e-3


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


def bench(arguments: argparse.Namespace) -> None:
    """Time a model, beside ONNX Runtime if that is installed.

    Each engine runs the same inputs on the same number of threads, in a process of its own, and
    they take turns. ONNX Runtime runs on the CPU.
    """
    feeds = options.feeds(arguments)
    threads = arguments.threads or available_cores()
    results = _measure(arguments, feeds, threads)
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
        )
        return
    print_table(
        ["engine", ">latency", ">runs/s", ">first result", ">memory", ">peak memory"],
        (
            [
                result.engine,
                format_seconds(result.seconds),
                f"{1 / result.seconds:,.1f}",
                format_seconds(result.first_result_seconds),
                *(map(format_bytes, result.memory) if result.memory else ["", ""]),
            ]
            for result in results
        ),
    )
    if compared:
        speed = f"{ours.speedup:.2f}x ONNX Runtime's speed"
        print(f"\nOn {count(threads, 'thread')}, ortlite has {speed}.")
        print(f"The relative L2 error between their results is {ours.error:.1e}.")


def _measure(
    arguments: argparse.Namespace, feeds: Mapping[str, Any], threads: int
) -> list[Measurement]:
    def measure(*engines: Engine) -> list[Measurement]:
        with progress_bar("loading") as progress:
            return compare(
                arguments.model,
                [feeds],
                threads=threads,
                engines=engines,
                seconds=arguments.seconds,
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
    return {
        "engine": result.engine,
        "latency_seconds": result.seconds,
        "runs_per_second": 1 / result.seconds,
        "first_result_seconds": result.first_result_seconds,
        "resident_bytes": result.memory and result.memory.resident,
        "peak_bytes": result.memory and result.memory.peak,
    }


def _duration(text: str) -> float:
    try:
        if 0 < (seconds := float(text)) < math.inf:
            return seconds
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive number of seconds")
