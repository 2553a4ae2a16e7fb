"""ONNX Runtime's exception names, each an `ortlite.Error`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, ClassVar, ParamSpec, TypeVar

from ortlite.framework.status import Error, StatusCode
from ortlite.runtime.executor import MissingInputError

P = ParamSpec("P")
T = TypeVar("T")


class _NamedError(Error):
    """Made from a message alone, as ONNX Runtime's are."""

    default_code: ClassVar[StatusCode] = StatusCode.FAIL

    def __init__(self, message: str = "", code: StatusCode | None = None) -> None:
        super().__init__(code or self.default_code, message)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.status.message, self.status.code)


class Fail(_NamedError):
    """A failure with no other name, such as a run that was stopped or ran out of memory."""


class InvalidArgument(_NamedError):
    """A bad feed, output name or option, or operands that do not fit a node."""

    default_code = StatusCode.INVALID_ARGUMENT


class NoSuchFile(_NamedError):
    """The model or its external data is not there."""

    default_code = StatusCode.NO_SUCH_FILE


class InvalidProtobuf(_NamedError):
    """The file is not an ONNX model."""

    default_code = StatusCode.INVALID_PROTOBUF


class InvalidGraph(_NamedError):
    """The model contradicts itself or the ONNX standard."""

    default_code = StatusCode.INVALID_GRAPH


class NotImplemented(_NamedError):
    """An operator or a feature that ortlite lacks."""

    default_code = StatusCode.NOT_IMPLEMENTED


class EPFail(_NamedError):
    """A device or its driver failed."""

    default_code = StatusCode.DEVICE_ERROR


class RuntimeException(_NamedError, RuntimeError):
    """A misuse of an OrtValue, a SparseTensor, an IOBinding or a configuration entry."""


class EngineError(_NamedError):
    """Never raised; for `except` clauses."""


class ModelLoaded(_NamedError):
    """Never raised; for `except` clauses."""


class NoModel(_NamedError):
    """Never raised; for `except` clauses."""


class _MissingInput(InvalidArgument, ValueError):
    pass


_BY_CODE = {
    named.default_code: named
    for named in (
        InvalidArgument,
        NoSuchFile,
        InvalidProtobuf,
        InvalidGraph,
        NotImplemented,
        EPFail,
    )
}


def named_errors(function: Callable[P, T]) -> Callable[P, T]:
    """Make `function` raise the core's errors under ONNX Runtime's names."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return function(*args, **kwargs)
        except _NamedError:
            raise
        except Error as error:
            code = error.status.code
            named = _BY_CODE.get(code, Fail)
            if isinstance(error, MissingInputError):
                named = _MissingInput
            raise named(error.status.message, code) from error.__cause__

    return call
