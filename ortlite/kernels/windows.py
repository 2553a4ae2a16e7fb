"""The geometry of a sliding window, which every convolution and pooling kernel shares."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ortlite.framework.arrays import Array, Shape
from ortlite.framework.rounding import divide_up
from ortlite.framework.status import invalid_argument

Slices = tuple[slice, ...]

# Before it, ONNX Runtime's average takes an overhang for padding, unless `ceil_mode` is set.
UNCOUNTED_OVERHANG_OPSET = 19
_LARGEST = 2**30  # of an attribute, so that products of two stay within 64 bits


class Axis(NamedTuple):
    """A window that slides along one spatial dimension.

    At output `o`, tap `t` reads input `o * stride + t * dilation - pad_start`, or padding.
    """

    input: int
    filter: int
    stride: int = 1
    dilation: int = 1
    pad_start: int = 0
    pad_end: int = 0  # negative where the input goes on past the last window

    @property
    def span(self) -> int:
        """The distance that one window covers."""
        return (self.filter - 1) * self.dilation + 1

    @property
    def padded(self) -> int:
        return self.input + self.pad_start + self.pad_end

    @property
    def output(self) -> int:
        return (self.padded - self.span) // self.stride + 1

    def offset(self, tap: int) -> int:
        """The input that `tap` reads at output 0."""
        return tap * self.dilation - self.pad_start

    def overlaps(self) -> Iterator[tuple[int, slice, slice]]:
        """Each tap that reads more than padding, with the outputs and the inputs where it does."""
        first_tap = max(0, (self.pad_start - (self.output - 1) * self.stride) // self.dilation)
        last_tap = min(self.filter - 1, (self.pad_start + self.input - 1) // self.dilation)
        for tap in range(first_tap, last_tap + 1):
            offset = self.offset(tap)
            first = max(0, -(offset // self.stride))
            last = min(self.output - 1, (self.input - 1 - offset) // self.stride)
            if first <= last:
                start, stop = first * self.stride + offset, last * self.stride + offset + 1
                yield tap, slice(first, last + 1), slice(start, stop, self.stride)

    def rounded_up(self) -> Axis:
        """With one more window if inputs are left over, unless it would start in the padding."""
        spare = -(self.padded - self.span) % self.stride
        longer = self._replace(pad_end=self.pad_end + spare)
        last_start = (longer.output - 1) * self.stride - self.pad_start
        if last_start < self.input:
            return longer
        return longer._replace(pad_end=longer.pad_end - self.stride)


def overlaps(axes: Sequence[Axis]) -> Iterator[tuple[Shape, Slices, Slices]]:
    """`Axis.overlaps` in several dimensions, with the taps in row-major order."""
    for combination in itertools.product(*(axis.overlaps() for axis in axes)):
        taps, outputs, inputs = zip(*combination, strict=True)
        yield taps, outputs, inputs


def per_axis(name: str, values: Sequence[int] | None, count: int, least: int) -> Shape:
    """A checked list of `count` integers. When it is absent, each is `least`."""
    if values is None or len(values) == 0:
        return (least,) * count
    if len(values) != count:
        raise invalid_argument(f"{name} {list(values)} has {len(values)} entries, not {count}")
    if not all(isinstance(value, int) and value >= least for value in values):
        raise invalid_argument(f"{name} {list(values)} must be integers of at least {least}")
    if max(values) > _LARGEST:
        raise invalid_argument(f"{name} {list(values)} must be at most {_LARGEST}")
    return tuple(values)


def split_padding(total: int, auto_pad: str) -> tuple[int, int]:
    """Halve `total`. An odd one goes to the end for SAME_UPPER, and otherwise to the start."""
    total = max(total, 0)
    start = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
    return start, total - start


def onnx_axes(
    spatial: Sequence[int],
    kernel_shape: Sequence[int],
    strides: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    auto_pad: str = "NOTSET",
) -> tuple[Axis, ...]:
    """The windows that ONNX's attributes describe, over an input of size `spatial`."""
    rank = len(spatial)
    if rank == 0:
        raise invalid_argument("the input needs a batch, a channel and a spatial dimension")
    if len(kernel_shape) == 0:
        raise invalid_argument(f"kernel_shape is empty, but needs {rank} entries")
    if auto_pad not in ("", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"):
        raise invalid_argument(
            f"auto_pad is {auto_pad!r}; use NOTSET, VALID, SAME_UPPER or SAME_LOWER"
        )
    pads = per_axis("pads", None if auto_pad == "VALID" else pads, 2 * rank, 0)
    axes = map(
        Axis,
        spatial,
        per_axis("kernel_shape", kernel_shape, rank, 1),
        per_axis("strides", strides, rank, 1),
        per_axis("dilations", dilations, rank, 1),
        pads[:rank],
        pads[rank:],
    )
    if auto_pad.startswith("SAME"):
        return tuple(_same(axis, auto_pad) for axis in axes)
    return tuple(axes)


def _same(axis: Axis, auto_pad: str) -> Axis:
    windows = divide_up(axis.input, axis.stride)
    start, end = split_padding((windows - 1) * axis.stride + axis.span - axis.input, auto_pad)
    return axis._replace(pad_start=start, pad_end=end)


def pooling_axes(axes: Sequence[Axis], ceil_mode: int) -> tuple[Axis, ...]:
    """Apply `ceil_mode`. As in ONNX Runtime, it always holds for a window larger than the input.

    So one that overhangs by less than a stride gives one output, and by less than two, none.
    """
    rounded = [axis.rounded_up() if ceil_mode or axis.output < 1 else axis for axis in axes]
    for number, axis in enumerate(axes):
        if rounded[number].output < 0:
            check_window_fits(axis, f"spatial dimension {number}")
    return tuple(rounded)


def window_sizes(stated: Sequence[Axis], axes: Sequence[Axis], count_padding: int) -> Array:
    """What an average divides by: the taps of each window that are inside, and at least 1.

    What `axes` add to the `stated` padding never counts.
    """
    sizes = np.ones((), np.int64)
    for axis, outputs in zip(stated, (axis.output for axis in axes), strict=True):
        low = 0 if count_padding else axis.pad_start
        high = axis.padded if count_padding else axis.pad_start + axis.input
        starts = np.arange(outputs) * axis.stride
        first = np.maximum(-((starts - low) // axis.dilation), 0)
        last = np.minimum((high - 1 - starts) // axis.dilation, axis.filter - 1)
        sizes = np.multiply.outer(sizes, np.maximum(last - first + 1, 1))
    return sizes


def check_window_fits(axis: Axis, dimension: str) -> None:
    if axis.output < 1:
        raise invalid_argument(
            f"the filter covers {axis.span} along {dimension}, but the input has only "
            f"{axis.padded} there, padding included"
        )
