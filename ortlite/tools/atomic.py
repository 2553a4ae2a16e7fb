"""Files that appear whole or not at all."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from ortlite.framework.status import Error, StatusCode, invalid_argument


def check_destination(destination: str | os.PathLike[str]) -> Path:
    """Refuse, before any long work, a path that can never be written."""
    if not isinstance(destination, str | os.PathLike):
        raise invalid_argument(f"the destination must be a path, not {type(destination).__name__}")
    path = Path(destination)
    if os.path.exists(path) and not os.path.isfile(path):
        kind = "a folder" if path.is_dir() else "not an ordinary file"
        raise invalid_argument(f"cannot write {path}: it is {kind}; name a file")
    if not os.path.isdir(path.parent):
        raise Error(StatusCode.NO_SUCH_FILE, f"cannot write {path}: its folder does not exist")
    return path


@contextlib.contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """A stream to a hidden file beside `path`, which takes its place if the block succeeds."""
    draft = check_destination(path).with_name(f".ortlite-{secrets.token_hex(6)}.tmp")
    try:
        with draft.open("xb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    except OSError as error:
        raise Error(StatusCode.FAIL, f"cannot write {path}: {error.strerror or error}") from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
