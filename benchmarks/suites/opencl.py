"""Small models on an OpenCL device. On PoCL, only their agreement with PyTorch means anything."""

import functools

from benchmarks.device_models import beside_pytorch

CASES = {
    name: functools.partial(beside_pytorch, "opencl", name, 1)
    for name in ("small-bert", "small-resnet")
}
