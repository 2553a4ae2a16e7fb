"""The sparse product on an NVIDIA GPU, beside cuSPARSE and dense cuBLAS, in the GPU's own time."""

import functools
import statistics
from collections.abc import Callable

import numpy as np

from benchmarks.cache import UnavailableError
from benchmarks.figures import Figure
from ortlite import Device, Error, to_device, to_sparse
from ortlite.devices.discovery import get_driver
from ortlite.kernels.device.products import matmul
from ortlite.kernels.device.sparse_matrix import pack
from ortlite.tools.bench.agreement import relative_error

GPU = Device("cuda")
SHAPES = [(768, 768), (3072, 768), (768, 3072)]  # BERT-base's, as (outputs, inputs)
CALLS, ROUNDS = 20, 7


def _milliseconds(function: Callable[[], object]) -> float:
    """Calls are queued behind a long product, so that Python's time to launch them is hidden."""
    import cupy

    ballast = cupy.ones((8192, 8192), cupy.float32)
    start, end = cupy.cuda.Event(), cupy.cuda.Event()
    function()
    times = []
    for _ in range(ROUNDS):
        cupy.matmul(ballast, ballast)
        start.record()
        for _ in range(CALLS):
            function()
        end.record()
        end.synchronize()
        times.append(cupy.cuda.get_elapsed_time(start, end) / CALLS)
    return statistics.median(times)


def _peer_milliseconds(peer: str, weight: np.ndarray, x: np.ndarray) -> float:
    import cupy
    import cupyx.cusparse
    import cupyx.scipy.sparse

    dense, rows = cupy.asarray(weight), cupy.asarray(x)
    if peer == "cuBLAS":
        return _milliseconds(lambda: cupy.matmul(rows, dense.T))
    matrix = cupyx.scipy.sparse.csr_matrix(dense)
    columns = cupy.asfortranarray(rows)
    y = cupy.zeros((len(weight), len(x)), cupy.float32, order="F")
    # cuSPARSE gets the better of the two layouts of x, and is not charged for the change.
    return min(
        _milliseconds(lambda: cupyx.cusparse.spmm(matrix, rows.T, y)),
        _milliseconds(lambda: cupyx.cusparse.spmm(matrix, columns, y, transb=True)),
    )


def product(peer: str, tokens: int, at_least: float | None) -> Figure:
    """The geometric mean over the shapes, at 90% zeros."""
    try:
        name = get_driver(GPU).name
    except Error as error:
        raise UnavailableError(str(error)) from None
    rng = np.random.default_rng(0)
    ratios, errors = [], []
    for shape in SHAPES:
        weight = rng.standard_normal(shape, np.float32) * (rng.random(shape) < 0.1)
        x = rng.standard_normal((tokens, shape[1]), np.float32)
        ours = functools.partial(matmul, to_device(x, GPU), pack(to_sparse(weight), GPU))
        errors.append(relative_error(to_device(ours(), "cpu").numpy(), x @ weight.T))
        ratios.append(_peer_milliseconds(peer, weight, x) / _milliseconds(ours))
    speedup = statistics.geometric_mean(ratios)
    return Figure(speedup, f"× {peer}", at_least, note=name, error=max(errors))


CASES = {
    f"{peer.lower()}-{tokens}": functools.partial(product, peer, tokens, at_least)
    for peer, at_least in (("cuSPARSE", 1.0), ("cuBLAS", None))
    for tokens in (128, 4096)
}
