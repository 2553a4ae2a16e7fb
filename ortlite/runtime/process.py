"""What the operating system grants this process: cores, and memory to take back."""

from __future__ import annotations

import ctypes
import math
import mmap
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

_COMPILER_CODE = re.compile(r"^(\w+)-(\w+) r-xp .*/libllvmlite\.so$", re.MULTILINE)


def available_cores() -> int:
    """The cores in this process's affinity mask, or fewer under a container's CPU quota."""
    if sys.platform != "linux":
        return os.cpu_count() or 1
    cores = len(os.sched_getaffinity(0))
    quota = cpu_quota(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup"))
    return cores if quota is None else min(cores, math.ceil(quota))


def cpu_quota(membership: Path, mount: Path) -> float | None:
    """The tightest limit, in cores, of this process's control groups and their ancestors."""
    quotas = []
    for group in _control_groups(membership, mount):
        version_1 = _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        match _words(group / "cpu.max") or version_1:
            case [quota, period] if quota.isdigit() and period.isdigit():
                quotas.append(int(quota) / int(period))
    return min(quotas, default=None)


def return_freed_memory() -> None:
    """Hand the heap's free pages to the system. Only glibc hoards them, and has this call."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(ctypes.c_size_t(0))


def unmap_compiler() -> None:
    """Take LLVM's machine code, up to 50 MB, out of the resident set until it is next needed.

    The system keeps those pages in its cache of files, but now drops them first, and no longer
    counts them against this process. Nothing writes to them, so nothing is lost.
    """
    for span in _COMPILER_CODE.findall(_text(Path("/proc/self/maps"))):
        start, end = (int(address, 16) for address in span)
        size = ctypes.c_size_t(end - start)
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), size, mmap.MADV_DONTNEED)


def _control_groups(membership: Path, mount: Path) -> Iterator[Path]:
    for line in _words(membership):
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or "cpu" in controllers.split(","):
            group = Path(path.lstrip("/"))
            yield from (mount / controllers / folder for folder in (group, *group.parents))


def _words(path: Path) -> list[str]:
    return _text(path).split()


def _text(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
