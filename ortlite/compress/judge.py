"""Holds other models against the original, on one set of samples."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import TensorProto

from ortlite.compress.agreement import Agreement, Kind, Tally, output_kinds
from ortlite.compress.samples import Samples
from ortlite.compress.tokens import TokenTally
from ortlite.framework.status import invalid_argument
from ortlite.graph.file import Source, read_proto
from ortlite.graph.ir import Graph
from ortlite.runtime.options import SessionOptions
from ortlite.runtime.session import InferenceSession
from ortlite.tools.bench.generation import race
from ortlite.tools.bench.timing import time_functions
from ortlite.tools.bench.worker import generate
from ortlite.tools.decoder import IDS, Decoder
from ortlite.tools.stored import stored_bytes, stored_weights, values_of

_MOST_KEPT_BYTES = 1 << 28  # of the original's outputs; the rest are computed again
_BYTES = (TensorProto.INT8, TensorProto.UINT8)
_TIMED_SAMPLES = 16
_TIMED_SECONDS = 1.0
_PROMPT, _GENERATED, _MOST_PROMPTS = 32, 32, 8


class Judge:
    def __init__(
        self,
        original: InferenceSession,
        graph: Graph,
        samples: Samples,
        outputs: str | None,
        decoder: Decoder | None,
    ) -> None:
        self._original, self._samples = original, samples
        self._batches = samples.batches()
        self._decoder = decoder
        self.kinds: dict[str, Kind]
        if decoder is None:
            by_size = sorted(samples.feeds, key=lambda feeds: sum(x.size for x in feeds.values()))
            runs = [original.run(None, feeds) for feeds in (by_size[0], by_size[-1])]
            self.kinds = output_kinds(graph, runs, outputs)
        elif outputs is None:
            self.kinds = {decoder.logits: "tokens"}
        else:
            raise invalid_argument(f"outputs is {outputs!r}, but a decoder is judged by its tokens")
        self._kept: list[list[Any]] = []
        self._kept_bytes = 0

    def agreements(
        self, other: InferenceSession, report: Callable[[float], None]
    ) -> list[Agreement]:
        tallies: list[Tally | TokenTally] = [
            TokenTally(name) if kind == "tokens" else Tally(name, kind)
            for name, kind in self.kinds.items()
        ]
        for number, batch in enumerate(self._batches):
            report(number / len(self._batches))
            actual = other.run(list(self.kinds), batch.feeds)
            for tally, *pair in zip(tallies, self._expected(number), actual, strict=True):
                tally.add(pair[0], pair[1], batch)
        return [tally.result() for tally in tallies]

    def speeds(self, other: InferenceSession) -> dict[str, Any]:
        """The report's fields for them, with the original first. The two take turns."""
        if self._decoder is None:
            return {"seconds": self._seconds(other)}
        tokens = max((feeds[IDS][0] for feeds in self._samples.feeds), key=len)
        half = len(tokens) // 2  # The model is known to take that sample's length.
        prompts = (tokens[: max(min(half, _PROMPT) - less, 1)] for less in range(_MOST_PROMPTS))
        contenders = [functools.partial(generate, each) for each in (other, self._original)]
        count = min(half + 1, _GENERATED)
        new, old = race(self._decoder, contenders, prompts, count, _TIMED_SECONDS)
        return {
            "seconds": (new.seconds * new.speedup, new.seconds),
            "first_token_seconds": (old.first_token_seconds, new.first_token_seconds),
            "tokens_per_second": (old.tokens_per_second, new.tokens_per_second),
        }

    def _seconds(self, other: InferenceSession) -> tuple[float, float]:
        feeds = self._samples.feeds[:_TIMED_SAMPLES]

        def run(session: InferenceSession) -> None:
            for each in feeds:
                session.run(None, each)

        calls = (functools.partial(run, session) for session in (other, self._original))
        theirs, _ = time_functions(*calls, seconds=_TIMED_SECONDS)
        return theirs.seconds * theirs.speedup / len(feeds), theirs.seconds / len(feeds)

    def _expected(self, number: int) -> list[Any]:
        if number < len(self._kept):
            return self._kept[number]
        results = self._original.run(list(self.kinds), self._batches[number].feeds)
        if self._kept_bytes < _MOST_KEPT_BYTES:
            self._kept.append(results)
            self._kept_bytes += sum(x.nbytes for x in results if isinstance(x, np.ndarray))
        return results


def open_session(model: Source) -> InferenceSession:
    """On one thread, since two sessions in one process are timed fairly only so."""
    return InferenceSession(model, SessionOptions(intra_op_num_threads=1))


def int8_weights(model: Source) -> int:
    """How many of its matrices and filters are 8-bit integers, whoever quantised them."""
    proto, _ = read_proto(model, detach=True)
    return sum(
        len(weight.tensor.dims) > 1 and values_of(weight.tensor).data_type in _BYTES
        for weight in stored_weights(proto)
    )


def weight_bytes(model: Source) -> int:
    proto, _ = read_proto(model, detach=True)
    return sum(stored_bytes(weight.tensor) for weight in stored_weights(proto))
