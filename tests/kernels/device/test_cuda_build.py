"""Every kernel compiles as CUDA C, which needs no GPU."""

import ctypes
import re
import shutil
import subprocess
from importlib import metadata, resources

import numpy as np
import pytest

from ortlite.kernels.device import elementwise, reductions
from ortlite.kernels.device.launch import C_TYPES, FLOAT32, Source
from ortlite.kernels.device.sliced_matrix import ROWS_PER_WARP, sliced_source
from ortlite.kernels.device.sparse_matrix import sparse_source

ARCHITECTURE = "compute_80"
SOURCES = [
    elementwise.SOURCE,
    *reductions.SOURCES.values(),
    *(
        sliced_source(rows, **layout)
        for rows in ROWS_PER_WARP
        for layout in ({}, {"along_depth": True}, {"taps": True})
    ),
    *(
        Source(file, dtype)
        for file in ("dense.c", "layout.c", "sparse_transpose.c")
        for dtype in C_TYPES
    ),
    *(sparse_source(dtype, (1, 1), 1, padded=True) for dtype in C_TYPES),
    sparse_source(FLOAT32, (1, 1), 1, padded=False),
    sparse_source(FLOAT32, (4, 4), 4, padded=False),
    sparse_source(np.dtype(np.float64), (6, 5), 2, padded=False),
]


def _load_nvrtc():
    try:
        files = metadata.files("nvidia-cuda-nvrtc")
    except metadata.PackageNotFoundError:
        return None
    # NVRTC looks for its builtins by name, so they are loaded first.
    patterns = r"libnvrtc-builtins\.so[.\d]*", r"libnvrtc\.so[.\d]*"
    paths = [file.locate() for each in patterns for file in files if re.fullmatch(each, file.name)]
    return [ctypes.CDLL(str(path)) for path in paths][-1] if paths else None


def _compile_with_nvrtc(nvrtc, text):
    program = ctypes.c_void_p()
    assert (
        nvrtc.nvrtcCreateProgram(ctypes.byref(program), text.encode(), b"k.cu", 0, None, None) == 0
    )

    def read(what):
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        content = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{what}")(program, content)
        return content.value.decode()

    options = (ctypes.c_char_p * 1)(f"--gpu-architecture={ARCHITECTURE}".encode())
    status, log = nvrtc.nvrtcCompileProgram(program, 1, options), read("ProgramLog")
    assert status == 0, log
    ptx = read("PTX")
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    return ptx


def _compile_with_nvcc(text, folder):
    (folder / "k.cu").write_text(text)
    command = ["nvcc", "--ptx", f"--gpu-architecture={ARCHITECTURE}", "k.cu"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return (folder / "k.ptx").read_text()


@pytest.fixture
def to_ptx(tmp_path):
    if nvrtc := _load_nvrtc():
        return lambda source: _compile_with_nvrtc(nvrtc, source.text())
    if shutil.which("nvcc"):
        return lambda source: _compile_with_nvcc(source.text(), tmp_path)
    pytest.skip("there is neither NVRTC (pip install nvidia-cuda-nvrtc) nor nvcc")


@pytest.mark.parametrize("source", SOURCES, ids=lambda source: f"{source.file}-{source.dtype}")
def test_every_kernel_compiles(to_ptx, source):
    written = re.findall(
        r"^(?:KERNEL |BOUNDED_KERNEL\(\d\) |UNARY\(|BINARY\()(\w+)", source.text(), re.MULTILINE
    )
    assert written
    assert sorted(re.findall(r"\.entry (\w+)", to_ptx(source))) == sorted(written)


def test_no_file_is_left_out():
    files = {file.name for file in (resources.files("ortlite.kernels.device") / "source").iterdir()}
    assert files == {"prelude.h", *(source.file for source in SOURCES)}


def test_the_sparse_product_loads_128_bits_through_the_read_only_cache(to_ptx):
    assert "ld.global.nc.v4" in to_ptx(sparse_source(FLOAT32, (1, 1), 1, padded=False))
