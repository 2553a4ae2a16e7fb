"""New processes beside ONNX Runtime's: the first on a machine, and later ones.

The first starts with an empty cache of kernels. A later one finds what the first has compiled.
"""

import os
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypeVar
from unittest import mock

import numpy as np

from benchmarks.figures import Figure, memory_of
from ortlite.codegen.cache import FOLDER_VARIABLE
from ortlite.tools.bench.engines import ONNX_RUNTIME, ORTLITE, Engine, EngineProcess, Feeds

T = TypeVar("T")


def first_result(model: Path, feeds: Feeds, at_most: float | None, *, later: bool) -> Figure:
    """From creating the session to its first result."""
    rounds = [_round(model, feeds, lambda p: p.first_result_seconds, later) for _ in range(7)]
    ours, theirs = np.transpose(rounds)
    note = f"{np.median(ours):.2f} s against {np.median(theirs):.2f} s"
    return Figure(np.median(ours / theirs), "× time", at_most=at_most, note=note)


def resident_memory(model: Path, feeds: Feeds, at_most: float, *, later: bool) -> Figure:
    ours, theirs = _round(model, feeds, memory_of, later)
    note = (
        f"{ours.resident / 1e6:.0f} MB against {theirs.resident / 1e6:.0f} MB; "
        f"private, {ours.private / 1e6:.0f} against {theirs.private / 1e6:.0f}"
    )
    return Figure(ours.resident / theirs.resident, "× ORT", at_most=at_most, note=note)


def both_starts(cases: dict[str, Callable[..., Figure]]) -> dict[str, Callable[[], Figure]]:
    return {
        name + suffix: partial(case, later=bool(suffix))
        for name, case in cases.items()
        for suffix in ("", "-later-start")
    }


def _round(
    model: Path, feeds: Feeds, measure: Callable[[EngineProcess], T], later: bool
) -> tuple[T, T]:
    def start(engine: Engine) -> T:
        with EngineProcess(engine, model, [feeds], threads=1) as process:
            return measure(process)

    with tempfile.TemporaryDirectory() as empty, mock.patch.dict(os.environ):
        os.environ[FOLDER_VARIABLE] = empty
        if later:
            start(ORTLITE)
        return start(ORTLITE), start(ONNX_RUNTIME)
