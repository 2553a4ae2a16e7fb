"""Timing decoders: in each round, a prompt of a new length and the tokens that follow it."""

import itertools
import time
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ortlite.framework.arrays import Array
from ortlite.tools.bench.worker import Generated, Request
from ortlite.tools.decoder import IDS, Decoder
from ortlite.tools.progress import Progress, silent

_FEWEST_ROUNDS = 3
_WARM_UP_TOKENS = 4


class Pace(NamedTuple):
    """Medians over the rounds. `speedup` and `same_tokens` are relative to the last contender."""

    seconds: float  # from the prompt to the last token
    speedup: float
    first_token_seconds: float
    tokens_per_second: float  # after the first
    same_tokens: float  # the share of steps, after the same text


def race(
    decoder: Decoder,
    contenders: Sequence[Callable[[Request], Generated]],
    prompts: Iterable[Array],
    tokens: int,
    seconds: float,
    progress: Progress = silent,
) -> list[Pace]:
    """The last contender generates greedily, and the others go through the text that it made.

    The first prompt only warms them up. Each generates at least two tokens.
    """

    def play(prompt: Array, count: int) -> list[Generated]:
        request = _request(decoder, prompt, count)
        leader = contenders[-1](request)
        request["text"] += leader[1]
        return [*(contender(request) for contender in contenders[:-1]), leader]

    prompts = iter(prompts)
    play(next(prompts), min(tokens, _WARM_UP_TOKENS))
    rounds: list[list[Generated]] = []
    start = time.perf_counter()
    for prompt in prompts:
        elapsed = time.perf_counter() - start
        if elapsed >= seconds and len(rounds) >= _FEWEST_ROUNDS:
            break
        progress("timing", min(elapsed / seconds, len(rounds) / _FEWEST_ROUNDS))
        rounds.append(play(prompt, tokens))
    times, chosen = np.array(rounds).transpose(2, 1, 0, 3)  # each by contender, round and token
    totals = times.sum(axis=2)
    return [
        Pace(
            float(np.median(totals[index])),
            float(np.median(totals[-1] / totals[index])),
            float(np.median(times[index, :, 0])),
            float(1 / np.median(times[index, :, 1:].mean(axis=1))),
            float(np.mean(chosen[index] == chosen[-1])),
        )
        for index in range(len(contenders))
    ]


def random_prompts(decoder: Decoder, length: int) -> Iterable[Array]:
    """Seeded, without end. Lengths go from `length` down to three quarters of it, and again."""
    random = np.random.default_rng(0)
    for each in itertools.cycle(range(length, length * 3 // 4, -1)):
        yield random.integers(0, decoder.vocabulary, each)


def _request(decoder: Decoder, prompt: Array, count: int) -> Request:
    """The worker knows nothing of models, so it gets each step's feeds, less tokens and cache."""
    ends = range(len(prompt), len(prompt) + count)
    starts = [0, *ends[:-1]] if decoder.cache else [0] * count
    steps = [decoder.feeds(np.zeros(b - a), a) for a, b in zip(starts, ends, strict=True)]
    return {
        "text": prompt.tolist(),
        "steps": list(zip(starts, ends, steps, strict=True)),
        "ids": IDS,
        "logits": decoder.logits,
        "cache": decoder.cache,
    }
