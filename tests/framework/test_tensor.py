import pickle

import ml_dtypes
import numpy as np
import pytest

from ortlite.allocators import Arena, HostAllocator
from ortlite.framework.status import Error
from ortlite.framework.tensor import Tensor
from ortlite.sparse.everyday import to_device
from tests.support.tensors import allocator_for, assert_identical, every_dtype, random_array


@every_dtype
def test_numpy_exchange_shares_memory(dtype):
    array = random_array(np.random.default_rng(0), (4, 6), dtype)[0][::-1, 1::2]
    tensor = Tensor.from_numpy(array)
    assert (tensor.shape, tensor.dtype, tensor.nbytes) == ((4, 3), dtype, array.nbytes)
    assert str(tensor.device) == "cpu"
    assert np.shares_memory(np.asarray(tensor), array)
    assert not np.shares_memory(np.array(tensor), array)
    assert_identical(tensor, array)
    assert_identical(pickle.loads(pickle.dumps(tensor)), array)


@every_dtype
@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3)])
def test_empty(dtype, shape):
    arena = Arena(HostAllocator())
    tensor = Tensor.empty(shape, dtype, arena)
    assert (tensor.numpy().shape, tensor.numpy().dtype, tensor.allocator) == (shape, dtype, arena)
    assert tensor.numpy().flags.writeable


@pytest.mark.parametrize(
    "export", [np.asarray, np.from_dlpack, lambda t: t.numpy()[1:], lambda t: t.reshape((4, 4))]
)
def test_memory_goes_back_with_the_last_view(export):
    arena = Arena(HostAllocator())
    view = export(Tensor.empty((16,), np.float32, arena))
    assert arena.stats().bytes_in_use == 64
    del view
    assert arena.stats().bytes_in_use == 0


def test_dlpack_shares_memory_both_ways():
    array = np.arange(6.0).reshape(2, 3).T
    back = np.from_dlpack(Tensor.from_dlpack(array))
    assert np.shares_memory(back, array)
    assert_identical(back, array)


def test_a_tensor_on_a_device_stays_there():
    tensor = to_device(np.ones(3), allocator_for("opencl"))
    for use in (np.asarray, pickle.dumps, Tensor.__dlpack__):
        with pytest.raises(Error, match=r"opencl:0.*to_device"):
            use(tensor)


@pytest.mark.parametrize(
    ("call", "fault"),
    [
        (lambda: Tensor(np.ones(2)), "from_numpy"),
        (lambda: Tensor(data=np.ones(2)), "from_numpy"),
        (lambda: Tensor.from_buffer(b"1234", np.uint8, (4,)), "Buffer, not bytes"),
        (lambda: Tensor.from_numpy(1.0).reshape((1,) * 65), "65 dimensions"),
        (lambda: Tensor.from_numpy([]).reshape((0, 2**70)), "int64 can count"),
        (lambda: Tensor.empty((2, -1), np.float32), "negative"),
        (lambda: Tensor.empty((2.5,), np.float32), "sequence of integers"),
        (lambda: Tensor.empty((2,), "floaty"), "not an element type"),
        (lambda: Tensor.empty((2,), np.float32, "cpu"), "Allocator"),
        (lambda: Tensor.empty((10**6, 10**6), object), "would take"),
        (lambda: Tensor.from_buffer(HostAllocator().allocate(7), np.int32, (2,)), "7 bytes"),
        (lambda: Tensor.from_buffer(HostAllocator().allocate(8), object, (1,)), "strings"),
        (lambda: Tensor.from_numpy(np.ones(6)).reshape((4,)), "cannot reshape"),
        (lambda: Tensor.from_numpy(np.ones(6)[::2]).buffer, "contiguous"),
        (lambda: Tensor.from_dlpack([1]), "does not speak DLPack"),
        (lambda: Tensor.from_numpy(np.ones(2, ml_dtypes.int4)).__dlpack__(), "DLPack"),
    ],
)
def test_bad_input(call, fault):
    with pytest.raises(Error, match=fault):
        call()
