import weakref

import numpy as np
import pytest

from ortlite.allocators import HostAllocator, set_allocation_limit
from ortlite.framework.allocator import aligned_empty, check_allocation
from ortlite.framework.device import CPU, Device
from ortlite.framework.status import Error, StatusCode


@pytest.mark.parametrize("nbytes", [0, 1, 63, 4097, (5 << 20) + 1])
def test_host_memory_is_aligned_and_whole(nbytes):
    buffer = HostAllocator().allocate(nbytes)
    array = buffer.as_array()
    array[:] = 7
    assert array.shape == (nbytes,)
    assert int(buffer.as_array().sum()) == 7 * nbytes
    if nbytes:
        assert array.ctypes.data == buffer.address
        assert buffer.address % 64 == 0


@pytest.mark.parametrize("shape", [(), (3, 5), 7])
def test_aligned_empty(shape):
    arrays = [aligned_empty(shape, np.float32) for _ in range(20)]
    assert {(a.shape, a.ctypes.data % 64) for a in arrays} == {(np.empty(shape).shape, 0)}


def test_a_view_keeps_its_buffer():
    buffer = HostAllocator().allocate(64)
    alive = weakref.ref(buffer)
    view = buffer.as_array(np.float32, (2, 8))[1, ::2]
    del buffer
    assert alive() is not None
    del view
    assert alive() is None


@pytest.mark.parametrize("nbytes", [-1, 1.5, "1"])
def test_a_bad_size_is_refused(nbytes):
    with pytest.raises(Error, match="cannot allocate"):
        HostAllocator().allocate(nbytes)


@pytest.mark.parametrize(
    ("shape", "fault"),
    [
        ((100_000, 100_000), r"the weight would take 37\.3 GiB"),
        ((np.int64(2**62), np.int64(4)), "64.0 EiB"),
        ((2**62,) * 60, "over 1024 EiB"),
        ((0, 2**62, 2**62), "no array can have"),
        ((-2, -3), "negative"),
        ((1,) * 65, "65 dimensions"),
    ],
)
def test_an_impossible_array_is_named(shape, fault):
    with pytest.raises(Error, match=fault):
        check_allocation(shape, np.float32, "the weight")


def test_the_limit_can_be_changed():
    former = set_allocation_limit(1000)
    try:
        assert HostAllocator().allocate(1000).nbytes == 1000
        with pytest.raises(Error, match="set_allocation_limit") as caught:
            HostAllocator().allocate(1001)
        assert caught.value.status.code is StatusCode.OUT_OF_MEMORY
        set_allocation_limit(2**70)
        with pytest.raises(Error, match="cpu is out of memory"):
            HostAllocator().allocate(2**62)
    finally:
        set_allocation_limit(former)


def test_device_names():
    assert [str(Device.parse(name)) for name in ("cpu", "opencl", "CUDA:1")] == [
        "cpu",
        "opencl:0",
        "cuda:1",
    ]
    assert Device.parse("cpu:0") == CPU
    for name in ("", "cuda:", "cuda:-1", 0):
        with pytest.raises(Error, match="names no device"):
            Device.parse(name)


@pytest.mark.parametrize(("arguments", "fault"), [(["cuda:1"], "parse"), (["cuda", -1], "index")])
def test_a_device_is_a_word_and_an_index(arguments, fault):
    with pytest.raises(Error, match=fault):
        Device(*arguments)
