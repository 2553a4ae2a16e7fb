"""Telling whether a file is still the one that was read."""

from __future__ import annotations

import hashlib
import os
import time
from pathlib import Path
from typing import TypeAlias

Stamp: TypeAlias = bytes | tuple[int, ...] | None

# A small file can be written, loaded and written again within one tick of the file system's clock,
# so a fresh one is known by its content.
_LARGEST_HASHED = 4 << 20
_LONGEST_TICK = 2  # seconds, as in FAT


def stamp_of(path: Path) -> Stamp:
    """What `is_unchanged` needs, quickly. None if the file cannot be read."""
    try:
        status = path.stat()
    except OSError:
        return None
    age = time.time() - max(status.st_mtime, status.st_ctime)
    if status.st_size <= _LARGEST_HASHED and age <= _LONGEST_TICK:
        return digest_of(path)
    return _identity(status)


def is_unchanged(path: Path, stamp: Stamp) -> bool:
    if isinstance(stamp, bytes):
        return digest_of(path) == stamp
    try:
        return _identity(path.stat()) == stamp
    except OSError:
        return False


def _identity(status: os.stat_result) -> tuple[int, ...]:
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
