import itertools
import math
import time

import numpy as np
import pytest

from benchmarks.figures import Figure
from ortlite.tools.bench.agreement import relative_error
from ortlite.tools.bench.engines import ORTLITE, EngineError, EngineProcess
from ortlite.tools.bench.timing import alternate
from ortlite.tools.bench.worker import wait_until_idle
from tests.support.perceptron import save_perceptron


@pytest.mark.parametrize(
    ("actual", "expected", "error"),
    [
        ([np.array([3, 4.5])], [np.array([3, 4])], 0.1),
        ([np.ones(99), np.array(2)], [np.ones(99), np.array(1)], 1),
        (np.array([np.nan, -np.inf, 1]), np.array([np.nan, -np.inf, 2]), 0.5),
        (np.array([np.nan]), np.array([1]), math.inf),
        (np.ones((2, 1)), np.ones(2), math.inf),
        ([np.ones(2)], [], math.inf),
        (np.array(["a"], object), np.array(["b"], object), math.inf),
        ([[{1: 3.0, 2: 4.5}]], [[{2: 4.0, 1: 3.0}]], 0.1),
        (np.zeros(3), np.zeros(3), 0),
    ],
)
def test_relative_error(actual, expected, error):
    assert relative_error(actual, expected) == pytest.approx(error)


def test_contenders_alternate_and_ratios_are_paired():
    order = []

    def contender(name, times):
        times = itertools.cycle(times)
        return lambda: order.append(name) or next(times)

    turns = [contender("a", [1, 1, 1, 9, 9]), contender("b", [2, 2, 18, 18, 18])]
    assert alternate(turns, seconds=1e-9) == [(1, 2), (18, 1)]
    assert order == ["a", "b"] * 5


def test_a_turn_does_not_end_while_threads_spin(monkeypatch):
    readings = iter([0, 0.01, 0.01, 0.02, 0.02, 0.02, "unread"])
    monkeypatch.setattr(time, "process_time", lambda: next(readings))
    wait_until_idle()
    assert next(readings) == "unread"


def test_an_engines_complaint_comes_back_as_an_error(tmp_path):
    feeds = [{"x": np.zeros((1, 63), np.float32)}]
    with pytest.raises(EngineError, match=r"^ortlite: input 'x' has shape \(1, 63\)"):
        EngineProcess(ORTLITE, save_perceptron(tmp_path / "model.onnx"), feeds, threads=1)


def test_a_figure_misses_when_out_of_bounds_or_in_disagreement():
    assert Figure(4.0, "×", at_least=4, error=1e-5).met
    assert not Figure(3.9, "×", at_least=4).met
    assert not Figure(0.8, "×", at_most=0.7).met
    assert not Figure(9.0, "×", at_least=4, error=1e-3).met
    assert not Figure(9.0, "×", error=math.nan).met
