import ml_dtypes
import numpy as np
import pytest
import scipy.sparse

from ortlite.sparse import scan, scan_kernels
from ortlite.sparse.host import as_bsr, as_coo, as_csr
from tests.support.guards import guarded
from tests.support.memory import traced_memory
from tests.support.tensors import assert_identical, every_dtype, random_array


def assert_scans(matrix, kept):
    tensor, oracle = as_csr(matrix), scipy.sparse.csr_array(kept)
    assert np.array_equal(tensor.indptr, oracle.indptr)
    assert np.array_equal(tensor.indices, oracle.indices)
    assert tensor.dtype == matrix.dtype
    assert tensor.values.numpy().tobytes() == matrix[kept].tobytes()


@pytest.fixture
def always_generated(monkeypatch):
    monkeypatch.setattr(scan, "_GENERATED_FROM", 1)


@pytest.mark.usefixtures("always_generated")
@every_dtype
def test_every_type_in_both_orders(dtype):
    matrix, kept = random_array(np.random.default_rng(0), (70, 131), dtype)
    assert_scans(matrix, kept)
    assert_scans(matrix.T, kept.T)


@pytest.mark.usefixtures("always_generated")
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, "f4", "f8", "i1", "i4", "i8"])
def test_every_single_bit_is_non_zero_but_a_floats_sign(dtype):
    size = np.dtype(dtype).itemsize
    bits = (np.uint64(1) << np.arange(8 * size, dtype=np.uint64)).astype(f"u{size}")
    matrix = np.repeat(bits[:, None], 67, axis=1).view(dtype)
    assert_scans(matrix, matrix.astype(np.float64) != 0)


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
@pytest.mark.parametrize("side", ["start", "end"])
def test_the_kernel_stays_inside_its_arrays(dtype, side):
    rng, dtype = np.random.default_rng(1), np.dtype(dtype)
    kernel = scan_kernels.compress(dtype.itemsize, scan._SIGNIFICANT_BITS[dtype])
    for columns in (1, 15, 63, 64, 65, 128, 191):
        for density in (0, 0.1, 0.9, 1):
            matrix, kept = random_array(rng, (5, columns), dtype, density)
            capacity = int(kept[:-1].sum()) + columns + scan_kernels.BURST  # the least that does
            values, indices = (guarded(np.zeros(capacity, kind), side) for kind in (dtype, "i4"))
            indptr, progress = (guarded(np.zeros(size, np.int64), side) for size in (6, 1))
            arguments = guarded(matrix, side), 5, columns, values, indices, indptr
            kernel(*arguments, capacity - 1, progress)
            assert progress[0] < 5
            kernel(*arguments, capacity, progress)
            assert_identical(values[: indptr[-1]], matrix[kept])

            count = int(indptr[-1])
            sizes = (count, dtype), (count, np.int32), (columns + 2, np.int64)
            outputs = [guarded(np.zeros(*size), side) for size in sizes]
            scan_kernels.transpose(dtype.itemsize)(values, indices, indptr, 5, columns, *outputs)
            assert_identical(outputs[0], matrix.T[kept.T])


def test_the_arrays_grow_when_the_estimate_is_low(monkeypatch):
    monkeypatch.setattr(scan, "_generous_count", lambda matrix: 0)
    assert_scans(*random_array(np.random.default_rng(2), (300, 257), density=0.9))


def test_strided_unaligned_and_very_wide_matrices():
    matrix, kept = random_array(np.random.default_rng(3), (600, 500))
    unaligned = np.frombuffer(b"\0" + matrix.tobytes(), np.float32, offset=1)
    assert_scans(unaligned.reshape(600, 500), kept)
    assert_scans(matrix[::-1, 1:], kept[::-1, 1:])
    assert_scans(matrix.reshape(1, -1), kept.reshape(1, -1))
    assert_scans(np.broadcast_to(matrix.ravel(), (2, matrix.size)), np.tile(kept.ravel(), (2, 1)))


@pytest.mark.parametrize("convert", [as_csr, as_coo, lambda matrix: as_bsr(matrix, (2, 4))])
@pytest.mark.parametrize("view", [np.s_[:], np.s_[:, ::2]])
def test_scratch_follows_the_non_zeros(convert, view):
    matrix = np.eye(2048, dtype=np.float32)[view]
    assert np.array_equal(convert(matrix).to_scipy().toarray(), matrix)
    with traced_memory() as memory:
        convert(matrix)
    assert memory.peak < 1 << 20
