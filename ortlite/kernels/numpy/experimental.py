"""Operators that ONNX dropped after opset 9. Older models have them, and ONNX Runtime runs them."""

from collections.abc import Sequence

import numpy as np

from ortlite.framework.arrays import Array
from ortlite.kernels.numpy.activations import softplus
from ortlite.kernels.numpy.common import spread, widened
from ortlite.kernels.numpy.shapes import slice_of
from ortlite.kernels.registry import kernel


@kernel("Affine")
@widened
def affine(x: Array, *, alpha: float = 1.0, beta: float = 0.0) -> Array:
    return alpha * x + beta


@kernel("Scale")
@widened
def scaled(x: Array, *, scale: float = 1.0) -> Array:
    return scale * x


@kernel("ImageScaler")
@widened
def image_scaler(x: Array, *, scale: float = 1.0, bias: Array | None = None) -> Array:
    if x.ndim != 4 or (bias is not None and bias.shape != x.shape[1:2]):
        raise ValueError("it needs [batch, channels, height, width], and a bias for each channel")
    return scale * x if bias is None else scale * x + spread(bias.astype(x.dtype), 1, x.ndim)


@kernel("ScaledTanh")
@widened
def scaled_tanh(x: Array, *, alpha: float, beta: float) -> Array:
    return alpha * np.tanh(beta * x)


@kernel("ParametricSoftplus")
@widened
def parametric_softplus(x: Array, *, alpha: float, beta: float) -> Array:
    return alpha * softplus(beta * x)


@kernel("Crop")
def crop(x: Array, *, border: Sequence[int], scale: Sequence[int] = ()) -> Array:
    """`border` is left, top, right and bottom. `scale`, if given, is the height and width kept."""
    if x.ndim != 4 or len(border) != 4 or len(scale) not in (0, 2):
        raise ValueError("it needs [batch, channels, height, width], 4 borders and 0 or 2 sizes")
    (height, width), (left, top, right, bottom) = x.shape[2:], border
    rows, columns = scale or (height - top - bottom, width - left - right)
    if min(*border, rows, columns) < 0 or top + rows > height or left + columns > width:
        raise ValueError(f"border {list(border)} and scale {list(scale)} do not fit the image")
    return x[:, :, top : top + rows, left : left + columns]


@kernel("DynamicSlice")
def dynamic_slice(x: Array, starts: Array, ends: Array, axes: Array | None = None) -> Array:
    return slice_of(x, starts, ends, axes)
