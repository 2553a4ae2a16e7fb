import numpy as np
import pytest
import scipy.sparse

from ortlite.allocators import Arena, HostAllocator
from ortlite.framework.status import Error
from ortlite.framework.tensor import Tensor
from ortlite.sparse.everyday import to_dense, to_device, to_sparse
from tests.support.tensors import allocator_for, assert_identical, every_memory

MATRIX = np.array([[0, 1.5, 0, 0], [2.5, 0, 0, 3.5]])


class Foreign:
    """An array that speaks DLPack and nothing else."""

    __dlpack__, __dlpack_device__ = MATRIX.__dlpack__, MATRIX.__dlpack_device__


@pytest.mark.parametrize(
    "x",
    [
        MATRIX,
        MATRIX.tolist(),
        MATRIX.astype(MATRIX.dtype.newbyteorder()),
        Tensor.from_numpy(MATRIX),
        scipy.sparse.csc_matrix(MATRIX),
        to_sparse(MATRIX, "coo"),
        Foreign(),
    ],
)
def test_any_kind_of_array(x):
    assert_identical(to_dense(x), MATRIX)
    assert to_sparse(x).values.numpy().tolist() == [1.5, 2.5, 3.5]
    assert to_sparse(x, "bsr", block_shape=(2, 2)).nnz == 8
    assert to_sparse(x, "coo", linear_index=False).indices.shape == (3, 2)


@every_memory
def test_conversions_stay_on_their_device(memory):
    device = allocator_for(memory).device
    compressed = to_sparse(to_device(MATRIX, memory))
    dense = to_dense(compressed)
    assert compressed.device == dense.device == device
    assert_identical(to_device(dense, "cpu"), MATRIX)


@every_memory
def test_what_is_already_there_is_not_copied(memory):
    allocator = allocator_for(memory)
    tensor = to_device(scipy.sparse.csr_array(MATRIX), allocator)
    assert tensor.allocator is allocator
    assert to_device(tensor, memory) is to_device(tensor, allocator) is tensor


def test_an_allocator_is_obeyed_on_the_same_device():
    arena = Arena(HostAllocator())
    assert np.shares_memory(to_device(MATRIX, "cpu"), MATRIX)
    assert to_device(MATRIX, arena).allocator is arena


@pytest.mark.parametrize(
    ("call", "fault"),
    [
        (lambda: to_sparse(MATRIX, "csc"), "'csc'"),
        (lambda: to_sparse(MATRIX, "bsr"), "needs a block_shape"),
        (lambda: to_sparse(MATRIX, "csr", block_shape=(1, 1)), "block_shape is for"),
        (lambda: to_sparse(np.ones(3)), "COO holds any rank"),
        (lambda: to_dense({}), "dict"),
        (lambda: to_dense(scipy.sparse.coo_array((10**6, 10**6))), "TiB"),
        (lambda: to_device(MATRIX, "tpu"), "tpu"),
    ],
)
def test_bad_input(call, fault):
    with pytest.raises(Error, match=fault):
        call()
