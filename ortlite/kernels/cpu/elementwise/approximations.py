"""The vector functions of the fused kernels, applied to a whole array."""

from __future__ import annotations

import numpy as np

from ortlite.codegen import functions
from ortlite.codegen.builder import Code
from ortlite.codegen.jit import generated
from ortlite.framework.arrays import Array


def approximate(name: str, x: Array) -> Array:
    """The function of that name in `codegen.functions`, of a float32 array."""
    result = np.empty(x.shape, np.float32)
    _apply(name)(np.ascontiguousarray(x, np.float32), result, x.size)
    return result


@generated
def _apply(code: Code, name: str) -> None:
    source, target, count = code.floats(), code.floats(), code.integer()
    function = getattr(functions, name)
    for offset, mask in code.vectors(count):
        (target + offset).store(function((source + offset).load(code.lanes, mask)), mask)
