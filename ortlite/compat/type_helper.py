"""The part of `onnxruntime.transformers.io_binding_helper` that Optimum needs to run a model."""

from __future__ import annotations

from typing import Any

from ortlite.framework.element_types import DTYPES, DType
from ortlite.graph.ir import ValueType
from ortlite.runtime.signature import type_name

_BY_NAME = {type_name(ValueType(dtype=dtype)): dtype for dtype in DTYPES.values()}


class TypeHelper:
    """From a NodeArg's `type`, such as "tensor(float)", to other libraries' element types."""

    @staticmethod
    def ort_type_to_numpy_type(ort_type: str) -> Any:
        dtype = _dtype(ort_type)
        return bool if dtype.kind == "b" else dtype.type

    @staticmethod
    def ort_type_to_torch_type(ort_type: str) -> Any:
        import torch

        if (found := getattr(torch, _dtype(ort_type).name, None)) is None:
            raise ValueError(f"PyTorch has no element type for {ort_type}")
        return found


def _dtype(ort_type: str) -> DType:
    if ort_type not in _BY_NAME:
        raise ValueError(f"{ort_type} is not a type of tensor, such as tensor(float)")
    return _BY_NAME[ort_type]
