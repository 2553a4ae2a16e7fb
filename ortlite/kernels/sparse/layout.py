"""Operators that move a sparse tensor's entries, or look only at its shape."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ortlite.framework.sparse_tensor import SparseTensor
from ortlite.kernels.registry import sparse_kernel
from ortlite.kernels.sparse.entries import (
    Function,
    Operand,
    dense,
    extends,
    outline,
    reshaped,
    transposed,
)


@sparse_kernel("Identity")
def identity(x: SparseTensor) -> SparseTensor:
    return x


@extends("Shape", "Size")
def measure(function: Function, x: SparseTensor, **attributes: Any) -> Any:
    return function(outline(x), **attributes)


@extends("Flatten", "Reshape", "Squeeze", "Unsqueeze")
@extends("expand_dims", "reshape", "squeeze", domain="ai.ortlite")
def reshape(function: Function, x: Operand, *arguments: Any, **attributes: Any) -> Any:
    if not isinstance(x, SparseTensor):
        return NotImplemented
    return reshaped(x, function(outline(x), *map(dense, arguments), **attributes).shape)


@sparse_kernel("Transpose")
def transpose(x: SparseTensor, *, perm: Sequence[int] | None = None) -> SparseTensor:
    return transposed(x, perm)
