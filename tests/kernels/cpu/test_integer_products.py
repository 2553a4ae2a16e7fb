"""The integer tiles, in every form and format, against int64 NumPy."""

import contextlib
import itertools
from unittest import mock

import numpy as np
import pytest
from llvmlite import binding

from ortlite.codegen import jit, target
from ortlite.codegen.builder import Code
from ortlite.codegen.quads import Dot
from ortlite.kernels.cpu.binder import Binder
from ortlite.kernels.cpu.products import packing
from ortlite.kernels.cpu.products.format import Traits
from ortlite.kernels.cpu.products.formats.dense_quads import DenseQuads
from ortlite.kernels.cpu.products.formats.narrow_windows import NarrowWindows
from ortlite.kernels.cpu.products.formats.sparse_quads import SparseQuads
from ortlite.kernels.cpu.products.formats.windowed_quads import WindowedQuads
from ortlite.kernels.cpu.products.integer_matmul import IntegerMatMul, IntegerWeight, Types
from ortlite.kernels.cpu.products.non_finite import Zeros
from ortlite.kernels.cpu.workspace import Workspaces
from tests.support.integers import FORMS, check_exactly, codes, form  # noqa: F401 (fixture)
from tests.support.models import make_model, node
from tests.support.twins import any_shape

pytestmark = pytest.mark.usefixtures("guard_pages")

# Rows, depth and the share that is pruned: just off every quad, group, window, block and chunk.
MATRICES = [
    (1, 1, 0.0),
    (5, 3, 1.0),
    (15, 63, 0.5),
    (17, 65, 0.9),
    (25, 257, 0.0),
    (33, 385, 0.7),
    (7, 769, 0.3),
    (770, 33, 0.95),
    (3100, 6, 0.6),
]
TOKENS = [1, 2, 15, 17, 33, 49, 65]
FORMATS = [DenseQuads, SparseQuads, NarrowWindows, WindowedQuads]
I8, U8, I32 = map(np.dtype, (np.int8, np.uint8, np.int32))


@contextlib.contextmanager
def only(format_, dtype=I8):
    """Wide windows are never chosen with the portable shuffle, but their tiles run with it."""
    stands_in = format_ is WindowedQuads and dtype == I8 and target.current_target().lanes == 16
    if not stands_in and not format_.takes(Traits(1, 1, dtype, 1.0, Zeros.PRUNED), one_token=False):
        pytest.skip(f"{format_.__name__} does not take this")
    with mock.patch.object(packing, "cheapest_formats", return_value=(format_, format_)):
        yield


def product(weight, x, zero_point, biases=None):
    operation = IntegerMatMul("w", weight, Types(x.dtype, x.dtype, x.dtype, I32), biases)
    binder, inputs = Binder(1), [x, np.asarray(zero_point)]
    result = operation.bind(binder, [binder.input(each, x.dtype) for each in inputs], leaves=True)
    return Workspaces(1).run(binder.finish([result]), inputs)[0]


@pytest.mark.usefixtures("form")
@pytest.mark.parametrize("format_", FORMATS)
@pytest.mark.parametrize("shifted", [False, True], ids=["symmetric", "zero-points"])
def test_sums_are_exact(format_, shifted):
    """With zero points, weights reach ±255 and take several bytes."""
    rng, (inputs, stored) = np.random.default_rng(0), (I8, U8) if shifted else (U8, I8)
    for rows, depth, pruned in MATRICES:
        zeros = codes(rng, (rows, 1), stored) * shifted
        matrix = codes(rng, (rows, depth), stored, zeros, pruned)
        with only(format_, np.dtype(np.int16) if shifted else I8):
            weight = IntegerWeight(matrix, zeros, transposed=False, sparse=True)
        np.testing.assert_array_equal(weight.codes(), matrix, strict=True)
        biases = rng.integers(-(2**30), 2**30, rows)
        for count in TOKENS:
            x, zero = codes(rng, (count, depth), inputs), codes(rng, (), inputs)
            expected = (x.astype(np.int64) - zero) @ (matrix.astype(np.int64) - zeros).T + biases
            np.testing.assert_array_equal(product(weight, x, zero, biases), expected)


@pytest.mark.usefixtures("form")
@pytest.mark.parametrize("format_", FORMATS)
def test_the_largest_operands_do_not_saturate(format_):
    matrix = np.int8([[127] * 70, [-128] * 70, [127, -128] * 35, [65, 64] * 35, [-64, -65] * 35])
    with only(format_):
        weight = IntegerWeight(matrix, np.int8(0), transposed=False, sparse=True)
    for count, extreme in itertools.product((1, 3), (0, 255)):
        x = np.full((count, 70), extreme, np.uint8)
        expected = x.astype(np.int64) @ matrix.T
        np.testing.assert_array_equal(product(weight, x, np.uint8(0)), expected)


def test_small_dense_weights_are_summed_in_16_bits_but_for_those_that_would_overflow():
    rng = np.random.default_rng(5)
    matrix = rng.integers(-20, 21, (41, 410)).astype(np.int8)
    matrix[3, :40], matrix[4, 390:], matrix[5, :16], matrix[6, :16] = 127, -128, 32, 33
    matrix[7, :16], matrix[8, :16], matrix[9, :16] = -32, -33, [100, -100] * 8
    with only(DenseQuads):
        weight = IntegerWeight(matrix, np.int8(0), transposed=False, sparse=True)
    assert weight.packed.packing().numbers["joint"] == 1 + Dot.current().limits_pairs
    np.testing.assert_array_equal(weight.codes(), matrix)
    for count in (1, 7, 65):
        x = codes(rng, (count, 410), U8)
        x[0] = 255
        expected = x.astype(np.int64) @ matrix.T
        np.testing.assert_array_equal(product(weight, x, np.uint8(0)), expected)


@pytest.mark.usefixtures("form")
@pytest.mark.parametrize("format_", [SparseQuads, NarrowWindows, WindowedQuads])
def test_every_count_of_tokens_in_a_panel(format_):
    rng = np.random.default_rng(1)
    matrix = codes(rng, (40, 130), I8, 0, 0.8)
    with only(format_):
        weight = IntegerWeight(matrix, np.int8(0), transposed=False, sparse=True)
    for count in range(1, 65):
        x = codes(rng, (count, 130), I8)
        np.testing.assert_array_equal(product(weight, x, np.int8(0)), x.astype(np.int64) @ matrix.T)


@pytest.mark.parametrize(
    ("name", "triple", "features", "instruction"),
    [
        (
            "avx512-vnni",
            "x86_64-linux-gnu",
            "avx2 avx512f avx512bw avx512vnni avx512vbmi",
            "vpdpbusd",
        ),
        ("avx512-pairs", "x86_64-linux-gnu", "avx2 avx512f avx512bw", "vpmaddubsw"),
        ("avx-vnni", "x86_64-linux-gnu", "avx2 avxvnni", "vpdpbusd"),
        ("avx2", "x86_64-linux-gnu", "avx2", "vpmaddubsw"),
        ("neon-dot", "aarch64-linux-gnu", "neon dotprod", "sdot"),
    ],
)
def test_the_tiles_compile_for_other_processors(name, triple, features, instruction):
    """Those that this processor has are run above."""
    tiling, dot = FORMS[name]
    with target.use_target(tiling):
        if Dot.current() is dot:
            return
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    try:
        machine = binding.Target.from_triple(triple).create_target_machine(
            features=",".join(f"+{each}" for each in features.split())
        )
    except RuntimeError:
        pytest.skip(f"this LLVM cannot compile for {triple}")

    def assembly(write, _, *variant):
        write(code := Code(write.__name__, tiling, triple), *variant)
        return machine.emit_assembly(binding.parse_assembly(code.finish()))

    traits = Traits(8, 8, I8, 1.0, Zeros.PRUNED)
    present = dict.fromkeys(features.split(), True)
    has = mock.patch.object(target, "host_features", return_value=present)
    with target.use_target(tiling), has, mock.patch.object(jit, "_kernel", assembly):
        for format_ in FORMATS:
            if format_.takes(traits, one_token=False):
                packed = object.__new__(format_)
                packed.block, packed.numbers = 100, {"joint": 1}
                assert instruction in packed.tile()
                assert instruction in packed.one_token_tile()


def by_definition(x, w, strides, pads, dilations):
    """A convolution in int64, of operands whose zero points are off."""
    rank = len(strides)
    x = np.pad(x, [(0, 0), (0, 0), *zip(pads[:rank], pads[rank:], strict=True)])
    spans = [(n - 1) * d + 1 for n, d in zip(w.shape[2:], dilations, strict=True)]
    windows = np.lib.stride_tricks.sliding_window_view(x, spans, range(2, 2 + rank))
    windows = windows[:, :, *(slice(None, None, step) for step in (*strides, *dilations))]
    sums = np.tensordot(windows, w, ([1, *range(-rank, 0)], range(1, 2 + rank)))
    return np.moveaxis(sums, -1, 1)


CONVOLUTIONS = [  # the input's shape, the filter's, strides, pads, dilations
    ((2, 45, 9, 8), (3, 3), (1, 1), (1, 1, 1, 1), (1, 1)),
    ((1, 3, 19, 67), (7, 7), (2, 2), (3, 3, 3, 3), (1, 1)),
    ((3, 70, 5, 3), (1, 1), (1, 1), (0, 0, 0, 0), (1, 1)),
    ((1, 9, 7, 7), (1, 1), (2, 2), (0, 0, 0, 0), (1, 1)),
    ((1, 5, 3, 2), (3, 2), (1, 1), (0, 0, 0, 0), (1, 1)),
    ((2, 7, 131), (5,), (3,), (4, 1), (2,)),
    ((1, 2, 4, 5, 6), (2, 1, 3), (1, 2, 1), (1, 0, 2, 0, 1, 0), (1, 1, 2)),
]


@pytest.mark.usefixtures("form")
@pytest.mark.parametrize(("dtype", "pruned"), [(U8, 0.9), (I8, 0.0)], ids=str)
def test_convolutions(dtype, pruned):
    rng = np.random.default_rng(2)
    for shape, taps, strides, pads, dilations in CONVOLUTIONS:
        x, zero = codes(rng, shape, dtype), codes(rng, (), dtype)
        w = codes(rng, (19, shape[1], *taps), I8, 0, pruned)
        step = node("ConvInteger", "x w zero", strides=strides, pads=pads, dilations=dilations)
        model = make_model([step], {"x": x}, weights={"w": w, "zero": zero})
        expected = by_definition(x.astype(np.int64) - zero, w, strides, pads, dilations)
        (row,) = check_exactly(model, [{"x": x}], [expected.astype(np.int32)])
        assert row.kind == ("sparse" if pruned else "dense")


@pytest.mark.parametrize("pruned", [0.0, 0.8])
def test_threads_and_new_lengths(pruned):
    rng = np.random.default_rng(3)
    w = codes(rng, (300, 900), I8, 0, pruned)
    shapes = [(1, 5), (1, 9), (1, 1), (1, 48), (1, 49), (3, 20), (2, 70), (1, 130), (6, 50)]
    feeds = [{"x": codes(rng, (*shape, 300), U8)} for shape in shapes]
    model = make_model([node("MatMulInteger", "x w")], any_shape(feeds[0]), weights={"w": w})
    expected = [np.int32(each["x"] @ w.astype(np.float64)) for each in feeds]
    check_exactly(model, feeds, expected, threads=3)


@pytest.mark.usefixtures("form")
def test_a_packed_weight_takes_at_most_two_and_a_half_bytes_a_non_zero():
    matrix = np.random.default_rng(4).normal(0, 30, (768, 768)).clip(-127, 127).astype(np.int8)
    matrix[abs(matrix) < np.quantile(abs(matrix), 0.9)] = 0
    weight = IntegerWeight(matrix, np.int8(0), transposed=False, sparse=True).packed
    assert weight.nbytes <= 2.5 * np.count_nonzero(matrix)
