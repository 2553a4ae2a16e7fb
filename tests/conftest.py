"""Fixtures for the whole suite."""

import functools
import os
import tempfile

import pytest

# Before any test imports onnxruntime or a hub client; child processes inherit them.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["DO_NOT_TRACK"] = "1"
# The workers fill the cores already, and PyTorch's threads would spin against each other.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# A run starts with no compiled kernels, and its workers and their children share those it makes.
if "PYTEST_XDIST_WORKER" not in os.environ:
    _kernel_cache = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
    os.environ["ORTLITE_CACHE_DIR"] = _kernel_cache.name

from benchmarks import cache, models
from tests.support.guards import guard_pages, target  # noqa: F401 (fixtures)


def _skipping_without_network(fetch):
    @functools.wraps(fetch)
    def fetch_or_skip(*args, **kwargs):
        try:
            return fetch(*args, **kwargs)
        except cache.UnavailableError as error:
            pytest.skip(str(error))

    return fetch_or_skip


@pytest.fixture(scope="session")
def download():
    """`download(repository, filename)` is the path of a file from huggingface.co."""
    return _skipping_without_network(cache.download)


@pytest.fixture(scope="session")
def minilm():
    """`minilm(sparsity=0.0, sparse=False)` is the path of all-MiniLM-L6-v2, pruned that far."""
    return _skipping_without_network(models.minilm)
