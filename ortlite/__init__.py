"""An ONNX runtime in which zeros cost nothing."""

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
