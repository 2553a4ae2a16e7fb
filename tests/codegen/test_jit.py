"""The life of a kernel, and processes that may not run one."""

import gc
import subprocess
import sys
import textwrap
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from llvmlite import binding

import ortlite
from ortlite.codegen import jit
from ortlite.codegen.builder import Code
from ortlite.codegen.target import NEON
from tests.support.models import assert_same, parse_model, prune
from tests.support.operator_cases import floats

_NO_HARDENING = 77


@jit.generated
def constant(code, value):
    code.integers()[0] = value


def result_of(kernel):
    word = np.zeros(1, np.int64)
    kernel(word)
    return word[0]


def crowd_out():
    for value in range(jit._RECENT_KERNELS + 1):
        constant(1000 + value)


def test_kernels_live_as_long_as_something_needs_them():
    @jit.generated
    def caller(code):
        code.call(constant(2), code.integers())

    w, x = prune(floats(64, 96), 0.9), floats(40, 64)
    text = "g (float[n,64] x) => (float[n,96] y) { p = MatMul(x, w) y = Tanh(p) }"
    session = ortlite.InferenceSession(parse_model(text, {"w": w}))
    expected = session.run(None, {"x": x})
    held, calling, dropped = constant(1), caller(), weakref.ref(constant(3))
    with ThreadPoolExecutor(1) as pool:
        crowding = pool.submit(crowd_out)
        while not crowding.done():
            assert_same(session.run(None, {"x": x}), expected)
        crowding.result()
    gc.collect()
    assert dropped() is None
    assert result_of(constant(3)) == 3
    assert constant(1) is held
    assert (result_of(held), result_of(calling)) == (1, 2)
    assert_same(session.run(None, {"x": x}), expected)


def run_script(body):
    if sys.platform != "linux":
        pytest.skip("it needs Linux")
    command = [sys.executable, "-c", textwrap.dedent(body)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode == _NO_HARDENING:
        pytest.skip("this kernel has no PR_SET_MDWE")
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_memory_levels_off():
    growth = run_script("""
        import mmap, pathlib
        from ortlite.codegen import jit

        @jit.generated
        def constant(code, value):
            code.integers()[0] = value

        def resident_after(values):
            for value in values:
                constant(value)
            return int(pathlib.Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

        first, full = resident_after([0]), resident_after(range(400))
        print(full - first, resident_after(range(400, 700)) - full)
    """)
    while_filling, afterwards = map(int, growth.split())
    assert while_filling < 30 << 20
    assert afterwards < 3 << 20


def test_a_process_that_may_not_generate_code_gets_the_same_results():
    run_script(f"""
        import ctypes, sys, warnings
        import numpy as np, onnx.parser, scipy.sparse
        import ortlite
        from ortlite import ops
        from ortlite.sparse.scan import scan_rows

        PR_SET_MDWE, REFUSE_EXEC_GAIN = 65, 1
        if ctypes.CDLL(None).prctl(PR_SET_MDWE, *map(ctypes.c_ulong, (REFUSE_EXEC_GAIN, 0, 0, 0))):
            sys.exit({_NO_HARDENING})
        x = np.eye(300, dtype=np.float32) * 3
        matrix = scipy.sparse.csr_array(x)
        for layout in (x, x.T):
            parts = zip(scan_rows(layout), (matrix.data, matrix.indices, matrix.indptr))
            assert all(np.array_equal(*pair) for pair in parts)
        assert np.allclose(ops.fast_tanh(x), np.tanh(x))

        assert np.array_equal(ops.sparse_dense(x, matrix), 3 * x)
        image, weight = x.reshape(1, 300, 15, 20), x.reshape(300, 300, 1, 1)
        for operand in (weight, ortlite.to_sparse(weight, "coo")):
            result = ops.convolve("ConvolutionForward_NCHW_KCYX_NCHW", image, operand)
            assert np.array_equal(result, 3 * image)

        model = onnx.parser.parse_model('''<ir_version: 10, opset_import: ["": 21]>
            g (float[n,300] x) => (float[n,300] y) {{ p = MatMul(x, w) y = Relu(p) }}''')
        model.graph.initializer.append(onnx.numpy_helper.from_array(x, "w"))
        with warnings.catch_warnings(record=True) as caught:
            session = ortlite.InferenceSession(model)
        assert np.array_equal(session.run(None, {{"x": x}})[0], 3 * x)
        for text in (caught[0].message, session.explain()[0].reason):
            assert "may not make memory executable" in str(text)
    """)


@pytest.mark.parametrize(
    ("triple", "instruction"),
    [("x86_64-unknown-linux-gnu", "pause"), ("aarch64-unknown-linux-gnu", "yield")],
)
def test_a_wait_loop_pauses_as_the_triple_has_it(triple, instruction):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    code = Code("wait", NEON, triple)
    code.pause()
    machine = binding.Target.from_triple(triple).create_target_machine()
    assert instruction in machine.emit_assembly(binding.parse_assembly(code.finish()))


def test_kernels_outlive_exit_handlers():
    output = run_script("""
        import atexit

        @atexit.register  # first, so that it runs after those of every import
        def late():
            constant(2)
            early(word)
            print(word[0])

        import numpy as np
        from ortlite.codegen import jit

        @jit.generated
        def constant(code, value):
            code.integers()[0] = value

        early, word = constant(1), np.zeros(1, np.int64)
    """)
    assert output.split() == ["1"]


def test_a_sparse_product_does_not_wait_for_the_compiler():
    x = floats(8, 8)
    matrix = ortlite.to_sparse(prune(x, 0.5))
    expected = ortlite.ops.sparse_dense(x, matrix, sparse_lhs=True)
    with ThreadPoolExecutor(1) as pool, jit._llvm_lock:
        product = pool.submit(ortlite.ops.sparse_dense, x, matrix, sparse_lhs=True)
        assert_same(product.result(timeout=60), expected)
