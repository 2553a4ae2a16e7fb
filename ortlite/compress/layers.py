"""A product with a weight, seen as a matrix that turns rows of features into rows of results."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ortlite.compress.views import View
from ortlite.framework.arrays import Array
from ortlite.graph.ir import Node
from ortlite.kernels.windows import onnx_axes


@dataclass(frozen=True, eq=False)
class Use:
    """A MatMul or Conv without a bias. `residual` is what its biased result is then added to."""

    node: Node
    input: str
    bias: str = ""
    residual: str = ""
    sum: str = ""  # the result with the bias and the residual

    @property
    def product(self) -> str:
        return self.node.outputs[0]


@dataclass(frozen=True, eq=False)
class Layer:
    """A weight, and the products that share it. All use it in the same way."""

    name: str
    weight: Array
    view: View
    uses: tuple[Use, ...]

    @property
    def bias(self) -> str:
        """The constant that may be fitted together with the weight, if there is one."""
        return self.uses[0].bias if len(self.uses) == 1 else ""

    @property
    def axis(self) -> int:
        """Where the features are, in the input and in the result."""
        node = self.uses[0].node
        if node.op_type == "Conv":
            return 1 - self.weight.ndim
        return -1 if node.inputs[1] == self.name else -2

    @property
    def features(self) -> int:
        return int(self.matrices(self.weight).shape[2])

    def matrices(self, weight: Array) -> Array:
        """`weight` as [groups, results, features]."""
        node = self.uses[0].node
        if node.op_type == "Conv":
            groups = node.attributes.get("group", 1)
            return weight.reshape(groups, len(weight) // groups, -1)
        matrix = weight.reshape(1, *weight.shape[-2:])
        return matrix.mT if self.axis == -1 else matrix

    def from_matrices(self, matrices: Array) -> Array:
        weight = np.empty(self.weight.shape, np.float32)
        self.matrices(weight)[...] = matrices
        return weight

    def by_position(self, value: Array) -> Array:
        """An input of a MatMul, or any result, with its features last."""
        return np.moveaxis(value, self.axis, -1) if value.ndim > 1 else value[None]

    def input_rows(self, use: Use, x: Array, positions: tuple[Array, ...]) -> Array:
        """What the weight multiplies at those positions of the result: [rows, all features]."""
        x = self.by_position(x)
        if use.node.op_type != "Conv":
            return x.reshape((1,) * (len(positions) + 1 - x.ndim) + x.shape)[positions]
        names = ("strides", "dilations", "pads", "auto_pad")
        geometry = {name: use.node.attributes[name] for name in use.node.attributes.keys() & names}
        axes = onnx_axes(x.shape[1:-1], self.weight.shape[2:], **geometry)
        padded = np.pad(x, [(0, 0), *((axis.pad_start, axis.pad_end) for axis in axes), (0, 0)])
        taps = np.indices(self.weight.shape[2:]).reshape(len(axes), 1, -1)
        places = (
            position[:, None] * axis.stride + tap * axis.dilation
            for axis, position, tap in zip(axes, positions[1:], taps, strict=True)
        )
        patches: Array = padded[(positions[0][:, None], *places)]
        return patches.mT.reshape(len(patches), -1)
