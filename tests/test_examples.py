import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.support.perceptron import assert_perceptron_result, save_perceptron

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"


def test_dask_scores_every_row_in_order_on_a_local_cluster(tmp_path):
    pytest.importorskip("distributed")
    rows = np.random.default_rng(0).standard_normal((1001, 64), np.float32)
    np.save(tmp_path / "rows.npy", rows)
    files = [save_perceptron(tmp_path / "model.onnx"), tmp_path / "rows.npy", tmp_path / "y.npy"]
    command = [sys.executable, EXAMPLES / "dask_scoring.py", *files, "--batch-size=100"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert "1,001 rows on 2 workers" in done.stdout
    assert_perceptron_result(np.load(tmp_path / "y.npy"), rows)
