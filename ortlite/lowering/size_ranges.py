"""A region's plans, each for a range of sizes.

The first sizes are bound as they are, so a model that never sees others pays nothing. After that,
a size that has differed from the first is a variable.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeAlias, TypeVar

import numpy as np

from ortlite.codegen.template import Template
from ortlite.framework.arrays import Array
from ortlite.framework.status import Error
from ortlite.plan.pending import Pending, variables
from ortlite.plan.trace import Trace
from ortlite.plan.views import UnbindableError

T = TypeVar("T")

# Takes lists of sizes, and arrays. Either may hold what varies.
Bind: TypeAlias = Callable[[list[Any], list[Any]], T]

_MOST_FAMILIES = 16
# A trace costs a few plain bindings. A region whose plans are not reused stops making them.
_MOST_PLANS = 32


class _Family(Generic[T]):
    """The plans for inputs of one rank each."""

    def __init__(self, first: Array) -> None:
        self.first, self.varying = first, np.zeros(first.shape, np.bool_)
        self.templates: list[Template[T]] = []  # the latest to be used first
        self.credit = _MOST_PLANS

    def fill(self, sizes: Array, given: list[Array]) -> T | None:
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

    def prefer(self, template: Template[T]) -> None:
        others = [other for other in self.templates if other is not template]
        self.templates = [template, *others][:_MOST_PLANS]


class SizeRanges(Generic[T]):
    def __init__(self) -> None:
        self._families: dict[Hashable, _Family[T]] = {}

    def bind(self, kind: Hashable, parts: list[Any], given: list[Array], bind: Bind[T]) -> T:
        """`bind(parts, given)`, from a plan if one holds. `kind` is all else that it depends on."""
        sizes = np.array([size for part in parts for size in part], np.int64)
        form = (kind, *map(len, parts))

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
                family.prefer(_traced(parts, given, family.varying, bind))
            if (bound := family.fill(sizes, given)) is not None:
                family.credit -= 1  # That was no reuse.
                return bound
        return bind(parts, given)

    def forget(self) -> None:
        self._families = {}


def _traced(parts: list[Any], given: list[Array], varying: Array, bind: Bind[T]) -> Template[T]:
    trace = Trace()
    sizes = iter(variables(trace, list(itertools.chain(*parts)), varying.tolist()))
    pending = [Pending(trace, array) for array in given]
    traced = [list(itertools.islice(sizes, len(part))) for part in parts]
    return Template(trace, bind(traced, pending), pending)
