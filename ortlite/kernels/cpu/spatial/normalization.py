"""InstanceNormalization, which is also how PyTorch exports GroupNorm."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ortlite.kernels.cpu.binder import Binder
from ortlite.kernels.cpu.elementwise.operation import Elementwise
from ortlite.kernels.cpu.operation import InputAxes, Operation
from ortlite.kernels.cpu.spatial.operation import batch_axis
from ortlite.plan.expression import Expression
from ortlite.plan.views import UnbindableError, View


class InstanceNormalization(Operation):
    """A LayerNormalization of each flattened plane, with a scale and a bias for each channel."""

    def __init__(self, expression: Expression) -> None:
        self._normalize = Elementwise(expression)

    def input_axes(self, ranks: Sequence[int], axis: int) -> InputAxes:
        return [batch_axis(ranks[0], axis), None, None]

    def bind(self, binder: Binder, inputs: Sequence[View], *, leaves: bool) -> View:
        x, *vectors = inputs
        if x.ndim < 3 or any(vector.shape != x.shape[1:2] for vector in vectors):
            raise UnbindableError("the scale and the bias need a value for each channel")
        planes = binder.reshape(x, (*x.shape[:2], math.prod(x.shape[2:])))
        columns = [binder.reshape(vector, (x.shape[1], 1)) for vector in vectors]
        result = self._normalize.bind(binder, [planes, *columns], leaves=leaves)
        return binder.reshape(result, x.shape)
