"""The tasks' models after `ortlite compress` or a peer. Models and scores are made only once."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnx

from benchmarks.cache import cache_folder, cached
from benchmarks.tasks import Task
from ortlite.framework.status import Error, StatusCode
from ortlite.tools.bench.engines import Engine, EngineProcess


def compressed(task: Task, options: str) -> tuple[Path, dict[str, Any]]:
    """The model, and the command's report with its time and memory."""
    name = _name(task, options)
    path = cache_folder() / f"{name}.onnx"

    def run() -> dict[str, Any]:
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, "-m", "ortlite", "compress", task.model(), path, "--json"]
            command += [*task.samples(Path(folder)), *options.split()]
            start = time.perf_counter()
            with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
                printed = process.stdout.read()
                _, status, usage = os.wait4(process.pid, 0)
        if status:
            raise Error(StatusCode.FAIL, f"ortlite compress wrote no model for {name}")
        return json.loads(printed) | {
            "wall_seconds": time.perf_counter() - start,
            "cpu_seconds": usage.ru_utime + usage.ru_stime,
            "peak_bytes": usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024),
        }

    return path, _remembered(name, run)


def is_compressed(task: Task, options: str) -> bool:
    return (cache_folder() / f"{_name(task, options)}.json").exists()


def quantized(task: Task) -> Path:
    """After ONNX Runtime's `quantize_dynamic`, with its defaults."""

    def build() -> onnx.ModelProto:
        from onnxruntime.quantization import quantize_dynamic

        with tempfile.TemporaryDirectory() as folder:
            quantize_dynamic(onnx.load(task.model()), path := Path(folder, "model.onnx"))
            return onnx.load(path)

    return cached(f"{task.name}-int8", build)


def score(task: Task, model: Path, engine: Engine) -> float:
    """The task's points, with one sample to a run."""

    def run() -> float:
        with EngineProcess(engine, model, task.feeds(), 1) as process:
            return task.score([outputs[0] for outputs in process.outputs()])

    return _remembered(f"{task.name}-score-{model.stem}-{model.stat().st_mtime_ns}", run)


def _name(task: Task, options: str) -> str:
    return "-".join([task.name, "compressed", *options.replace("--", "").split()])


def _remembered(name: str, compute: Callable[[], Any]) -> Any:
    path = cache_folder() / f"{name}.json"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(compute()))
    return json.loads(path.read_text())
