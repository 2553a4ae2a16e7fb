"""Seeded convolution problems, and a plain float64 loop that is their oracle."""

import itertools
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Case:
    """A forward convolution in NCHW and KCYX, with small whole numbers so that sums are exact."""

    x: np.ndarray
    w: np.ndarray
    groups: int
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    pad_start: tuple[int, ...]
    pad_end: tuple[int, ...]

    @property
    def attributes(self):
        """Those of an ONNX Conv or ConvTranspose."""
        return {
            "group": self.groups,
            "strides": list(self.stride),
            "dilations": list(self.dilation),
            "pads": [*self.pad_start, *self.pad_end],
        }


def whole_numbers(random, shape, density=1.0):
    values = random.integers(1, 5, shape) * random.choice([-1, 1], shape)
    return (values * (random.random(shape) < density)).astype(np.float32)


def random_case(seed, *, size=6, channels=3, density=1.0):
    """`size` bounds the side of a 2-D output, and `channels` those of a group."""
    random = np.random.default_rng(seed)
    rank = int(random.integers(1, 4))

    def sizes(low, high):
        return tuple(random.integers(low, high + 1, rank).tolist())

    filter, stride, dilation = sizes(1, 4 if rank < 3 else 2), sizes(1, 3), sizes(1, 2)
    pad_start, pad_end = sizes(0, 2), sizes(0, 2)
    spare = sizes(0, round(size ** (2 / rank)))
    spatial = [
        max((f - 1) * d + 1 - start - end, 1) + extra
        for f, d, start, end, extra in zip(filter, dilation, pad_start, pad_end, spare, strict=True)
    ]
    groups, batch = (int(random.choice([1, 1, 2, 3])) for _ in range(2))
    inputs, outputs = random.integers(1, channels + 1, 2)
    x = whole_numbers(random, (batch, groups * inputs, *spatial))
    w = whole_numbers(random, (groups * outputs, inputs, *filter), density)
    return Case(x, w, groups, stride, dilation, pad_start, pad_end)


def plain_loop(case):
    """Each output as the sum that defines it."""
    pads = [(0, 0), (0, 0), *zip(case.pad_start, case.pad_end, strict=True)]
    x, w = np.pad(case.x.astype(np.float64), pads), case.w.astype(np.float64)
    spans = [(f - 1) * d + 1 for f, d in zip(w.shape[2:], case.dilation, strict=True)]
    starts = [
        range(0, size - span + 1, stride)
        for size, span, stride in zip(x.shape[2:], spans, case.stride, strict=True)
    ]
    y = np.zeros((len(x), len(w), *map(len, starts)))
    for n, k, *position in itertools.product(*map(range, y.shape)):
        first = k // (len(w) // case.groups) * w.shape[1]
        window = (
            slice(start[at], start[at] + span, step)
            for start, at, span, step in zip(starts, position, spans, case.dilation, strict=True)
        )
        y[n, k, *position] = np.sum(x[n, first : first + w.shape[1], *window] * w[k])
    return y


def random_pooling(seed, *, size=6):
    """An input with many ties, and attributes for any of ONNX's windowed pooling operators."""
    random = np.random.default_rng(seed)
    rank = int(random.integers(1, 4))
    filter, dilation = random.integers(1, 5, rank), random.choice([1, 1, 2], rank)
    spare = random.integers(0, round(size ** (2 / rank)) + 1, rank)
    x = whole_numbers(random, (2, 3, *((filter - 1) * dilation + 1 + spare)))
    return x, {
        "kernel_shape": filter.tolist(),
        "dilations": dilation.tolist(),
        "strides": random.integers(1, 4, rank).tolist(),
        "pads": random.integers(0, np.tile(filter, 2)).tolist(),
        "ceil_mode": int(random.integers(2)),
    }
