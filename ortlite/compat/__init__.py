"""ONNX Runtime's Python API on ortlite: `from ortlite import compat as ort`."""

from ortlite.compat.aliases import alias_onnxruntime
from ortlite.compat.binding import IOBinding
from ortlite.compat.device import OrtDevice
from ortlite.compat.environment import (
    disable_telemetry_events,
    get_available_providers,
    get_device,
    preload_dlls,
    set_default_logger_severity,
    set_default_logger_verbosity,
)
from ortlite.compat.errors import (
    EngineError,
    EPFail,
    Fail,
    InvalidArgument,
    InvalidGraph,
    InvalidProtobuf,
    ModelLoaded,
    NoModel,
    NoSuchFile,
    NotImplemented,
    RuntimeException,
)
from ortlite.compat.options import ExecutionMode, ExecutionOrder, RunOptions, SessionOptions
from ortlite.compat.session import InferenceSession, ModelMetadata
from ortlite.compat.sparse_tensor import OrtSparseFormat, SparseTensor
from ortlite.compat.value import OrtValue
from ortlite.runtime.options import GraphOptimizationLevel
from ortlite.runtime.signature import NodeArg

# The ONNX Runtime release whose API this follows; clients compare it with the one that they need.
__version__ = "1.32.0"

__all__ = [
    "EPFail",
    "EngineError",
    "ExecutionMode",
    "ExecutionOrder",
    "Fail",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "InvalidArgument",
    "InvalidGraph",
    "InvalidProtobuf",
    "ModelLoaded",
    "ModelMetadata",
    "NoModel",
    "NoSuchFile",
    "NodeArg",
    "NotImplemented",
    "OrtDevice",
    "OrtSparseFormat",
    "OrtValue",
    "RunOptions",
    "RuntimeException",
    "SessionOptions",
    "SparseTensor",
    "disable_telemetry_events",
    "get_available_providers",
    "get_device",
    "install",
    "preload_dlls",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
]


def install() -> None:
    """Make `import onnxruntime` give this module's names, from now on, in this process."""
    alias_onnxruntime({name: globals()[name] for name in [*__all__, "__version__"]})
