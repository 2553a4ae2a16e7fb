"""The threads that run a script.

The calling thread leads: it opens one stage at a time, and all claim tickets from one counter, each
good for one task. A thread takes tasks from its own stretch of the stage, so that it mostly reads
what it wrote in the stage before; when that is used up, it takes them from the others'.
A worker that is asleep or not scheduled holds no ticket, so it delays nobody.
"""

from __future__ import annotations

import contextlib
import contextvars
import ctypes
import functools
import os
import sys
import threading
import weakref
from typing import Any

import numpy as np

from ortlite.codegen.builder import Code
from ortlite.codegen.jit import Kernel, generated
from ortlite.codegen.memory import Pointer
from ortlite.codegen.script import FIRST_FREE_SLOT, Call, Linear, Script, Stage, run_task
from ortlite.codegen.values import Int
from ortlite.framework.allocator import aligned_empty
from ortlite.framework.arrays import Array, address_of
from ortlite.plan.pending import address

# Words of the board that a team shares. The counters never go back, so a late worker cannot take
# an old ticket for a new one. Those that different threads write are a cache line apart.
_OPENED, _STAGE, _THREADS, _SLOTS, _SCRATCH, _SCRATCH_BYTES, _BUSY = range(7)
_APART = 16
_CLAIMED, _FINISHED, _STRETCHES = _APART, 2 * _APART, 3 * _APART
_NEXT, _END = range(2)  # of a thread's stretch

_SPINS_BETWEEN_YIELDS = 64
_IDLE_YIELDS = 200  # between runs, before a worker sleeps: a few hundred microseconds
_BUSY_YIELDS = 5000  # the same within a run, whose next stage is sure to come


class Team:
    """`size` threads, the caller among them. Workers start when they are first needed."""

    def __init__(self, size: int = 1) -> None:
        self.size = size
        self._crew: _Crew | None = None
        self._lead: Kernel | None = None  # A cached_property has a lock that a fork can strand.

    def activate(self) -> _Activation:
        """Make this the `current_team()` inside a `with` block."""
        return _Activation(self)

    def run(self, script: Script, slots: int, scratch: int, stages: range | None = None) -> None:
        """Run `script`, given the addresses of its slots and of `size` scratch areas.

        If another thread has the workers, this one works alone.
        """
        first, stop = (0, script.stage_count) if stages is None else (stages.start, stages.stop)
        arguments = (address_of(script.words), first, stop, slots, scratch, script.scratch_bytes)
        lead = self._lead = self._lead or _lead()
        crew = self._ready_crew() if self.size > 1 and script.most_tasks > 1 else None
        if crew is None or crew.lock.locked():
            lead.call(0, *arguments)
            return
        with crew.lock:
            crew.wake()
            lead.call(crew.board_address, *arguments)

    def run_stages(self, *stages: Stage) -> None:
        """Run, once, stages whose addresses are all absolute."""
        script = Script.of(stages)
        slots = np.zeros(FIRST_FREE_SLOT, np.int64)
        scratch = aligned_empty((self.size * script.scratch_bytes,), np.uint8)
        self.run(script, address_of(slots), address_of(scratch))

    def close(self) -> None:
        """End the workers. They start again if the team is used."""
        self._crew = None

    def _ready_crew(self) -> _Crew:
        crew = self._crew
        if crew is None or crew.process != os.getpid():  # Threads do not survive a fork.
            crew = self._crew = _Crew(self.size)
        return crew


_current = contextvars.ContextVar("team", default=Team())  # noqa: B039 - a team of one has no state


def current_team() -> Team:
    """The threads of the session that is running; outside one, just the caller."""
    return _current.get()


def script_call(script: Script, slots: Linear, scratch: Linear) -> Call:
    """A call with which one task runs a whole script, alone."""
    return Call(_lead(), [0, address(script.words), 0, script.stage_count, slots, scratch, 0])


class _Activation:
    def __init__(self, team: Team) -> None:
        self._team = team

    def __enter__(self) -> None:
        self._token = _current.set(self._team)

    def __exit__(self, *_: object) -> None:
        _current.reset(self._token)


class _Crew:
    """A team's workers. They end when this is collected."""

    def __init__(self, size: int) -> None:
        self.process = os.getpid()
        self.lock = threading.Lock()
        board = aligned_empty((_STRETCHES + size * _APART,), np.int64)
        board.fill(0)
        board[_THREADS] = size
        self._board = board
        self.board_address = address_of(board)
        self._workers: list[_Worker] = []
        weakref.finalize(self, _dismiss, self._workers, self.process)
        # At a limit on threads, or while Python exits, those that did start do all the work.
        with contextlib.suppress(RuntimeError):
            for number in range(1, size):
                self._workers.append(_Worker(board, number))

    def wake(self) -> None:
        for worker in self._workers:
            worker.wake()


class _Worker:
    def __init__(self, board: Array, number: int) -> None:
        self.dismissed = False
        self._alarm = threading.Lock()
        self._alarm.acquire()
        self.thread = threading.Thread(
            target=self._serve, args=(_follow(), board, number), name="ortlite", daemon=True
        )
        self.thread.start()

    def wake(self) -> None:
        if self._alarm.locked():
            self._alarm.release()

    def _serve(self, follow: Kernel, board: Array, number: int) -> None:
        while self._alarm.acquire() and not self.dismissed:
            follow(board, number)


def _dismiss(workers: list[_Worker], process: int) -> None:
    if process != os.getpid():
        return
    for worker in workers:
        worker.dismissed = True
        worker.wake()


@generated
def _lead(code: Code) -> None:
    board_address, script = code.integer(), code.integers()
    first, stop = code.integer(), code.integer()
    slots, scratch, scratch_bytes = code.integer(), code.integer(), code.integer()
    board, has_crew = code.pointer_at(board_address), board_address > 0

    with code.when(has_crew):
        board[_SLOTS], board[_SCRATCH], board[_SCRATCH_BYTES] = slots, scratch, scratch_bytes
        (board + _BUSY).atomic_add(1)
    with code.loop(first, stop) as number:
        stage = script + script[number]
        task_count = stage[0]
        shared = has_crew & (task_count > 1)
        with code.when(~shared):
            with code.loop(0, task_count) as task:
                code.call(run_task(), stage, task, slots, scratch)
        with code.when(shared):
            board[_STAGE], threads = stage.address(), board[_THREADS]
            with code.loop(0, threads) as thread:
                stretch = board + _STRETCHES + thread * _APART
                share = thread * task_count + threads - 1  # rounded up: the leader has a task
                stretch[_NEXT], stretch[_END] = share // threads, (share + task_count) // threads
            (board + _OPENED).atomic_add(task_count)
            _drain(code, board, code.constant(0))
            with code.repeat() as leave:
                with code.loop(0, _SPINS_BETWEEN_YIELDS):
                    leave((board + _FINISHED).atomic_load().equals(board[_OPENED]))
                    code.pause()
                _yield_processor(code, board)
    with code.when(has_crew):
        (board + _BUSY).atomic_add(-1)


@generated
def _follow(code: Code) -> None:
    """Take tasks as stages open, and return when none has come for a while."""
    board, number = code.integers(), code.integer()
    idle = code.variable(code.constant(0))
    with code.repeat() as leave:
        with code.loop(0, _SPINS_BETWEEN_YIELDS):
            with code.when((board + _CLAIMED).atomic_load() < (board + _OPENED).atomic_load()):
                _drain(code, board, number)
                idle.set(0)
            code.pause()
        _yield_processor(code, board)
        idle.set(idle.get() + 1)
        busy = (board + _BUSY).atomic_load() > 0
        leave(idle.get() > code.constant(_BUSY_YIELDS).where(busy, _IDLE_YIELDS))


def _drain(code: Code, board: Pointer[Int], thread: Int) -> None:
    """Run tasks until none is unclaimed. A ticket keeps its stage open until it is finished."""
    with code.repeat() as leave:
        ticket = (board + _CLAIMED).atomic_load()
        leave(ticket >= (board + _OPENED).atomic_load())
        with code.when((board + _CLAIMED).compare_and_swap(ticket, ticket + 1)):
            task = _take_task(code, board, thread)
            scratch = board[_SCRATCH] + thread * board[_SCRATCH_BYTES]
            code.call(run_task(), board[_STAGE], task, board[_SLOTS], scratch)
            (board + _FINISHED).atomic_add(1)


def _take_task(code: Code, board: Pointer[Int], thread: Int) -> Int:
    """There are as many tasks as tickets, so the holder of one always finds a task."""
    owner, task = code.variable(thread), code.variable(thread)
    with code.repeat() as leave:
        stretch = board + _STRETCHES + owner.get() * _APART
        task.set((stretch + _NEXT).atomic_add(1))
        leave(task.get() < stretch[_END])
        owner.set((owner.get() + 1) % board[_THREADS])
    return task.get()


def _yield_processor(code: Code, ignored: Pointer[Int]) -> None:
    """With more threads than cores, the one that is being waited for needs this core."""
    code.call_address(_yield_address(), ignored)


@functools.cache
def _yield_address() -> int:
    function: Any
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value or 0
