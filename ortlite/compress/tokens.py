"""A decoder's samples, and how far another model's predictions of them are from its own."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ortlite.compress.agreement import Agreement
from ortlite.compress.samples import Batch, Data, LocatedFeeds, iterate
from ortlite.framework.arrays import Array
from ortlite.framework.status import invalid_argument
from ortlite.tools.decoder import IDS, MASK, Decoder

_ROWS_AT_ONCE = 16  # A row has a score for each word of the vocabulary.


def sequences(data: Data, decoder: Decoder) -> Iterator[LocatedFeeds]:
    """A whole feed for each row of tokens, without its padding. Other inputs follow from those."""
    for number, feeds in enumerate(iterate(data), 1):
        if not isinstance(feeds, Mapping) or IDS not in feeds:
            raise invalid_argument(f"feed {number} is no dict with {IDS!r}, which a decoder needs")
        ids = np.asarray(feeds[IDS])
        real = np.asarray(feeds.get(MASK, np.ones(ids.shape))) != 0
        if ids.ndim != 2 or ids.dtype.kind not in "iu" or real.shape != ids.shape:
            raise invalid_argument(
                f"in feed {number}, {IDS!r} must be integers of shape [sequences, tokens], and "
                f"{MASK!r}, if given, of that shape too"
            )
        place = getattr(feeds, "place", "")
        for tokens in (row[kept] for row, kept in zip(ids, real, strict=True) if kept.sum() > 1):
            if not 0 <= tokens.min() <= tokens.max() < decoder.vocabulary:
                raise invalid_argument(
                    f"{place or f'feed {number}'} has tokens from {tokens.min()} to "
                    f"{tokens.max()}, but the model knows {decoder.vocabulary:,}"
                )
            yield LocatedFeeds(decoder.feeds(tokens), place)


class TokenTally:
    """The loss is the share by which perplexity rises, if the original's probabilities are right.

    That is exp of the mean divergence, less 1. Unlike the measured rise, no luck makes it smaller.
    """

    def __init__(self, output: str) -> None:
        self._output = output
        self._seen: list[Array] = []

    def add(self, expected: Array, actual: Any, batch: Batch) -> None:
        if np.shape(actual) != expected.shape:
            actual = np.full_like(expected, np.nan)
        following = batch.feeds[IDS][0, 1:]
        self._seen.append(_compared(expected[0, :-1], actual[0, :-1], following))

    @np.errstate(all="ignore")
    def result(self) -> Agreement:
        divergences, same, old, new = np.concat(self._seen, axis=1)
        figures = {
            "original_perplexity": float(np.exp(old.mean())),
            "perplexity": float(np.exp(new.mean())),
            "same_next_token": float(same.mean()),
        }
        loss = max(float(np.expm1(divergences.mean())), 0)
        error = (1 + loss) * float(divergences.std()) / math.sqrt(len(divergences))
        if math.isnan(loss):
            loss, error = math.inf, 0.0
        return Agreement(self._output, "tokens", loss, error, figures)


def divergence(actual: Array, expected: Array) -> float:
    """Kullback and Leibler's, on average over the rows of two models' logits."""
    return float(_compared(expected, actual, np.zeros(len(expected), int))[0].mean())


@np.errstate(all="ignore")
def _compared(old: Array, new: Array, following: Array) -> Array:
    """For each row: the divergence, whether the top is the same, and each model's surprise."""
    parts = []
    for start in range(0, len(old), _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        (before, chances), (after, _) = _log_softmax(old[rows]), _log_softmax(new[rows])
        places = np.arange(len(before)), following[rows]
        same = before.argmax(axis=1) == after.argmax(axis=1)
        gaps = np.where(chances > 0, before - after, 0)  # A token may be ruled out by -inf.
        parts.append([np.vecdot(chances, gaps), same, -before[places], -after[places]])
    return np.concat(parts, axis=1, dtype=float)


def _log_softmax(scores: Array) -> tuple[Array, Array]:
    """And the probabilities themselves."""
    shifted = np.subtract(scores, scores.max(axis=1, keepdims=True), dtype=np.float32)
    powers = np.exp(shifted)
    total = powers.sum(axis=1, keepdims=True)
    return shifted - np.log(total), powers / total
