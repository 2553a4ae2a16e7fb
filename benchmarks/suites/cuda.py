"""An NVIDIA GPU: one product beside cuBLAS and cuSPARSE, and whole models beside PyTorch."""

import functools
import statistics
from collections.abc import Callable

import numpy as np

from benchmarks.cache import UnavailableError
from benchmarks.device_models import beside_pytorch, driver_of
from benchmarks.figures import Figure
from benchmarks.synthetic import BERT_WEIGHT_SHAPES
from ortlite import Device, to_device, to_sparse
from ortlite.kernels.device.products import matmul
from ortlite.kernels.device.script import Script
from ortlite.kernels.device.sliced_matrix import SlicedMatrix
from ortlite.tools.bench.agreement import relative_error

GPU = Device("cuda")
CALLS, ROUNDS = 10, 5


def microseconds(function: Callable[[], object]) -> float:
    """The GPU's own time: calls are queued behind a long product, which hides Python's."""
    import cupy

    ballast = cupy.ones((6144, 6144), cupy.float32)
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
        times.append(1e3 * cupy.cuda.get_elapsed_time(start, end) / CALLS)
    return statistics.median(times)


def _cusparse(weight: np.ndarray, x: np.ndarray) -> float:
    """It gets the better of the two layouts of x, and is not charged for the change."""
    import cupy
    import cupyx.cusparse
    import cupyx.scipy.sparse

    matrix, rows = cupyx.scipy.sparse.csr_matrix(cupy.asarray(weight)), cupy.asarray(x)
    columns = cupy.asfortranarray(rows)
    y = cupy.zeros((len(weight), len(x)), cupy.float32, order="F")
    return min(
        microseconds(lambda: cupyx.cusparse.spmm(matrix, rows.T, y)),
        microseconds(lambda: cupyx.cusparse.spmm(matrix, columns, y, transb=True)),
    )


def _cublas(weight: np.ndarray, x: np.ndarray, dtype: str = "float32", tf32: bool = False) -> float:
    """Through PyTorch, with the better of the two layouts of the weight."""
    try:
        import torch
    except ImportError as error:
        raise UnavailableError(f'{error}; run pip install ".[benchmark]"') from error
    if not torch.cuda.is_available():
        raise UnavailableError("this PyTorch has no CUDA")
    torch.backends.cuda.matmul.allow_tf32 = tf32
    rows, dense = (torch.from_numpy(each).to("cuda", getattr(torch, dtype)) for each in (x, weight))
    layouts = dense.T, dense.T.contiguous()
    return min(microseconds(functools.partial(torch.mm, rows, each)) for each in layouts)


PEERS = {
    "best": lambda *operands: min(_cublas(*operands), _cusparse(*operands)),
    "cuBLAS": _cublas,
    "cuSPARSE": _cusparse,
    "TF32": functools.partial(_cublas, tf32=True),
    "float16": functools.partial(_cublas, dtype="float16"),
}


def product(peer: str, tokens: int, zeros: float = 0.9, at_least: float | None = None) -> Figure:
    """The sparse kernel's speed: the geometric mean over BERT-base's weight shapes."""
    driver_of("cuda")
    rng = np.random.default_rng(0)
    times, errors = [], []
    for shape in BERT_WEIGHT_SHAPES:
        weight = rng.standard_normal(shape, np.float32) * (rng.random(shape) >= zeros)
        x = rng.standard_normal((tokens, shape[1]), np.float32)
        matrix = SlicedMatrix.of(to_sparse(weight), shape, GPU)
        script = Script(GPU)
        ours = functools.partial(script.run, matmul(script, script.hold(to_device(x, GPU)), matrix))
        errors.append(relative_error(to_device(ours()[0], "cpu").numpy(), x @ weight.T))
        times.append((microseconds(ours), PEERS[peer](weight, x)))
    speedup = statistics.geometric_mean(theirs / own for own, theirs in times)
    note = "µs: " + ", ".join(f"{own:.3g} against {theirs:.3g}" for own, theirs in times)
    return Figure(speedup, f"× {peer}", at_least, note=note, error=max(errors))


CASES = {
    "product-4096-best": functools.partial(product, "best", 4096, at_least=1.5),
    **{
        f"product-4096-{peer.lower()}": functools.partial(product, peer, 4096)
        for peer in ("cuSPARSE", "TF32", "float16")
    },
    **{
        f"product-{tokens}-zeros-{zeros}": functools.partial(product, "cuBLAS", tokens, zeros / 100)
        for zeros in (80, 90, 95)
        for tokens in (1, 16, 128, 1024, 4096)
    },
    "bert-32x128": functools.partial(beside_pytorch, "cuda", "bert", 32, at_least=1.5),
    "bert-1x128": functools.partial(beside_pytorch, "cuda", "bert", 1),
    "resnet-32": functools.partial(beside_pytorch, "cuda", "resnet", 32),
    "resnet-1": functools.partial(beside_pytorch, "cuda", "resnet", 1),
}
