"""How much memory Python and NumPy allocate."""

import contextlib
import gc
import tracemalloc
from types import FunctionType, ModuleType, SimpleNamespace

import numpy as np

from ortlite.framework.arrays import owner_of


@contextlib.contextmanager
def traced_memory():
    """After the block, `kept` and `peak` are bytes of what it allocated."""
    memory = SimpleNamespace()
    tracemalloc.start()
    try:
        yield memory
        memory.kept, memory.peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()


def held_bytes(root):
    """Of the arrays that can be reached from an object, other than through code."""
    seen, owners, waiting = set(), {}, [root]
    while waiting:
        each = waiting.pop()
        if id(each) in seen or isinstance(each, type | ModuleType | FunctionType):
            continue
        seen.add(id(each))
        if isinstance(each, np.ndarray):
            owners[id(owner_of(each))] = owner_of(each).nbytes
        else:
            waiting += gc.get_referents(each)
    return sum(owners.values())
