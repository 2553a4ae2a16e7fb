"""Seeded inputs for a model that is given none."""

from collections.abc import Mapping

import numpy as np

from ortlite.framework.allocator import check_allocation
from ortlite.framework.arrays import Array, Shape
from ortlite.framework.status import invalid_argument
from ortlite.graph.ir import ValueType

DEFAULT_BATCH = 1
DEFAULT_SIZE = 64


def random_inputs(inputs: Mapping[str, ValueType], shapes: Mapping[str, Shape]) -> dict[str, Array]:
    """`shapes` gives an input's whole shape, or the one size of a named dimension."""
    sizes = _named_sizes(inputs, shapes)
    random = np.random.default_rng(0)
    feeds = {}
    for name, declared in inputs.items():
        if not declared.is_tensor or declared.dtype is None:
            raise invalid_argument(f"input {name!r} is not a typed tensor; give it with --input")
        shape = shapes[name] if name in shapes else _default_shape(name, declared, sizes)
        check_allocation(shape, np.float64, f"input {name!r}")
        values: Array
        if "float" in declared.dtype.name or declared.dtype.kind == "c":
            values = random.standard_normal(shape)
        else:
            # 0 and 1 are valid as tokens, token types and masks; no mask may hide a whole row.
            values = random.integers(0, 2, shape)
            values[(..., slice(1)) if shape else ()] = 1
        text = declared.dtype.hasobject
        feeds[name] = (values.astype(str) if text else values).astype(declared.dtype)
    return feeds


def _named_sizes(inputs: Mapping[str, ValueType], shapes: Mapping[str, Shape]) -> dict[str, int]:
    """One input's shape also fixes its named dimensions in the others."""
    named = [dim for each in inputs.values() for dim in each.shape or () if isinstance(dim, str)]
    sizes: dict[str, int] = {}
    for name, shape in shapes.items():
        if name in inputs:
            pairs = zip(inputs[name].shape or (), shape, strict=False)
            sizes |= {dim: size for dim, size in pairs if isinstance(dim, str)}
        elif name not in named:
            known = ", ".join(map(repr, dict.fromkeys([*inputs, *named])))
            raise invalid_argument(f"--shape names {name!r}, which is not one of {known}")
        elif len(shape) != 1:
            raise invalid_argument(f"{name!r} is a dimension, so --shape must give it one size")
        else:
            sizes[name] = shape[0]
    return sizes


def _default_shape(name: str, declared: ValueType, sizes: dict[str, int]) -> Shape:
    if declared.shape is None:
        raise invalid_argument(f"input {name!r} has no declared shape; give one with --shape")
    shape = []
    for axis, dim in enumerate(declared.shape):
        default = DEFAULT_SIZE if axis else DEFAULT_BATCH
        if isinstance(dim, str):
            shape.append(sizes.setdefault(dim, default))
        else:
            shape.append(default if dim is None else dim)
    return tuple(shape)
