"""ONNX's operators in PyTorch, for the nodes that gradients pass through.

As with NumPy kernels, inputs come by position and attributes by keyword. A parameter annotated
`Ints` is a list, whether the opset has it as an input or as an attribute, and `Host` is an ndarray.
The keywords `opset`, `output_count` and `numpy_kernel` are filled in for a function that has them.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ortlite.framework.element_types import DTYPES
from ortlite.kernels.onnx_convolution import lower_conv_transpose
from ortlite.kernels.windows import (
    UNCOUNTED_OVERHANG_OPSET,
    Axis,
    onnx_axes,
    pooling_axes,
    window_sizes,
)

Ints: TypeAlias = Any
Host: TypeAlias = Any


def _variadic(combine: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    return lambda *operands: functools.reduce(combine, operands)


def _reduction(reduce: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def apply(
        x: Tensor, axes: Ints = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Tensor:
        if not axes and noop_with_empty_axes:
            return reduce(x[None], dim=0)
        return reduce(x, dim=tuple(axes or range(x.ndim)), keepdim=bool(keepdims))

    return apply


def _softmax(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def apply(x: Tensor, *, opset: int, axis: int | None = None) -> Tensor:
        if opset >= 13:
            return function(x, -1 if axis is None else axis)
        return function(flatten(x, axis=1 if axis is None else axis), 1).reshape(x.shape)

    return apply


def cast(x: Tensor, *, to: int, **_: Any) -> Tensor:
    return x.to(getattr(torch, DTYPES[to].name))


def clip(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    x = x if min is None else x.clamp(min=min)
    return x if max is None else x.clamp(max=max)


def dropout(x: Tensor, *_: Any, **__: Any) -> Tensor:
    return x


def expand(x: Tensor, shape: Ints) -> Tensor:
    return x.expand(torch.broadcast_shapes(x.shape, shape))


def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


def gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis %= x.ndim
    rows = x.index_select(axis, indices.reshape(-1) % x.shape[axis])
    return rows.reshape(*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])


def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return x.gather(axis, indices.long() % x.shape[axis])


def reshape(x: Tensor, shape: Ints, *, allowzero: int = 0) -> Tensor:
    return x.reshape([size if size or allowzero else x.shape[i] for i, size in enumerate(shape)])


def slice_(x: Tensor, starts: Ints, ends: Ints, axes: Ints = None, steps: Ints = None) -> Tensor:
    count = len(starts)
    for start, end, axis, step in zip(
        starts, ends, axes or range(count), steps or [1] * count, strict=True
    ):
        if step < 0:
            chosen = range(x.shape[axis])[max(start, -x.shape[axis]) : end : step]
            x = x.index_select(axis, torch.tensor(chosen, dtype=torch.int64, device=x.device))
        else:
            x = x[(slice(None),) * (axis % x.ndim) + (slice(start, end, step),)]
    return x


def split(
    x: Tensor, split: Ints = None, *, output_count: int, axis: int = 0, num_outputs: int = 0
) -> tuple[Tensor, ...]:
    return tuple(x.split(split or math.ceil(x.shape[axis] / output_count), axis))


def squeeze(x: Tensor, axes: Ints = None) -> Tensor:
    return x.squeeze(axes) if axes else x.squeeze()


def tile(x: Tensor, repeats: Ints) -> Tensor:
    return x.tile(repeats)


def unsqueeze(x: Tensor, axes: Ints) -> Tensor:
    for axis in sorted(axis % (x.ndim + len(axes)) for axis in axes):
        x = x.unsqueeze(axis)
    return x


def pad(
    x: Tensor, pads: Ints, value: Host = None, axes: Ints = None, *, mode: str = "constant"
) -> Tensor:
    axes = axes or range(x.ndim)
    for axis, before, after in zip(axes, pads, pads[len(axes) :], strict=False):
        axis %= x.ndim
        if mode == "constant" or min(before, after) < 0:
            widths = [0, 0] * (x.ndim - 1 - axis) + [before, after]
            x = functional.pad(x, widths, value=0 if value is None else np.ravel(value)[0].item())
        elif before or after:
            sources = np.pad(np.arange(x.shape[axis]), (before, after), mode)  # type: ignore[call-overload]
            x = x.index_select(axis, torch.as_tensor(sources, device=x.device))
    return x


def resize(
    x: Tensor, *operands: Host, numpy_kernel: Callable[..., Any], **attributes: Any
) -> Tensor:
    """Nearest only. The NumPy kernel, given each element's position, says where it goes."""
    positions = np.arange(x.numel()).reshape(x.shape)
    return gather(x.flatten(), torch.tensor(numpy_kernel(positions, *operands)[0], device=x.device))


def layer_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    y = functional.layer_norm(x, x.shape[axis:], eps=epsilon)
    return y * scale if bias is None else torch.addcmul(bias, y, scale)


def rms_normalization(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    return functional.rms_norm(x, x.shape[axis:], eps=epsilon) * scale


def batch_normalization(
    x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, **attributes: Any
) -> Tensor:
    epsilon = attributes.get("epsilon", 1e-5)
    return functional.batch_norm(x, mean, variance, scale, bias, eps=epsilon)


def _padded(x: Tensor, axes: tuple[Axis, ...], value: float = 0.0) -> Tensor:
    widths = [width for axis in reversed(axes) for width in (axis.pad_start, axis.pad_end)]
    return functional.pad(x, widths, value=value) if any(widths) else x


def _spatial(name: str, x: Tensor) -> Any:
    return getattr(functional, f"{name}{x.ndim - 2}d")


def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    group: int = 1,
    kernel_shape: Ints = None,
    **geometry: Any,
) -> Tensor:
    axes = onnx_axes(x.shape[2:], weight.shape[2:], **geometry)
    padding = [axis.pad_start for axis in axes]
    if padding != [axis.pad_end for axis in axes]:
        x, padding = _padded(x, axes), [0] * len(axes)
    strides, dilations = [axis.stride for axis in axes], [axis.dilation for axis in axes]
    return _spatial("conv", x)(x, weight, bias, strides, padding, dilations, group)


def conv_transpose(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, **attributes: Any
) -> Tensor:
    axes = lower_conv_transpose(tuple(x.shape), tuple(weight.shape), **attributes).axes
    strides, dilations = [axis.stride for axis in axes], [axis.dilation for axis in axes]
    y = _spatial("conv_transpose", x)(
        x, weight, None, strides, 0, 0, attributes.get("group", 1), dilations
    )
    y = functional.pad(y, [-cut for a in reversed(axes) for cut in (a.pad_start, a.pad_end)])
    return y if bias is None else y + bias.reshape(-1, *[1] * len(axes))


def max_pool(x: Tensor, *, ceil_mode: int = 0, storage_order: int = 0, **geometry: Any) -> Tensor:
    axes = pooling_axes(onnx_axes(x.shape[2:], **geometry), ceil_mode)
    sizes, strides, dilations = zip(*((a.filter, a.stride, a.dilation) for a in axes), strict=True)
    return _spatial("max_pool", x)(_padded(x, axes, -math.inf), sizes, strides, 0, dilations)


def average_pool(
    x: Tensor, *, opset: int, ceil_mode: int = 0, count_include_pad: int = 0, **geometry: Any
) -> Tensor:
    stated = onnx_axes(x.shape[2:], **geometry)
    axes = pooling_axes(stated, ceil_mode)
    if opset < UNCOUNTED_OVERHANG_OPSET and not ceil_mode:
        stated = axes
    sizes, strides, dilations = zip(*((a.filter, a.stride, a.dilation) for a in axes), strict=True)
    ones = x.new_ones((x.shape[1], 1, *sizes))
    sums = _spatial("conv", x)(_padded(x, axes), ones, None, strides, 0, dilations, x.shape[1])
    return sums / x.new_tensor(window_sizes(stated, axes, count_include_pad))


_SAME_NAME = (
    "Abs Add Cos Div Erf Exp Log MatMul Mul Neg Pow Reciprocal Relu Sigmoid Sin Sqrt Sub Tanh"
)

OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: getattr(torch, name.lower()) for name in _SAME_NAME.split()},
    "AveragePool": average_pool,
    "BatchNormalization": batch_normalization,
    "Cast": cast,
    "CastLike": lambda x, like, **_: x.to(like.dtype),
    "Clip": clip,
    "Concat": lambda *parts, axis: torch.cat(parts, axis),
    "Conv": conv,
    "ConvTranspose": conv_transpose,
    "Dropout": dropout,
    "Einsum": lambda *operands, equation: torch.einsum(equation, *operands),
    "Elu": lambda x, alpha=1.0: functional.elu(x, alpha),
    "Expand": expand,
    "Flatten": flatten,
    "Gather": gather,
    "GatherElements": gather_elements,
    "Gelu": functional.gelu,
    "GlobalAveragePool": lambda x: x.mean(tuple(range(2, x.ndim)), keepdim=True),
    "GlobalMaxPool": lambda x: x.amax(tuple(range(2, x.ndim)), keepdim=True),
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: (alpha * x + beta).clamp(0, 1),
    "HardSwish": functional.hardswish,
    "Identity": lambda x: x,
    "InstanceNormalization": lambda x, scale, bias, epsilon=1e-5: functional.instance_norm(
        x, weight=scale, bias=bias, eps=epsilon
    ),
    "LayerNormalization": layer_normalization,
    "LeakyRelu": lambda x, alpha=0.01: functional.leaky_relu(x, alpha),
    "LogSoftmax": _softmax(torch.log_softmax),
    "LpNormalization": lambda x, axis=-1, p=2: functional.normalize(x, p, axis),
    "Max": _variadic(torch.maximum),
    "MaxPool": max_pool,
    "Min": _variadic(torch.minimum),
    "Mish": functional.mish,
    "PRelu": lambda x, slope: torch.where(x < 0, x * slope, x),
    "Pad": pad,
    "RMSNormalization": rms_normalization,
    "ReduceL2": _reduction(torch.linalg.vector_norm),
    "ReduceMax": _reduction(torch.amax),
    "ReduceMean": _reduction(torch.mean),
    "ReduceMin": _reduction(torch.amin),
    "ReduceSum": _reduction(torch.sum),
    "Reshape": reshape,
    "Resize": resize,
    "Slice": slice_,
    "Softmax": _softmax(torch.softmax),
    "Softplus": functional.softplus,
    "Split": split,
    "Squeeze": squeeze,
    "Sum": _variadic(torch.add),
    "Swish": lambda x, alpha=1.0: x * torch.sigmoid(alpha * x),
    "Tile": tile,
    "Transpose": lambda x, perm=None: x.permute(perm or list(range(x.ndim))[::-1]),
    "Unsqueeze": unsqueeze,
    "Where": torch.where,
}
