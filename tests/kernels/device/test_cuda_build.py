"""Every kernel compiles as CUDA C, which needs no GPU."""

import ctypes
import re
import shutil
import subprocess
from importlib import metadata, resources
from types import SimpleNamespace

import numpy as np
import pytest

from ortlite.framework.device import CPU
from ortlite.kernels.device import convolution, formulas, layout
from ortlite.kernels.device.attention import attend
from ortlite.kernels.device.elementwise import Epilogue, Formula, evaluate
from ortlite.kernels.device.products import matmul
from ortlite.kernels.device.programs import C_TYPES, Source
from ortlite.kernels.device.script import Script
from ortlite.kernels.device.sliced_matrix import SlicedMatrix
from ortlite.kernels.device.sparse_matrix import SparseMatrix, pad_for_warps
from ortlite.kernels.onnx_convolution import lower_conv
from ortlite.plan.expression import Expression, Term
from ortlite.plan.views import View
from ortlite.sparse.everyday import to_device
from ortlite.sparse.host import as_bsr, as_csr

ARCHITECTURE = "compute_80"
ONES = np.ones((12, 20), np.float32)


class Sources(Script):
    """Notes the programs that kernels ask for, with no device."""

    def __init__(self):
        self.driver, self.asked = SimpleNamespace(is_cpu=False, processors=4), {}

    def allocate(self, shape, dtype=np.float32, order=None):
        return View.of(np.empty(shape, dtype), 0)

    def launch(self, source, *_):
        self.asked[source] = None


def _chain(functions):
    """Each function, or reduction, of the result before it and a second operand."""
    terms = [Term("operand"), Term("literal"), Term("operand", number=1)]
    for name, attributes in functions:
        last = len(terms) - 1
        if name in formulas.REDUCTIONS:
            terms += [Term(name, (last,)), Term("Sub", (0, last + 1))]
        else:
            terms.append(Term(name, (last, 0, 1), attributes))
    return Formula(Expression(tuple(terms), np.ones(1, np.float32), 0, -1))


def _all_sources():
    functions = [(name, ()) for name in (*formulas.FORMULAS, *formulas.FOLDS)]
    script = Sources()
    x, planes = script.allocate((20, 20)), script.allocate((1, 20, 9, 9))
    epilogue = Epilogue(_chain([("Add", ()), ("LeakyRelu", ())]), [script.allocate(())])
    evaluate(script, _chain([*functions, *formulas.CHOICES]), [x, x])
    evaluate(script, _chain([(name, ()) for name in formulas.REDUCTIONS]), [x, x])
    rows = Term("operand"), Term("peak", (0,)), Term("Sub", (0, 1))
    attend(script, x, x, x, epilogue, Formula(Expression(rows, np.ones(0), 0, -1)))

    sliced = SlicedMatrix.of(as_csr(ONES), ONES.shape, CPU)
    csr, bsr = (SparseMatrix.of(each, CPU) for each in (as_csr(ONES), as_bsr(ONES, (4, 4))))
    for a, b in (x, x), (x, sliced), (sliced, x), (x, csr), (x, bsr):
        matmul(script, a, b, epilogue)
    counts, taps = lower_conv(planes.shape, (12, 20, 1, 1)), to_device(ONES, CPU)
    for weight in script.allocate(ONES.shape), sliced, csr:
        convolution.convolve(script, counts, planes, weight, taps, epilogue)
    convolution.convolve(script, counts, planes, script.allocate(ONES.shape), None, epilogue)
    for counted in None, [(0, 9), (0, 9)]:
        convolution.pool(script, planes, counts.axes, counted, epilogue)
    for source, result in layout.CONVERSIONS:
        layout.copied(script, script.allocate((2,), source), result)
    for dtype in np.int32, np.int64:
        layout.look_up(script, x, script.allocate((2,), dtype))

    for dtype in C_TYPES:  # Relay's operators take them all.
        weight, typed = ONES.astype(dtype), script.allocate(planes.shape, dtype)
        matmul(script, script.allocate(x.shape, dtype), pad_for_warps(as_csr(weight), CPU))
        for filters in script.allocate(ONES.shape, dtype), SparseMatrix.of(as_csr(weight), CPU):
            convolution.convolve(script, counts, typed, filters, taps)
        script.launch(Source.of("sparse_transpose.c", dtype=dtype))
    return list(script.asked)


SOURCES = _all_sources()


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


@pytest.mark.parametrize("source", SOURCES, ids=lambda source: source.files[-1])
def test_every_kernel_compiles(to_ptx, source):
    assert re.findall(r"\.entry (\w+)", to_ptx(source))


def test_no_file_is_left_out():
    files = {file.name for file in (resources.files("ortlite.kernels.device") / "source").iterdir()}
    used = {name for source in SOURCES for name in source.files}
    assert files == {"prelude.h", "formulas.h", *used}


def test_the_sparse_product_loads_128_bits_through_the_read_only_cache(to_ptx):
    assert "ld.global.nc.v4" in to_ptx(SparseMatrix.of(as_csr(ONES), CPU).source())
