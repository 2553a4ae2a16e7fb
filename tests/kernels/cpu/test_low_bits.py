"""MatMulNBits and GatherBlockQuantized, against their definition in float64 and ONNX Runtime."""

import ml_dtypes
import numpy as np
import pytest

import ortlite
from tests.support.decoders import MICROSOFT, LowBitMatrix
from tests.support.memory import held_bytes
from tests.support.models import assert_same, make_model, node, run_ort
from tests.support.twins import any_shape, check_twin, kernels, whole_numbers

pytestmark = pytest.mark.usefixtures("guard_pages")

RNG = np.random.default_rng(0)


def product(matrix, x, *extra, weights=(), **attributes):
    names = ["x", *matrix.inputs("w"), *extra]
    nodes = [node("MatMulNBits", names, **matrix.attributes() | attributes, **MICROSOFT)]
    return make_model(nodes, any_shape({"x": x}), weights=matrix.weights("w") | dict(weights))


def run(model, **feeds):
    return ortlite.InferenceSession(model).run(None, feeds)[0]


@pytest.mark.usefixtures("target")
@pytest.mark.parametrize(
    ("rows", "depth", "size", "bits", "zeros"),
    [
        (49, 65, 32, 4, None),
        (3100, 31, 32, 4, None),
        (13, 200, 128, 4, "packed"),
        (97, 80, 16, 8, "packed"),
        (1, 130, 64, 2, "float"),
    ],
)
def test_products_are_exact_on_small_numbers(rows, depth, size, bits, zeros):
    matrix = LowBitMatrix(RNG, rows, depth, size, bits, zeros)
    feeds = [{"x": whole_numbers(RNG, (count, 2 * depth))[:, ::2]} for count in (1, 2, 67)]
    session = ortlite.InferenceSession(product(matrix, feeds[0]["x"]))
    for each in feeds:
        assert_same(session.run(None, each), [np.float32(each["x"] @ matrix.values.T)])
        assert kernels(session.explain()) == ["MatMulNBits"]


@pytest.mark.parametrize(
    ("bits", "zeros"), [(4, None), (4, "packed"), (4, "float"), (8, None), (8, "packed"), (2, None)]
)
def test_numpy_and_generated_products_agree_with_ort(bits, zeros):
    matrix, x = LowBitMatrix(RNG, 9, 72, 32, bits, zeros), whole_numbers(RNG, (2, 3, 72))
    model = product(matrix, x, "", "bias", weights={"bias": whole_numbers(RNG, 9)})
    (row,) = check_twin(model, {"x": x})
    assert row.reason == f"its weight stays {bits} bits; fuses MatMulNBits, Add"
    assert_same([run(model, x=x)], run_ort(model, {"x": x}))


def test_blocks_in_any_order_run_on_numpy():
    matrix, x = LowBitMatrix(RNG, 5, 64, 16, 4), whole_numbers(RNG, (3, 64))
    order = RNG.permutation(np.arange(64, dtype=np.int32) // 16)
    model = product(matrix, x, "order", weights={"order": order})
    assert_same([run(model, x=x)], run_ort(model, {"x": x}))


def test_float16_activations_and_scales():
    matrix, x = LowBitMatrix(RNG, 5, 64, 32, 4), whole_numbers(RNG, (3, 64)).astype(np.float16)
    matrix.scales = matrix.scales.astype(np.float16)
    assert "MatMulNBits" in kernels(check_twin(product(matrix, x), {"x": x}))
    assert_same(run(product(matrix, x), x=x), np.float16(x @ matrix.values.T))


@pytest.mark.parametrize("zeros", [None, "packed", "float"])
@pytest.mark.parametrize("count", [0, 1, 3])
def test_infinities_and_empty_inputs(count, zeros):
    matrix, x = LowBitMatrix(RNG, 60, 40, 16, 4, zeros), whole_numbers(RNG, (count, 40))
    x[:1, 7] = np.inf
    with np.errstate(invalid="ignore"):
        expected = np.float32((x[:, None] * matrix.values).sum(-1))
    assert_same(run(product(matrix, x), x=x), expected)


@pytest.mark.parametrize("power", [100, 108, 112, 116, 120])
@pytest.mark.parametrize(("bits", "zeros"), [(8, None), (4, "packed")])
def test_huge_inputs_do_not_overflow_before_they_are_scaled(bits, zeros, power):
    matrix = LowBitMatrix(RNG, 60, 64, 32, bits, zeros, largest=2.0**-20)
    x = whole_numbers(RNG, (1, 64)) * np.float32(2.0**power)
    assert_same(run(product(matrix, x), x=x), np.float32(x @ matrix.values.T))


@pytest.mark.usefixtures("target")
@pytest.mark.parametrize(("bits", "zeros"), [(8, None), (4, None), (4, "packed"), (2, "float")])
def test_an_outlier_costs_no_digits_where_its_weight_is_zero(bits, zeros):
    matrix, x = LowBitMatrix(RNG, 3000, 64, 32, bits, zeros), whole_numbers(RNG, (1, 64))
    x[0, 7], unmoved = 1e9, matrix.values[:, 7] == 0
    assert unmoved.any()
    expected = np.float32(x @ matrix.values.T)
    assert_same(run(product(matrix, x), x=x)[:, unmoved], expected[:, unmoved])


def test_a_sparse_input_stays_sparse():
    matrix, x = LowBitMatrix(RNG, 9, 300, 32, 4, "packed"), whole_numbers(RNG, (70, 300), 0.01)
    session = ortlite.InferenceSession(product(matrix, x))
    results = session.run(None, {"x": ortlite.to_sparse(x)})
    assert_same(results, [np.float32(x @ matrix.values.T)])
    assert [row.kind for row in session.explain()] == ["sparse"]


@pytest.mark.parametrize("wrong", [{"N": 6}, {"K": 96}, {"block_size": 24}, {"bits": 8}])
def test_sizes_that_do_not_fit_the_weight_are_an_error(wrong):
    x = np.ones((1, wrong.get("K", 64)), np.float32)
    with pytest.raises(ortlite.Error, match="MatMulNBits node"):
        run(product(LowBitMatrix(RNG, 5, 64, 32, 4), x, **wrong), x=x)


def lookup(weights, **attributes):
    names = ["table", "ids", *list(weights)[1:]]
    nodes = [node("GatherBlockQuantized", names, **attributes, **MICROSOFT)]
    return make_model(nodes, {"ids": (np.int64, [None, None])}, weights=weights)


@pytest.mark.parametrize(
    ("depth", "bits", "zeros"), [(96, 4, None), (80, 4, "packed"), (33, 8, "packed"), (64, 2, None)]
)
def test_rows_of_a_table_of_bytes(depth, bits, zeros):
    matrix = LowBitMatrix(RNG, 50, depth, 32, bits, zeros)
    model = lookup(matrix.table("table"), bits=bits, block_size=32)
    ids = np.array([[49, 0, -1], [48, 17, -50]])
    assert kernels(check_twin(model, {"ids": ids})) == ["GatherBlockQuantized"]
    assert_same(run(model, ids=ids), np.float32(matrix.values[ids]))
    beyond = {"ids": np.array([[3, 50, -51]])}
    assert_same([run(model, **beyond)], run_ort(model, beyond))


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4])
@pytest.mark.parametrize("has_zeros", [False, True])
@pytest.mark.parametrize(("axis", "along"), [(0, 1), (1, 1), (0, 0), (1, 0)])
def test_tables_of_4_bit_integers(dtype, has_zeros, axis, along):
    def codes(*shape):
        return RNG.integers(0, 16, shape).astype(dtype)

    blocks = (20, 3) if along else (2, 34)
    weights = {"table": codes(20, 34), "scales": whole_numbers(RNG, blocks)}
    weights |= {"zeros": codes(*blocks)} if has_zeros else {}
    model = lookup(weights, block_size=16, gather_axis=axis, quantize_axis=along)
    feeds = {"ids": np.array([[19, -1, 0], [3, 3, 17]])}
    assert bool(kernels(check_twin(model, feeds))) == ((axis, along) == (0, 1))
    assert_same([run(model, **feeds)], run_ort(model, feeds))


@pytest.mark.parametrize("form", ["float32", "transposed", "float16", "4 bits"])
@pytest.mark.parametrize("is_tied", [True, False])
def test_a_tied_table_is_held_once(form, is_tied):
    matrix = LowBitMatrix(RNG, 4000, 224, 32, 4)
    dtype = np.float16 if form == "float16" else np.float32
    if form == "4 bits":
        weights = matrix.table("table") | {n: w.copy() for n, w in matrix.weights("w").items()}
        nodes = [
            node("GatherBlockQuantized", "table ids table_s", "x", block_size=32, **MICROSOFT),
            node("MatMulNBits", "x w w_s", **matrix.attributes(), **MICROSOFT),
        ]
    else:
        weights = {"table": matrix.values.astype(dtype), "w": matrix.values.T.astype(dtype)}
        nodes = [node("Gather", "table ids", "x"), node("MatMul", "x w")]
    if not is_tied:
        weights["w"][-1, -1] += 1
    elif form == "transposed":
        del weights["w"]
        nodes.insert(0, node("Transpose", "table", "w"))
    model = make_model(nodes, {"ids": (np.int64, [None])}, weights=weights)
    check_twin(model, {"ids": np.array([3999, -2, 7])}, {"ids": np.array([3999])}, rtol=1e-3)
    if form != "4 bits":
        check_twin(model, {"ids": np.array([], np.int64)}, falls_back=True)
        with pytest.raises(ortlite.Error, match="4000"):
            run(model, ids=np.array([4000]))
    copies = held_bytes(ortlite.InferenceSession(model)._executor) / weights["table"].nbytes
    assert int(copies) == (1 if is_tied else 2)
