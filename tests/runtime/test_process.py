import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from ortlite.runtime.process import available_cores, cpu_quota, unmap_compiler
from tests.codegen.test_jit import constant, result_of


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, 1.5),
        ("0::/", {"cpu.max": "max 100000"}, None),
        ("0::/a/b", {"a/cpu.max": "200000 100000", "a/b/cpu.max": "400000 100000"}, 2),
        (
            "5:memory:/x\n4:cpu,cpuacct:/hidden/by/the/container",
            {"cpu,cpuacct/cpu.cfs_quota_us": "50000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            0.5,
        ),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None),
        ("", {}, None),
    ],
)
def test_cpu_quota(tmp_path, membership, files, expected):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert cpu_quota(tmp_path / "membership", tmp_path) == expected


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs affinity masks")
def test_the_affinity_mask_limits_the_cores():
    mask = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(mask)})
    try:
        assert available_cores() == 1
    finally:
        os.sched_setaffinity(0, mask)


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_the_compiler_leaves_the_resident_set_and_still_works(tmp_path):
    oddly_named = np.memmap(tmp_path / "a\r\x85.bin", mode="w+", shape=1)  # noqa: F841 (mapped)

    def kilobytes():
        pattern = r"r-xp.*/libllvmlite\.so\n(?:.*\n)*?Rss: *(\d+)"
        return int(re.search(pattern, os.fsdecode(Path("/proc/self/smaps").read_bytes()))[1])

    with ThreadPoolExecutor(1) as pool:
        compiling = pool.submit(lambda: [result_of(constant(-n)) for n in range(20)])
        while not compiling.done():
            unmap_compiler()
    assert compiling.result() == [-n for n in range(20)]
    assert result_of(constant(-20)) == -20
    assert kilobytes() > 1000
    unmap_compiler()
    assert kilobytes() < 1000
