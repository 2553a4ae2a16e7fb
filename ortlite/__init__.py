"""An ONNX runtime in which zeros cost nothing."""

import importlib
from typing import TYPE_CHECKING

from ortlite.framework.device import Device
from ortlite.framework.sparse_tensor import SparseTensor
from ortlite.framework.status import Error, Status, StatusCode
from ortlite.framework.tensor import Tensor
from ortlite.runtime.explain import ExplainRow, Explanation
from ortlite.runtime.options import GraphOptimizationLevel, RunOptions, SessionOptions
from ortlite.runtime.session import InferenceSession
from ortlite.runtime.signature import NodeArg
from ortlite.sparse.everyday import to_dense, to_device, to_sparse

__version__ = "0.1.0"

__all__ = [
    "Device",
    "Error",
    "ExplainRow",
    "Explanation",
    "GraphOptimizationLevel",
    "InferenceSession",
    "NodeArg",
    "RunOptions",
    "SessionOptions",
    "SparseTensor",
    "Status",
    "StatusCode",
    "Tensor",
    "to_dense",
    "to_device",
    "to_sparse",
]

if not TYPE_CHECKING:  # to a type checker, this would make every misspelt name valid

    def __getattr__(name: str) -> object:
        """`ortlite.ops` and the like need no import of their own, and cost nothing until used."""
        if name not in ("backend", "compat", "compress", "ops", "tools"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return importlib.import_module(f"{__name__}.{name}")
