"""Distils the original model into the pruned one, whose zeros stay where they are."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Mapping

import numpy as np
import torch

from ortlite.compress.agreement import Kind
from ortlite.compress.network import Network, Weights
from ortlite.compress.recovery.interpreter import Interpreter
from ortlite.compress.samples import Batch, Samples
from ortlite.framework.arrays import Array
from ortlite.framework.status import Error, StatusCode

RATE = 0.01  # a step's size, as a share of that of a typical weight of the same output feature
_WARM_UP = 0.05  # of the steps
_EPOCHS = 2
_FEWEST_STEPS = 300


@contextlib.contextmanager
def _guarded() -> Iterator[None]:
    """On a GPU, the quickest kernels add in an order that varies, so a seed would not repeat."""
    overrides = torch.cuda.is_available() and not torch.are_deterministic_algorithms_enabled()
    if overrides:
        torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    except torch.OutOfMemoryError:
        raise Error(StatusCode.OUT_OF_MEMORY, "recovery ran out of the GPU's memory") from None
    finally:
        if overrides:
            torch.use_deterministic_algorithms(False)


class Recovery:
    """Making one checks that every operator can be differentiated."""

    def __init__(self, network: Network) -> None:
        self._network = network
        self._device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        names = [name for layer in network.layers for name in (layer.name, layer.bias) if name]
        uses = [(layer, use) for layer in network.layers for use in layer.uses]
        # Where there is a stream of residuals, it has all that matters of the layers between.
        watched = [pair for pair in uses if pair[1].residual] or uses
        self._axes = {use.sum: layer.axis for layer, use in watched}
        self._outputs = [*self._axes, *network.ends]
        self._run = Interpreter(
            network.graph,
            names,
            self._outputs,
            self._device,
            narrow=_gains_from_bfloat16(self._device),
        )
        self._names = names

    @_guarded()
    def rehearse(self, batch: Batch) -> None:
        """Run the graph once, so that operands that PyTorch refuses show before the long work."""
        with torch.no_grad():
            self._run(batch.feeds)

    @_guarded()
    def __call__(
        self,
        weights: Weights,
        samples: Samples,
        kinds: Mapping[str, Kind],
        epochs: float | None,
        seed: int,
        report: Callable[[float], None],
    ) -> Weights:
        """Trained weights, with the same zeros."""
        constants = self._network.graph.constants
        teacher = {name: self._tensor(constants[name]) for name in self._names}
        start = {name: np.asarray(weights.get(name, constants[name])) for name in self._names}
        # The trained value is a weight over its scale, which is 0 where the weight must stay so.
        scales = {name: self._tensor(scale) for name, scale in _scales(self._network, start)}
        trained = {
            name: (self._tensor(start[name]) / scale).nan_to_num_(0, 0, 0).requires_grad_()
            for name, scale in scales.items()
        }

        def student() -> dict[str, torch.Tensor]:
            return {name: trained[name] * scale for name, scale in scales.items()}

        def loss(batch: Batch) -> torch.Tensor:
            with torch.no_grad():
                expected = self._run(batch.feeds | teacher)
            return self._distance(self._run(batch.feeds | student()), expected, batch, kinds)

        steps = math.ceil((epochs or _EPOCHS) * len(samples.batches()))
        steps = steps if epochs else max(steps, _FEWEST_STEPS)
        optimizer = torch.optim.Adam(trained.values(), RATE, (0.9, 0.99), eps=1e-12, fused=True)
        for step, batch in enumerate(itertools.islice(_endless(samples, seed), steps)):
            report(step / steps)
            rate = min((step + 1) / (_WARM_UP * steps), 1) * (1 - step / steps)
            optimizer.param_groups[0]["lr"] = RATE * rate
            optimizer.zero_grad()
            # A batch of a rare shape is small, and counts for less.
            (loss(batch) * batch.size).backward()
            optimizer.step()
        return {name: value.detach().cpu().numpy() + 0 for name, value in student().items()}

    def _distance(
        self,
        actual: list[torch.Tensor],
        expected: list[torch.Tensor],
        batch: Batch,
        kinds: Mapping[str, Kind],
    ) -> torch.Tensor:
        """The mean relative squared error of the layers, plus that of the outputs."""
        layers, ends = [], []
        for index, (name, new, old) in enumerate(zip(self._outputs, actual, expected, strict=True)):
            if new.shape != old.shape:  # as after a selection by score
                continue
            is_layer = index < len(self._axes)
            if is_layer and old.ndim > 1:
                new, old = (x.movedim(self._axes[name], -1) for x in (new, old))
            real = batch.real_positions(tuple(old.shape[:-1]))
            if not real.all():
                kept = self._tensor(real)[..., None]
                new, old = new.where(kept, 0), old.where(kept, 0)
            if not old.sum().isfinite():  # as where scores are masked
                new, old = (x.where(old.isfinite(), 0) for x in (new, old))
            if is_layer:
                layers.append(_relative_error(new, old))
                continue
            ends.append((_divergence if kinds.get(name) == "tokens" else _relative_error)(new, old))
            if kinds.get(name) == "embeddings" and old.ndim == 3:
                ends.append(_relative_error(new.sum(1), old.sum(1)))
        return sum(torch.stack(errors).mean() for errors in (layers, ends) if errors)

    def _tensor(self, array: object) -> torch.Tensor:
        return torch.from_numpy(np.array(array, order="C")).to(self._device)


def _relative_error(actual: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    error = torch.nn.functional.mse_loss(actual, expected, reduction="sum")
    return error / torch.linalg.vector_norm(expected).square().clamp(min=1e-20)


def _divergence(actual: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    new, old = (logits.flatten(0, -2).log_softmax(-1) for logits in (actual, expected))
    return torch.nn.functional.kl_div(new, old, reduction="batchmean", log_target=True)


def _scales(network: Network, weights: Weights) -> Iterator[tuple[str, Array]]:
    for layer in network.layers:
        matrices = layer.matrices(weights[layer.name])
        sizes = np.sqrt(np.square(layer.matrices(layer.weight)).mean(axis=2, keepdims=True))
        sizes = np.maximum(sizes, 0.01 * sizes.mean())
        yield layer.name, layer.from_matrices(sizes * (matrices != 0))
        if layer.bias:
            yield layer.bias, sizes.reshape(weights[layer.bias].shape)


def _endless(samples: Samples, seed: int) -> Iterator[Batch]:
    random = np.random.default_rng(seed)
    while True:
        batches = samples.shuffled(random).batches()
        yield from (batches[index] for index in random.permutation(len(batches)))


def _gains_from_bfloat16(device: torch.device) -> bool:
    """It halves the time on a processor with instructions for it, and is slow on others."""
    if device.type != "cpu" or not hasattr(torch.cpu, "get_capabilities"):
        return False
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))
