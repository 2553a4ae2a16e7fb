import numpy as np
import pytest

from ortlite.allocators import Allocator, Arena, get_allocator
from ortlite.data_transfer import DataTransfer, DataTransferManager, HostTransfer, default_manager
from ortlite.framework.device import Device
from ortlite.framework.status import StatusCode
from ortlite.framework.tensor import Tensor
from ortlite.sparse.everyday import to_dense, to_device, to_sparse
from tests.support.tensors import allocator_for, assert_identical, every_memory

ARRAY = np.arange(24, dtype=np.float32).reshape(4, 6)


class Shelf(Allocator):
    """A user's own kind of memory."""

    def __init__(self, index=0):
        super().__init__(Device("shelf", index))

    def reserve(self, nbytes):
        return bytearray(nbytes)


class ShelfTransfer(DataTransfer):
    def __init__(self):
        self.copies = []

    def can_copy(self, source, target):
        return {source.kind, target.kind} == {"cpu", "shelf"}

    def copy(self, source, target):
        self.copies.append(f"{source.device}>{target.device}")
        reader, writer = (
            memoryview(tensor.buffer.memory)[tensor.buffer.offset :][: tensor.nbytes]
            for tensor in (source, target)
        )
        writer[:] = reader


def manager_with(*transfers):
    manager = DataTransferManager()
    for transfer in transfers:
        assert manager.register(transfer).is_ok()
    return manager


@every_memory
@pytest.mark.parametrize(
    "source",
    [
        ARRAY,
        ARRAY.T,
        ARRAY[::-1, 1::2],
        ARRAY[1, 2, ...],
        ARRAY[:0],
        np.broadcast_to(ARRAY[1], (3, 6)),
        np.frombuffer(b"\0" + ARRAY.tobytes(), np.float32, offset=1),
    ],
)
def test_up_across_and_down_with_any_strides(memory, source):
    manager, allocator = default_manager(), allocator_for(memory)
    first, second = (Tensor.empty(source.shape, source.dtype, allocator) for _ in range(2))
    frame = np.full((*source.shape, 2), -1, np.float32)
    hops = [Tensor.from_numpy(source), first, second, Tensor.from_numpy(frame[..., 0])]
    assert manager.copy_tensors(hops[:-1], hops[1:]).is_ok()
    assert_identical(frame[..., 0], source)
    assert (frame[..., 1] == -1).all()


def test_overlap_on_the_host():
    array = np.arange(5)
    source, target = Tensor.from_numpy(array[:-1]), Tensor.from_numpy(array[1:])
    assert default_manager().copy_tensor(source, target).is_ok()
    assert array.tolist() == [0, 0, 1, 2, 3]


def test_two_devices_copy_through_the_host():
    transfer = ShelfTransfer()
    manager = manager_with(transfer)
    tensor = Tensor.from_numpy(ARRAY)
    for allocator in (Arena(Shelf(0)), Shelf(1), get_allocator("cpu")):
        tensor = manager.clone_tensor(tensor, allocator).value
        assert tensor.allocator is allocator
    assert transfer.copies == ["cpu>shelf:0", "shelf:0>cpu", "cpu>shelf:1", "shelf:1>cpu"]
    assert_identical(tensor, ARRAY)


def test_a_sparse_tensor_between_a_real_device_and_a_users():
    opencl = allocator_for("opencl")
    manager = manager_with(ShelfTransfer(), default_manager().find("cpu", "opencl"))
    shelved = manager.copy_sparse_tensor(to_device(to_sparse(ARRAY), opencl), Shelf()).value
    assert shelved.indptr.device == Device("shelf")
    back = manager.copy_sparse_tensor(shelved, opencl).value
    assert_identical(to_device(to_dense(back), "cpu"), ARRAY)


def test_the_latest_transfer_wins():
    first, second = HostTransfer(), HostTransfer()
    manager = manager_with(first, second, ShelfTransfer())
    assert manager.find("cpu", "cpu") is second
    assert manager.find("cpu", "opencl") is None


@pytest.mark.parametrize("size", [0, 3])
def test_a_missing_transfer_names_both_devices(size):
    source, target = (Tensor.empty((size,), np.int8, Shelf(index)) for index in (0, 1))
    status = default_manager().copy_tensor(source, target)
    assert status.code is StatusCode.NOT_IMPLEMENTED
    assert "from shelf:0 to shelf:1" in status.message


@pytest.mark.parametrize(
    ("target", "fault"),
    [
        (Tensor.empty((4, 6), np.int32), "into int32"),
        (Tensor.empty((6, 4), np.float32), "(6, 4)"),
        (Tensor.from_numpy(np.broadcast_to(np.float32(0), (4, 6))), "read-only"),
        (np.zeros((4, 6), np.float32), "not ndarray"),
    ],
)
def test_every_pair_is_checked_before_any_is_copied(target, fault):
    source, good = Tensor.from_numpy(ARRAY), np.zeros_like(ARRAY)
    status = default_manager().copy_tensors([source, source], [Tensor.from_numpy(good), target])
    assert status.code is StatusCode.INVALID_ARGUMENT
    assert status.message.startswith("pair 1")
    assert fault in status.message
    assert not good.any()


@every_memory
def test_indices_cannot_be_overwritten(memory):
    indices = to_device(to_sparse(ARRAY), allocator_for(memory)).indices
    rubbish = Tensor.from_numpy(np.full(indices.shape, 99, indices.dtype))
    assert "read-only" in default_manager().copy_tensor(rubbish, indices).message


def test_bad_arguments_give_a_status():
    manager, tensor = default_manager(), Tensor.from_numpy(ARRAY)
    statuses = [
        manager.register(HostTransfer),
        manager.copy_tensors([tensor], []),
        manager.copy_tensors(tensor, tensor),
        manager.clone_tensor(tensor, "cpu"),
        manager.clone_tensor(Tensor.from_numpy(["text"]), Shelf()),
        manager.copy_sparse_tensor(tensor, Shelf()),
    ]
    assert {status.code for status in statuses} == {StatusCode.INVALID_ARGUMENT}


def test_a_drivers_exception_becomes_a_status():
    class Unplugged(ShelfTransfer):
        def copy(self, source, target):
            raise OSError("unplugged")

    status = manager_with(Unplugged()).clone_tensor(Tensor.from_numpy(ARRAY), Shelf())
    assert str(status) == "DEVICE_ERROR: the copy from cpu to shelf:0 failed: unplugged"
