"""Arrays that lie against a page that may not be touched, and the tilings to test them on."""

import ctypes
import itertools
import mmap
import sys

import numpy as np
import pytest

from ortlite.codegen.script import FAULT
from ortlite.codegen.target import TARGETS, use_target
from ortlite.codegen.team import current_team
from ortlite.framework.arrays import address_of
from ortlite.kernels.cpu.binder import Binder
from ortlite.kernels.cpu.products.format import Packing
from ortlite.kernels.cpu.workspace import Workspaces
from ortlite.plan.views import UnbindableError

_NO_ACCESS = 0


def guarded(array, side="end"):
    """A copy of `array`; going past its `side` ("start" or "end") stops the process."""
    array = np.asarray(array)
    if sys.platform == "win32":
        return array.copy()
    page = mmap.PAGESIZE
    inner = -(-array.nbytes // page) * page
    memory = np.frombuffer(mmap.mmap(-1, inner + 2 * page), np.uint8)
    protect = ctypes.CDLL(None).mprotect
    for offset in (0, page + inner):
        address = ctypes.c_void_p(memory.ctypes.data + offset)
        assert protect(address, ctypes.c_size_t(page), _NO_ACCESS) == 0
    start = page if side == "start" else page + inner - array.nbytes
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


@pytest.fixture(params=TARGETS, ids=lambda tiling: tiling.name)
def target(request):
    """Runs a test once for each processor's tiling."""
    with use_target(request.param):
        yield request.param


@pytest.fixture
def guard_pages(monkeypatch):
    """Gives each input, weight, buffer and scratch area of a region its own guarded memory.

    It starts as NaN, so that reading what was never written shows in the result. The buffers of
    a piece of a batch share one scratch area, so there is no guard between them.
    """
    sides = itertools.cycle(["end", "end", "start"])
    finish, constant = Binder.finish, Binder.constant

    def poisoned(shape, dtype=np.float32):
        return guarded(np.full(shape, _poison(np.dtype(dtype)), dtype), next(sides))

    def moved(array):
        is_plain = type(array) is np.ndarray and array.flags.c_contiguous
        return guarded(array, next(sides)) if is_plain else array

    def recording_finish(binder, outputs):
        binding = finish(binder, outputs)
        sizes = {slot: buffer.nbytes for slot, buffer in binder.buffers.items()}
        return binding._replace(constants=[*binding.constants, sizes])  # A plan fills them in.

    def run(_, binding, inputs, parts=()):
        team, script = current_team(), binding.script
        arrays = {slot: poisoned(-(-size // 4)) for slot, size in binding.constants[-1].items()}
        arrays |= dict(zip(binding.input_slots, map(moved, inputs), strict=True))
        arrays |= {view.slot: poisoned(view.shape, view.dtype) for view in binding.outputs}
        arrays[FAULT] = guarded(np.zeros(1, np.int64))
        slots = np.zeros_like(binding.offsets)
        slots[list(arrays)] = [address_of(array) for array in arrays.values()]
        scratch = poisoned(team.size * script.scratch_bytes // 4)
        team.run(script, address_of(slots), address_of(scratch))
        if arrays[FAULT][0]:
            raise UnbindableError
        return [arrays[view.slot] for view in binding.outputs]

    monkeypatch.setattr(Binder, "finish", recording_finish)
    monkeypatch.setattr(
        Binder, "constant", lambda it, array, *rest: constant(it, moved(array), *rest)
    )
    monkeypatch.setattr(Workspaces, "run", run)
    monkeypatch.setattr(Packing, "allocate", staticmethod(poisoned))


def _poison(dtype):
    return np.iinfo(dtype).max if dtype.kind in "iu" else np.nan
