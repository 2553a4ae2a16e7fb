"""How long work tells its caller how far it is."""

from collections.abc import Callable
from typing import TypeAlias

# Called with what is being done, and the share of it that is finished.
Progress: TypeAlias = Callable[[str, float], None]


def silent(activity: str, finished: float) -> None:
    """Report nothing."""
