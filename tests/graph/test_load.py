"""Names, order, functions and schemas."""

import numpy as np
import onnx
import pytest
from onnx import helper

import ortlite
from ortlite.graph.limits import MAX_NESTING
from ortlite.graph.load import load_model
from ortlite.graph.save import graph_to_proto
from tests.support.models import assert_same, make_graph, make_model, node, parse_model, run_ort

X = np.float32([1, -2, 3])
HEADER = '<ir_version: 10, opset_import: ["": 21, "local": 1]>'
LOCAL = '<domain: "local", opset_import: ["": 21, "local": 1]>'


def model_of(body, functions=()):
    graph = f"g (float[3] x) => (float[3] y) {{ {body} }}"
    return parse_model(HEADER + graph + "".join(LOCAL + function for function in functions))


def run(model):
    return ortlite.InferenceSession(model).run(None, {"x": X})


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = Neg(z)", "Neg node .* reads 'z', which is undefined"),
        ("z = Neg(x)", "output of graph 'g' reads 'y', which is undefined"),
        ("y = Neg(x)  y = Abs(x)", "'y' is defined twice"),
        ("x = Neg(y)  y = Constant<value_int=1>()", "'x' is defined twice"),
        ("y = Add(x, y)", "cycle"),
        ("a = Neg(b)  b = Neg(a)  y = Neg(x)", "cycle"),
        (
            """c = Cast<to=9>(x)  y = If(c) <then_branch = a () => (float[3] r) { r = Neg(y) },
                else_branch = b () => (float[3] r) { r = Neg(x) }>""",
            "cycle",
        ),
        ("y = Add(x)", "has 1 inputs, but takes at least 2"),
        ("y, z = Neg(x)", "has 2 outputs, but takes at most 1"),
        ('y = Add(x, "")', "required input 'B' is left out"),
        ("y = Neg<axis=1>(x)", "'axis' is not an attribute"),
        ("y = Softmax<axis=1.0>(x)", "'axis' is FLOAT, but must be INT"),
        ("y = Softmax<axis=0, axis=0>(x)", "'axis' is given twice"),
        ("y = Concat(x, x)", "required attribute 'axis' is missing"),
        ("y = Cast<to=99>(x)", "99 is not an ONNX element type"),
        ("y = Constant()", "needs one attribute"),
        ("y = Constant<value_int=1.5>()", "'value_int' of type FLOAT"),
        ("y = Constant<value_int=1>(x)", "no input and one output"),
        ("y = other.Neg(x)", "domain 'other', for which no opset is imported"),
        ("i = Cast<to=7>(x)  y = Add(x, i)", "'i' is int64, but must have the type of an earlier"),
        ("s = Cast<to=8>(x)  y = Exp(s)", "Exp node .*'s' is string, but must be one of"),
        ("s = SequenceConstruct(x)  y = Exp(s)", "'s' is a sequence"),
        ("y = Cast<to=7>(x)", "output 'y' is declared float32, but is int64"),
        (
            "y = Loop(,, x) <body = b (int64 i, bool c) => (bool c) {}>",
            "has 2 inputs and 1 outputs, but needs 3 and 2",
        ),
        (
            """c = Cast<to=9>(x)  y = If(c) <then_branch = a () => (r) { r = Shape(x) },
                else_branch = b () => (r) { r = Neg(x) }>""",
            "int64 on one path and float32 on another",
        ),
    ],
)
def test_invalid_graph_is_refused(body, message):
    with pytest.raises(ortlite.Error, match=message) as caught:
        load_model(model_of(body))
    assert caught.value.status.code is ortlite.StatusCode.INVALID_GRAPH


@pytest.mark.parametrize(("opset", "message"), [(0, "invalid opset 0"), (999, "upgrade onnx")])
def test_opset_that_does_not_exist(opset, message):
    with pytest.raises(ortlite.Error, match=message):
        load_model(make_model([node("Neg", "x")], {"x": X}, opset=opset))


def test_layer_normalization_is_checked_before_its_opset_too():
    model = make_model([node("LayerNormalization", ["", "x"])], {"x": X}, opset=11)
    with pytest.raises(ortlite.Error, match="required input 'X' is left out"):
        load_model(model)


@pytest.mark.parametrize(
    "declared",
    [
        None,
        helper.make_tensor_type_proto(0, [3]),
        helper.make_sequence_type_proto(onnx.TypeProto()),
    ],
    ids=["absent", "tensor", "sequence"],
)
def test_input_needs_an_element_type(declared):
    with pytest.raises(ortlite.Error, match="input 'x' has no element type"):
        load_model(make_model([node("Identity", "x")], {"x": declared}))


def test_name_that_is_not_text():
    data = make_model([node("Neg", "xyz")], {"xyz": X}).SerializeToString()
    with pytest.raises(ortlite.Error, match=r"not UTF-8|not an ONNX model"):
        load_model(data.replace(b"xyz", b"x\xffz"))


def test_a_long_chain_in_reverse_order_is_sorted():
    nodes = [node("Neg", f"v{i}", f"v{i + 1}") for i in range(2001)]
    graph = load_model(make_model(nodes[::-1], {"v0": X}, ["v2001"])).graph
    assert [each.inputs for each in graph.nodes] == [list(each.input) for each in nodes]
    assert len({each.name for each in graph.nodes}) == len(nodes)


def test_inner_names_hide_outer_ones_and_become_unique():
    model = model_of(
        """y = If(c) <then_branch = a () => (float[3] t) { u = Abs(late)  t = Add(u, u) },
                      else_branch = b () => (float[3] t) { t = Neg(u) }>
           c = Constant<value = bool {1}>()  u = Exp(x)  late = Neg(x)"""
    )
    graph = load_model(model).graph
    names = [name for g in (graph, *graph.nodes[-1].subgraphs()) for name in g.producers()]
    assert len(set(names)) == len(names) == 6
    assert_same(run(model), [2 * np.abs(X)])


@pytest.mark.parametrize(("ir_version", "defaults"), [(3, []), (4, ["w"])])
def test_initializers_listed_as_inputs(ir_version, defaults):
    model = make_model([node("Add", "x w")], {"x": X, "w": X}, weights={"w": X}, opset=8)
    model.ir_version = ir_version
    graph = load_model(model).graph
    assert (graph.inputs, list(graph.defaults)) == (["x", *defaults], defaults)


@pytest.mark.parametrize("default", [X[:2], X[None], X.astype(np.float64)])
def test_default_must_fit_its_input(default):
    with pytest.raises(ortlite.Error, match=r"initializer 'x' is .* but the input"):
        load_model(make_model([node("Neg", "x")], {"x": X}, weights={"x": default}))


def test_functions_are_inlined_with_their_attributes():
    model = model_of(
        "a = local.Outer<slope=0.5>(x)  y = local.Leak(a)",
        [
            "Outer <slope> (x) => (y) { a = local.Leak<alpha: float = @slope>(x)  y = Add(a, x) }",
            """Leak <alpha: float = 0.25> (x, top) => (y) {
                a = LeakyRelu<alpha: float = @alpha>(x)  y = Clip(a, , top) }""",
        ],
    )
    assert {each.domain for each in load_model(model).graph.nodes} == {""}
    assert_same(run(model), [np.float32([2, -0.75, 6])])


def test_function_that_returns_its_input_or_one_value_twice():
    model = model_of(
        "a, b, c = local.Pass(x)  y = Sum(a, b, c)", ["Pass (p) => (p, q, q) { q = Abs(p) }"]
    )
    assert_same(run(model), [X + 2 * np.abs(X)])


@pytest.mark.parametrize(
    ("functions", "message"),
    [
        (["F0 (a) => (b) { b = local.F1(a) }", "F1 (a) => (b) { b = local.F0(a) }"], "recursive"),
        (["F0 (a) => (b) { b = Add(a, x) }"], "reads 'x', which is undefined"),
        (["F0 () => (b) { b = Constant<value_int=1>() }"], "has 1 inputs .* its function has 0"),
        (["F0 (a) => (b) { b = Neg(a) }", "F0 (a) => (b) { b = Abs(a) }"], "defined twice"),
        ([f"F{i} (a) => (b) {{ b = local.F{i + 1}(a) }}" for i in range(2000)], "nested deeper"),
        (
            [
                f"F{i} (a) => (c) {{ b = local.F{i + 1}(a)  c = local.F{i + 1}(b) }}"
                for i in range(22)
            ],
            "limit of 1,000,000 nodes",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_functions(functions, message):
    with pytest.raises(ortlite.Error, match=message):
        load_model(model_of("y = local.F0(x)", functions))


def nested_ifs(depth):
    inner = node("Neg", "x")
    for _ in range(depth):
        other = make_graph([], outputs=["x"])
        inner = node("If", "test", then_branch=make_graph([inner]), else_branch=other)
    return make_model([inner], {"x": X, "test": np.array(True)})


def test_nesting_up_to_the_limit():
    session = ortlite.InferenceSession(nested_ifs(MAX_NESTING))
    assert_same(session.run(None, {"x": X, "test": np.array(True)}), [-X])
    with pytest.raises(ortlite.Error, match="nested deeper"):
        load_model(nested_ifs(MAX_NESTING + 1))


def test_metadata():
    model = model_of("y = Neg(x)")
    model.producer_name, model.model_version = "exporter", 3
    helper.set_model_props(model, {"licence": "MIT"})
    loaded = load_model(model)
    assert (loaded.producer_name, loaded.version) == ("exporter", 3)
    assert (loaded.metadata, loaded.opsets) == ({"licence": "MIT"}, {"": 21, "local": 1})


def test_a_saved_graph_means_the_same():
    model = model_of(
        """c = Constant<value = bool {1}>()  s = Shape(x)
           fill = ConstantOfShape<value = float[1] {2}>(s)
           y = If(c) <then_branch = a () => (float[3] t) { t = Mul(x, fill) },
                      else_branch = b () => (float[3] t) { t = Elu<alpha=0.5>(x) }>"""
    )
    model.graph.CopyFrom(graph_to_proto(load_model(model).graph))
    onnx.checker.check_model(model)
    assert_same(run_ort(model, {"x": X}), [2 * X])
