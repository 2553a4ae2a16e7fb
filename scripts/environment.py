"""The checkout's virtual environment, which the scripts beside this file set up on first use."""

import hashlib
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
FOLDER = Path(os.environ.get("ORTLITE_VENV") or ROOT / ".venv").resolve()
PYTHON = FOLDER / ("Scripts/python.exe" if os.name == "nt" else "bin/python")


def install(requirement):
    """Install the checkout, editable, unless that was done since pyproject.toml last changed."""
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("ortlite needs Python 3.11 or later, and this is " + sys.version.split()[0])
    recipe = f"{ROOT} {requirement}".encode() + (ROOT / "pyproject.toml").read_bytes()
    stamp = FOLDER / ("installed-" + hashlib.sha256(recipe).hexdigest()[:16])
    if stamp.exists():
        return
    print(f"Installing ortlite and its dependencies into {FOLDER}", flush=True)
    venv.create(FOLDER, with_pip=True, symlinks=os.name != "nt")
    run("pip", "install", "--quiet", "--disable-pip-version-check", "--editable", requirement)
    stamp.touch()


def run(module, *arguments):
    """Run a module of the environment in the checkout, and exit if it fails."""
    if status := subprocess.call([PYTHON, "-m", module, *arguments], cwd=ROOT):
        sys.exit(status)
