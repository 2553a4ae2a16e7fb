"""How much memory Python and NumPy allocate."""

import contextlib
import tracemalloc
from types import SimpleNamespace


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
