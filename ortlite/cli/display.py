"""Results on standard output, and everything else on standard error. All of it stays plain text."""

import contextlib
import datetime
import json
import math
import sys
import time
from collections.abc import Iterable, Iterator, Sequence

from ortlite.runtime.explain import printable
from ortlite.tools.progress import Progress, silent

_UNLIMITED_WIDTH = 10_000
_SECONDS_TO_ESTIMATE = 2
_SECONDS_BETWEEN_LINES = 30


def note(message: str) -> None:
    print(f"ortlite: {printable(message)}", file=sys.stderr)


def print_json(result: object) -> None:
    print(json.dumps(result, indent=2, allow_nan=False))


def finite(number: float) -> float | None:
    """JSON has no infinity or NaN."""
    return number if math.isfinite(number) else None


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """A title that starts with ">" aligns its column to the right. Rows wrap only on a terminal."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for title in header:
        if title.startswith(">"):
            table.add_column(title[1:], justify="right", no_wrap=True)
        else:
            table.add_column(title, overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    console = Console(width=None if sys.stdout.isatty() else _UNLIMITED_WIDTH)
    with console.capture() as captured:
        console.print(table)
    print(*(line.rstrip() for line in captured.get().splitlines()), sep="\n")


@contextlib.contextmanager
def progress_bar(activity: str, *, logged: bool = False) -> Iterator[Progress]:
    """A bar on a terminal, which pulses until progress is reported and goes when the block ends.

    Elsewhere there is nothing, or if `logged`, a line now and then.
    """
    clock = _Clock()
    if not sys.stderr.isatty():
        yield clock.log if logged else silent
        return
    from rich import progress
    from rich.console import Console

    with progress.Progress(
        progress.TextColumn("{task.description}"),
        progress.BarColumn(),
        progress.TimeElapsedColumn(),
        progress.TextColumn("{task.fields[left]}"),
        console=Console(stderr=True),
        transient=True,
        refresh_per_second=4,
    ) as bar:
        task = bar.add_task(activity, total=None, left="")
        yield lambda now, share: bar.update(
            task, description=now, completed=share, total=1.01, left=clock.left(now, share)
        )


class _Clock:
    """Estimates when the present activity ends."""

    def __init__(self) -> None:
        self._activity = ""
        self._started = self._logged = time.monotonic()

    def left(self, activity: str, share: float) -> str:
        if activity != self._activity:
            self._activity, self._started = activity, time.monotonic()
        elapsed = time.monotonic() - self._started
        if elapsed < _SECONDS_TO_ESTIMATE or share <= 0:
            return ""
        return f"about {datetime.timedelta(seconds=round(elapsed * (1 - share) / share))} left"

    def log(self, activity: str, share: float) -> None:
        left = self.left(activity, share)
        if left and time.monotonic() - self._logged >= _SECONDS_BETWEEN_LINES:
            self._logged = time.monotonic()
            note(f"{activity}: {share:.0%} done, {left}")


def format_shape(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape)) or "scalar"


def format_seconds(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 0.9995 else f"{seconds * 1e3:.3g} ms"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
