"""Placing the buffers of a binding in one workspace, by their lifetimes."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from ortlite.framework.rounding import round_up
from ortlite.plan.sizes import current, larger, signature


class Buffer(NamedTuple):
    nbytes: int
    padded_lanes: int = 0  # If its rows are padded, how many lanes they have.
    replaces: tuple[int, ...] = ()  # slots whose place it may take, if they are no longer needed


def place_buffers(
    buffers: Mapping[int, Buffer], stages: Sequence[Sequence[int]], alignment: int
) -> tuple[dict[int, int], int]:
    """The offset for each slot, and the size of the workspace, given the slots of each stage."""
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
    own = {slot: (number, last[slot]) for slot, number in first.items() if slot not in hosts}
    sizes = {slot: round_up(buffers[slot].nbytes, alignment) for slot in own}
    offsets: dict[int, int] = {}
    ends: dict[int, int] = {}
    for slot, below in _stacking(own, sizes).items():
        offsets[slot] = _largest(ends[other] for other in below)
        ends[slot] = offsets[slot] + sizes[slot]
    offsets |= {slot: offsets[host] for slot, host in hosts.items()}
    return offsets, _largest(ends.values())


def _stacking(
    lives: Mapping[int, tuple[int, int]], sizes: Mapping[int, int]
) -> dict[int, list[int]]:
    """From the lowest buffer up, those that lie below it at some time. That holds at any sizes.

    At the current ones, a buffer goes in the lowest gap that is free throughout its life.
    """
    below: dict[int, list[int]] = {}
    offsets: dict[int, int] = {}
    live: list[tuple[int, int, int]] = []  # start, end, slot
    for slot, (first, _) in lives.items():
        size, offset = current(sizes[slot]), 0
        live = sorted([block for block in live if lives[block[2]][1] >= first])
        for start, end, _ in live:
            if start - offset >= size:
                break
            offset = end
        below[slot], offsets[slot] = [], offset
        for start, _, other in live:
            upper, lower = (slot, other) if start < offset else (other, slot)
            below[upper].append(lower)
        live.append((offset, offset + size, slot))
    direct: dict[int, list[int]] = {}
    for slot in sorted(offsets, key=offsets.__getitem__):
        direct[slot], implied = [], set[int]()
        for other in sorted(below[slot], key=offsets.__getitem__, reverse=True):
            if other not in implied:
                direct[slot].append(other)
                implied.update(below[other])
    return direct


def _largest(sizes: Iterable[int]) -> int:
    """Layers repeat, so few of many are distinct."""
    return functools.reduce(larger, {signature([size]): size for size in sizes}.values(), 0)
