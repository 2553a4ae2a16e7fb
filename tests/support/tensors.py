"""Arrays of every element type, and allocators and transfers that fail when told to."""

import numpy as np
import pytest

from ortlite.allocators import Allocator, get_allocator
from ortlite.data_transfer import DataTransfer, default_manager
from ortlite.framework.element_types import DTYPES
from ortlite.framework.status import Error, StatusCode
from tests.support.devices import DEVICES

every_dtype = pytest.mark.parametrize("dtype", DTYPES.values(), ids=str)


def random_array(rng, shape, dtype=np.float32, density=0.3):
    """Values as distinct as the type allows, and which of them are not zero."""
    dtype = np.dtype(dtype)
    kept = np.asarray(rng.random(shape) < density)
    numbers = np.asarray(rng.integers(1, 100, shape))
    if dtype.kind == "O":
        return np.where(kept, np.char.add("é", numbers.astype(str)), "").astype(object), kept
    if dtype.name == "float8_e8m0fnu":  # powers of two, with no zero among them
        return numbers.astype(np.uint8).view(dtype), np.ones(shape, bool)
    if dtype.name in ("int2", "uint2", "int4", "uint4"):
        numbers |= 1  # so that none wraps to zero
    scale = 1j if dtype.kind == "c" else 1
    return np.where(kept, numbers * scale, 0).astype(dtype), kept


def assert_identical(actual, expected):
    actual = np.asarray(actual)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert actual.tolist() == expected.tolist()


class Fuse:
    """Blows at one of the steps that it counts."""

    def __init__(self, step):
        self.remaining = step

    @property
    def blown(self):
        return self.remaining < 0

    def step(self, code):
        self.remaining -= 1
        if self.remaining == -1:
            raise Error(code, "injected")


class FailingAllocator(Allocator):
    def __init__(self, inner, fuse):
        super().__init__(inner.device, inner.alignment)
        self.inner, self.fuse = inner, fuse

    def reserve(self, nbytes):
        raise AssertionError("allocate() does not get here")

    def allocate(self, nbytes):
        self.fuse.step(StatusCode.OUT_OF_MEMORY)
        return self.inner.allocate(nbytes)


class FailingTransfer(DataTransfer):
    def __init__(self, fuse):
        self.fuse = fuse

    def can_copy(self, source, target):
        return default_manager().find(source, target) is not None

    def copy(self, source, target):
        self.fuse.step(StatusCode.DEVICE_ERROR)
        default_manager().find(source.device, target.device).copy(source, target)


every_memory = pytest.mark.parametrize("memory", ["cpu", "pinned", *DEVICES])


def allocator_for(memory):
    """The shared arena of that name. Skips the test if it is not available."""
    try:
        return get_allocator(memory)
    except Error as error:
        pytest.skip(str(error))
