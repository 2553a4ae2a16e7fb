"""Greedy suppression of boxes: each candidate meets the survivors so far, a vector at a time."""

from __future__ import annotations

import numpy as np

from ortlite.codegen.builder import Code
from ortlite.codegen.jit import generated
from ortlite.codegen.target import current_target
from ortlite.framework.arrays import Array

_FIELDS = 5  # of a box: its low corner, its high corner and its area


def survivors(boxes: Array, candidates: Array, most: int, overlap: float) -> Array:
    """The first `most` of the `candidates`, rows of `boxes`, that no earlier survivor overlaps.

    The candidates must be in range.
    """
    if boxes.dtype != np.float32 or boxes.shape[1:] != (_FIELDS,):
        raise ValueError(f"the suppression kernel cannot take {boxes.dtype} {boxes.shape}")
    most = min(most, len(candidates))
    # A survivor of NaN overlaps nothing, so whole vectors can be read.
    kept = np.full((_FIELDS, most + current_target().lanes), np.nan, np.float32)
    chosen, limit = np.full(most, -1, np.int64), np.array([overlap], np.float32)
    order = np.ascontiguousarray(candidates, np.int64)
    _suppress()(np.ascontiguousarray(boxes), order, len(order), limit, most, chosen, kept)
    return np.asarray(chosen[chosen >= 0])


@generated
def _suppress(code: Code) -> None:
    boxes, candidates, count = code.floats(), code.integers(), code.integer()
    limit, most, chosen, kept = code.floats()[0], code.integer(), code.integers(), code.floats()
    fields = [kept + (most + code.lanes) * n for n in range(_FIELDS)]
    seen, found = code.variable(code.constant(0)), code.variable(code.constant(0))
    with code.repeat() as finish:
        finish((seen.get() >= count) | (found.get() >= most))
        number = candidates[seen.get()]
        box = [boxes[number * _FIELDS + n] for n in range(_FIELDS)]
        own, at = [code.vector(each) for each in box], code.variable(code.constant(0))
        with code.repeat() as leave:
            leave(at.get() >= found.get())
            other = [(field + at.get()).load(code.lanes) for field in fields]
            height, width = (
                (own[n + 2].at_most(other[n + 2]) - own[n].at_least(other[n])).at_least(0.0)
                for n in range(2)
            )
            shared = height.rounded_product(width)
            leave((shared / (own[4] + other[4] - shared) > limit).bits() > 0)
            at.set(at.get() + code.lanes)
        with code.when(at.get() >= found.get()):
            chosen[found.get()] = number
            for field, value in zip(fields, box, strict=True):
                field[found.get()] = value
            found.set(found.get() + 1)
        seen.set(seen.get() + 1)
