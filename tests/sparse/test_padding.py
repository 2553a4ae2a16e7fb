import numpy as np
import pytest
import scipy.sparse

from ortlite.framework.status import Error
from ortlite.sparse import pad_rows
from ortlite.sparse.everyday import to_sparse
from tests.support.tensors import assert_identical

MATRIX = np.arange(1.0, 351).reshape(5, 70) * (np.arange(70) >= [[69], [70], [38], [37], [0]])
CSR = scipy.sparse.csr_array(MATRIX)


@pytest.mark.parametrize(
    "arguments",
    [(MATRIX,), (CSR,), (to_sparse(MATRIX, "coo"),), (CSR.data, CSR.indices, CSR.indptr)],
)
def test_rows_reach_the_next_multiple_of_32(arguments):
    data, indices, indptr = pad_rows(*arguments)
    assert np.diff(indptr).tolist() == [32, 0, 32, 64, 96]
    assert data[:32].tolist() == [70] + [0] * 31
    assert not indices[data == 0].any()
    assert_identical(scipy.sparse.csr_array((data, indices, indptr), (5, 70)).toarray(), MATRIX)


def test_blocks_are_padded_as_entries():
    data, indices, indptr = pad_rows(CSR.tobsr((1, 2)))
    assert data.shape == (160, 1, 2)
    assert_identical(scipy.sparse.bsr_array((data, indices, indptr), (5, 70)).toarray(), MATRIX)


def test_no_entries():
    assert [array.tolist() for array in pad_rows([], [], [0, 0])] == [[], [], [0, 0]]


@pytest.mark.parametrize(
    ("arguments", "fault"),
    [
        (([1.0], [0]), "one matrix, or"),
        (([1.0], [0], [0, 2]), "ends at 2"),
        (([1.0], [0], []), "row pointer"),
        (([1.0], [-1], [0, 1]), "negative"),
        (([1.0, 2.0], [0], [0, 1]), "2 values but 1"),
        ((1.0, [0], [0, 1]), "not CSR or BSR"),
    ],
)
def test_bad_input(arguments, fault):
    with pytest.raises(Error, match=fault):
        pad_rows(*arguments)
