import pytest

from ortlite.compress import judge
from ortlite.tools.bench.timing import Timing
from tests.cli.conftest import cli  # noqa: F401


@pytest.fixture(autouse=True)
def _one_turn(monkeypatch):
    """Timing takes over a second, and no test depends on it."""

    def run_once(*calls, seconds):
        for call in calls:
            call()
        return [Timing(1e-3, 2.0), Timing(2e-3, 1.0)]

    monkeypatch.setattr(judge, "time_functions", run_once)
