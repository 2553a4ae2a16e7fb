"""Arrays and other values that follow from sizes, and so are made again for each set of them.

Where nothing varies, each function here gives the plain value.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from ortlite.framework.arrays import Array, Shape, address_of
from ortlite.plan.sizes import Size, current, of_term, signature, varies
from ortlite.plan.trace import Term, Trace

_SMALL = 16  # elements; equal arguments of this size count as the same one


class Pending:
    """`function(*arguments)`; with no function, a value that comes with each run.

    The arguments may hold sizes and other pending values, within tuples, lists and dicts.
    """

    def __init__(
        self,
        trace: Trace,
        value: Any,
        function: Callable[..., Any] | None = None,
        arguments: Sequence[Any] = (),
    ) -> None:
        self.trace, self.value, self.function, self.arguments = trace, value, function, arguments
        self.round: int = max((source.round for source in _sources(arguments)), default=0)

    @functools.cached_property
    def shape(self) -> Shape:
        return tuple(measure(self, _shape_of))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dtype(self) -> Any:
        return self.value.dtype

    @property
    def nbytes(self) -> int:
        return self.size * int(self.value.itemsize)


class SizeArray(Pending):
    """An array of one shape, whose elements are sizes."""

    def __init__(self, trace: Trace, items: Sequence[int], shape: Shape, dtype: Any) -> None:
        value = np.array([current(item) for item in items], dtype).reshape(shape)
        super().__init__(trace, value, arguments=[item for item in items if type(item) is Size])
        self.items, self.shape = items, shape


class Measure(NamedTuple):
    source: Pending
    describe: Callable[[Any], Sequence[int]]
    terms: list[Term]


def array_of(items: Sequence[int], dtype: npt.DTypeLike = np.int64, shape: Shape = (-1,)) -> Any:
    for item in items:
        if type(item) is Size and varies(item):
            known = (len(items),) if shape == (-1,) else shape
            return SizeArray(item.term.trace, items, known, dtype)
    return np.array(items, dtype).reshape(shape)


def items_of(array: Any) -> list[int]:
    """The elements of an array of integers. The plan is limited to as many."""
    if isinstance(array, SizeArray):
        return list(array.items)
    return list(measure(array, _elements_of))


def derive(function: Callable[..., Any], *arguments: Any) -> Any:
    """`function(*arguments)`, made once for all who ask. It must depend on nothing else."""
    source = next(_sources(arguments), None)
    if source is None:
        return function(*now(arguments))
    key = (function, _key(arguments))
    if key not in (memo := source.trace.memo):
        memo[key] = Pending(source.trace, function(*now(arguments)), function, arguments)
    return memo[key]


def measure(value: Any, describe: Callable[[Any], Sequence[int]]) -> Sequence[int]:
    """The integers that `describe` gives for a value. The plan is limited to as many."""
    if not isinstance(value, Pending):
        return describe(value)
    trace, key = value.trace, (value, describe)
    if key not in trace.memo:
        terms = [trace.given(number, value.round + 1) for number in describe(value.value)]
        trace.measures.append(Measure(value, describe, terms))
        trace.memo[key] = [_familiar(term) for term in terms]
    return list(trace.memo[key])


def address(array: Any) -> int:
    """Whoever keeps this must keep the array, or have it in the result of the plan."""
    return measure(array, _address_of)[0]


def variables(trace: Trace, values: Sequence[int], varying: Sequence[bool]) -> list[int]:
    """The sizes that a plan starts from. It is limited to the `values` that are not `varying`."""
    trace.variables = [trace.given(value) for value in values]
    sizes = zip(trace.variables, varying, strict=True)
    return [_familiar(term) if is_free else int(of_term(term)) for term, is_free in sizes]


def now(value: Any) -> Any:
    """With each size and pending value as it is in this binding."""
    if isinstance(value, Size | Pending):
        return value.value
    return rebuilt(value, [now(part) for part in parts]) if (parts := parts_of(value)) else value


def parts_of(value: Any) -> Sequence[Any]:
    if isinstance(value, tuple | list):
        return value
    return list(value.values()) if isinstance(value, dict) else ()


def rebuilt(like: Any, parts: list[Any]) -> Any:
    if isinstance(like, tuple):
        return tuple.__new__(type(like), parts)
    return dict(zip(like, parts, strict=True)) if isinstance(like, dict) else parts


def _familiar(term: Term) -> int:
    """Lengths that are equal now are taken to be one, such as a mask's and its tokens'."""
    if term.value <= 1:
        return of_term(term)
    first = term.trace.memo.setdefault(("equal to", term.value), term)
    size = of_term(first)
    return size if size == of_term(term) else of_term(term)


def _sources(value: Any) -> Iterator[Term | Pending]:
    for part in parts_of(value):
        if isinstance(part, Pending):
            yield part
        elif type(part) is Size and varies(part):
            yield part.term
        elif type(part) is not int:
            yield from _sources(part)


def _key(value: Any) -> Hashable:
    """The pending value holds its arguments, so their identities stay theirs."""
    if isinstance(value, SizeArray):
        return value.dtype, value.shape, signature(value.items)
    if type(value) is np.ndarray and value.size <= _SMALL and value.dtype.kind in "biuf":
        return value.dtype, value.shape, value.tobytes()
    if type(value) in (int, Size):
        return signature([value])
    return (type(value), *map(_key, value)) if isinstance(value, tuple | list) else id(value)


def _shape_of(array: Array) -> Shape:
    return array.shape


def _elements_of(array: Array) -> list[int]:
    return list(array.ravel().tolist())


def _address_of(array: Array) -> list[int]:
    return [address_of(array)]
