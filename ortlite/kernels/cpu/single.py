"""Run one operation outside any session."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ortlite.codegen.team import current_team
from ortlite.framework.arrays import Array
from ortlite.kernels.cpu.binder import Binder
from ortlite.kernels.cpu.operation import Operation
from ortlite.kernels.cpu.workspace import Workspaces


def run_single(operation: Operation, inputs: Sequence[Array]) -> Array:
    """Bind and run. Raises UnbindableError for inputs that generated kernels cannot take."""
    team = current_team()
    binder, inputs = Binder(team.size), [np.require(x, requirements="A") for x in inputs]
    views = [binder.input(x) for x in inputs]
    binding = binder.finish([operation.bind(binder, views, leaves=True)])
    return Workspaces(team.size).run(binding, inputs)[0]
