"""Measure ortlite beside its peers, and print each figure beside its target."""

import argparse
import dataclasses
import importlib
import importlib.metadata
import json
import os
import pkgutil
import platform
import re
import sys
from collections.abc import Callable
from pathlib import Path

from benchmarks import suites
from benchmarks.cache import UnavailableError
from benchmarks.figures import Figure
from ortlite.codegen.cache import FOLDER_VARIABLE
from ortlite.framework.status import Error


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog="The exit status is 1 if a case fails or misses its target.",
    )
    parser.add_argument(
        "filters", nargs="*", metavar="FILTER", help="run cases whose name holds any of these"
    )
    parser.add_argument("--list", action="store_true", help="only print the cases' names")
    parser.add_argument("--json", action="store_true", help="print JSON in place of a table")
    arguments = parser.parse_args()

    cases = {
        name: measure
        for name, measure in _cases().items()
        if any(text in name for text in arguments.filters or [""])
    }
    if not cases:
        parser.error("no case matches; --list shows them all")
    if arguments.list:
        print(*cases, sep="\n")
        return 0

    os.environ[FOLDER_VARIABLE] = ""  # No case may gain from the kernels of an earlier one.
    # With --json the table still shows progress, on standard error.
    table = sys.stderr if arguments.json else sys.stdout
    machine = _machine()
    print(", ".join(f"{key} {value}" for key, value in machine.items()), end="\n\n", file=table)
    results = []
    for name, measure in cases.items():
        try:
            figure = measure()
        except (UnavailableError, Error) as error:
            verdict = "FAILED" if isinstance(error, Error) else "skipped"
            results.append({"case": name, "verdict": verdict, "note": str(error)})
            row = f"{verdict}: {error}"
        else:
            verdict = "ok" if figure.met else "MISSED" if figure.agrees else "DISAGREES"
            results.append({"case": name, "verdict": verdict, **dataclasses.asdict(figure)})
            row = _row(figure, verdict)
        print(f"{name:{max(map(len, cases))}}  {row}", file=table, flush=True)
    if arguments.json:
        print(json.dumps({"machine": machine, "results": results}, indent=2))
    return int(any(result["verdict"] not in ("ok", "skipped") for result in results))


def _cases() -> dict[str, Callable[[], Figure]]:
    cases = {}
    for suite in pkgutil.iter_modules(suites.__path__):
        module = importlib.import_module(f"{suites.__name__}.{suite.name}")
        cases |= {f"{suite.name}/{name}": measure for name, measure in module.CASES.items()}
    return cases


def _row(figure: Figure, verdict: str) -> str:
    bounds = ((">=", figure.at_least), ("<=", figure.at_most))
    target = " ".join(f"{sign} {bound:g}" for sign, bound in bounds if bound is not None)
    error = "" if figure.error is None else f"error {figure.error:.1e}"
    note = ", ".join(filter(None, [figure.note, error]))
    return f"{figure.value:8.2f} {figure.unit:9} {target:8} {verdict:7} {note}"


def _machine() -> dict[str, object]:
    cpuinfo = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    versions = {name: importlib.metadata.version(name) for name in ("onnxruntime", "llvmlite")}
    return {
        "cpu": named[1] if named else platform.processor() or platform.machine(),
        "cores": os.cpu_count(),
        "python": platform.python_version(),
        **versions,
    }


if __name__ == "__main__":
    sys.exit(main())
