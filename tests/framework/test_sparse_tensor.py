import pickle

import numpy as np
import pytest
import scipy.sparse

from ortlite.allocators import get_allocator
from ortlite.framework.sparse_tensor import SparseTensor
from ortlite.framework.status import Error, StatusCode
from ortlite.sparse.everyday import to_dense, to_device, to_sparse
from tests.support.memory import traced_memory
from tests.support.tensors import assert_identical, every_dtype, random_array

coo, csr, bsr = SparseTensor.from_coo, SparseTensor.from_csr, SparseTensor.from_bsr
FORMATS = [("coo", None), ("csr", None), ("bsr", (2, 3))]


@pytest.mark.parametrize("index_type", ["i1", "i2", "i4", "i8", "u1", "u8", ">i4"])
def test_entries_are_sorted_whatever_the_index_type(index_type):
    coordinates = np.array([[100, 2], [0, 120], [100, 1]], index_type)
    tensor = coo([5, 6, 7], coordinates, (101, 121))
    assert_identical(tensor.indices, np.array([[0, 120], [100, 1], [100, 2]]))
    assert tensor.values.numpy().tolist() == [6, 7, 5]

    columns, pointer = np.array([3, 1, 0], index_type), np.array([0, 0, 2, 3, 3], index_type)
    tensor = csr([5, 6, 7], columns, pointer, (4, 5))
    assert_identical(tensor.indices, np.array([1, 3, 0], np.int32))
    assert tensor.values.numpy().tolist() == [6, 5, 7]


@pytest.mark.parametrize("duplicates", ["sum", "last"])
@pytest.mark.parametrize("seed", range(5))
def test_duplicates(duplicates, seed):
    rng = np.random.default_rng(seed)
    rows, columns = np.sort(rng.integers(0, 5, 30)), rng.integers(0, 4, 30)
    blocks = rng.integers(-99, 99, (30, 2, 3), np.int8)
    expected = np.zeros((5, 2, 4, 3), np.int8)
    for row, column, block in zip(rows, columns, blocks, strict=True):
        expected[row, :, column] = block + (expected[row, :, column] if duplicates == "sum" else 0)
    pointer, values = np.searchsorted(rows, np.arange(6)), blocks[:, 0, 0]

    tensor = bsr(blocks, columns, pointer, (10, 12), duplicates=duplicates)
    assert_identical(to_dense(tensor), expected.reshape(10, 12))
    for tensor in (
        csr(values, columns, pointer, (5, 4), duplicates=duplicates),
        coo(values, rows * 4 + columns, (5, 4), duplicates=duplicates),
        coo(values, np.stack([rows, columns], 1), (5, 4), duplicates=duplicates),
    ):
        assert_identical(to_dense(tensor), expected[:, 0, :, 0])
        assert tensor.nnz == len(set(zip(rows, columns, strict=True)))


@pytest.mark.parametrize(
    ("build", "fault"),
    [
        (lambda: coo([1, 2], [[1, 1], [0, 4]], (2, 3)), r"entry 1 has column 4.* \(2, 3\)"),
        (lambda: coo([1], [[0, -1, 0]], (2, 3, 4)), "entry 0 has axis-1 index -1"),
        (lambda: coo([1], [6], (2, 3)), "entry 0 has index 6"),
        (lambda: coo([1], np.array([2**63], np.uint64), (2, 3)), f"index {2**63}"),
        (lambda: coo([1], [0], (0, 3)), "entry 0 has index 0"),
        (lambda: coo([1], [[0, 0, 0]], (2, 3)), r"\[nnz, 2\]"),
        (lambda: coo([1], 0, (2, 3)), r"\[nnz, 2\]"),
        (lambda: coo([1], [1.0], (2, 3)), "integers, not float64"),
        (lambda: coo([1], [True], (2, 3)), "integers, not bool"),
        (lambda: coo([1, 2], [1], (2, 3)), "2 values but 1 indices"),
        (lambda: coo([[1]], [1], (2, 3)), "must be 1-D"),
        (lambda: coo([1], [1], (2, -3)), "negative"),
        (lambda: coo([1], [1], (2**32, 2**31)), "int64"),
        (lambda: coo([1, 2, 3], [4, 0, 4], (2, 3)), r"entries 0 and 2 are duplicates.*\(1, 1\)"),
        (lambda: coo([1, 2], np.zeros((2, 0), int), ()), "duplicates"),
        (lambda: coo(["a", "b"], [1, 1], (2,), duplicates="sum"), "strings"),
        (lambda: coo([1], [1], (2,), duplicates="first"), "'first'"),
        (lambda: csr([1], [0], [0, 1], (1, 2, 3)), "rank 2"),
        (lambda: csr([1], [3], [0, 1], (1, 3)), "entry 0 has column 3"),
        (lambda: csr([1], [2**32], [0, 1], (1, 3)), f"column {2**32}"),
        (lambda: csr([1], [[0]], [0, 1], (1, 3)), "must be 1-D"),
        (lambda: csr([1], [0], [0, 1], (2, 3)), "2 rows need 3"),
        (lambda: csr([1], [0], [], (2, 3)), "2 rows need 3"),
        (lambda: csr([1], [0], [1, 1, 1], (2, 3)), "start at 0"),
        (lambda: csr([1], [0], np.array([0, 2, 1], np.uint8), (2, 3)), "falls from 2 to 1"),
        (lambda: csr([1, 2], [0, 1], [0, 1, 1], (2, 3)), "ends at 1, but there are 2"),
        (lambda: csr([1, 2], [1, 1], [0, 0, 2], (2, 3)), r"duplicates.*\(1, 1\)"),
        (lambda: bsr(np.ones((1, 2, 2)), [0], [0, 1], (2, 3)), "do not divide"),
        (lambda: bsr(np.ones((1, 0, 2)), [0], [0, 1], (2, 4)), "positive"),
        (lambda: bsr(np.ones((1, 2, 2)), [2], [0, 1], (2, 4)), "block column 2"),
        (lambda: SparseTensor.from_scipy(np.eye(2)), "ndarray"),
        (lambda: SparseTensor([1], [0], (2,)), "from_coo"),
        (lambda: np.asarray(coo([1], [0], (2,))), "to_dense"),
        (lambda: coo([1], [0], (2,)).indptr, "no row pointer"),
        (lambda: coo([1], [0], ()).to_scipy(), "scipy cannot hold"),
        (lambda: coo(np.ones(1, np.float16), [0], (1, 2)).to_scipy(), "float16"),
    ],
)
def test_bad_input(build, fault):
    with pytest.raises(Error, match=fault) as caught:
        build()
    assert caught.value.status.code is StatusCode.INVALID_ARGUMENT


def test_an_empty_row_pointer_stands_for_no_entries():
    assert csr([], [], [], (3, 2)).indptr.numpy().tolist() == [0, 0, 0, 0]


def test_indices_are_safe_from_later_changes():
    values, indices, indptr = np.ones(2), np.array([0, 2], np.int32), np.array([0, 2], np.int32)
    positions = indices.astype(np.int64)
    tensors = csr(values, indices, indptr, (1, 3)), coo(values, positions, (1, 3))
    indices[:] = indptr[:] = positions[:] = 99
    for tensor in tensors:
        assert to_dense(tensor).numpy().tolist() == [[1, 0, 1]]
        assert np.shares_memory(tensor.values.numpy(), values)
        with pytest.raises(ValueError, match="read-only"):
            tensor.indices.numpy()[0] = 99


def test_sizes_beyond_int32():
    columns = [2**40 - 1, 5, 2**33]
    tensor = csr([1.0, 2.0, 3.0], columns, [0, 1, 3], (2, 2**40))
    again = to_sparse(to_sparse(to_sparse(tensor, "bsr", block_shape=(2, 4)), "coo"), "csr")
    assert_identical(again.indices, np.array(columns))
    # int32 indices, but positions that overflow it
    tall = to_sparse(coo([1.0], [[99_999, 99_998]], (100_000, 100_000)), "csr")
    assert_identical(tall.indices, np.array([99_998], np.int32))
    assert to_sparse(tall, "coo").indices.numpy().tolist() == [10**10 - 2]


def test_checking_ordered_rows_takes_little_memory():
    values, indices = np.ones(10**5, np.float32), np.tile(np.arange(100, dtype=np.int32), 1000)
    with traced_memory() as memory:
        csr(values, indices, np.arange(1001) * 100, (1000, 10**6))
    assert memory.peak < 6 * len(values)


@every_dtype
@pytest.mark.parametrize(("format", "block_shape"), FORMATS)
def test_pickling(dtype, format, block_shape):
    array, _ = random_array(np.random.default_rng(1), (4, 9), dtype)
    tensor = pickle.loads(pickle.dumps(to_sparse(array, format, block_shape=block_shape)))
    assert tensor.format == format
    assert not tensor.indices.writeable
    assert_identical(to_dense(tensor), array)


@pytest.mark.parametrize("kind", ["array", "matrix"])
@pytest.mark.parametrize("format", ["bsr", "coo", "csc", "csr", "dia", "dok", "lil"])
@pytest.mark.parametrize("density", [0, 0.3])
def test_from_every_scipy_format(kind, format, density):
    array, _ = random_array(np.random.default_rng(2), (4, 6), density=density)
    tensor = SparseTensor.from_scipy(getattr(scipy.sparse, f"{format}_{kind}")(array))
    assert tensor.format == (format if format in ("bsr", "coo") else "csr")
    assert_identical(to_dense(tensor), array)
    assert_identical(tensor.to_scipy().toarray(), array)


def test_a_scipy_vector():
    vector = np.array([0, 2.0, 0, 3.0])
    assert_identical(to_dense(scipy.sparse.csr_array(vector)), vector)


@pytest.mark.parametrize("build", [scipy.sparse.csr_array, scipy.sparse.csc_array])
def test_scipy_input_is_summed_checked_and_left_alone(build):
    matrix = build(([1.0, 2.0, 4.0], [1, 0, 1], [0, 3, 3]), shape=(2, 2))
    assert_identical(to_dense(matrix), matrix.toarray())
    assert (matrix.indices.tolist(), matrix.data.tolist()) == ([1, 0, 1], [1, 2, 4])
    matrix.indices[1] = 7
    with pytest.raises(Error, match=r"entry 1 has \w+ 7"):
        SparseTensor.from_scipy(matrix)


@pytest.mark.parametrize("format", ["coo", "csc"])
def test_a_bad_scipy_index_is_named_by_its_own_axis(format):
    matrix = scipy.sparse.csr_array([[0, 1.0, 0], [0, 0, 2.0]]).asformat(format)
    (matrix.row if format == "coo" else matrix.indices)[1] = 2
    with pytest.raises(Error, match=r"entry 1 has row 2, but the shape is \(2, 3\)"):
        SparseTensor.from_scipy(matrix)


def test_a_scipy_matrix_too_tall_for_a_row_pointer():
    with pytest.raises(Error, match="the row pointer would take"):
        SparseTensor.from_scipy(scipy.sparse.csc_array((10**12, 3)))


@pytest.mark.parametrize("side", [7, 2**27, 2**28, 2**31 - 1])
def test_the_last_duplicate_wins_at_any_size(side):
    """Small positions are sorted with the entry's number in their low bits, and large ones not."""
    points = np.random.default_rng(4).choice(np.int32([0, 3, side - 1]), (2, 200))
    matrix = scipy.sparse.coo_array((np.arange(200.0), tuple(points)), (side, side))
    last = sorted({(row, column): n for n, (row, column) in enumerate(points.T.tolist())}.items())
    tensor = SparseTensor.from_scipy(matrix, duplicates="last")
    assert tensor.indices.numpy().tolist() == [row * side + column for (row, column), _ in last]
    assert tensor.values.numpy().tolist() == [number for _, number in last]


@pytest.mark.parametrize(("format", "block_shape"), FORMATS)
def test_scipy_shares_the_values(format, block_shape):
    array, _ = random_array(np.random.default_rng(3), (4, 9))
    tensor = to_device(to_sparse(array, format, block_shape=block_shape), get_allocator("cpu"))
    matrix = tensor.to_scipy()
    assert matrix.format == format
    assert np.shares_memory(matrix.data, tensor.values.numpy())
    assert np.shares_memory(matrix.data, SparseTensor.from_scipy(matrix).values.numpy())
    assert_identical((matrix @ matrix.T).toarray(), array @ array.T)
