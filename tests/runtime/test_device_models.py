"""Whole models on a device: their launches, their copies, and their plans for many sizes."""

import itertools
from unittest import mock

import numpy as np
import pytest

import ortlite
from benchmarks.models import token_feeds
from ortlite.allocators import get_allocator
from ortlite.devices.discovery import get_driver
from ortlite.lowering.device.binding import RegionBinder
from tests.support import decoders
from tests.support.devices import load
from tests.support.models import assert_same, make_model, node, prune, run_ort

ROWS = (np.float32, ["n", "length", 8])


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


@pytest.fixture
def launch(device):
    driver = get_driver(device)
    with mock.patch.object(driver, "launch", wraps=driver.launch) as counted:
        yield counted


@pytest.fixture
def bind():
    original = RegionBinder.bind
    with mock.patch.object(RegionBinder, "bind", autospec=True, side_effect=original) as counted:
        yield counted


def check_whole(device, session, model, feeds, traffic, launch, most_launches):
    traffic.clear()
    launch.reset_mock()
    (actual,), (expected,) = session.run(None, feeds), run_ort(model, feeds)
    assert np.linalg.norm(actual - expected) <= 1e-4 * np.linalg.norm(expected)
    assert traffic == ["upload"] * len(feeds) + ["download"]
    # A GPU adds a launch to each product that it splits, or leaves to cuBLAS.
    assert 0 < launch.call_count <= most_launches * (1 if get_driver(device).is_cpu else 2)


def test_pruned_minilm(device, minilm, traffic, launch):
    session = load(minilm(0.9, sparse=True), device)
    sparse = [row for row in session.explain() if row.kind == "sparse"]
    assert [row.device for row in sparse] == [str(device)] * 36
    for shape in (2, 19), (1, 9), (3, 7):
        check_whole(device, session, minilm(0.9), token_feeds(*shape), traffic, launch, 70)


def narrow_resnet_50():
    rng, nodes, weights = np.random.default_rng(0), [], {}

    def add(op_type, *inputs, **attributes):
        name = f"v{len(nodes)}"
        arrays = {f"{name}.{n}": x for n, x in enumerate(inputs) if not isinstance(x, str)}
        weights.update({key: np.float32(array) for key, array in arrays.items()})
        names = [x for x in inputs if isinstance(x, str)] + list(arrays)
        nodes.append(node(op_type, names, name, **attributes))
        return name

    def convolve(x, width, rows, size, stride=1, zeros=0.9):
        filters = prune(rng.standard_normal((rows, width, size, size)), zeros)
        filters *= rows**0.5 / np.linalg.norm(filters)
        y = add("Conv", x, filters, strides=[stride] * 2, pads=[size // 2] * 4)
        return add("BatchNormalization", y, *rng.uniform(0.5, 1, (4, rows)))

    x, width = add("Relu", convolve("x", 3, 8, 7, 2, zeros=0)), 8
    x = add("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for inner, blocks in (8, 3), (12, 4), (16, 6), (20, 3):
        for block in range(blocks):
            stride = 2 if inner > 8 and not block else 1
            y = add("Relu", convolve(x, width, inner, 1))
            y = add("Relu", convolve(y, inner, inner, 3, stride))
            y = convolve(y, inner, 4 * inner, 1)
            skip = x if block else convolve(x, width, 4 * inner, 1, stride)
            x, width = add("Relu", add("Add", y, skip)), 4 * inner
    x = add("Flatten", add("GlobalAveragePool", x))
    y = add("Gemm", x, normal(10, width), normal(10), transB=1)
    return make_model(nodes, {"x": (np.float32, ["n", 3, "height", "width"])}, [y], weights)


def test_a_pruned_resnet_50(device, traffic, launch):
    session = load(model := narrow_resnet_50(), device)
    for x in normal(1, 3, 64, 64), normal(2, 3, 33, 47), normal(3, 3, 70, 35):
        check_whole(device, session, model, {"x": x}, traffic, launch, 65)


def test_a_plan_serves_a_range_of_sizes(device, bind):
    """With positions that are cut from a table, and a triangle that is made for each length."""
    weights = {"table": normal(60, 8), "w": normal(8, 8), "zero": [0], "one": [1], "two": [2]}
    weights |= {"heads": [0, 0, 2, 4], "minus": [-1]}
    nodes = [
        node("Shape", "x", "shape"),
        node("Slice", "shape one two", "length"),
        node("Slice", "table zero length", "positions"),
        node("Add", "x positions", "placed"),
        node("MatMul", "placed w", "h"),
        node("Reshape", "h heads", "split"),
        node("Transpose", "split", "q", perm=[0, 2, 1, 3]),
        node("Transpose", "split", "k", perm=[0, 2, 3, 1]),
        node("Concat", "length length", "square", axis=0),
        node("ConstantOfShape", "square", "zeros"),
        node("EyeLike", "zeros", "diagonal"),
        node("Trilu", "diagonal", "triangle"),
        node("MatMul", "q k", "scores"),
        node("Add", "scores triangle", "biased"),
        node("Softmax", "biased", "shares"),
        node("MatMul", "shares q", "mixed"),
        node("Slice", "mixed one minus two", "inner"),
        node("Concat", "inner q", axis=2),
    ]
    model = make_model(nodes, {"x": ROWS}, weights={n: np.array(w) for n, w in weights.items()})
    session = load(model, device)
    for batch, length in [*itertools.product([2, 3, 5], range(7, 60, 4)), (1, 1), (0, 9), (1, 2)]:
        feeds = {"x": normal(batch, length, 8) / 4}
        assert_same(session.run(None, feeds), run_ort(model, feeds), rtol=1e-4, atol=1e-4)
        assert bind.call_count <= 5 or batch < 2
    with pytest.raises(ortlite.Error, match="Add node"):
        session.run(None, {"x": normal(2, 61, 8)})


def test_buffers_share_a_workspace(device):
    nodes = [node("MatMul", f"h{n} w", f"h{n + 1}") for n in range(12)]
    x = normal(1000, 8)
    session = load(make_model(nodes, {"h0": x}, ["h12"], {"w": normal(8, 8) / 3}), device)
    before = get_allocator(device).stats().bytes_in_use
    first, second, third = (session.run(None, {"h0": x * scale})[0] for scale in (1, 2, 4))
    assert_same([second, third], [2 * first, 4 * first])  # The last is a replay.
    assert get_allocator(device).stats().bytes_in_use - before < 3 * x.nbytes


@pytest.mark.parametrize("index", [-8, 7])
def test_an_index_out_of_range_is_refused(device, index):
    nodes = [node("Gather", "table ids", "rows"), node("MatMul", "rows w")]
    weights, ids = {"table": normal(7, 8), "w": normal(8, 8)}, np.array([[6, -7, 2]])
    session = load(make_model(nodes, {"ids": ids}, weights=weights), device)
    assert_same(session.run(None, {"ids": ids}), [weights["table"][ids] @ weights["w"]], atol=1e-5)
    with pytest.raises(ortlite.Error, match="Gather node"):
        session.run(None, {"ids": np.array([[0, index, 0]])})


def test_more_operands_than_a_kernel_takes(device):
    feeds = {f"x{n}": normal(3, 8) + n for n in range(14)}
    nodes = [node("MatMul", "x0 w", "h"), node("Sum", ["h", *feeds])]
    model = make_model(nodes, feeds, weights={"w": normal(8, 8)})
    session = load(model, device)
    assert {row.device for row in session.explain()} == {str(device)}
    assert_same(session.run(None, feeds), run_ort(model, feeds), rtol=1e-5)


@pytest.mark.parametrize(
    "build", [decoders.plain_decoder, decoders.merged_decoder, decoders.fused_decoder]
)
def test_decoders(device, build):
    session, cache = load(model := build(), device), None
    for count in 5, 1, 1, 1:
        tokens = np.random.default_rng(count).integers(decoders.WORDS, size=(1, count))
        feeds = decoders.step_feeds(model, tokens, cache)
        _, *cache = results = session.run(None, feeds)
        assert_same(results, run_ort(model, feeds), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("zeros", [0, 0.9])
def test_a_quantised_product_is_exact(device, zeros):
    rng = np.random.default_rng(0)
    x, weight = rng.integers(0, 256, (7, 700), np.uint8), rng.integers(-128, 128, (700, 20))
    weights = {"w": np.int8(prune(weight, zeros)), "zero": np.uint8(3)}
    session = load(
        make_model([node("MatMulInteger", "x w zero")], {"x": x}, ["y"], weights), device
    )
    assert str(device) in {row.device for row in session.explain() if row.op_type == "MatMul"}
    assert_same(session.run(None, {"x": x}), [(np.int32(x) - 3) @ np.int32(weights["w"])])


def test_float16_is_computed_in_float32(device, traffic):
    x, weight = np.float16(normal(7, 64)), np.float16(prune(normal(64, 20), 0.9))
    nodes = [node("MatMul", "x w", "h"), node("Relu", "h")]
    session = load(make_model(nodes, {"x": x}, weights={"w": weight}), device)
    assert {row.device for row in session.explain()} == {str(device)}
    expected = np.float16(np.maximum(np.float64(x) @ weight, 0))
    assert_same(session.run(None, {"x": x}), [expected], rtol=1e-3)
