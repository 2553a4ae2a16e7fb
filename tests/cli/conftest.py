import json
from dataclasses import dataclass

import pytest

from ortlite.cli.main import main
from tests.support.perceptron import save_perceptron


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)

    @property
    def error(self):
        """The one line of a failure."""
        assert self.status != 0
        assert self.out == ""
        (line,) = (line for line in self.err.splitlines() if "seeded random" not in line)
        assert line.startswith("ortlite: error: ")
        return line.removeprefix("ortlite: error: ")


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Runs a command line in a folder that holds the perceptron as model.onnx."""
    monkeypatch.chdir(tmp_path)
    save_perceptron(tmp_path / "model.onnx")

    def run(line):
        try:
            status = main(line.split())
        except SystemExit as exit:
            status = exit.code
        return Outcome(status, *capsys.readouterr())

    return run
