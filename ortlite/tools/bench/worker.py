"""One engine in a process of its own, which answers pickled requests on its standard streams.

Run as a script, so that the process imports its own engine alone and its memory is that engine's.
"""

import contextlib
import gc
import importlib
import os
import pickle
import signal
import statistics
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

TURN_SECONDS = 0.1

Request = dict[str, Any]  # what `generate` needs
Generated = tuple[list[float], list[int]]  # each step's seconds, and its likeliest token


def take_turn(call: Callable[[], object]) -> float:
    """The median time of `call`, repeated for the length of a turn."""
    times: list[float] = []
    end = time.perf_counter() + TURN_SECONDS
    while (start := time.perf_counter()) < end or not times:
        call()
        times.append(time.perf_counter() - start)
    return statistics.median_low(times)


def generate(session: Any, request: Request) -> Generated:
    """A decoder's steps. Where the request's text ends, it goes on with the likeliest token."""
    text, cache = list(request["text"]), request["cache"]
    times, chosen = [], []
    past: dict[str, Any] = {}
    for first, end, feeds in request["steps"]:
        feeds[request["ids"]][0] = text[first:end]
        start = time.perf_counter()
        logits, *presents = session.run([request["logits"], *cache.values()], feeds | past)
        chosen.append(int(logits[0, -1].argmax()))
        past = dict(zip(cache, presents, strict=True))
        times.append(time.perf_counter() - start)
        if len(text) == end:
            text.append(chosen[-1])
    return times, chosen


def wait_until_idle() -> None:
    """Return once this process's threads have stopped spinning, or after two seconds."""
    for _ in range(200):
        before = time.process_time()
        time.sleep(0.01)
        if time.process_time() - before < 0.001:
            return


class Worker:
    """Each public method is a request. ortlite and ONNX Runtime spell these calls alike."""

    def load(
        self,
        module: str,
        model: str,
        options: Mapping[str, object],
        providers: Sequence[str],
        feeds: Sequence[Mapping[str, Any]],
    ) -> float:
        """The seconds from creating the session to its first result."""
        engine = importlib.import_module(module)
        create, settings = engine.InferenceSession, engine.SessionOptions()
        for name, value in options.items():
            setattr(settings, name, value)
        start = time.perf_counter()
        self._session = create(model, settings, providers=providers)
        self._session.run(None, feeds[0])
        self._feeds = feeds
        return time.perf_counter() - start

    def outputs(self) -> list[Any]:
        return [self._session.run(None, feed) for feed in self._feeds]

    def turn(self) -> float:
        """The seconds that one run takes, on average over the feeds."""
        return take_turn(lambda: self.run(self._feeds)) / len(self._feeds)

    def run(self, feeds: Sequence[Mapping[str, Any]]) -> float:
        start = time.perf_counter()
        for feed in feeds:
            self._session.run(None, feed)
        return time.perf_counter() - start

    def generate(self, request: Request) -> Generated:
        return generate(self._session, request)

    def memory(self) -> tuple[int, ...] | None:
        """Resident bytes, now, at their peak and outside files, on systems that have /proc."""
        status = Path("/proc/self/status")
        if not status.exists():
            return None
        gc.collect()
        fields = dict(line.split(":", 1) for line in status.read_text().splitlines())
        return tuple(int(fields[name].split()[0]) * 1024 for name in ("VmRSS", "VmHWM", "RssAnon"))


def _serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle.
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # An engine may print.

    def report(kind: type[BaseException], error: BaseException, _: object) -> None:
        pickle.dump((False, str(error) or kind.__name__), replies)
        replies.flush()

    sys.excepthook = report
    worker = Worker()
    while True:
        try:
            request, arguments = pickle.load(sys.stdin.buffer)
        except EOFError:
            return
        reply = pickle.dumps((True, getattr(worker, request)(*arguments)))
        wait_until_idle()
        with contextlib.suppress(BrokenPipeError):
            replies.write(reply)
            replies.flush()


if __name__ == "__main__":
    _serve()
