"""float16 and bfloat16 models: float32 arithmetic, 16-bit weights, and where values are rounded."""

import ml_dtypes
import numpy as np
import onnx
import pytest
import scipy.sparse
from onnx import helper

import ortlite
from tests.support.memory import traced_memory
from tests.support.models import (
    assert_same,
    make_model,
    node,
    parse_model,
    run_ort,
    sparse_initializer,
)
from tests.support.twins import any_shape, check_twin, kernels, whole_numbers

HALVES = pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])


def code_of(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def run_generated(model, **feeds):
    """The outputs and the rows, of a run in which NumPy has no step."""
    session = ortlite.InferenceSession(model)
    outputs, rows = session.run(None, feeds), session.explain()
    assert len(kernels(rows)) == len(rows), rows
    return outputs, rows


def exact(array):
    return array.astype(np.float64)


@HALVES
@pytest.mark.parametrize("rows", [1, 5, 70])
@pytest.mark.parametrize("stored", ["dense", "pruned", "sparse"])
def test_a_layer_sums_in_float32_and_rounds_once(guard_pages, target, dtype, rows, stored):
    rng = np.random.default_rng(0)
    x, b = (whole_numbers(rng, shape).astype(dtype) for shape in [(rows, 300), 37])
    w = (whole_numbers(rng, (37, 300), 1 if stored == "dense" else 0.1) * 61).astype(dtype)
    nodes = [node("Transpose", "w", "t"), node("MatMul", "x t", "p"), node("Add", "p b")]
    weights = {"w": sparse_initializer(w) if stored == "sparse" else w, "b": b}
    (y,), steps = run_generated(make_model(nodes, any_shape({"x": x}), weights=weights), x=x)
    assert_same(y, (exact(x) @ exact(w).T + exact(b)).astype(dtype))
    assert kernels(steps) == ["Cast", "MatMul"]
    assert stored != "dense" or steps[1].weight_bytes < 1.5 * w.nbytes
    assert (steps[1].weights[0], steps[1].kind) == ("w", "dense" if stored == "dense" else "sparse")


@HALVES
@pytest.mark.parametrize("on_left", [False, True])
@pytest.mark.parametrize("added", [None, (1,), (2, 1, 1, 1)])
def test_a_product_writes_its_output_narrow(guard_pages, target, dtype, on_left, added):
    rng = np.random.default_rng(2)
    w = whole_numbers(rng, (43, 43)).astype(dtype) * dtype(61)
    b = whole_numbers(rng, added or ()).astype(dtype)
    nodes = [node("MatMul", "w x" if on_left else "x w", "p" if added else "y")]
    nodes += [node("Add", "p b")] * bool(added)
    model = make_model(nodes, {"x": (dtype, [None] * 3)}, weights={"w": w, "b": b})
    session = ortlite.InferenceSession(model)
    for batch, tokens in [(1, 1), (1, 9), (3, 7), (2, 67), (1, 0), (400, 65)]:
        shape = (batch, 43, tokens) if on_left else (batch, tokens, 43)
        x = whole_numbers(rng, shape).astype(dtype)
        product = exact(w) @ exact(x) if on_left else exact(x) @ exact(w)
        expected = product + exact(b) if added else product
        assert_same(session.run(None, {"x": x}), [expected.astype(dtype)])
    assert kernels(session.explain()) == ["Cast", "MatMul"]


def test_alike_products_with_outputs_of_different_types(guard_pages):
    rng = np.random.default_rng(3)
    feeds = {"x": whole_numbers(rng, (9, 20)) * 4096}
    nodes = [node("MatMul", "x w", "wide"), node("MatMul", "x v", "p")]
    nodes.append(node("Cast", "p", "narrow", to=code_of(np.float16)))
    weights = {name: whole_numbers(rng, (20, 11)) for name in "wv"}
    model = make_model(nodes, any_shape(feeds), ["wide", "narrow"], weights)
    assert kernels(check_twin(model, feeds)) == ["MatMul", "MatMul"]


@HALVES
@pytest.mark.parametrize(
    ("op_type", "shape", "attributes"),
    [
        ("Conv", (6, 4, 3, 3), {"pads": [1, 0, 1, 2]}),
        ("Conv", (6, 4, 1, 1), {}),
        ("Conv", (4, 1, 3, 3), {"group": 4}),
        ("ConvTranspose", (4, 6, 3, 2), {"strides": [2, 2]}),
    ],
)
@pytest.mark.parametrize("density", [1, 0.2])
def test_convolutions(guard_pages, dtype, op_type, shape, attributes, density):
    rng = np.random.default_rng(1)
    x, w = whole_numbers(rng, (2, 4, 9, 11)) * 16, whole_numbers(rng, shape, density)
    b = whole_numbers(rng, 4 if "group" in attributes else 6)
    nodes = [node(op_type, "x w b", "c", **attributes), node("MaxPool", "c", kernel_shape=[2, 2])]

    def model(dtype):
        weights = {"w": w.astype(dtype), "b": b.astype(dtype)}
        if density < 1 and dtype != np.float32:
            weights["w"] = sparse_initializer(weights["w"])
        return make_model(nodes, {"x": x.astype(dtype)}, weights=weights)

    (y,), _ = run_generated(model(dtype), x=x.astype(dtype))
    assert_same(y, run_ort(model(np.float32), {"x": x})[0].astype(dtype))


@HALVES
def test_an_embedding_stays_narrow(guard_pages, target, dtype):
    table, ids = np.arange(7 * 19).reshape(7, 19).astype(dtype), np.array([[6, 0, -7, 3]])
    nodes = [node("Gather", "table ids", "rows"), node("Neg", "rows")]
    model = make_model(nodes, {"ids": ids}, weights={"table": table})
    (y,), rows = run_generated(model, ids=ids)
    assert_same(y, -table[ids])
    assert (rows[0].op_type, rows[0].weight_bytes) == ("Gather", table.nbytes)
    with pytest.raises(ortlite.Error, match=r"Gather.*index 7 "):
        ortlite.InferenceSession(model).run(None, {"ids": ids + 1})


def test_a_load_never_holds_all_weights_in_float32(tmp_path):
    weights = {f"w{n}": np.full((256, 256), n + 1, np.float16) for n in range(24)}
    nodes = [node("MatMul", f"x{n} w{n}", f"x{n + 1}") for n in range(24)]
    onnx.save(make_model(nodes, {"x0": weights["w0"]}, ["x24"], weights), tmp_path / "m.onnx")
    ortlite.InferenceSession(tmp_path / "m.onnx")  # compiles what packing needs
    with traced_memory() as memory:
        ortlite.InferenceSession(tmp_path / "m.onnx")
    assert memory.peak < 1.5 * sum(weight.nbytes for weight in weights.values())


@pytest.mark.parametrize(
    ("outputs", "body"),
    [
        ("float16[n] y", "y = Div(square, x)"),
        ("float16[n] y", "t = Transpose(square) y = Sqrt(t)"),
        ("float16[n] y, float16[n] square", "y = Sqrt(square)"),
        ("float[n] y", "y = Cast<to = 1>(square)"),
        ("int64[n] y", "y = Cast<to = 7>(square)"),
        ("bool[n] y", "y = IsInf(square)"),
    ],
)
def test_a_value_between_nodes_is_rounded_and_overflows_only_where_it_does_in_ort(outputs, body):
    model = parse_model(f"g (float16[n] x) => ({outputs}) {{ square = Mul(x, x) {body} }}")
    feeds = {"x": np.float16([300, 1.001, 101])}
    assert_same(ortlite.InferenceSession(model).run(None, feeds), run_ort(model, feeds))


@HALVES
@pytest.mark.parametrize("between", ["Identity", "Transpose"])
@pytest.mark.parametrize("also", [(), ("narrow",)])
def test_the_models_own_cast_rounds(target, dtype, between, also):
    x = np.float32([1.0001, 2049, 2051, 257, 259, 65519, 65520, -1e5, 3e-8, 3.4e38, np.nan, -0.0])
    nodes = [
        node("Neg", "x", "negated"),
        node("Cast", "negated", "narrow", to=code_of(dtype)),
        node(between, "narrow", "moved"),
        node("Abs", "moved", "size"),
        node("Cast", "size", to=1),
    ]
    (y, *_), rows = run_generated(make_model(nodes, {"x": x}, ("y", *also)), x=x)
    with np.errstate(over="ignore"):
        assert_same(y, abs(x.astype(dtype).astype(np.float32)))
    assert len(rows) == 1 or also or between == "Transpose"


@HALVES
def test_an_integer_is_rounded_too(dtype):
    x = np.array([1, 257, 2049, -2051, 70000])
    nodes = [node("Cast", "x", "h", to=code_of(dtype)), node("Neg", "h", "n")]
    (y,), _ = run_generated(make_model([*nodes, node("Cast", "n", to=1)], {"x": x}), x=x)
    with np.errstate(over="ignore"):
        assert_same(y, -x.astype(np.float32).astype(dtype).astype(np.float32))


@HALVES
def test_every_value_converts_both_ways_in_any_layout(guard_pages, target, dtype):
    narrow = np.arange(1 << 16, dtype=np.uint16).view(dtype).reshape(256, 256)
    wide = narrow.astype(np.float32)
    for x, result in (narrow, wide), (wide, narrow):
        model = make_model([node("Cast", "x", to=code_of(result.dtype))], any_shape({"x": x}))
        for part in np.s_[:, :], np.s_[3:70, 5:40], np.s_[::-2, ::3], np.s_[:1, :1]:
            for turned in np.asarray, np.transpose:
                with np.errstate(invalid="ignore"):
                    assert_same(run_generated(model, x=turned(x[part]))[0], [turned(result[part])])


def test_attention_with_a_float32_softmax_is_one_kernel():
    body = """t = Transpose<perm = [0, 2, 1]>(x) s = MatMul(x, t) w = Cast<to = 1>(s)
        p = Softmax(w) h = Cast<to = 10>(p) y = MatMul(h, x)"""
    model = parse_model(f"g (float16[b, n, 8] x) => (float16[b, n, 8] y) {{ {body} }}")
    x = np.random.default_rng(2).normal(size=(2, 21, 8)).astype(np.float16)
    outputs, rows = run_generated(model, x=x)
    assert kernels(rows) == ["Cast", "Attention", "Cast"]
    assert_same(outputs, run_ort(model, {"x": x}), rtol=2e-3, atol=2e-3)


def test_a_fused_operator_is_spelled_out():
    rng = np.random.default_rng(3)
    x, w, b = (rng.normal(size=n).astype(np.float16) / 2 for n in [(2, 5, 8), (8, 24), 24])
    nodes = [node("Attention", "x w b", num_heads=2, domain="com.microsoft")]
    model = make_model(nodes, {"x": x}, {"y": x}, {"w": w, "b": b})
    outputs, _ = run_generated(model, x=x)
    assert_same(outputs, run_ort(model, {"x": x}), rtol=2e-3, atol=2e-3)


@HALVES
def test_operands_that_generated_kernels_do_not_take(dtype):
    rng = np.random.default_rng(4)
    x, w = (whole_numbers(rng, shape, 0.3) for shape in [(3, 20), (20, 9)])
    nodes = [node("Gemm", "x w", alpha=2.0)]
    model = make_model(nodes, {"x": (dtype, [None, 20])}, weights={"w": w.astype(dtype)})
    check_twin(model, {"x": x[:0].astype(dtype)}, falls_back=True)
    entries = scipy.sparse.coo_array(x)
    positions = np.column_stack(entries.coords)
    fed = ortlite.SparseTensor.from_coo(entries.data.astype(dtype), positions, x.shape)
    (y,) = ortlite.InferenceSession(model).run(None, {"x": fed})
    assert_same(y, (2 * x @ w).astype(dtype))


def test_a_shared_weight_that_the_cpu_refuses_is_widened_at_load():
    rng = np.random.default_rng(5)
    x, w = (whole_numbers(rng, shape).astype(np.float16) for shape in [(1, 2, 5), (2, 2, 1)])
    nodes = [node("ConvTranspose", "x w", "c", strides=[9]), node("Relu", "c", "r")]
    nodes.append(node("ConvTranspose", "r w", strides=[9]))
    rows = check_twin(make_model(nodes, {"x": x}, weights={"w": w}), {"x": x})
    assert [row.op_type for row in rows if row.kind == "numpy"] == ["ConvTranspose"] * 2


def test_moving_elements_takes_no_conversion():
    x = np.arange(6, dtype=np.float16).reshape(2, 3)
    rows = check_twin(make_model([node("Transpose", "x")], {"x": x}), {"x": x})
    assert [row.op_type for row in rows] == ["Transpose"]


def test_a_large_batch_in_pieces():
    rng = np.random.default_rng(6)
    x, w = (whole_numbers(rng, shape).astype(np.float16) for shape in [(67, 512, 32), (32, 32)])
    model = make_model([node("MatMul", "x w")], {"x": x}, weights={"w": w})
    expected = x.astype(np.float32) @ w.astype(np.float32)
    assert_same(run_generated(model, x=x)[0], [expected.astype(np.float16)])


def test_a_branch_captures_the_rounded_value():
    branch = "g () => (float16[n] z) { z = Sqrt(square) }"
    body = f"square = Mul(x, x) y = If<then_branch = {branch}, else_branch = {branch}>(c)"
    model = parse_model(f"g (float16[n] x, bool c) => (float16[n] y) {{ {body} }}")
    check_twin(model, {"x": np.float16([300, 3]), "c": np.array(True)})


@HALVES
def test_a_clip_without_bounds_stops_at_the_limits_of_its_own_type(dtype):
    x, largest = np.array([-np.inf, 2, np.inf], dtype), ml_dtypes.finfo(dtype).max
    (y,), _ = run_generated(make_model([node("Clip", "x")], {"x": x}), x=x)
    assert_same(y, np.array([-largest, 2, largest], dtype))


def test_a_float32_model_keeps_a_weight_that_it_stores_in_16_bits():
    rng = np.random.default_rng(7)
    x, w = whole_numbers(rng, (3, 96)), whole_numbers(rng, (96, 64)).astype(np.float16)
    nodes = [node("Cast", "w", "wide", to=1), node("MatMul", "x wide")]
    (y,), (row,) = run_generated(make_model(nodes, {"x": x}, weights={"w": w}), x=x)
    assert_same(y, x @ w.astype(np.float32))
    assert row.weight_bytes < 1.5 * w.nbytes
