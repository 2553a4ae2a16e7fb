"""Run a device's tests, then its benchmarks, and write a report. Nothing is downloaded."""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.cache import UnavailableError
from benchmarks.device_models import PROVIDERS, driver_of

ROOT = Path(__file__).resolve().parents[1]
STEP_SECONDS = 230  # so that both end within 8 minutes


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.device",
        description=__doc__,
        epilog="The exit status is 1 if a test fails, or a case fails or misses its target.",
    )
    parser.add_argument("kind", choices=PROVIDERS)
    parser.add_argument("report", type=Path, help="the Markdown file to write")
    parser.add_argument("--no-tests", action="store_true", help="run only the benchmarks")
    arguments = parser.parse_args()
    kind = arguments.kind
    try:
        name = driver_of(kind).name
    except UnavailableError as error:
        parser.exit(1, f"{error}\n")

    workers = ["--numprocesses=auto", "--maxprocesses=8", "--dist=worksteal"]
    steps = {
        "Tests": ["pytest", "--quiet", "--tb=short", "-rfE", *workers, "-k", kind],
        "Benchmarks": ["benchmarks", f"{kind}/"],
    }
    if arguments.no_tests:
        del steps["Tests"]
    failed = False
    with arguments.report.open("w", encoding="utf-8") as report:
        print(f"# ortlite on {name}", file=report)
        for title, command in steps.items():
            start = time.monotonic()
            verdict, output = _run(command, kind)
            failed |= verdict != "passed"
            seconds = time.monotonic() - start
            section = f"\n## {title}: {verdict}, {seconds:.0f} s\n\n```\n{output.strip()}\n```"
            for stream in report, sys.stdout:
                print(section, file=stream, flush=True)
    return int(failed)


def _run(command: list[str], kind: str) -> tuple[str, str]:
    """A step has a process of its own, so that a crash or a hang does not end the others."""
    settings = {"HF_HUB_OFFLINE": "1", "ORTLITE_REQUIRED_DEVICES": kind, "PYTHONUNBUFFERED": "1"}
    try:
        done = subprocess.run(
            [sys.executable, "-m", *command],
            cwd=ROOT,
            env=os.environ | settings,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=STEP_SECONDS,
        )
    except subprocess.TimeoutExpired as error:
        return "stopped", (error.output or b"").decode(errors="replace")
    return "failed" if done.returncode else "passed", done.stdout.decode(errors="replace")


if __name__ == "__main__":
    sys.exit(main())
