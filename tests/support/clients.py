"""Running a client library in a new process, since `install()` changes its process for good."""

import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest

import ortlite

INSTALL = "import ortlite.compat; ortlite.compat.install()\n"


def python(code, *arguments):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    root = Path(ortlite.__file__).parents[1]
    process = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=600)
    assert process.returncode == 0, process.stderr
    return process


def require(*packages):
    for package in packages:
        if importlib.util.find_spec(package) is None:
            pytest.skip(f"{package} is not installed")
