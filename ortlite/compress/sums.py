"""All that a fit needs to know of a layer's inputs and targets. Its size ignores their number."""

from __future__ import annotations

import numpy as np

from ortlite.compress.layers import Layer, Use
from ortlite.compress.samples import Batch
from ortlite.framework.arrays import Array
from ortlite.framework.status import invalid_argument

_ROWS_AT_ONCE = 4096
_RESULTS_AT_ONCE = 1 << 24  # A decoder's last layer has one for each word.


class Sums:
    """For each group, `gram` is XᵀX and `cross` is YᵀX; about the means, if there is a bias."""

    def __init__(self, layer: Layer, random: np.random.Generator) -> None:
        self._layer, self._random = layer, random
        groups, results, features = layer.matrices(layer.weight).shape
        self.gram = np.zeros((groups, features, features), np.float32)
        self.cross = np.zeros((groups, results, features), np.float32)
        self.input_mean = np.zeros((groups, features), np.float32)
        self.target_mean = np.zeros((groups, results), np.float32)
        self.rows = 0
        self._waiting: list[tuple[Array, Array]] = []

    def add(self, use: Use, x: Array, target: Array, batch: Batch, most_per_sample: int) -> None:
        """Count the positions that are not padding, or a random part of them if they are many."""
        target = self._layer.by_position(target)
        chosen = np.flatnonzero(batch.real_positions(target.shape[:-1]))
        if len(chosen) > (most := most_per_sample * batch.size):
            chosen = np.sort(self._random.choice(chosen, most, replace=False))
        if not len(chosen):
            return
        positions = np.unravel_index(chosen, target.shape[:-1])
        self._waiting.append((self._layer.input_rows(use, x, positions), target[positions]))
        self.rows += len(chosen)
        waiting = sum(len(x) for x, _ in self._waiting)
        if waiting >= _ROWS_AT_ONCE or waiting * target.shape[-1] >= _RESULTS_AT_ONCE:
            self.flush()

    @np.errstate(all="ignore")
    def flush(self) -> None:
        """Take in the rows that were waiting to make a product of an efficient size."""
        if not self._waiting:
            return
        x, y = (
            np.concat(parts).reshape(-1, *mean.shape).swapaxes(0, 1)
            for parts, mean in zip(
                zip(*self._waiting, strict=True), (self.input_mean, self.target_mean), strict=True
            )
        )
        self._waiting.clear()
        if self._layer.bias:
            # Chan's update: centre the new rows, and count the move of the means as one more.
            share = x.shape[1] / self.rows
            move = float(np.sqrt(share * (self.rows - x.shape[1])))
            for rows, mean in ((x, self.input_mean), (y, self.target_mean)):
                own = rows.mean(axis=1, dtype=np.float64).astype(np.float32)
                rows -= (own + (mean - own) * (move / rows.shape[1] ** 0.5))[:, None]
                mean += (own - mean) * share
        for group, (inputs, targets) in enumerate(zip(x, y, strict=True)):
            self.gram[group] += inputs.T @ inputs
            self.cross[group] += targets.T @ inputs
        if not np.isfinite(self.cross).all() or not np.isfinite(self.gram.trace(0, 1, 2)).all():
            raise invalid_argument(
                f"on these samples, the product with {self._layer.view.stored!r} meets NaN or "
                "overflows; check how they are scaled, or exclude that weight"
            )
