"""A stage whose every task runs a whole binding, with its thread's scratch as the workspace."""

from __future__ import annotations

from collections.abc import Sequence

from ortlite.codegen.builder import Code
from ortlite.codegen.jit import generated
from ortlite.codegen.script import ABSOLUTE, FAULT, SCRATCH, Call, Linear, Stage
from ortlite.codegen.team import script_call
from ortlite.kernels.cpu.binder import Binding
from ortlite.plan.pending import address


def nested_stage(inner: Binding, tasks: int, inputs: Sequence[Linear]) -> Stage:
    """`inner` must have no outputs: it writes to some of its `inputs`. The caller must hold it."""
    assert not inner.outputs
    scratch = Linear(0, slot=SCRATCH)
    buffers = Linear(inner.script.scratch_bytes, slot=SCRATCH)
    slots = Linear(buffers.start + inner.workspace_bytes, slot=SCRATCH)
    given = dict(zip(inner.input_slots, inputs, strict=True))
    given |= {ABSOLUTE: Linear(0), FAULT: Linear(0, slot=FAULT)}
    calls = [
        Call(_lay_out(), [slots, address(inner.offsets), inner.offsets.size, buffers]),
        *[Call(_set_slot(), [slots, slot, start]) for slot, start in given.items()],
        script_call(inner.script, slots, scratch),
    ]
    return Stage([tasks], calls, slots.start + inner.offsets.nbytes)


@generated
def _lay_out(code: Code) -> None:
    slots, offsets = code.integers(), code.integers()
    count, buffers = code.integer(), code.integer()
    with code.loop(0, count) as slot:
        slots[slot] = buffers + offsets[slot]


@generated
def _set_slot(code: Code) -> None:
    slots, slot = code.integers(), code.integer()
    slots[slot] = code.integer()
