"""`ortlite demo` runs where it was installed, away from the checkout."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
OFFLINE = ["--no-index", "--no-deps", "--no-build-isolation", "--quiet"]


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture
def project(tmp_path):
    """A copy of the working tree's sources."""
    copy = tmp_path / "project"
    shutil.copytree(ROOT / "ortlite", copy / "ortlite", ignore=shutil.ignore_patterns("*.pyc"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, copy)
    return copy


def assert_demo_runs_once_installed(requirement, folder):
    """The new environment borrows this one's dependencies, so that no network is needed."""
    home = folder / "environment"
    venv.create(home, symlinks=os.name != "nt")
    paths = sysconfig.get_paths("venv", {"base": home, "platbase": home})
    Path(paths["purelib"], "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    python, ortlite = (Path(paths["scripts"], name) for name in ("python", "ortlite"))
    run(python, "-m", "pip", "install", *OFFLINE, "--ignore-installed", requirement, cwd=folder)

    imported = run(python, "-c", "import ortlite; print(ortlite.__file__)", cwd=folder)
    assert Path(imported.strip()).is_relative_to(home)
    result = json.loads(run(ortlite, "demo", "--json", cwd=folder))
    assert result["error"] < 1e-4
    assert sum(step["kind"] == "sparse" for step in result["steps"]) == 3


def test_from_a_wheel(project, tmp_path):
    run(sys.executable, "-m", "pip", "wheel", *OFFLINE, project, cwd=tmp_path)
    (wheel,) = tmp_path.glob("ortlite-*-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert "ortlite/py.typed" in archive.namelist()
    assert_demo_runs_once_installed(wheel, tmp_path)


@pytest.mark.skipif(shutil.which("git") is None, reason="git is not installed")
def test_from_a_git_url(project, tmp_path):
    settings = ["user.name=test", "user.email=test@example.invalid", "commit.gpgsign=false"]
    git = ["git", *(word for setting in settings for word in ("-c", setting))]
    for arguments in (["init"], ["add", "."], ["commit", "--message=All"]):
        run(*git, *arguments, cwd=project)
    assert_demo_runs_once_installed(f"git+{project.as_uri()}", tmp_path)
