import gc
import itertools
from functools import partial

import numpy as np
import pytest
import scipy.sparse

from ortlite import sparse
from ortlite.allocators import Arena, HostAllocator, get_allocator
from ortlite.data_transfer import DataTransferManager, default_manager
from ortlite.framework.sparse_tensor import SparseTensor, parts_of
from ortlite.framework.status import StatusCode
from ortlite.framework.tensor import Tensor
from ortlite.sparse.everyday import to_dense, to_device, to_sparse
from tests.support.devices import DEVICES
from tests.support.tensors import (
    FailingAllocator,
    FailingTransfer,
    Fuse,
    allocator_for,
    assert_identical,
    every_dtype,
    every_memory,
    random_array,
)

MANAGER, CPU = default_manager(), get_allocator("cpu")
LAYOUTS = [
    ("coo", {}),
    ("coo", {"linear_index": False}),
    ("csr", {}),
    ("bsr", {"block_shape": (2, 3)}),
    ("bsr", {"block_shape": (1, 2)}),
]


def from_dense(format, options):
    return partial(getattr(sparse, f"dense_tensor_to_sparse_{format}"), **options)


def from_sparse(format, options):
    return partial(getattr(sparse, f"sparse_tensor_to_sparse_{format}"), **options)


def back_to_dense(format):
    return getattr(sparse, f"sparse_{format}_to_dense_tensor")


def assert_structure(tensor, kept, options):
    """The indices are those that NumPy and scipy give for the non-zeros `kept`."""
    host = to_device(tensor, "cpu")
    if tensor.format == "coo":
        linear = options.get("linear_index", True)
        assert_identical(host.indices, np.flatnonzero(kept) if linear else np.argwhere(kept))
        return
    oracle = scipy.sparse.csr_array(kept).tobsr(options.get("block_shape", (1, 1))).sorted_indices()
    assert host.indices.numpy().tolist() == oracle.indices.tolist()
    assert host.indptr.numpy().tolist() == oracle.indptr.tolist()
    assert host.nnz == oracle.nnz


@every_memory
@every_dtype
def test_round_trips(memory, dtype):
    allocator, rng = allocator_for(memory), np.random.default_rng(list(dtype.name.encode()))
    if dtype.kind == "O" and not allocator.device.is_host:
        status = sparse.dense_tensor_to_sparse_coo(MANAGER, Tensor.from_numpy([""]), CPU, allocator)
        assert (status.code, "strings" in status.message) == (StatusCode.INVALID_ARGUMENT, True)
        return
    for format, options in LAYOUTS:
        shape = (2 * rng.integers(1, 6), 6 * rng.integers(1, 4))
        array, kept = random_array(rng, shape, dtype, rng.uniform(0.05, 0.6))
        source = to_device(np.asfortranarray(array), allocator)
        tensor = from_dense(format, options)(MANAGER, source, CPU, allocator).value
        assert (tensor.format, tensor.shape, tensor.dtype) == (format, shape, dtype)
        assert {part.allocator for part in parts_of(tensor)} == {allocator}
        assert_structure(tensor, kept, options)
        dense = back_to_dense(format)(MANAGER, tensor, CPU, allocator).value
        assert dense.allocator is allocator
        assert_identical(to_device(dense, "cpu"), array)


@every_memory
@pytest.mark.parametrize("density", [0, 0.2, 1])
def test_between_sparse_formats(memory, density):
    allocator = allocator_for(memory)
    array, kept = random_array(np.random.default_rng(4), (8, 18), density=density)
    for first, second in itertools.product(LAYOUTS, repeat=2):
        source = from_dense(*first)(MANAGER, Tensor.from_numpy(array), CPU, allocator).value
        result = from_sparse(*second)(MANAGER, source, CPU, CPU).value
        assert_structure(result, kept, second[1])
        assert_identical(result.to_scipy().toarray(), array)


@every_memory
@pytest.mark.parametrize("shape", [(), (7,), (0,), (0, 6), (4, 0), (2, 0, 3), (2, 3, 4, 5)])
@pytest.mark.parametrize("density", [0, 0.5, 1])
def test_every_rank_and_empty_shapes(memory, shape, density):
    allocator = allocator_for(memory)
    array, kept = random_array(np.random.default_rng(5), shape, density=density)
    for format, options in LAYOUTS:
        status = from_dense(format, options)(MANAGER, Tensor.from_numpy(array), CPU, allocator)
        if format != "coo" and len(shape) != 2:
            assert status.code is StatusCode.INVALID_ARGUMENT
            continue
        assert status.value.nnz == kept.sum()
        assert_identical(back_to_dense(format)(MANAGER, status.value, CPU, CPU).value, array)


def test_minus_zero_is_dropped_and_nan_is_kept():
    dense = Tensor.from_numpy(np.array([[-0.0, np.nan, 0.0, -0.0]], np.float32))
    for layout in [("coo", {}), ("csr", {}), ("bsr", {"block_shape": (1, 1)})]:
        tensor = from_dense(*layout)(MANAGER, dense, CPU, CPU).value
        assert tensor.indices.numpy().tolist() == [1]
        assert np.isnan(tensor.values).all()


def test_a_result_shares_nothing_with_its_source():
    source = to_sparse(np.eye(3))
    result = sparse.sparse_tensor_to_sparse_csr(MANAGER, source, CPU, CPU).value
    assert not np.shares_memory(result.values, source.values)


def test_a_huge_matrix_changes_format_but_does_not_become_dense():
    tensor = SparseTensor.from_coo([1.0, 2.0], [[5, 999_999], [999_999, 7]], (10**6, 10**6))
    for layout in [("bsr", {"block_shape": (4, 2)}), ("csr", {}), LAYOUTS[1]]:
        tensor = from_sparse(*layout)(MANAGER, tensor, CPU, CPU).value
    assert tensor.indices.numpy().tolist() == [[5, 999_999], [999_999, 7]]
    status = sparse.sparse_coo_to_dense_tensor(MANAGER, tensor, CPU, CPU)
    assert (status.code, "7.3 TiB" in status.message) == (StatusCode.OUT_OF_MEMORY, True)


def test_bad_arguments_give_a_status():
    dense, csr = Tensor.from_numpy(np.eye(4)), to_sparse(np.eye(4))
    faults = {
        "manager must be": sparse.dense_tensor_to_sparse_csr(None, dense, CPU, CPU),
        "not ndarray": sparse.dense_tensor_to_sparse_csr(MANAGER, np.eye(4), CPU, CPU),
        "not SparseTensor": sparse.dense_tensor_to_sparse_coo(MANAGER, csr, CPU, CPU),
        "not Tensor": sparse.sparse_csr_to_dense_tensor(MANAGER, dense, CPU, CPU),
        "cpu_allocator must be": sparse.dense_tensor_to_sparse_csr(MANAGER, dense, "cpu", CPU),
        "get_allocator('cpu')": sparse.dense_tensor_to_sparse_csr(MANAGER, dense, CPU, "cpu"),
        "linear_index": sparse.dense_tensor_to_sparse_coo(MANAGER, dense, CPU, CPU, np.eye(2)),
        "not NoneType": sparse.dense_tensor_to_sparse_csr(MANAGER, dense, CPU, None),
        "is CSR, not COO": sparse.sparse_coo_to_dense_tensor(MANAGER, csr, CPU, CPU),
        "do not divide": sparse.dense_tensor_to_sparse_bsr(MANAGER, dense, CPU, CPU, (3, 2)),
        "two positive": sparse.sparse_tensor_to_sparse_bsr(MANAGER, csr, CPU, CPU, ()),
        "int32": sparse.sparse_tensor_to_sparse_bsr(MANAGER, csr, CPU, CPU, (2**40, 1)),
        "int64": sparse.sparse_tensor_to_sparse_bsr(MANAGER, csr, CPU, CPU, (2**70, 1)),
        "integers, not 2": sparse.dense_tensor_to_sparse_bsr(MANAGER, dense, CPU, CPU, 2),
    }
    for fault, status in faults.items():
        assert status.code is StatusCode.INVALID_ARGUMENT
        assert fault in status.message


def test_the_cpu_allocator_must_be_on_the_cpu():
    opencl, dense = allocator_for("opencl"), Tensor.from_numpy(np.eye(4))
    status = sparse.dense_tensor_to_sparse_csr(MANAGER, dense, opencl, CPU)
    assert str(status) == "INVALID_ARGUMENT: cpu_allocator is on opencl:0, not on the CPU"


@pytest.fixture
def no_collector():
    """Memory must come back without waiting for the cycle collector."""
    gc.disable()
    yield
    gc.enable()


@pytest.mark.usefixtures("no_collector")
@pytest.mark.parametrize("memory", ["cpu", *DEVICES])
@pytest.mark.parametrize("layout", LAYOUTS[1:4], ids=lambda layout: layout[0])
@pytest.mark.parametrize("direction", ["from dense", "from sparse", "to dense"])
def test_a_failure_at_each_step_leaves_everything_as_it_was(memory, layout, direction):
    host, arena = Arena(HostAllocator()), Arena(allocator_for(memory).source)
    array, _ = random_array(np.random.default_rng(6), (6, 12))
    dense = to_device(array, arena)
    compressed = from_dense(*layout)(MANAGER, dense, host, arena).value
    source, convert = {
        "from dense": (dense, from_dense(*layout)),
        "from sparse": (compressed, from_sparse("bsr", {"block_shape": (3, 1)})),
        "to dense": (compressed, back_to_dense(layout[0])),
    }[direction]
    before, codes = arena.stats().bytes_in_use, []

    for step in itertools.count():
        fuse, manager = Fuse(step), DataTransferManager()
        manager.register(FailingTransfer(fuse))
        status = convert(
            manager, source, FailingAllocator(host, fuse), FailingAllocator(arena, fuse)
        )
        if not fuse.blown:
            break
        codes.append(status.code)
        assert status.message == "injected"
        assert (host.stats().bytes_in_use, arena.stats().bytes_in_use) == (0, before)
        assert_identical(to_dense(to_device(source, "cpu")), array)

    assert_identical(to_dense(to_device(status.value, "cpu")), array)
    assert StatusCode.OUT_OF_MEMORY in codes
    assert StatusCode.DEVICE_ERROR in codes or (memory, direction) == ("cpu", "to dense")
