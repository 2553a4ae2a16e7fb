"""Kernel calls laid out as data, so that one native call can run a whole model.

A script is a list of stages. A stage is a grid of independent tasks, and each task makes the
stage's calls in order, with arguments that are linear in its position. So a kernel is a plain loop
over one tile that knows nothing of threads, and calls that share a task meet in its scratch memory.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from ortlite.codegen.builder import Code
from ortlite.codegen.jit import Kernel, generated
from ortlite.framework.arrays import address_of

# A script holds no address that changes between runs. It holds slots: places in a table of
# addresses that each run supplies. These two have a fixed meaning.
ABSOLUTE, SCRATCH = 0, 1
FIRST_FREE_SLOT = 2

MAX_ARGUMENTS = 256
MAX_GRID_RANK = 80


class Linear(NamedTuple):
    """An argument: `min(limit, slots[slot] + start + dot(strides, position in the grid))`.

    Addresses count bytes. Missing strides, those of the last axes, are 0.
    """

    start: int
    strides: Sequence[int] = ()
    slot: int = ABSOLUTE
    limit: int = sys.maxsize


Argument: TypeAlias = int | Linear


class Call(NamedTuple):
    kernel: Kernel
    arguments: Sequence[Argument]


class Stage(NamedTuple):
    grid: Sequence[int]  # The last axis is handed out fastest.
    calls: Sequence[Call]
    scratch_bytes: int = 0

    def slots(self) -> set[int]:
        arguments = (argument for call in self.calls for argument in call.arguments)
        return {argument.slot for argument in arguments if isinstance(argument, Linear)}


def piece(total: int, size: int, axis: int) -> Linear:
    """The length of a task's piece, when grid axis `axis` cuts `total` into pieces of `size`."""
    return Linear(total, (0,) * axis + (-size,), limit=size)


class Script:
    """Stages, encoded as `run_task` reads them."""

    def __init__(self, stages: Sequence[Stage]) -> None:
        self.stage_count = len(stages)
        self.scratch_bytes = -(-max((s.scratch_bytes for s in stages), default=0) // 64) * 64
        self.is_parallel = any(math.prod(stage.grid) > 1 for stage in stages)
        self._kernels = {call.kernel for stage in stages for call in stage.calls}
        words = [0] * len(stages)
        for number, stage in enumerate(stages):
            words[number] = len(words)
            _encode(stage, words)
        self._words = np.array(words, np.int64)
        self.address = address_of(self._words)
        self.nbytes = self._words.nbytes


def _encode(stage: Stage, words: list[int]) -> None:
    rank = len(stage.grid)
    assert rank <= MAX_GRID_RANK
    words += (math.prod(stage.grid), len(stage.calls), rank, *stage.grid)
    for kernel, arguments in stage.calls:
        assert len(arguments) == kernel.argument_count <= MAX_ARGUMENTS, kernel.name
        words += (kernel.address, len(arguments))
        words += [word if isinstance(word, int) else word.start for word in arguments]
        varying = [entry for entry in enumerate(arguments) if not isinstance(entry[1], int)]
        words.append(len(varying))
        for position, argument in varying:
            assert isinstance(argument, Linear)
            strides = argument.strides
            words += (position, argument.slot, argument.limit, *strides)
            words += (0,) * (rank - len(strides))


@generated
def run_task(code: Code) -> None:
    """Work out one task's arguments, and make its calls."""
    stage, task, slots, scratch = code.integers(), code.integer(), code.integers(), code.integer()
    call_count, rank, grid = stage[1], stage[2], stage + 3
    position, arguments = code.local(MAX_GRID_RANK), code.local(MAX_ARGUMENTS)

    rest = code.variable(task)
    with code.loop(0, rank) as from_last:
        axis = rank - 1 - from_last
        position[axis] = rest.get() % grid[axis]
        rest.set(rest.get() // grid[axis])

    cursor = code.variable(grid + rank)
    with code.loop(0, call_count):
        call = cursor.get()
        address, count, starts = call[0], call[1], call + 2
        with code.loop(0, count) as index:
            arguments[index] = starts[index]
        cursor.set(starts + count + 1)
        with code.loop(0, starts[count]):
            linear = cursor.get()
            index, slot, limit, strides = linear[0], linear[1], linear[2], linear + 3
            total = code.variable(starts[index] + scratch.where(slot.equals(SCRATCH), slots[slot]))
            with code.loop(0, rank) as axis:
                total.set(total.get() + strides[axis] * position[axis])
            arguments[index] = total.get().at_most(limit)
            cursor.set(strides + rank)
        code.call_address(address, arguments)
