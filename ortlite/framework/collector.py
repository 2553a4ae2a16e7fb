"""Keeping Python's cycle collector out of work that makes many objects and few cycles."""

from __future__ import annotations

import contextlib
import gc
import os
from collections.abc import Iterator

_pauses: set[object] = set()


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """It would walk a large graph again and again, for an eighth of the time of loading it."""
    if not gc.isenabled():  # Whoever turned it off turns it on.
        yield
        return
    pause = object()
    try:
        _pauses.add(pause)
        gc.disable()
        yield
    finally:
        gc.enable()
        _pauses.discard(pause)


def _resume_in_child() -> None:
    """The thread that would have done so is gone."""
    if _pauses:
        _pauses.clear()
        gc.enable()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_resume_in_child)
