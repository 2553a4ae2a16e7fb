"""Arrays that lie against a page that may not be touched, and the tilings to test them on."""

import ctypes
import mmap
import sys

import numpy as np
import pytest

from ortlite.codegen.target import TARGETS, use_target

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
