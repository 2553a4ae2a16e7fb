"""A cache grows in place, and its arrays still behave as values."""

import ctypes
import gc
import multiprocessing
import os
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

import ortlite
from ortlite import compat
from ortlite.runtime import snapshots
from ortlite.runtime.steps import growing_caches
from tests.support.models import assert_same, make_model, node

pytestmark = pytest.mark.skipif(not snapshots.snapshots_work(), reason="needs Linux's page map")

SHAPE = (2, 3, 5, 4)


@pytest.fixture(autouse=True)
def any_size(monkeypatch):
    monkeypatch.setattr(growing_caches, "LEAST_BYTES", 0)


def appender(axis=2, nodes=(), outputs=()):
    joins = [node("Concat", f"past_{n} twice", f"present_{n}", axis=axis) for n in "ab"]
    nodes = [node("Add", "new new", "twice"), *joins, node("Neg", "present_b", "minus"), *nodes]
    inputs = {name: (np.float32, [None] * 4) for name in ("past_a", "past_b", "new")}
    return make_model(nodes, inputs, ["present_a", "present_b", "minus", *outputs])


class Checked:
    """Checks each step against NumPy, and at the end that nothing it returned has changed."""

    def __init__(self, axis=2):
        self.session, self.axis, self.kept = ortlite.InferenceSession(appender(axis)), axis, []
        self.rng = np.random.default_rng(0)

    def __call__(self, pasts, count=1):
        shape = list(pasts[0].shape)
        shape[self.axis] = count
        new = self.rng.standard_normal(shape, np.float32)
        expected = [np.concatenate([past, 2 * new], self.axis) for past in pasts]
        *presents, minus = self.session.run(None, feeds(pasts, new))
        assert_same([*presents, -minus], [*expected, expected[1]])
        assert all(present.flags.writeable for present in presents)
        self.kept += zip(presents, expected, strict=True)
        return presents

    def growing(self):
        presents = self(self(self(list(self.rng.standard_normal((2, *SHAPE), np.float32)))))
        assert grew(presents)
        return presents

    def check_kept(self, but=()):
        for present, expected in self.kept:
            assert any(present is each for each in but) or np.array_equal(present, expected)


def feeds(pasts, new):
    return {"past_a": pasts[0], "past_b": pasts[1], "new": new}


def grew(presents):
    return all(map(snapshots.snapshot_of, presents))


@pytest.mark.parametrize("axis", [0, 2, -1])
def test_presents_that_come_back_are_not_copied(axis):
    step = Checked(axis)
    presents = step.growing()
    with mock.patch.object(growing_caches, "Store", side_effect=AssertionError):
        for count in 1, 3, 1:
            presents = step(presents, count)
            assert grew(presents)
    for count in [100] + [1] * 130:  # It outgrows two stores.
        presents = step(presents, count)
    assert grew(presents)
    step.check_kept()


@pytest.mark.parametrize(
    "change",
    [
        lambda a, b: [a[:, :, :4], b[:, :, :4]],
        lambda a, b: [a, b[:, :, :-1]],
        lambda a, b: [a[:1], b[:1]],
        lambda a, b: [a, b[::-1]],
        lambda a, b: [a, np.broadcast_to(b[:1], b.shape)],
        lambda a, b: [a[[1, 0]], b[[1, 0]]],
        lambda a, b: [b, a],
        lambda a, b: [a, a],
    ],
)
def test_a_past_that_is_sliced_or_reordered(change):
    step = Checked()
    presents = step.growing()
    step(step(step(change(*presents))))
    step(presents)
    step.check_kept()


def test_a_past_that_is_fed_twice():
    step = Checked()
    presents = step.growing()
    first, second = step(presents), step(presents)
    assert grew(step(first))
    assert grew(step(second))
    step.check_kept()


@pytest.mark.parametrize("place", [0, -1])
def test_an_edit_reaches_the_next_step_and_no_other_array(place):
    step = Checked()
    older = step.growing()
    latest = step(older)
    older[1][place, place, place, place] = 7
    latest = step(latest)
    assert grew(latest)
    latest[1][place, place, place, place] = 9
    step(step(latest))
    step.check_kept(but=[older[1], latest[1]])


def test_threads_that_feed_one_past():
    step = Checked()
    presents = step.growing()
    with ThreadPoolExecutor(4) as pool:
        for _ in range(10):
            branches = list(pool.map(step, [presents] * 4))
            (presents,) = filter(grew, branches)
    step.check_kept()


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_leaves_the_parents_cache_alone():
    step, context = Checked(), multiprocessing.get_context("fork")
    presents, turn = step.growing(), context.Event()

    def branch():
        turn.wait()
        step(presents, 2)
        step(presents)

    child = context.Process(target=branch)
    child.start()
    step.rng.random(3)
    assert grew(step(presents))
    turn.set()
    child.join()
    assert child.exitcode == 0
    step.check_kept()


def test_results_that_view_a_present_or_a_past_are_their_own():
    views = [node("Identity", "present_a", "same"), node("Identity", "past_a", "before")]
    run = ortlite.InferenceSession(appender(2, views, ["same", "before"])).run
    results, new = [np.ones(SHAPE, np.float32)] * 2, np.ones((2, 3, 1, 4), np.float32)
    for _ in range(4):
        results = run(["present_a", "present_b", "same", "before", "same"], feeds(results, new))
        for other in results[2:]:
            other[...] = 0
        assert results[0].all()
    assert grew(results[:2])


def test_a_failed_run_spoils_nothing():
    step = Checked()
    presents = step.growing()
    with pytest.raises(ortlite.Error):
        step.session.run(None, feeds(presents, np.ones((2, 4, 1, 4), np.float32)))
    assert grew(step(step(presents)))
    step.check_kept()


def test_a_system_that_gives_no_more_mappings():
    step = Checked()
    presents = step.growing()
    with mock.patch.object(snapshots.Pages, "__init__", side_effect=OSError):
        step(step(step(presents)))
    step.check_kept()


def test_memory_and_descriptors_go_with_the_arrays():
    def held():
        gc.collect()
        with open("/proc/self/maps") as maps:
            return maps.read().count("ortlite cache"), len(os.listdir("/proc/self/fd"))

    step, before = Checked(), held()
    step.growing()
    assert held() > before
    step.kept.clear()
    assert held() == before


def test_through_an_io_binding():
    session = compat.InferenceSession(appender().SerializeToString())
    expected, new = np.ones(SHAPE, np.float32), np.ones((2, 3, 1, 4), np.float32)
    value = compat.OrtValue.ortvalue_from_numpy
    presents, binding = [value(expected)] * 2, session.io_binding()
    for count in range(4):
        for name, feed in feeds(presents, value(new * count)).items():
            binding.bind_ortvalue_input(name, feed)
        binding.bind_output("present_a")
        binding.bind_output("present_b")
        session.run_with_iobinding(binding)
        presents, expected = binding.get_outputs(), np.concatenate([expected, 2 * new * count], 2)
    assert grew([present.numpy() for present in presents])
    at_address = np.ctypeslib.as_array(
        (ctypes.c_float * expected.size).from_address(presents[1].data_ptr())
    )
    assert_same([presents[0].numpy(), at_address.reshape(expected.shape)], [expected] * 2)


def test_a_present_may_be_bound_by_its_address():
    session = compat.InferenceSession(appender().SerializeToString())
    expected = np.arange(np.prod(SHAPE), dtype=np.float32).reshape(SHAPE)
    presents, binding = [expected] * 2, session.io_binding()
    for count in range(5):
        new = np.full((2, 3, 1, 4), count, np.float32)
        for name, feed in feeds(presents, new).items():
            binding.bind_input(name, "cpu", 0, np.float32, feed.shape, feed.ctypes.data)
        binding.bind_output("present_a")
        binding.bind_output("present_b")
        session.run_with_iobinding(binding)
        presents = [value.numpy() for value in binding.get_outputs()]
        expected = np.concatenate([expected, 2 * new], 2)
        assert_same(presents, [expected] * 2)
    assert grew(presents)
    with pytest.raises(compat.errors.InvalidArgument, match="not contiguous"):
        binding.bind_input("past_a", "cpu", 0, np.float32, SHAPE, presents[0].ctypes.data)
