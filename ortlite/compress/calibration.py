"""Takes samples through the original model and a changing copy, and sums up what layers see."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ortlite.compress.layers import Layer, Use
from ortlite.compress.network import Network
from ortlite.compress.samples import Batch
from ortlite.compress.stages import Stages, State
from ortlite.compress.sums import Sums
from ortlite.framework.arrays import Array
from ortlite.framework.rounding import divide_up

_FEWEST_SAMPLES = 32  # that a layer sees, however many rows each of them has
_MOST_BYTES = 1 << 30  # of activations that wait for the next layer


def original_stages(network: Network) -> Stages:
    """Stage k ends with layer k's first product. The last stage gives the network's ends."""
    firsts = [layer.uses[0] for layer in network.layers]
    goals = [[use.input, use.product, use.residual] for use in firsts]
    return Stages(network.graph, [*goals, network.ends])


def changed_stages(network: Network) -> Stages:
    """Stage k ends just before layer k's first product. Its constants may be replaced."""
    firsts = [layer.uses[0] for layer in network.layers]
    return Stages(network.with_weights({}), [[use.input, use.residual] for use in firsts])


class Calibration:
    """Serves the layers in order. Each takes only as many batches as give it enough rows.

    So the early layers of a convolutional network, whose activations are large, need few images.
    A batch waits where it was last needed, and catches up when it is needed again.
    """

    def __init__(
        self, original: Stages, changed: Stages | None, batches: Sequence[Batch], seed: int
    ) -> None:
        self._models = [original] if changed is None else [original, changed]
        self._batches = batches
        self._random = np.random.default_rng(seed)
        self._states: dict[int, list[State]] = {}

    def sums(self, index: int, layer: Layer, rows: int) -> Sums:
        """From the changed model's inputs to the original's results, over about `rows` rows."""
        sums, per_sample = Sums(layer, self._random), divide_up(rows, _FEWEST_SAMPLES)
        if len(layer.uses) > 1:
            return self._shared_sums(sums, layer, rows, per_sample)
        (use,) = layer.uses

        def add(states: list[State], batch: Batch) -> bool:
            sums.add(use, *_example(use, states[0].values, states[-1].values), batch, per_sample)
            return sums.rows >= rows

        self._visit(index, add)
        sums.flush()
        return sums

    def inputs(self, index: int, layer: Layer, rows: int) -> Array:
        """About that many rows of a MatMul's first input, without padding."""
        parts: list[Array] = []

        def add(states: list[State], batch: Batch) -> bool:
            x = states[-1].values[layer.uses[0].input]
            x = x[batch.real_positions(x.shape[:-1])]
            most = divide_up(rows, _FEWEST_SAMPLES // 2) * batch.size
            parts.append(x[self._random.choice(len(x), most, False)] if len(x) > most else x)
            return sum(map(len, parts)) >= rows

        self._visit(index, add)
        return np.concat(parts)

    def _visit(self, stage: int, is_enough: Callable[[list[State], Batch], bool]) -> None:
        """Bring batch after batch to that stage, and show it to `is_enough`."""
        held = 0
        for number, batch in enumerate(self._batches):
            states = self._advance(number, stage)
            held += sum(state.nbytes for state in states)
            if is_enough(states, batch) or held > _MOST_BYTES:
                break
        self._forget_excess()
        for model in self._models:
            model.release(stage)

    def _forget_excess(self) -> None:
        """A batch that is forgotten starts again from its inputs."""
        held = 0
        for number in sorted(self._states):
            if held > _MOST_BYTES:
                del self._states[number]
            else:
                held += sum(state.nbytes for state in self._states[number])

    def _advance(self, number: int, stage: int) -> list[State]:
        feeds = self._batches[number].feeds
        states = self._states.get(number) or [model.start(feeds) for model in self._models]
        pairs = zip(self._models, states, strict=True)
        self._states[number] = [model.advance(state, stage) for model, state in pairs]
        return self._states[number]

    def _shared_sums(self, sums: Sums, layer: Layer, rows: int, per_sample: int) -> Sums:
        """Later uses depend on the weight itself, so all are taken from the original model."""
        stages = Stages(self._models[0].graph, [[use.input, use.product] for use in layer.uses])
        for batch in self._batches:
            state = stages.start(batch.feeds)
            for index, use in enumerate(layer.uses):
                state = stages.advance(state, index)
                sums.add(use, state.values[use.input], state.values[use.product], batch, per_sample)
            if sums.rows >= rows * len(layer.uses):
                break
        sums.flush()
        return sums


def _example(use: Use, original: dict[str, Any], changed: dict[str, Any]) -> tuple[Array, Array]:
    """An input of the product, and the result that it should have."""
    target = original[use.product]
    if changed[use.input].shape != original[use.input].shape:  # as after a selection by score
        return original[use.input], target
    if use.residual and original[use.residual].shape == changed[use.residual].shape == target.shape:
        # The product also makes up for the error in what it is added to, which a mask makes -inf.
        with np.errstate(invalid="ignore"):
            error = original[use.residual] - changed[use.residual]
        target = target + np.where(np.isinf(original[use.residual]), 0, error)
    return changed[use.input], target
