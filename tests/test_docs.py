"""The manual's Python examples run, and its links lead somewhere."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.perceptron import save_perceptron

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def python_of(page):
    """The page with all but its Python blocks blanked, so that a traceback has its line numbers."""
    lines, indent = [], None
    for line in page.read_text("utf-8").splitlines():
        if fence := re.match(r"( *)```(\w*)", line):
            indent = len(fence[1]) if fence[2] == "python" else None
        lines.append("" if fence or indent is None else line[indent:])
    return "\n".join(lines)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if python_of(page).strip()], ids=lambda page: page.name
)
def test_examples_run(page, tmp_path):
    # In a process of its own, since an example may change what `import onnxruntime` means.
    script = tmp_path / f"{page.name}.py"
    script.write_text(python_of(page), "utf-8")
    folder = tmp_path / "folder"
    folder.mkdir()
    save_perceptron(folder / "model.onnx")
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run(
        [sys.executable, script], cwd=folder, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text("utf-8"), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!\w+:|#)([^)#\s]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []
