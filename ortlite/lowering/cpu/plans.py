"""What a region's plans take from its inputs: layouts, shapes and parameters."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ortlite.framework.allocator import allocation_limit
from ortlite.kernels.cpu.binder import layout_of
<<<<<<< Updated upstream
from ortlite.lowering.cpu.region_binding import BoundRegion, Inputs, RegionBinder
from ortlite.lowering.size_ranges import SizeRanges
from ortlite.plan.pending import array_of
=======
from ortlite.lowering.cpu.region_binding import BoundRegion, Inputs, Mode, RegionBinder
from ortlite.plan.pending import Pending, array_of, variables
from ortlite.plan.trace import Trace
from ortlite.plan.views import UnbindableError

_MOST_FAMILIES = 16
# A trace costs a few plain bindings. A region whose plans are not reused stops making them.
_MOST_PLANS = 32


class _Family:
    """The plans for inputs of one rank each."""

    def __init__(self, first: Array) -> None:
        self.first, self.varying = first, np.zeros(first.shape, np.bool_)
        self.templates: list[Template[BoundRegion]] = []  # the latest to be used first
        self.credit = _MOST_PLANS

    def fill(self, sizes: Array, given: list[Array]) -> BoundRegion | None:
        """Threads may race here. At worst, a plan is forgotten and made again."""
        templates = self.templates
        for template in templates:
            bound = None
            with contextlib.suppress(Error, UnbindableError):  # Binding will meet it in its turn.
                bound = template.fill(sizes, given)
            if bound is not None:
                if template is not templates[0]:
                    self.prefer(template)
                self.credit = min(self.credit + 1, _MOST_PLANS)
                return bound
        return None

    def prefer(self, template: Template[BoundRegion]) -> None:
        others = [other for other in self.templates if other is not template]
        self.templates = [template, *others][:_MOST_PLANS]
>>>>>>> Stashed changes


class Plans:
    def __init__(self, binder: RegionBinder) -> None:
        self._binder, self._ranges = binder, SizeRanges[BoundRegion]()

    def bind(self, values: Mapping[str, Any], mode: Mode) -> BoundRegion:
        binder = self._binder
        parts = [layout_of(values[name]) for name in binder.by_layout]
        parts += [values[name].shape for name in binder.by_shape]
        parts += [values[name].ravel().tolist() for name in binder.by_items]
        given = [values[name].copy() for name in binder.by_value]
<<<<<<< Updated upstream

        def bind(parts: list[Any], given: list[Any]) -> BoundRegion:
            return binder.bind(self._inputs(values, parts, given), keep_whole=keep_whole)

        return self._ranges.bind((keep_whole, allocation_limit()), parts, given, bind)

    def forget(self) -> None:
        self._ranges.forget()
=======
        form = (mode, allocation_limit(), *map(len, parts))

        if (family := self._families.get(form)) is None:
            if len(self._families) >= _MOST_FAMILIES:
                self._families = {}
            self._families[form] = _Family(sizes)
        elif (bound := family.fill(sizes, given)) is not None:
            return bound
        elif family.credit > 0:
            family.credit -= 1
            family.varying = family.varying | (sizes != family.first)
            # If this fails, plain binding says why. Its sizes are ints, whatever the code expects.
            with contextlib.suppress(Error, UnbindableError):
                family.prefer(self._traced(values, parts, given, family.varying, mode))
            if (bound := family.fill(sizes, given)) is not None:
                family.credit -= 1  # That was no reuse.
                return bound
        return binder.bind(self._inputs(values, parts, given), mode)

    def forget(self) -> None:
        self._families = {}

    def _traced(
        self,
        values: Mapping[str, Any],
        parts: list[Any],
        given: list[Array],
        varying: Array,
        mode: Mode,
    ) -> Template[BoundRegion]:
        trace = Trace()
        sizes = iter(variables(trace, list(itertools.chain(*parts)), varying.tolist()))
        pending = [Pending(trace, array) for array in given]
        traced = [list(itertools.islice(sizes, len(part))) for part in parts]
        bound = self._binder.bind(self._inputs(values, traced, pending), mode)
        return Template(trace, bound, pending)
>>>>>>> Stashed changes

    def _inputs(self, values: Mapping[str, Any], parts: list[Any], given: list[Any]) -> Inputs:
        binder, rest = self._binder, iter(parts)
        layouts = {name: (next(rest), values[name].dtype) for name in binder.by_layout}
        shapes = {name: tuple(next(rest)) for name in binder.by_shape}
        arrays = {
            name: array_of(next(rest), values[name].dtype, values[name].shape)
            for name in binder.by_items
        }
        return Inputs(layouts, shapes, arrays | dict(zip(binder.by_value, given, strict=True)))
