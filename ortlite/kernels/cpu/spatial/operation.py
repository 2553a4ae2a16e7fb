"""What operations on (batch, channels, *spatial) share: flat planes in, flat planes out."""

from __future__ import annotations

import contextlib
import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

from ortlite.framework.arrays import Shape
from ortlite.framework.status import Error
from ortlite.kernels.cpu.binder import Binder
from ortlite.kernels.cpu.elementwise.operation import Epilogue
from ortlite.kernels.cpu.operation import InputAxes
from ortlite.kernels.cpu.products.multiply import Product
from ortlite.plan.views import UnbindableError, View, check_room

# Adds the stages from x, through an epilogue, to the result: each (batch, channels, positions).
AddStages: TypeAlias = Callable[[Binder, View, Epilogue, View], None]
# The result's shape for an input's, and how to compute it. Raises an Error if that does not fit.
Plan: TypeAlias = Callable[[Shape], tuple[Shape, AddStages]]


class SpatialOperation(Product):
    """One input, and then the epilogue's operands."""

    @abstractmethod
    def plan(self, x: Shape) -> tuple[Shape, AddStages]: ...

    def input_axes(self, ranks: Sequence[int], axis: int) -> InputAxes:
        return [batch_axis(ranks[0], axis)] * len(ranks)

    def bind(self, binder: Binder, inputs: Sequence[View], *, leaves: bool) -> View:
        return bind_plan(binder, self.plan, inputs[0], Epilogue(self.epilogue, inputs[1:]), leaves)


def batch_axis(rank: int, axis: int) -> int:
    """`axis`, provided that it is the batch's in an array of that rank."""
    if axis != -rank:
        raise UnbindableError("positions mix along every axis but the batch's")
    return axis


def bind_plan(binder: Binder, plan: Plan, x: View, epilogue: Epilogue, leaves: bool) -> View:
    with unbindable_on_error():
        shape, add_stages = plan(x.shape)
        check_room(shape, "the result")
    result = binder.allocate(shape, lane_axes=0 if leaves else len(shape) - 2)
    x, sums = flat_planes(binder, x, (1,)), flat_planes(binder, result, (1,))
    if not epilogue.fits(shape):
        add_stages(binder, x, Epilogue(), sums)
        return epilogue.after(binder, result)
    operands = [flat_planes(binder, view.broadcast_to(shape), (0, 1)) for view in epilogue.operands]
    add_stages(binder, x, Epilogue(epilogue.operation, operands), sums)
    return result


@contextlib.contextmanager
def unbindable_on_error() -> Iterator[None]:
    """Leave a complaint about shapes to the NumPy twin, which adds the node's name."""
    try:
        yield
    except Error as error:
        raise UnbindableError(str(error)) from None


def flat_planes(binder: Binder, view: View, steps: Shape) -> View:
    """`view` with one axis of positions, copied unless that axis has one of `steps`."""
    shape = (*view.shape[:2], math.prod(view.shape[2:]))
    flat = view.reshape(shape)
    if flat is not None and flat.strides[2] in steps:
        return flat
    return binder.reshape(binder.rearranged(view, range(view.ndim), view.ndim - 2), shape)
