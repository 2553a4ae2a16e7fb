import gc
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from ortlite.codegen.jit import generated
from ortlite.codegen.script import SCRATCH, Call, Linear, Stage, piece
from ortlite.codegen.team import Team, current_team
from ortlite.framework.arrays import address_of
from tests.support.guards import guarded


@generated
def add_to(code):
    source, result, count, amount = code.integers(), code.integers(), code.integer(), code.integer()
    with code.loop(0, count) as index:
        result[index] = source[index] + amount


def pipeline(source, result, rows, columns, size):
    """Adds each row's number by way of scratch, then adds 1 in tasks that cross the first ones."""
    grid = (rows, -(-columns // size))
    count, scratch = piece(columns, size, axis=1), Linear(0, slot=SCRATCH)
    tile_of = lambda array: Linear(address_of(array), (8 * columns, 8 * size))  # noqa: E731
    calls = [
        Call(add_to(), [tile_of(source), scratch, count, Linear(0, (1,))]),
        Call(add_to(), [scratch, tile_of(result), count, 0]),
    ]
    flat = Linear(address_of(result), (8 * rows,))
    return Stage(grid, calls, 8 * size), Stage([columns], [Call(add_to(), [flat, flat, rows, 1])])


def check(team, rows=13, columns=1001):
    source = guarded(np.arange(rows * columns).reshape(rows, columns))
    result = guarded(np.zeros_like(source))
    team.run_stages(*pipeline(source, result, rows, columns, size=64))
    np.testing.assert_array_equal(result, source + np.arange(rows)[:, None] + 1)


@pytest.mark.parametrize("size", [1, 2, 9])
def test_every_task_runs_once_and_stages_in_order(size):
    team = Team(size)
    for _ in range(50):
        check(team)


@pytest.mark.parametrize("rows", range(2, 12))
def test_threads_may_outnumber_the_tasks(rows):
    check(Team(5), rows, columns=3)


def test_callers_can_share_a_team():
    team = Team(2)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: check(team), range(80)))


def test_workers_end_with_their_team():
    before = set(threading.enumerate())
    team = Team(3)
    check(team)
    workers = set(threading.enumerate()) - before
    assert len(workers) == 2
    del team
    gc.collect()
    for worker in workers:
        worker.join(30)
        assert not worker.is_alive()


def test_sleeping_workers_wake_again():
    team = Team(2)
    check(team)
    time.sleep(0.05)
    check(team)


def test_activation_nests():
    outer, inner = Team(2), Team(3)
    with outer.activate():
        with inner.activate():
            assert current_team() is inner
        assert current_team() is outer
    assert current_team().size == 1


def test_a_team_works_when_no_thread_can_start(monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    check(Team(3))
