"""What a session keeps of its model, so that it can be pickled and loaded again."""

from __future__ import annotations

import copy
import os
from pathlib import Path
from typing import Any

import onnx

from ortlite.framework.status import Error, StatusCode
from ortlite.graph.file import Source


def lasting(source: Source) -> Source:
    """What gives the same model again, whatever the caller then does to `source`."""
    if isinstance(source, str | os.PathLike):
        return _ModelFile(Path(os.fsdecode(source)).absolute())
    return copy.deepcopy(source) if isinstance(source, onnx.ModelProto) else bytes(source)


class _ModelFile(os.PathLike[str]):
    """A path in memory, but the file's bytes in a pickle, which may travel or outlive the file."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._stamp = _stamp(path)

    def __fspath__(self) -> str:
        return str(self._path)

    def __reduce__(self) -> tuple[Any, ...]:
        content = _content(self._path)
        if content is None or _stamp(self._path) != self._stamp:
            raise Error(
                StatusCode.NO_SUCH_FILE,
                f"cannot pickle the session: {self._path} has changed or gone since it was loaded; "
                "keep the file, or make the session from its bytes",
            )
        return _restore, (str(self._path), content)


def _restore(path: str, content: bytes) -> Source:
    """The file if it is here too: it takes no memory, and its external data lies beside it."""
    return _ModelFile(Path(path)) if _content(Path(path)) == content else content


def _stamp(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


def _content(path: Path) -> bytes | None:
    try:
        return path.read_bytes()
    except OSError:
        return None
