"""Calling an operator of the domain ai.ortlite as a function, by way of its node's kernel."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np
import numpy.typing as npt

from ortlite.framework.device import CPU
from ortlite.framework.element_types import code_of
from ortlite.framework.sparse_tensor import SparseTensor
from ortlite.framework.status import Error, StatusCode, invalid_argument
from ortlite.framework.tensor import Tensor
from ortlite.graph.ir import Node
from ortlite.kernels.dispatch import prepare
from ortlite.kernels.numpy.relay_unary import DOMAIN
from ortlite.sparse.everyday import as_tensor, to_device


class _Call(Node):
    def __str__(self) -> str:
        return f"ops.{self.op_type}"


def call(op_type: str, operands: dict[str, Any], outputs: int = 1, **attributes: Any) -> Any:
    """Run the kernel with operands wherever they are. A None attribute takes its default."""
    given = {name: value for name, value in attributes.items() if value is not None}
    names = ["" if operand is None else name for name, operand in operands.items()]
    node = _Call(op_type, names, ["result"] * outputs, given, domain=DOMAIN)
    values = [_value(operand) for operand in operands.values()]
    try:
        prepared = prepare(node)
    except Error as error:  # There is no graph to blame.
        raise Error(StatusCode.INVALID_ARGUMENT, str(error)) from None
    results = prepared(*values)
    return results if outputs > 1 else results[0]


def call_on_host(op_type: str, operands: dict[str, Any], **attributes: Any) -> Any:
    """As `call`, for a kernel of the host's: the result goes back to the operands' device."""
    values = {name: _value(operand) for name, operand in operands.items()}
    device = CPU
    for name, value in values.items():
        if isinstance(value, Tensor | SparseTensor) and value.device != CPU:
            device, values[name] = value.device, to_device(value, CPU)
    result = call(op_type, values, **attributes)
    return result if device == CPU else to_device(result, device)


def integer(value: Any, name: str) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise invalid_argument(f"{name} must be an integer, not {value!r}") from None


def type_code(dtype: npt.DTypeLike | None) -> int | None:
    return None if dtype is None else code_of(dtype)


def _value(operand: Any) -> Any:
    if operand is None:
        return None
    if isinstance(operand, list | tuple) and not operand:
        return np.empty(0, np.int64)  # an empty shape, or no indices
    tensor = as_tensor(operand)
    return tensor.numpy() if isinstance(tensor, Tensor) and tensor.device == CPU else tensor
