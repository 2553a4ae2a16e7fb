"""ONNX's Conv and ConvTranspose, as the loop counts of a convolution problem."""

from __future__ import annotations

from collections.abc import Sequence

from ortlite.framework.arrays import Shape
from ortlite.framework.status import invalid_argument
from ortlite.kernels.convolution_problem import LoopCounts, count_loops
from ortlite.kernels.windows import check_window_fits, onnx_axes, per_axis, split_padding

Ints = Sequence[int] | None


def lower_conv(
    x_shape: Shape,
    w_shape: Shape,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> LoopCounts:
    """Conv is ConvolutionForward on NCHW and KCYX."""
    _check_weight(x_shape, w_shape, kernel_shape, group)
    axes = onnx_axes(x_shape[2:], w_shape[2:], strides, dilations, pads, auto_pad)
    for number, axis in enumerate(axes):
        check_window_fits(axis, f"spatial dimension {number}")
    return count_loops({"input": x_shape, "weight": w_shape}, group, axes)


def lower_conv_transpose(
    x_shape: Shape,
    w_shape: Shape,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    output_padding: Ints = None,
    output_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> LoopCounts:
    """ConvTranspose is ConvolutionBackwardData: its result has the counts' `input_shape`."""
    _check_weight(x_shape, w_shape, kernel_shape, group)
    stated = onnx_axes(x_shape[2:], w_shape[2:], strides, dilations, pads, auto_pad)
    rank = len(stated)
    extras = per_axis("output_padding", output_padding, rank, 0)
    if output_shape and len(output_shape) == rank + 2:  # some exporters include N and C
        output_shape = output_shape[2:]
    wanted = per_axis("output_shape", output_shape, rank, 1) if output_shape else None
    axes = []
    for number, (axis, extra) in enumerate(zip(stated, extras, strict=True)):
        reached = (axis.input - 1) * axis.stride + axis.span
        start, size = axis.pad_start, reached + extra - axis.pad_start - axis.pad_end
        if wanted or auto_pad.startswith("SAME"):
            size = wanted[number] if wanted else axis.input * axis.stride
            start, _ = split_padding(reached + extra - size, auto_pad)
        if size < 1 or axis.input < 1:
            raise invalid_argument(
                f"an input of {axis.input} leaves no output along spatial dimension {number}"
            )
        axes.append(axis._replace(input=size, pad_start=start, pad_end=reached - start - size))
    return count_loops({"output": x_shape, "weight": w_shape}, group, tuple(axes))


def check_bias(shape: Shape, channels: int) -> None:
    if shape != (channels,):
        raise invalid_argument(f"the bias has shape {shape}, but there are {channels} channels")


def _check_weight(x_shape: Shape, w_shape: Shape, kernel_shape: Ints, group: int) -> None:
    if len(w_shape) != len(x_shape):
        raise invalid_argument(
            f"the input has rank {len(x_shape)}, but the weight has rank {len(w_shape)}"
        )
    if kernel_shape and tuple(kernel_shape) != w_shape[2:]:
        raise invalid_argument(
            f"kernel_shape is {list(kernel_shape)}, but the weight's filter is {list(w_shape[2:])}"
        )
    if group < 1:
        raise invalid_argument(f"group is {group}, but must be at least 1")
