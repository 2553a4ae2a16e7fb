import gc
import itertools
import os
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from ortlite.allocators import Allocator, Arena, ArenaStats, HostAllocator, get_allocator
from ortlite.framework.device import CPU, Device
from ortlite.framework.status import Error, StatusCode
from tests.support.tensors import allocator_for, every_memory

KIB, MIB = 1 << 10, 1 << 20


class Handle:
    def __init__(self, nbytes):
        self.nbytes = nbytes


class Ledger(Allocator):
    """Hands out mere handles, and knows which of them are alive."""

    def __init__(self, capacity=2**40):
        super().__init__(Device("ledger"), alignment=256)
        self.capacity = capacity
        self.handles = weakref.WeakSet()

    def held(self):
        return sum(handle.nbytes for handle in self.handles)

    def reserve(self, nbytes):
        if self.held() + nbytes > self.capacity:
            raise MemoryError
        handle = Handle(nbytes)
        self.handles.add(handle)
        return handle


def rounded(nbytes):
    return nbytes + -nbytes % 256


def gaps(ledger, blocks):
    """The free spans that `blocks` leave, as (size, handle's id, offset); fails on an overlap."""
    found = []
    for handle in ledger.handles:
        spans = sorted(
            (b.offset, b.offset + rounded(b.nbytes)) for b in blocks if b.memory is handle
        )
        for (_, start), (end, _) in itertools.pairwise([(0, 0), *spans, (handle.nbytes, 0)]):
            assert start <= end
            found.append((end - start, id(handle), start))
    return found


@pytest.mark.parametrize("limit", [None, 3 * MIB])
@pytest.mark.parametrize("seed", range(4))
def test_against_a_model(seed, limit):
    rng, ledger = np.random.default_rng(seed), Ledger()
    arena, blocks, peak = Arena(ledger, limit), [], 0
    for action in rng.choice(["allocate", "free", "shrink"], 600, p=[0.55, 0.42, 0.03]):
        if action == "allocate":
            nbytes = int(2 ** rng.uniform(0, 21))
            fits = [gap for gap in gaps(ledger, blocks) if gap[0] >= rounded(nbytes)]
            try:
                blocks.append(arena.allocate(nbytes))
            except Error:
                assert not fits
                assert ledger.held() + rounded(nbytes) > limit
            else:
                assert (blocks[-1].nbytes, blocks[-1].offset % 256) == (nbytes, 0)
                assert not fits or (min(fits)[0], id(blocks[-1].memory), blocks[-1].offset) in fits
        elif action == "free" and blocks:
            del blocks[rng.integers(len(blocks))]
        elif action == "shrink":
            before = ledger.held()
            assert arena.shrink() == before - ledger.held()
            assert set(ledger.handles) == {block.memory for block in blocks}
        in_use = sum(rounded(block.nbytes) for block in blocks)
        peak = max(peak, in_use)
        assert arena.stats() == ArenaStats(in_use, peak, ledger.held())
        assert limit is None or ledger.held() <= limit
    blocks.clear()
    arena.shrink()
    assert (arena.stats(), ledger.held()) == (ArenaStats(0, peak, 0), 0)


def test_eight_threads_never_share_a_byte():
    arena = Arena(HostAllocator())

    def work(number):
        rng, held = np.random.default_rng(number), []
        for step in range(400):
            held.append(arena.allocate(int(rng.integers(1, 40 * KIB))).as_array())
            held[-1][:] = number
            if len(held) > 8:
                assert (held.pop(rng.integers(len(held))) == number).all()
            if step % 50 == 0:
                arena.shrink()

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(work, range(8)))
    finally:
        sys.setswitchinterval(interval)
    arena.shrink()
    assert (arena.stats().bytes_in_use, arena.stats().bytes_reserved) == (0, 0)


def test_the_collector_may_free_a_block_during_an_allocation():
    class Collecting(Ledger):
        def reserve(self, nbytes):
            gc.collect()
            return super().reserve(nbytes)

    arena = Arena(Collecting())
    cycle = [arena.allocate(KIB)]
    cycle.append(cycle)
    del cycle
    block = arena.allocate(2 * MIB)
    assert arena.stats().bytes_in_use == block.nbytes


@pytest.mark.parametrize("make", [lambda: Arena(Ledger(), 8 * KIB), lambda: Arena(Ledger(8 * KIB))])
def test_running_out_leaves_it_usable(make):
    arena = make()
    block = arena.allocate(6 * KIB)
    with pytest.raises(Error, match=r"ledger:0 is out of memory.*4\.0 KiB") as caught:
        arena.allocate(4 * KIB)
    assert caught.value.status.code is StatusCode.OUT_OF_MEMORY
    assert arena.stats().bytes_in_use == block.nbytes
    del block
    assert arena.allocate(8 * KIB).nbytes == 8 * KIB


def test_a_small_block_does_not_pin_a_huge_region():
    arena = Arena(Ledger())
    arena.allocate(500 * MIB)
    small = [arena.allocate(KIB) for _ in range(3)]
    assert arena.shrink() == 500 * MIB
    assert len({block.memory for block in small}) == 1


def test_a_huge_region_serves_small_blocks_when_nothing_else_can():
    arena = Arena(Ledger(500 * MIB))
    arena.allocate(500 * MIB)
    large = arena.allocate(499 * MIB)
    assert arena.allocate(KIB).memory is large.memory


def test_growing_requests_leave_no_trail():
    arena = Arena(Ledger())
    for size in range(1, 100):
        arena.allocate(size * MIB)
    assert arena.stats().bytes_reserved == 99 * MIB


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_has_its_own_memory_and_lock():
    arena = Arena(HostAllocator())
    array = arena.allocate(MIB).as_array()
    array[:] = 1
    with arena._lock:
        if (child := os.fork()) == 0:
            array[:] = 2
            os._exit(arena._lock.locked())
    assert os.waitpid(child, 0)[1] == 0
    assert (array == 1).all()


@every_memory
def test_each_memory_has_one_shared_arena(memory):
    arena = allocator_for(memory)
    assert get_allocator(f"{memory}:0") is arena
    assert arena.device == (CPU if memory == "pinned" else Device(memory))
    for nbytes in (2**50, 2**70):
        with pytest.raises(Error) as caught:
            arena.allocate(nbytes)
        assert caught.value.status.code is StatusCode.OUT_OF_MEMORY
    assert arena.allocate(100).allocator is arena


@pytest.mark.parametrize("name", ["gpu", "cpu:1"])
def test_an_unknown_name_lists_the_known_ones(name):
    with pytest.raises(Error, match=f"{name}.*'pinned'"):
        get_allocator(name)


def test_a_limit_counts_whole_blocks():
    arena = Arena(HostAllocator(), limit=np.int64(1000))
    with pytest.raises(Error, match="multiples of 64 bytes"):
        arena.allocate(1000)
    assert arena.allocate(960).nbytes == 960
