"""Runs cases in a child process, under caps on memory and time, and outlives its crashes."""

import faulthandler
import multiprocessing
import resource
import signal
import tempfile
import warnings
from pathlib import Path

from ortlite.allocators import set_allocation_limit
from tests.fuzz.cases import identifier_case, judge, model_case

ALLOCATION_LIMIT = 64 << 20
MEMORY_CAP = 4 << 30  # of address space
CPU_SECONDS = 10  # for one case


def fuzz(numbers, seeds=None):
    """Yields each number with its outcome. Without `seeds`, the cases are identifiers."""
    context = multiprocessing.get_context("spawn")
    remaining = list(numbers)
    while remaining:
        receiver, sender = context.Pipe(duplex=False)
        with receiver, tempfile.TemporaryDirectory() as folder:
            worker = context.Process(target=_work, args=(remaining, seeds, Path(folder), sender))
            worker.start()
            sender.close()
            try:
                while remaining:
                    outcome = receiver.recv()
                    yield remaining.pop(0), outcome
            except EOFError:
                worker.join()
                is_slow = worker.exitcode == -signal.SIGPROF
                fault = "it took too long" if is_slow else f"the process ended ({worker.exitcode})"
                yield remaining.pop(0), f"finding: -: {fault}"
            finally:
                worker.kill()
                worker.join()


def _work(numbers, seeds, folder, sender):
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_CAP, MEMORY_CAP))
    set_allocation_limit(ALLOCATION_LIMIT)
    warnings.simplefilter("ignore")
    faulthandler.enable()
    faulthandler.register(signal.SIGPROF, chain=True)
    for number in numbers:
        # Unhandled, the signal ends the process even inside generated code.
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
        if seeds is None:
            sender.send(judge(identifier_case, number))
        else:
            sender.send(judge(model_case, number, seeds, folder))
