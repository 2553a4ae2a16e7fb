"""How ortlite reports failure: a Status, and the exception that carries one."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Generic, ParamSpec, cast

from typing_extensions import TypeVar

T = TypeVar("T", covariant=True, default=None)
P = ParamSpec("P")
R = TypeVar("R")


class StatusCode(enum.Enum):
    """The kind of a failure."""

    OK = 0
    FAIL = 1
    INVALID_ARGUMENT = 2
    NO_SUCH_FILE = 3
    INVALID_PROTOBUF = 4
    INVALID_GRAPH = 5
    NOT_IMPLEMENTED = 6
    OUT_OF_MEMORY = 7
    DEVICE_ERROR = 8
    CANCELLED = 9


@dataclass(frozen=True)
class Status(Generic[T]):
    """The outcome of an operation: a value, or a code and a message."""

    code: StatusCode = StatusCode.OK
    message: str = ""
    _value: Any = field(default=None, repr=False, compare=False)

    @staticmethod
    def ok(value: Any = None) -> Status[Any]:
        """A success that holds `value`."""
        return Status(_value=value)

    def is_ok(self) -> bool:
        return self.code is StatusCode.OK

    def __bool__(self) -> bool:
        return self.is_ok()

    @property
    def value(self) -> T:
        """The result. Reading it from a failure raises that failure as an `Error`."""
        self.raise_if_error()
        return cast(T, self._value)

    def raise_if_error(self) -> None:
        if not self.is_ok():
            raise Error(self.code, self.message)

    def __str__(self) -> str:
        return "OK" if self.is_ok() else f"{self.code.name}: {self.message}"


class Error(Exception):
    """Every error that ortlite raises. `status` holds its code and message."""

    def __init__(self, code: StatusCode, message: str) -> None:
        super().__init__(code, message)
        self.status: Status[Any] = Status(code, message)

    def __str__(self) -> str:
        return self.status.message


def invalid_argument(message: str) -> Error:
    return Error(StatusCode.INVALID_ARGUMENT, message)


def invalid_graph(message: str) -> Error:
    return Error(StatusCode.INVALID_GRAPH, message)


def not_implemented(message: str) -> Error:
    return Error(StatusCode.NOT_IMPLEMENTED, message)


def check_type(value: object, expected: type, what: str) -> None:
    """Raise INVALID_ARGUMENT unless a caller's argument is of the expected class."""
    if not isinstance(value, expected):
        raise invalid_argument(
            f"{what} must be of type {expected.__name__}, not {type(value).__name__}"
        )


def returns_status(function: Callable[P, R]) -> Callable[P, Status[R]]:
    """Turn a function's result, or the Error that it raises, into a Status.

    The Status holds no traceback, so whatever a failed call had allocated is freed at once.
    """

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> Status[R]:
        try:
            return Status.ok(function(*args, **kwargs))
        except Error as error:
            return error.status
        except MemoryError as error:
            return Status(StatusCode.OUT_OF_MEMORY, f"the host is out of memory: {error}")

    # help() and inspect.signature show what the caller gets.
    result = function.__annotations__["return"]
    function.__annotations__["return"] = "Status" if result == "None" else f"Status[{result}]"
    return call
