"""An ONNX runtime in which zeros cost nothing."""

from ortlite.framework.status import Error, Status, StatusCode

__version__ = "0.1.0"

__all__ = ["Error", "Status", "StatusCode"]
