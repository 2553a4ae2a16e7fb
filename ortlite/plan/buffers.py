"""Placing the buffers of a binding in one workspace, by their lifetimes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ortlite.framework.rounding import round_up


class Buffer(NamedTuple):
    nbytes: int
    padded_lanes: int = 0  # If its rows are padded, how many lanes they have.
    replaces: tuple[int, ...] = ()  # slots whose place it may take, if they are no longer needed


def place_buffers(
    buffers: Mapping[int, Buffer], stages: Sequence[Sequence[int]], alignment: int
) -> tuple[dict[int, int], int]:
    """The offset for each slot, and the size of the workspace, given the slots of each stage.

    A buffer goes in the lowest gap that is free from its first stage to its last.
    """
    first: dict[int, int] = {}
    last: dict[int, int] = {}
    for number, stage in enumerate(stages):
        for slot in buffers.keys() & stage:
            first.setdefault(slot, number)
            last[slot] = number
    hosts: dict[int, int] = {}
    for slot, number in first.items():
        for old in buffers[slot].replaces:
            # Not if the stage reads the old buffer in a second way.
            is_free = last.get(old) == number and stages[number].count(old) == 1
            if is_free and buffers[slot].nbytes <= buffers[old].nbytes:
                hosts[slot] = hosts.get(old, old)
                last[hosts[slot]] = last[slot]
                break
    offsets: dict[int, int] = {}
    live: list[tuple[int, int, int]] = []  # start, end, last stage
    total = 0
    for slot, number in first.items():
        if slot in hosts:
            offsets[slot] = offsets[hosts[slot]]
            continue
        size = round_up(buffers[slot].nbytes, alignment)
        live = sorted([block for block in live if block[2] >= number])
        offset = 0
        for start, end, _ in live:
            if start - offset >= size:
                break
            offset = end
        live.append((offset, offset + size, last[slot]))
        offsets[slot], total = offset, max(total, offset + size)
    return offsets, total
