"""What the passes for quantised models agree on: which products stay in integers, and codes."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ortlite.framework.sparse_tensor import SparseTensor
from ortlite.graph.ir import Graph, Node
from ortlite.optimizer.rewriting import is_dense

# Integer kernels pack a weight from its dense form, which must be small or not too empty.
_SMALL_WEIGHT, _ELEMENTS_PER_ENTRY = 1 << 24, 256
_MOST_AXES = 5  # of a convolution's weight


@dataclass(eq=False, kw_only=True)
class CodesNode(Node):
    """A Clip whose float32 results are whole numbers that `dtype` holds."""

    dtype: np.dtype[Any]


def is_bytes(name: str, graph: Graph) -> bool:
    """Whether it is a tensor of int8 or uint8."""
    described = graph.type_of(name)
    return described.is_tensor and described.dtype in (np.int8, np.uint8)


def suits_integers(
    op_type: str, inputs: Sequence[str], attributes: Mapping[str, Any], graph: Graph
) -> bool:
    """Whether a MatMulInteger or ConvInteger is one of computed codes and a constant weight.

    The codes must have one zero point, and the weight one, or one for each output.
    """
    x, name, x_zero, zero = (*inputs, "", "")[:4]
    weight = graph.constants.get(name)
    if weight is None or x in graph.constants or not weight.size or not is_dense(x, graph):
        return False
    if not is_bytes(x, graph) or not is_bytes(name, graph):
        return False
    if op_type == "MatMulInteger":
        fits, outputs = weight.ndim == 2, weight.shape[-1:]
    else:  # A group has too few weights for a tile, and a depthwise one is a stencil.
        fits = 2 < weight.ndim <= _MOST_AXES and attributes.get("group", 1) == 1
        outputs = weight.shape[:1]
    if isinstance(weight, SparseTensor):
        fits &= math.prod(weight.shape) <= max(_SMALL_WEIGHT, _ELEMENTS_PER_ENTRY * weight.nnz)
    if x_zero:
        fits &= graph.type_of(x_zero).shape in ((), (1,)) and is_dense(x_zero, graph)
    if zero:
        stored = graph.constants.get(zero)
        fits &= stored is not None and stored.shape in ((), (1,), outputs)
    return fits
