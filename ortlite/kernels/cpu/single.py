"""Run one operation outside any session."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ortlite.codegen.script import ABSOLUTE
from ortlite.codegen.team import current_team
from ortlite.framework.allocator import aligned_empty
from ortlite.framework.arrays import Array, address_of
from ortlite.kernels.cpu.binder import Binder
from ortlite.kernels.cpu.operation import Operation


def run_single(operation: Operation, inputs: Sequence[Array]) -> Array:
    """Bind and run. Raises UnbindableError for inputs that generated kernels cannot take."""
    team = current_team()
    binder, inputs = Binder(team.size), [np.require(x, requirements="A") for x in inputs]
    views = [binder.input(x) for x in inputs]
    binding = binder.finish([operation.bind(binder, views, leaves=True)])
    (output,) = binding.outputs
    result = aligned_empty(output.shape, np.float32)
    buffers = aligned_empty((binding.workspace_bytes,), np.uint8)
    scratch = aligned_empty((team.size * binding.script.scratch_bytes,), np.uint8)
    slots = binding.offsets + address_of(buffers)
    slots[ABSOLUTE] = 0
    slots[[*binding.input_slots, output.slot]] = [address_of(x) for x in (*inputs, result)]
    team.run(binding.script, address_of(slots), address_of(scratch))
    return result
