"""The few best values of each row, for TopK.

Each row keeps a sorted list. Soon few values beat its last, so most vectors cost one comparison.
"""

from __future__ import annotations

import math

import numpy as np

from ortlite.codegen.builder import Code
from ortlite.codegen.jit import generated
from ortlite.framework.arrays import Array


def best_positions(matrix: Array, count: int, largest: bool) -> Array:
    """For each row of a float32 matrix, the columns of its `count` best values, the best first.

    NaN and the worst infinity are passed over. A row with too few other values ends in -1.
    """
    if matrix.dtype != np.float32 or count < 1:
        raise ValueError(f"the ranking kernel cannot take the best {count} of {matrix.dtype}")
    rows, length = matrix.shape
    positions = np.full((rows, count), -1, np.int64)
    keys = np.empty(1 + count, np.float32)
    _rank(largest)(np.ascontiguousarray(matrix), positions, keys, rows, length, count)
    return positions


@generated
def _rank(code: Code, largest: bool) -> None:
    matrix, all_positions, keys = code.floats(), code.integers(), code.floats() + 1
    rows, length, count = code.integer(), code.integer(), code.integer()
    keys[-1] = -math.inf  # no key moves past it
    with code.loop(0, rows) as row:
        values, positions = matrix + row * length, all_positions + row * count
        with code.loop(0, count) as place:
            keys[place] = math.inf
        for offset, mask in code.vectors(length):
            vector = (values + offset).load(code.lanes, mask)
            better = (-vector if largest else vector) < keys[count - 1]
            waiting = code.variable((better if mask is None else better & mask).bits())
            with code.repeat() as leave:
                lanes = waiting.get()
                leave(lanes.equals(0))
                waiting.set(lanes & (lanes - 1))
                column = offset + lanes.lowest_bit()
                key = -values[column] if largest else values[column]
                with code.when(key < keys[count - 1]):
                    gap = code.variable(count - 1)
                    with code.repeat() as settle:
                        place = gap.get()
                        settle(keys[place - 1] <= key)
                        keys[place], positions[place] = keys[place - 1], positions[place - 1]
                        gap.set(place - 1)
                    keys[gap.get()], positions[gap.get()] = key, column
