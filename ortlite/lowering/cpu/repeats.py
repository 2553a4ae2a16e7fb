"""Binding a model's repeated layers once: the later ones are the first on other slots."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from ortlite.codegen.script import Stage
from ortlite.kernels.cpu.binder import Binder
from ortlite.plan.buffers import Buffer
from ortlite.plan.views import View


class _Recording(NamedTuple):
    given: list[int]  # the slots of the inputs and of the addresses
    shared: set[int]  # Earlier copies that the work used, and their sources: they cannot change.
    buffers: list[tuple[int, Buffer]]
    stages: list[Stage]
    results: Sequence[View]


class Repeats:
    """Remembers what each kind of work has added to one binder."""

    def __init__(self, binder: Binder) -> None:
        self._binder = binder
        self._recordings: dict[Hashable, _Recording] = {}

    def bind(
        self,
        form: Hashable,
        inputs: Sequence[View],
        addresses: Sequence[int],
        bind: Callable[[], Sequence[View]],
    ) -> Sequence[View]:
        """The results of `bind()`, which is skipped if work of this `form` had such inputs before.

        The form, the inputs and the `addresses` must decide its results. It may move no buffer.
        """
        binder = self._binder
        given = [view.slot for view in inputs] + [binder.slot_at(each) for each in addresses]
        aliases = tuple([given.index(slot) for slot in given])
        key = (form, aliases, *[view.layout() for view in inputs])
        if (recording := self._recordings.get(key)) is not None:
            slots = dict(zip(recording.given, given, strict=True))
            if all(slots.get(slot, slot) == slot for slot in recording.shared):
                return self._replay(recording, slots)

        first_slot, first_stage = binder.slot_count, len(binder.stages)
        copies, requests = len(binder.copies), len(binder.copied_slots)
        results = bind()
        if len(binder.copies) == copies:  # A repeat would make again a copy that is meant to last.
            new_slots = range(first_slot, binder.slot_count)
            buffers = [(slot, binder.buffers[slot]) for slot in new_slots if slot in binder.buffers]
            shared, stages = set(binder.copied_slots[requests:]), binder.stages[first_stage:]
            self._recordings[key] = _Recording(given, shared, buffers, stages, results)
        return results

    def _replay(self, recording: _Recording, slots: dict[int, int]) -> list[View]:
        binder = self._binder
        for old, (nbytes, padded_lanes, replaces) in recording.buffers:
            slots[old] = binder.new_slot()
            replaces = tuple([slots.get(slot, slot) for slot in replaces])
            binder.buffers[slots[old]] = Buffer(nbytes, padded_lanes, replaces)
        binder.stages += [stage.with_slots(slots) for stage in recording.stages]
        return [View(slots.get(view.slot, view.slot), *view[1:]) for view in recording.results]
