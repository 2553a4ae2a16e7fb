"""Kernel calls laid out as data, so that one native call can run a whole model.

A script is a list of stages. A stage is a grid of independent tasks, and each task makes the
stage's calls in order, with arguments that are linear in its position. So a kernel is a plain loop
over one tile that knows nothing of threads, and calls that share a task meet in its scratch memory.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

from ortlite.codegen.builder import Code
from ortlite.codegen.jit import Kernel, generated
from ortlite.codegen.target import CACHE_LINE
from ortlite.framework.arrays import Array
from ortlite.framework.rounding import round_up
from ortlite.plan.pending import array_of
from ortlite.plan.sizes import larger

# A script holds no address that changes between runs. It holds slots: places in a table of
# addresses that each run supplies. These have a fixed meaning. FAULT is a word that a kernel sets
# if it meets a value that it cannot take.
ABSOLUTE, SCRATCH, FAULT = 0, 1, 2
FIRST_FREE_SLOT = 3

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


class Stage:
    """A grid of tasks, encoded as `run_task` reads it. The last axis is handed out fastest."""

    __slots__ = ("encoding", "slots")

    def __init__(self, grid: Sequence[int], calls: Sequence[Call], scratch_bytes: int = 0) -> None:
        rank = len(grid)
        assert rank <= MAX_GRID_RANK
        words, slot_words = [math.prod(grid), len(calls), rank, *grid], []
        for kernel, arguments in calls:
            assert len(arguments) == kernel.argument_count <= MAX_ARGUMENTS, kernel.name
            varying = [(n, word) for n, word in enumerate(arguments) if isinstance(word, Linear)]
            words += (kernel.address, len(arguments))
            words += [0 if isinstance(word, Linear) else word for word in arguments]
            words.append(len(varying))
            for position, (start, strides, slot, limit) in varying:
                slot_words.append(len(words))
                words += (slot, start, position, limit, *strides, *(0,) * (rank - len(strides)))
        self.encoding = _Encoding(words, slot_words, [call.kernel for call in calls], scratch_bytes)
        self.slots = [words[place] for place in slot_words]  # one for each Linear

    def with_slots(self, replacements: Mapping[int, int]) -> Stage:
        """The same work on other memory."""
        stage = Stage.__new__(Stage)
        stage.encoding = self.encoding
        stage.slots = [replacements.get(slot, slot) for slot in self.slots]
        return stage


class _Encoding(NamedTuple):
    words: list[int]
    slot_words: list[int]  # Where each Linear has its slot; its start follows.
    kernels: list[Kernel]
    scratch_bytes: int


class Home(NamedTuple):
    """Says that a slot's memory starts `offset` bytes into another slot's."""

    slot: int
    offset: int


def piece(total: int, size: int, axis: int) -> Linear:
    """The length of a task's piece, when grid axis `axis` cuts `total` into pieces of `size`."""
    return Linear(total, (0,) * axis + (-size,), limit=size)


class Script(NamedTuple):
    """Stages in one block of memory."""

    words: Array
    stage_count: int
    scratch_bytes: int  # for each thread
    most_tasks: int  # in one stage
    kernels: frozenset[Kernel]  # whose addresses it holds

    @classmethod
    def of(cls, stages: Sequence[Stage], homes: Mapping[int, Home] | None = None) -> Script:
        """Slots that have `homes` need no place in the table."""
        words, homes = [0] * len(stages), homes or {}
        scratch_bytes = most_tasks = 0
        for number, stage in enumerate(stages):
            start = words[number] = len(words)
            words += stage.encoding.words
            for place, slot in zip(stage.encoding.slot_words, stage.slots, strict=True):
                while slot in homes:
                    slot, offset = homes[slot]
                    words[start + place + 1] += offset
                words[start + place] = slot
            scratch_bytes = larger(scratch_bytes, stage.encoding.scratch_bytes)
            most_tasks = larger(most_tasks, words[start])
        kernels = frozenset(kernel for stage in stages for kernel in stage.encoding.kernels)
        scratch_bytes = round_up(scratch_bytes, CACHE_LINE)
        return cls(array_of(words), len(stages), scratch_bytes, most_tasks, kernels)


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
        address, count, fixed = call[0], call[1], call + 2
        with code.loop(0, count) as index:
            arguments[index] = fixed[index]
        cursor.set(fixed + count + 1)
        with code.loop(0, fixed[count]):
            linear = cursor.get()
            slot, start, index, limit = (linear[n] for n in range(4))
            strides = linear + 4
            total = code.variable(start + scratch.where(slot.equals(SCRATCH), slots[slot]))
            with code.loop(0, rank) as axis:
                total.set(total.get() + strides[axis] * position[axis])
            arguments[index] = total.get().at_most(limit)
            cursor.set(strides + rank)
        code.call_address(address, arguments)
