"""The engines that can be timed, and the processes that they run in."""

from __future__ import annotations

import contextlib
import os
import pickle
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from ortlite.framework.status import Error, StatusCode
from ortlite.tools.bench import worker

Feeds = Mapping[str, Any]


@dataclass(frozen=True)
class Engine:
    """A module that has an InferenceSession, and the SessionOptions to set."""

    name: str
    module: str
    options: Mapping[str, object] = field(default_factory=dict)
    providers: Sequence[Any] = ("CPUExecutionProvider",)


ORTLITE = Engine("ortlite", "ortlite")
ONNX_RUNTIME = Engine("ONNX Runtime", "onnxruntime", {"log_severity_level": 4})


class EngineError(Error):
    """An engine refused the model or its inputs, or died."""

    def __init__(self, engine: Engine, message: str) -> None:
        super().__init__(StatusCode.FAIL, f"{engine.name}: {message}")
        self.engine = engine


class Memory(NamedTuple):
    """A process's resident bytes."""

    resident: int
    peak: int
    private: int  # without the pages of files, such as libraries, which processes share


class EngineProcess:
    """An engine with a loaded model. Its threads are asleep whenever a method has returned."""

    def __init__(
        self, engine: Engine, model: str | os.PathLike[str], feeds: Sequence[Feeds], threads: int
    ) -> None:
        self.engine = engine
        environment = os.environ | {
            "ORT_DISABLE_TELEMETRY": "1",
            "PYTHONPATH": os.pathsep.join(sys.path),
        }
        if threads:
            environment["OPENBLAS_NUM_THREADS"] = environment["OMP_NUM_THREADS"] = str(threads)
        self._process = subprocess.Popen(
            [sys.executable, "-P", worker.__file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=environment,
        )
        options = {"intra_op_num_threads": threads, **engine.options}
        with contextlib.ExitStack() as on_failure:
            on_failure.push(self)
            self.first_result_seconds: float = self._ask(
                "load", engine.module, os.fspath(model), options, list(engine.providers), feeds
            )
            on_failure.pop_all()

    def outputs(self) -> list[Any]:
        """The results for each of the feeds."""
        return list(self._ask("outputs"))

    def turn(self) -> float:
        """The seconds that one run takes."""
        return float(self._ask("turn"))

    def run(self, feeds: Sequence[Feeds]) -> float:
        """The seconds that other feeds take in all, each run once."""
        return float(self._ask("run", feeds))

    def generate(self, request: worker.Request) -> worker.Generated:
        seconds, tokens = self._ask("generate", request)
        return seconds, tokens

    def memory(self) -> Memory | None:
        sizes = self._ask("memory")
        return Memory(*sizes) if sizes else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(BrokenPipeError), self._process:
            self._process.kill()

    def _ask(self, request: str, *arguments: object) -> Any:
        requests, replies = self._process.stdin, self._process.stdout
        assert requests is not None
        assert replies is not None
        try:
            pickle.dump((request, arguments), requests)
            requests.flush()
            succeeded, reply = pickle.load(replies)
        except (BrokenPipeError, EOFError):
            succeeded, reply = False, f"its process ended with status {self._process.wait()}"
        if not succeeded:
            raise EngineError(self.engine, reply)
        return reply
