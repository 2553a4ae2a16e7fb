"""Compiled kernels on disk, so that a later process need not compile them.

A file is named by the hash of all that went into it, so none is ever stale. The cache is only a
short cut: whatever cannot be read, trusted or written is compiled.
"""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import os
import stat
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import platformdirs

FOLDER_VARIABLE = "ORTLITE_CACHE_DIR"

_MOST_FILES = 4096  # of about 4 KB each
_TRIM_EVERY = 256  # files that this process writes
_SEAL_BYTES = hashlib.sha256().digest_size
_written = itertools.count()


def remembered(source: str, make: Callable[[], bytes]) -> bytes:
    """What `make` gives. `source` must hold everything that this depends on."""
    if (folder := _folder()) is None:
        return make()
    path = folder / f"{hashlib.sha256(source.encode()).hexdigest()}.kernel"
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if _is_private(path) and stored == _sealed(path, content := stored[_SEAL_BYTES:]):
            with contextlib.suppress(OSError):
                os.utime(path)
            return content
    content = make()
    with contextlib.suppress(OSError):
        if next(_written) % _TRIM_EVERY == 0:
            _trim(folder)
        _write(path, _sealed(path, content))
    return content


def _folder() -> Path | None:
    if (chosen := os.environ.get(FOLDER_VARIABLE)) == "":
        return None
    try:
        root = chosen or platformdirs.user_cache_dir("ortlite", appauthor=False)
        folder = Path(root).expanduser() / "kernels"
        folder.mkdir(0o700, parents=True, exist_ok=True)
        return folder if _is_private(folder) else None
    except (OSError, RuntimeError):  # The second is for a user who has no home.
        return None


def _is_private(path: Path) -> bool:
    """Whoever can write there can run code in this process. Windows has no such modes."""
    if sys.platform == "win32":
        return True
    status = path.stat()
    return status.st_uid in (os.geteuid(), 0) and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _sealed(path: Path, content: bytes) -> bytes:
    """LLVM would load a file that was cut short, changed or renamed, and crash."""
    return hashlib.sha256(path.name.encode() + content).digest() + content


def _write(path: Path, content: bytes) -> None:
    descriptor, partial = tempfile.mkstemp(path.suffix, dir=path.parent)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(content)
        Path(partial).replace(path)
    finally:
        Path(partial).unlink(missing_ok=True)


def _trim(folder: Path) -> None:
    """When it is full, the half that was used longest ago goes."""
    files = list(folder.glob("*.kernel"))
    if len(files) >= _MOST_FILES:
        for path in sorted(files, key=os.path.getmtime)[: -_MOST_FILES // 2]:
            path.unlink(missing_ok=True)
