"""Telling whether a file is still the one that was read."""

from __future__ import annotations

import hashlib
from pathlib import Path
from typing import TypeAlias

Stamp: TypeAlias = bytes | tuple[int, ...] | None

# A small file can be written, loaded and written again within one tick of the file system's clock.
_LARGEST_HASHED = 4 << 20


def stamp_of(path: Path) -> Stamp:
    """A value that changes with the file, and is quick to get. None if the file cannot be read."""
    try:
        status = path.stat()
    except OSError:
        return None
    if status.st_size <= _LARGEST_HASHED:
        return digest_of(path)
    # Copying tools put the time of modification back, but cannot set that of the last change.
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def digest_of(path: Path) -> bytes | None:
    """A value that is the same for every copy of the file. None if it cannot be read."""
    try:
        if not path.is_file():
            return None
        with path.open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").digest()
    except OSError:
        return None
