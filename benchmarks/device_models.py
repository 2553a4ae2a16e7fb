"""Whole models with seeded weights on a device, beside PyTorch's dense ones."""

import copy
import functools
import statistics
import time
from collections.abc import Callable

import numpy as np

import ortlite
from benchmarks.cache import UnavailableError
from benchmarks.export import export
from benchmarks.figures import Figure
from benchmarks.models import token_feeds
from ortlite.devices.discovery import get_driver
from ortlite.devices.driver import Driver
from ortlite.tools.bench.agreement import relative_error
from ortlite.tools.pruning import prune_by_magnitude

PROVIDERS = {"cuda": "CUDAExecutionProvider", "opencl": "OpenCLExecutionProvider"}
ROUNDS = 15
# A class of transformers, and what differs from its default configuration.
ARCHITECTURES = {
    "bert": ("Bert", {}),
    "resnet": ("ResNet", {}),
    "small-bert": ("Bert", {"hidden_size": 96, "intermediate_size": 192, "num_hidden_layers": 2}),
    "small-resnet": ("ResNet", {"hidden_sizes": [32, 64], "depths": [1, 1]}),
}
OUTPUT = "last_hidden_state"


def driver_of(kind: str) -> Driver:
    try:
        return get_driver(ortlite.Device(kind))
    except ortlite.Error as error:
        raise UnavailableError(str(error)) from None


def _feeds(name: str, batch: int) -> dict[str, np.ndarray]:
    if ARCHITECTURES[name][0] == "Bert":
        return token_feeds(batch, 128)
    images = np.random.default_rng(0).standard_normal((batch, 3, 224, 224), np.float32)
    return {"pixel_values": images}


@functools.lru_cache(maxsize=1)
def _engines(kind: str, name: str, zeros: float):
    """A PyTorch module with pruned weights, and a session of its export."""
    try:
        import torch
        import transformers
    except ImportError as error:
        raise UnavailableError(f'{error}; run pip install ".[benchmark]"') from error
    family, changes = ARCHITECTURES[name]
    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(**changes)
    module = getattr(transformers, f"{family}Model")(config).eval()
    for layer in module.modules():
        if isinstance(layer, torch.nn.Linear | torch.nn.Conv2d):
            weight = layer.weight.detach().numpy()
            kept = prune_by_magnitude(weight, zeros)
            weight[...] = kept * (np.linalg.norm(weight) / np.linalg.norm(kept))
            if layer.bias is not None:  # Seeded biases start as zeros, which would be dropped.
                torch.nn.init.normal_(layer.bias, std=0.02)
    model = export(module, _feeds(name, 2), [OUTPUT], {0: "batch"})
    return module, ortlite.InferenceSession(model, providers=[PROVIDERS[kind]])


def median_seconds(rounds: int, *functions: Callable[[], object]) -> list[float]:
    """The functions take turns. Each must wait for its device."""
    times: list[list[float]] = [[] for _ in functions]
    for _ in range(rounds + 2):
        for function, own in zip(functions, times, strict=True):
            start = time.perf_counter()
            function()
            own.append(time.perf_counter() - start)
    return [statistics.median(own[2:]) for own in times]


def beside_pytorch(
    kind: str, name: str, batch: int, zeros: float = 0.9, at_least: float | None = None
) -> Figure:
    """By the clock, from feeds on the host to a result on the device. PyTorch is eager."""
    driver = driver_of(kind)
    module, session = _engines(kind, name, zeros)
    import torch

    there = "cuda" if kind == "cuda" and torch.cuda.is_available() else "cpu"
    feeds = _feeds(name, batch)

    def ours():
        (result,) = session.run(None, feeds, output_device=kind)
        driver.synchronize()
        return result

    def peer(dtype, tf32):
        twin = copy.deepcopy(module).to(there, dtype)

        @torch.inference_mode()
        def run():
            torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = tf32
            inputs = {key: torch.from_numpy(value).to(there) for key, value in feeds.items()}
            inputs = {key: x.to(dtype) if x.is_floating_point() else x for key, x in inputs.items()}
            result = twin(**inputs)[OUTPUT]
            getattr(torch, there).synchronize()
            return result

        return run

    peers = {"float32": peer(torch.float32, False)}
    if there == "cuda":
        peers |= {"TF32": peer(torch.float32, True), "float16": peer(torch.float16, False)}
    error = relative_error(
        ortlite.to_device(ours(), "cpu").numpy(), peers["float32"]().cpu().numpy()
    )
    rounds = 1 if driver.is_cpu else ROUNDS  # PoCL's times say nothing of a GPU's.
    own, *others = median_seconds(rounds, ours, *peers.values())
    times = ", ".join(f"{key} {time * 1e3:.3g}" for key, time in zip(peers, others, strict=True))
    note = f"{own * 1e3:.3g} ms against, on {there}, {times}"
    return Figure(others[0] / own, "× PyTorch", at_least, note=note, error=error, tolerance=5e-4)
