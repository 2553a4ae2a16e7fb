"""One description of a convolution, whatever its direction and its operands' formats."""

from __future__ import annotations

import operator
import re
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from ortlite.framework.arrays import Shape
from ortlite.framework.status import invalid_argument
from ortlite.kernels.windows import Axis, check_window_fits

FORWARD = "ConvolutionForward"
BACKWARD_DATA = "ConvolutionBackwardData"
BACKWARD_WEIGHTS = "ConvolutionBackwardWeights"

# Which tensor of the forward convolution each of A, B and D is, or is the gradient of.
_ROLES = {
    FORWARD: ("input", "weight", "output"),
    BACKWARD_DATA: ("output", "weight", "input"),
    BACKWARD_WEIGHTS: ("input", "output", "weight"),
}
_SPATIAL, _FILTER = "DHW", "ZYX"
_ACTIVATION_FORMATS = [
    order.format(_SPATIAL[-rank:]) for rank in (2, 1, 3) for order in ("NC{}", "N{}C", "CN{}")
]
_WEIGHT_FORMATS = [
    order.format(_FILTER[-rank:])
    for rank in (2, 1, 3)
    for order in ("KC{}", "CK{}", "K{}C", "C{}K")
]
_FROM_OPERANDS = -1
# An identifier's key for each field with one entry per spatial dimension, its default and minimum.
_PER_AXIS = {
    "spatial": ("spatial", _FROM_OPERANDS, 1),
    "filter": ("filter", _FROM_OPERANDS, 1),
    "stride": ("stride", 1, 1),
    "dilation": ("dilation", 1, 1),
    "padStart": ("pad_start", 0, 0),
    "padEnd": ("pad_end", 0, 0),
}
_KEYS = [*_PER_AXIS, "groups", "spatialDims", "indices"]


@dataclass(frozen=True)
class OperandPositions:
    """Where an operand keeps each dimension. One that it lacks is None, or an empty tuple."""

    format: str
    batch: int | None
    channel: int  # C
    output_channel: int | None  # a weight's K
    spatial: Shape  # slowest first
    filter: Shape

    @property
    def order(self) -> Shape:
        """The transposition that brings the operand to NCHW or KCYX."""
        outer = (self.batch, self.output_channel)
        present = (position for position in outer if position is not None)
        return (*present, self.channel, *self.spatial, *self.filter)


def _positions(format: str) -> OperandPositions:
    at = {letter: position for position, letter in enumerate(format)}
    spatial = tuple(at[letter] for letter in _SPATIAL if letter in at)
    filter = tuple(at[letter] for letter in _FILTER if letter in at)
    return OperandPositions(format, at.get("N"), at["C"], at.get("K"), spatial, filter)


@dataclass(frozen=True)
class LoopCounts:
    """Every size of a convolution, named as in its forward direction."""

    batch: int
    groups: int
    input_channels: int  # of all groups together, as are the output's
    output_channels: int
    axes: tuple[Axis, ...]

    @property
    def input_shape(self) -> Shape:
        """In NCHW order."""
        return (self.batch, self.input_channels, *(axis.input for axis in self.axes))

    @property
    def output_shape(self) -> Shape:
        """In NCHW order."""
        return (self.batch, self.output_channels, *(axis.output for axis in self.axes))

    @property
    def weight_shape(self) -> Shape:
        """In KCYX order."""
        channels = self.input_channels // self.groups
        return (self.output_channels, channels, *(axis.filter for axis in self.axes))


@dataclass(frozen=True)
class ConvolutionProblem:
    """A convolution, or one of its two adjoints, that computes D from A and B.

    Sizes are listed slowest dimension first. In `spatial` (the forward input's size) and `filter`,
    -1 means "take it from the operands". `spatial_dims` and `indices` only describe.
    """

    operation: str = FORWARD
    a_format: str = "NCHW"
    b_format: str = "KCYX"
    d_format: str = "NCHW"
    _: KW_ONLY
    spatial: Shape = ()
    filter: Shape = ()
    stride: Shape = ()
    dilation: Shape = ()
    pad_start: Shape = ()
    pad_end: Shape = ()
    groups: int = 1
    spatial_dims: int | None = None
    indices: str | None = None

    def __post_init__(self) -> None:
        self._check_formats()
        for key, (field, default, least) in _PER_AXIS.items():
            sizes = _integers(key, getattr(self, field)) or (default,) * self.rank
            if len(sizes) != self.rank:
                raise invalid_argument(
                    f"{key}:{_join(sizes)} has {len(sizes)} sizes, but {self.a_format} has "
                    f"{self.rank} spatial dimensions"
                )
            if any(size < least and size != default for size in sizes):
                raise invalid_argument(f"{key}:{_join(sizes)} has a size below {least}")
            object.__setattr__(self, field, sizes)
        if _integers("groups", [self.groups])[0] < 1:
            raise invalid_argument(f"groups is {self.groups}, but must be at least 1")
        if self.spatial_dims not in (None, *range(self.rank + 1)):
            raise invalid_argument(
                f"spatialDims is {self.spatial_dims}, but {self.a_format} has {self.rank}"
            )
        if self.indices is not None and not re.fullmatch(r"[^_:\s]+", str(self.indices)):
            raise invalid_argument(f"indices is {self.indices!r}; write it like X.Y.C.K.HW.N")

    def _check_formats(self) -> None:
        if self.operation not in list(_ROLES):
            raise invalid_argument(
                f"unknown operation {self.operation!r}; use one of {', '.join(_ROLES)}"
            )
        for name, role, format in zip("ABD", self._roles, self._formats, strict=True):
            known = _WEIGHT_FORMATS if role == "weight" else _ACTIVATION_FORMATS
            if format not in known:
                raise invalid_argument(
                    f"{format!r} is no format for {name}, the {role} of {self.operation}; "
                    f"use one of {', '.join(known)}"
                )
            if len(format) != len(self.a_format):
                raise invalid_argument(
                    f"the formats differ in rank: A is {self.a_format}, but {name} is {format}"
                )

    @classmethod
    def from_identifier(cls, text: str) -> ConvolutionProblem:
        """Read `<operation>_<A>_<B>_<D>`, followed by any number of `_key:value`."""
        parts = text.split("_") if isinstance(text, str) else []
        if len(parts) < 4:
            raise invalid_argument(
                f"identifier {text!r} needs an operation and the formats of A, B and D, "
                f"as in {FORWARD}_NCHW_KCYX_NCHW"
            )
        fields: dict[str, Any] = {}
        for part in parts[4:]:
            field, value = _parse_field(part)
            if field in fields:
                raise invalid_argument(f"{part!r} repeats a key that the identifier already has")
            fields[field] = value
        return cls(*parts[:4], **fields)

    @property
    def identifier(self) -> str:
        """The text that `from_identifier` reads back as this problem, with defaults left out."""
        values = {
            key: _join(sizes)
            for key, (field, default, _) in _PER_AXIS.items()
            if set(sizes := getattr(self, field)) != {default}
        }
        rest = {
            "groups": None if self.groups == 1 else self.groups,
            "spatialDims": self.spatial_dims,
            "indices": self.indices,
        }
        pairs = [f"{key}:{value}" for key, value in (values | rest).items() if value is not None]
        return "_".join([self.operation, *self._formats, *pairs])

    def description(self) -> str:
        """Several lines that say what is computed, for people."""
        lines = [f"{self.operation} in {self.rank}-D"]
        for name, role, format in zip("ABD", self._roles, self._formats, strict=True):
            gradient = self.operation != FORWARD and (role == "output" or name == "D")
            meaning = f"{role}'s gradient" if gradient else role
            lines.append(f"  {name}: {meaning}, {format}")
        for key, (field, _, _) in _PER_AXIS.items():
            sizes = _join(getattr(self, field)).replace(str(_FROM_OPERANDS), "?")
            lines.append(f"  {key}: {sizes}" + (" (?: from the operands)" if "?" in sizes else ""))
        rest = {"groups": self.groups, "spatialDims": self.spatial_dims, "indices": self.indices}
        lines += [f"  {key}: {value}" for key, value in rest.items() if value is not None]
        return "\n".join(lines)

    @property
    def rank(self) -> int:
        """The number of spatial dimensions."""
        return len(self.a_format) - 2

    @property
    def a(self) -> OperandPositions:
        return _positions(self.a_format)

    @property
    def b(self) -> OperandPositions:
        return _positions(self.b_format)

    @property
    def d(self) -> OperandPositions:
        return _positions(self.d_format)

    @property
    def _roles(self) -> tuple[str, str, str]:
        return _ROLES[self.operation]

    @property
    def _formats(self) -> tuple[str, str, str]:
        return self.a_format, self.b_format, self.d_format

    def result_shape(self, a_shape: Sequence[int], b_shape: Sequence[int]) -> Shape:
        """The shape of D, in its format."""
        counts = self.loop_counts(a_shape, b_shape)
        sizes = getattr(counts, f"{self._roles[2]}_shape")
        return tuple(size for _, size in sorted(zip(self.d.order, sizes, strict=True)))

    def loop_counts(self, a_shape: Sequence[int], b_shape: Sequence[int]) -> LoopCounts:
        """Every size, for operands of these shapes. Raises if they disagree with the problem."""
        shapes: dict[str, Shape] = {}
        operands = zip("AB", self._roles, self._formats, (a_shape, b_shape), strict=False)
        for name, role, format, given in operands:
            shape = _integers(f"the shape of {name}", given)
            if len(shape) != len(format) or min(shape) < 0:
                raise invalid_argument(
                    f"{name}, the {role}, has shape {shape}, but {format} needs {len(format)} sizes"
                )
            shapes[role] = tuple(shape[position] for position in _positions(format).order)
        axes = tuple(self._axis(number, shapes) for number in range(self.rank))
        return count_loops(shapes, self.groups, axes)

    def _axis(self, number: int, shapes: dict[str, Shape]) -> Axis:
        dimension, tap = _SPATIAL[number - self.rank], _FILTER[number - self.rank]
        sizes = {role: shape[2 + number] for role, shape in shapes.items()}
        for role, key, letter in ("input", "spatial", dimension), ("weight", "filter", tap):
            stated = getattr(self, key)[number]
            if stated != _FROM_OPERANDS and sizes.setdefault(role, stated) != stated:
                raise invalid_argument(
                    f"the {role}'s {letter} is {sizes[role]}, but the problem has "
                    f"{key}:{_join(getattr(self, key))}"
                )
        if sizes.get("weight") == 0:
            raise invalid_argument(f"the weight's {tap} is 0, but a filter needs a tap")
        steps = self.stride, self.dilation, self.pad_start, self.pad_end
        axis = Axis(sizes.get("input", 0), sizes.get("weight", 1), *(s[number] for s in steps))
        if "input" not in sizes:
            smallest = (sizes["output"] - 1) * axis.stride + axis.span - axis.padded
            axis = axis._replace(input=max(smallest, 1))
        if "weight" not in sizes:
            axis = axis._replace(filter=_only_filter(axis, sizes["output"], tap))
        check_window_fits(axis, dimension)
        if sizes.get("output", axis.output) != axis.output:
            raise invalid_argument(
                f"the output's {dimension} is {sizes['output']}, but an input of {axis.input} and "
                f"a filter of {axis.filter} give {axis.output}"
            )
        return axis


def count_loops(shapes: dict[str, Shape], groups: int, axes: tuple[Axis, ...]) -> LoopCounts:
    """Check the batch and channels of two of "input", "weight" and "output", in NCHW and KCYX."""
    x, w, y = shapes.get("input"), shapes.get("weight"), shapes.get("output")
    if x and y and x[0] != y[0]:
        raise invalid_argument(f"the input's batch N is {x[0]}, but the output's is {y[0]}")
    if x and w and x[1] != w[1] * groups:
        raise invalid_argument(
            f"the input has {x[1]} channels (C), but the weight takes {w[1] * groups}: "
            f"its C is {w[1]}, and groups is {groups}"
        )
    if y and w and y[1] != w[0]:
        raise invalid_argument(f"the weight's K is {w[0]}, but is given {y[1]} channels (C)")
    batch = (x or shapes["output"])[0]
    inputs = x[1] if x else shapes["weight"][1] * groups
    outputs = y[1] if y else shapes["weight"][0]
    for name, channels in ("input channels (C)", inputs), ("output channels (K)", outputs):
        if channels % groups:
            raise invalid_argument(f"{channels} {name} cannot be divided among {groups} groups")
    return LoopCounts(batch, groups, inputs, outputs, axes)


def _only_filter(axis: Axis, output: int, tap: str) -> int:
    """The filter size that takes the axis's input to `output`, if there is just one."""
    longest_span = axis.padded - (output - 1) * axis.stride
    largest = (longest_span - 1) // axis.dilation + 1
    smallest = max((longest_span - axis.stride - 1) // axis.dilation + 2, 1)
    if smallest > largest:
        raise invalid_argument(
            f"no filter size {tap} takes an input of {axis.input} to an output of {output}"
        )
    if smallest < largest:
        raise invalid_argument(
            f"every filter size {tap} from {smallest} to {largest} fits the operands; "
            "state `filter` in the problem"
        )
    return largest


def _parse_field(part: str) -> tuple[str, Shape | int | str]:
    key, colon, value = part.partition(":")
    if key not in _KEYS:
        raise invalid_argument(f"unknown key {key!r} in {part!r}; use one of {', '.join(_KEYS)}")
    if not colon or not value:
        raise invalid_argument(f"{key!r} has no value; write it as {key}:VALUE")
    if key == "indices":
        return key, value
    numbers = value.split("x") if key in _PER_AXIS else [value]
    if not all(re.fullmatch(r"-?[0-9]{1,18}", number) for number in numbers):
        wanted = "integers joined by x, such as 3x3" if key in _PER_AXIS else "one integer"
        raise invalid_argument(f"{part!r} is malformed: {key} takes {wanted}")
    if key in _PER_AXIS:
        return _PER_AXIS[key][0], tuple(map(int, numbers))
    return "groups" if key == "groups" else "spatial_dims", int(value)


def _integers(name: str, values: Sequence[int]) -> Shape:
    try:
        return tuple(map(operator.index, values))
    except TypeError:
        raise invalid_argument(f"{name} must be given as integers, not {values!r}") from None


def _join(sizes: Shape) -> str:
    return "x".join(map(str, sizes))
