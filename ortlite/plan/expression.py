"""Elementwise work, and reductions along one axis, as data that any back end can generate code for.

A back end gives each name in FUNCTIONS and REDUCTIONS its meaning, in float32.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ortlite.framework.arrays import Array, Shape
from ortlite.plan.views import broadcast_shapes

_WITHOUT_ATTRIBUTES = """
    Add Sub Mul Div Neg Abs Sqrt Floor Ceil Round Exp Log Erf Tanh Sigmoid Softplus Reciprocal
    Sin Cos Relu Softsign Mish PRelu HardSwish Where Sum Max Min
    Less LessOrEqual Greater GreaterOrEqual Equal IsNaN Not And Or
"""

# With the attributes that each takes. Those with a capital are ONNX's operators.
FUNCTIONS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(_WITHOUT_ATTRIBUTES.split(), ()),
    "LeakyRelu": ("alpha",),
    "HardSigmoid": ("alpha", "beta"),
    "Swish": ("alpha",),
    "Gelu": ("approximate",),
    "product": (),  # Unlike Mul, it may merge with a sum and be rounded once.
    "power": ("exponent",),  # one of POWERS
    "at_least": (),
    "at_most": (),
    "is_nonzero": (),
    "rounded": ("to",),  # to the nearest value of that 16-bit type
    "to_float": (),  # of a condition and the literal 1
}

POWERS = (-2.0, -1.0, -0.5, 0.5, 1.0, 2.0, 3.0, 4.0)

# "peak" is a maximum that may pass over NaN.
REDUCTIONS = ("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "peak")


def is_mild_scale(factor: float) -> bool:
    """Whether it matters little if a product takes it on one operand, on the other, or last."""
    return 1 / 16 <= abs(factor) <= 1


class Term(NamedTuple):
    """A function or reduction of earlier terms; or "operand" or "literal", with its `number`."""

    name: str
    arguments: tuple[int, ...] = ()
    attributes: tuple[tuple[str, Any], ...] = ()
    number: int = 0


class Extent(NamedTuple):
    """A value's shape: that of these operands broadcast together, in at least `rank` axes.

    Those in `reduced` have length 1 along the reductions' axis by then.
    """

    operands: frozenset[int] = frozenset()
    reduced: frozenset[int] = frozenset()
    rank: int = 0

    def shape(self, shapes: Sequence[Shape], axis: int | None) -> Shape:
        collapsed = [
            tuple(1 if at == axis else n for at, n in enumerate(shapes[each], -len(shapes[each])))
            for each in self.reduced
        ]
        return broadcast_shapes((1,) * self.rank, *[shapes[n] for n in self.operands], *collapsed)


@dataclass(frozen=True, eq=False)
class Expression:
    """The last term is the result. Literals are data, so layers that differ in them share code."""

    terms: tuple[Term, ...]
    literals: Array
    rank: int  # the least that the result has, since a literal may have had axes of length 1
    axis: int | None  # of the reductions, counted from the end
    bounds: tuple[tuple[Extent, Extent], ...] = ()  # a gain or a bias, and what it must fit

    def takes(self, shapes: Sequence[Shape]) -> bool:
        """Whether no operand of these shapes broadcasts further than its operator allows."""
        pairs = ([extent.shape(shapes, self.axis) for extent in pair] for pair in self.bounds)
        return all(broadcast_shapes(part, whole) == whole for part, whole in pairs)
