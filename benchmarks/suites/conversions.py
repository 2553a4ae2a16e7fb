"""Dense to CSR beside scipy, through the function that returns a Status."""

import tracemalloc
from typing import Any

import numpy as np

from benchmarks.figures import Figure, beside_function
from ortlite import SparseTensor, Tensor, sparse
from ortlite.allocators import get_allocator
from ortlite.data_transfer import default_manager


def _pruned_matrix() -> np.ndarray:
    rng = np.random.default_rng(0)
    matrix = rng.standard_normal((4096, 4096), np.float32)
    matrix *= rng.random(matrix.shape, np.float32) < 0.1
    return matrix


def _convert(matrix: np.ndarray) -> SparseTensor:
    cpu, dense = get_allocator("cpu"), Tensor.from_numpy(matrix)
    return sparse.dense_tensor_to_sparse_csr(default_manager(), dense, cpu, cpu).value


def _arrays(result: Any) -> list[np.ndarray]:
    csr = result.to_scipy() if isinstance(result, SparseTensor) else result
    return [csr.data, csr.indices, csr.indptr]


def speed() -> Figure:
    import scipy.sparse

    matrix = _pruned_matrix()
    return beside_function(
        lambda: _convert(matrix),
        lambda: scipy.sparse.csr_array(matrix),
        "scipy",
        at_least=6.0,
        arrays=_arrays,
    )


def scratch() -> Figure:
    """The result lies in the arena's mappings, which are not traced; all that is, is scratch."""
    matrix = _pruned_matrix()
    nnz = _convert(matrix).nnz  # also compiles
    tracemalloc.start()
    _convert(matrix)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return Figure(peak / nnz, "bytes a non-zero", at_most=16, note=f"{peak / 2**20:.1f} MiB")


CASES = {"dense-to-csr": speed, "dense-to-csr-scratch": scratch}
