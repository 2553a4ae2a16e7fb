"""One list of cases for every weight format, and the choice between formats."""

import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

import ortlite
from ortlite.codegen.target import current_target
from ortlite.framework.sparse_tensor import SparseTensor
from ortlite.kernels.cpu.products import packing
from ortlite.kernels.cpu.products.format import FLOATS, INTEGERS, Traits
from ortlite.kernels.cpu.products.formats import all_formats
from ortlite.kernels.cpu.products.formats.bit_mask import BitMask
from ortlite.kernels.cpu.products.formats.groups import RowGroups
from ortlite.kernels.cpu.products.matmul import WeightProduct
from ortlite.kernels.cpu.products.non_finite import Zeros
from ortlite.kernels.cpu.products.packing import PackedWeight, cheapest_formats, pack
from ortlite.kernels.cpu.single import run_single
from ortlite.plan.views import UnbindableError
from ortlite.sparse.host import as_coo, densify
from tests.support.models import make_model, node
from tests.support.twins import any_shape, check_twin, whole_numbers

pytestmark = pytest.mark.usefixtures("guard_pages")

# Rows, depth and density: just off every format's vectors, groups, blocks, chunks and tasks.
MATRICES = [
    (1, 1, 1.0),
    (5, 3, 0.0),
    (63, 95, 0.5),
    (65, 97, 0.1),
    (17, 127, 1.0),
    (128, 128, 0.9),
    (9, 255, 1.0),
    (15, 256, 0.3),
    (770, 193, 0.02),
    (3100, 7, 0.4),
    (7, 4099, 0.2),
]
TOKENS = [1, 2, 17, 65]
TYPES = [*FLOATS, *INTEGERS]


def traits_of(matrix, zeros=Zeros.PRUNED):
    return Traits(*matrix.shape, matrix.dtype, np.mean(matrix != 0), zeros)


def cases(dtypes=TYPES):
    """Each format with each element type that it takes."""
    return pytest.mark.parametrize(
        ("format_", "dtype"),
        [
            pytest.param(format_, dtype, id=f"{format_.__name__}-{dtype}")
            for format_ in all_formats()
            for dtype in dtypes
            if token_counts(format_, traits_of(np.ones((1, 1), dtype)))
        ],
    )


def token_counts(format_, traits):
    return [count for count in TOKENS if format_.takes(traits, one_token=count == 1)]


def product(weight, x):
    return run_single(WeightProduct("w", weight, on_left=False, gemm=None), [x])


def in_format(format_, matrix, zeros=Zeros.PRUNED):
    return PackedWeight(format_(matrix, False, traits_of(matrix, zeros)), format_, sparse=True)


def as_array(matrix):
    return densify(matrix) if isinstance(matrix, SparseTensor) else matrix


def by_definition(x, matrix, *, skipping=False):
    with np.errstate(invalid="ignore"):
        terms = x[:, None] * matrix.astype(np.float64)
        return np.sum(terms, axis=2, where=matrix != 0 if skipping else True)


@cases(FLOATS)  # test_integer_products.py has the others
def test_products(target, format_, dtype):
    rng = np.random.default_rng(0)
    for rows, depth, density in MATRICES:
        matrix = whole_numbers(rng, (rows, depth), density).astype(dtype)
        weight = in_format(format_, matrix)
        for count in token_counts(format_, traits_of(matrix)):
            x = whole_numbers(rng, (count, 2 * depth))
            for spaced in (x[:, :depth], x[:, ::2]):
                expected = spaced @ matrix.T.astype(np.float64)
                np.testing.assert_array_equal(product(weight, spaced), expected)


@cases()
@pytest.mark.parametrize("transposed", [False, True])
def test_unpacking_gives_the_matrix_back(target, format_, dtype, transposed):
    rng = np.random.default_rng(1)
    for rows, depth, density in MATRICES:
        kept = rng.random((rows, depth)) < density
        matrix = (50 * rng.standard_normal((rows, depth)) * kept).astype(dtype)
        stored = np.ascontiguousarray(matrix.T) if transposed else matrix
        for source in (stored, as_coo(stored)):
            unpacked = format_(source, transposed, traits_of(matrix)).unpack()
            np.testing.assert_array_equal(as_array(unpacked), matrix, strict=True)
            if isinstance(unpacked, SparseTensor):
                np.testing.assert_array_equal(unpacked.indices.numpy(), np.nonzero(matrix)[1])


@cases(FLOATS)
@pytest.mark.parametrize("zeros", Zeros)
def test_inf_and_nan_among_the_inputs(target, format_, dtype, zeros):
    rng = np.random.default_rng(2)
    for rows, depth in [(70, 127), (19, 301)]:
        matrix = whole_numbers(rng, (rows, depth), 0.5).astype(dtype)
        matrix[3] = 0
        weight = in_format(format_, matrix, zeros)
        for count in token_counts(format_, traits_of(matrix, zeros)):
            for feature, special in [(0, np.inf), (depth // 2, np.nan), (depth - 1, -np.inf)]:
                x = whole_numbers(rng, (count, depth))
                x[-1, feature] = special
                if zeros is Zeros.MIXED:
                    with pytest.raises(UnbindableError):
                        product(weight, x)
                else:
                    expected = by_definition(x, matrix, skipping=zeros is Zeros.ABSENT)
                    np.testing.assert_array_equal(product(weight, x), expected)


@cases(FLOATS)
def test_an_infinite_weight_stays_in_its_row(target, format_, dtype):
    rng = np.random.default_rng(3)
    matrix = whole_numbers(rng, (21, 101), 0.5).astype(dtype)
    matrix[[2, 9, 20], [0, 100, 51]] = np.inf
    weight = in_format(format_, matrix)
    for count in token_counts(format_, traits_of(matrix)):
        x = whole_numbers(rng, (count, 101))
        np.testing.assert_array_equal(product(weight, x), by_definition(x, matrix))


@cases(FLOATS[1:])
def test_narrow_values_stay_narrow(format_, dtype):
    matrix = whole_numbers(np.random.default_rng(4), (256, 384), 0.5)
    narrow, wide = in_format(format_, matrix.astype(dtype)), in_format(format_, matrix)
    assert narrow.nbytes < 0.65 * wide.nbytes
    np.testing.assert_array_equal(as_array(narrow.unpack()), matrix, strict=True)


@pytest.mark.parametrize("zeros", Zeros)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_the_choice_for_many_tokens(target, dtype, zeros):
    for density in np.linspace(0.01, 0.99, 50).round(2):
        for_many, _ = cheapest_formats(Traits(768, 3072, dtype, density, zeros))
        pays = density < packing.BREAK_EVEN_DENSITY
        if density != packing.BREAK_EVEN_DENSITY:
            assert for_many.kind == ("sparse" if pays or zeros is Zeros.ABSENT else "dense")


def test_no_second_packing_where_it_gains_little(target):
    for traits in [(768, 3072, FLOATS[0], 1.0), (32, 32, FLOATS[0], 0.5)]:
        for_many, for_one = cheapest_formats(Traits(*traits, Zeros.PRUNED))
        assert for_many is for_one


def test_a_type_that_no_format_takes():
    with pytest.raises(ortlite.Error, match="complex64"):
        pack(np.ones((2, 2), np.complex64), transposed=False)


@pytest.fixture
def half_pruned():
    """A weight that is packed again for a single token."""
    matrix = whole_numbers(np.random.default_rng(5), (512, 300), 0.5)
    return matrix, PackedWeight(RowGroups(matrix, False, traits_of(matrix)), BitMask, sparse=True)


def test_a_packing_that_nothing_used_goes(half_pruned):
    matrix, weight = half_pruned
    first = weakref.ref(weight._latest)
    for_one = weight.packing(one_token=True)
    assert first() is None
    assert weight.nbytes == for_one.nbytes
    assert for_one.name in weight.reason
    x = whole_numbers(np.random.default_rng(6), (3, 300))
    np.testing.assert_array_equal(product(weight, x), x @ matrix.T)


def test_packings_in_use_stay(half_pruned):
    _, weight = half_pruned
    for_many, for_one = weight.packing(), weight.packing(one_token=True)
    assert (weight.packing(), weight.packing(one_token=True)) == (for_many, for_one)
    assert weight.nbytes == for_many.nbytes + for_one.nbytes


def test_threads_share_one_packing(half_pruned):
    _, weight = half_pruned
    start = threading.Barrier(6)

    def ask(number):
        start.wait()
        return weight.packing(one_token=number % 3 > 0)

    with ThreadPoolExecutor(6) as pool:
        assert len(set(pool.map(ask, range(6)))) == 2


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("counts", [(1, 9, 1), (9, 1, 9)], ids=str)
@pytest.mark.parametrize("density", [0.1, 0.58, 0.7])
def test_alike_layers_that_meet_one_token_and_many(target, threads, counts, density):
    rng = np.random.default_rng(7)
    weights = {f"w{n}": whole_numbers(rng, (200, 900), density) for n in range(3)}
    nodes = [node("MatMul", f"x w{n}", f"y{n}") for n in range(3)]
    feeds = [{"x": whole_numbers(rng, (count, 200))} for count in counts]
    model = make_model(nodes, any_shape(feeds[0]), ["y0", "y1", "y2"], weights)
    with mock.patch.multiple(packing, _LEAST_GAIN=0, _LEAST_CYCLES=0):
        check_twin(model, *feeds, threads=threads)


def test_explain_counts_the_packings_that_exist():
    rng = np.random.default_rng(8)
    one, many = ({"x": whole_numbers(rng, (count, 300))} for count in (1, 9))
    weights = {"w": whole_numbers(rng, (300, 512), 0.5)}
    model = make_model([node("MatMul", "x w")], any_shape(one), weights=weights)
    with mock.patch.object(packing, "cheapest_formats", return_value=(RowGroups, BitMask)):
        rows = [check_twin(model, *feeds)[0] for feeds in ([one], [many], [many, one])]
    assert rows[0].weight_bytes < rows[1].weight_bytes
    assert rows[0].weight_bytes + rows[1].weight_bytes == rows[2].weight_bytes


@pytest.mark.skipif(not current_target().has("avx2"), reason="is for x86")
@pytest.mark.parametrize(("layers", "wanted"), [(1, "as dense"), (5, "as a bit mask")])
def test_bytes_count_for_less_in_a_model_that_stays_cached(layers, wanted, monkeypatch):
    monkeypatch.setattr("ortlite.kernels.cpu.products.format.host_processor", lambda: "znver4")
    rng = np.random.default_rng(9)
    weights = {f"w{n}": whole_numbers(rng, (1024, 1024), 0.5) for n in range(layers)}
    nodes = [node("MatMul", f"x {name}", f"y_{name}") for name in weights]
    outputs = [f"y_{name}" for name in weights]
    model = make_model(nodes, {"x": (np.float32, [None, 1024])}, outputs, weights=weights)
    assert all(row.reason.endswith(wanted) for row in ortlite.InferenceSession(model).explain())


@pytest.mark.usefixtures("target")
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("depth", [1, 2, 97])
def test_one_token_and_a_dense_weight_that_stays_cached(dtype, depth):
    rng = np.random.default_rng(depth)
    for rows in [1, 1, 1, 15, 16, 17, 433]:  # Guards change sides.
        matrix, x = whole_numbers(rng, (rows, depth)), whole_numbers(rng, (1, depth))
        weight = pack(matrix.astype(dtype), transposed=False, sparse=False, cached=True)
        np.testing.assert_array_equal(product(weight, x), x @ matrix.T)
