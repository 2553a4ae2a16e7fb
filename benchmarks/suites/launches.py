"""How many kernels a run launches on an OpenCL device, and whether it agrees with ONNX Runtime."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from unittest import mock

import ortlite
from benchmarks import convolutional, models
from benchmarks.device_models import PROVIDERS, driver_of
from benchmarks.figures import Figure
from ortlite.tools.bench.agreement import relative_error
from ortlite.tools.bench.engines import Feeds


def launches(model: Callable[[float], Path], feeds: Sequence[Feeds], at_most: int) -> Figure:
    """The most for any of the feeds, at 90% zeros."""
    import onnxruntime

    driver, path = driver_of("opencl"), model(0.9)
    ours = ortlite.InferenceSession(path, providers=[PROVIDERS["opencl"]])
    theirs = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    counts, errors = [], []
    for each in feeds:
        with mock.patch.object(driver, "launch", wraps=driver.launch) as launch:
            errors.append(relative_error(ours.run(None, each), theirs.run(None, each)))
        counts.append(launch.call_count)
    note = f"{', '.join(map(str, counts))} at {len(feeds)} shapes"
    return Figure(max(counts), "launches", None, at_most, note, max(errors), tolerance=5e-4)


_TOKENS = [models.token_feeds(*shape) for shape in [(1, 128), (2, 19), (3, 70), (1, 1), (8, 33)]]
_IMAGES = [convolutional.image_feeds(*shape) for shape in [(1, 224), (2, 97), (3, 64)]]

CASES = {
    "minilm": functools.partial(launches, models.minilm, _TOKENS, 70),
    "resnet": functools.partial(launches, convolutional.resnet, _IMAGES, 65),
}
