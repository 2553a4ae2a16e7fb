import itertools

import numpy as np
import pytest

import ortlite
from ortlite.kernels.cpu.elementwise.formulas import FORMULAS
from ortlite.plan.expression import POWERS
from tests.support.models import make_model, node, parse_model
from tests.support.twins import any_shape, check_twin, kernels, whole_numbers

pytestmark = pytest.mark.usefixtures("guard_pages")

CLOSE = {"rtol": 2e-5, "atol": 2e-6}
VALUES = np.array(
    [0, -0.0, 0.5, -1.5, 2.5, 1e-3, -7.25, 30, -1e4, np.inf, -np.inf, np.nan], np.float32
)
BINARY = ["Add", "Sub", "Mul", "Div", "Max", "Min", "Sum", "PRelu"]
COMPARISONS = ["Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Equal"]
LOGIC = ["Where", "Not", "And", "Or", "IsNaN"]
UNARY = sorted({name for name in FORMULAS if name[0].isupper()} - {*BINARY, *COMPARISONS, *LOGIC})


@pytest.mark.parametrize("op_type", UNARY)
def test_unary(op_type):
    feeds = {"x": VALUES}
    model = make_model([node(op_type, "x")], feeds, opset=24)
    assert kernels(check_twin(model, feeds, **CLOSE)) == [op_type]


@pytest.mark.parametrize("op_type", BINARY + COMPARISONS)
def test_binary(op_type):
    feeds = {"a": np.tile(VALUES[:, None], len(VALUES)), "b": VALUES}
    nodes = [node(op_type, "a b", "c"), node("Cast", "c", to=1)]
    assert len(kernels(check_twin(make_model(nodes, feeds), feeds, **CLOSE))) == 1


@pytest.mark.parametrize("exponent", [*POWERS, 1.5])
def test_powers(exponent):
    feeds = {"x": np.array([0.5, 3, -2, 1e-3, np.nan], np.float32)}
    model = make_model([node("Pow", "x e")], feeds, weights={"e": np.float32(exponent)})
    assert kernels(check_twin(model, feeds, **CLOSE)) == ["Pow"] * (exponent in POWERS)


def test_logic_with_a_boolean_input():
    model = parse_model("""g (float[n] x, bool[m, 1] keep) => (float[m, n] y) {
        nan = IsNaN(x)
        number = Not(nan)
        truthy = Cast<to=9>(x)
        both = And(number, keep)
        either = Or(both, truthy)
        negated = Neg(x)
        y = Where(either, x, negated)
    }""")
    keep = np.array([[True], [False]])
    assert kernels(check_twin(model, {"x": VALUES, "keep": keep})) == ["Cast", "Where"]
    check_twin(model, {"x": VALUES[:0], "keep": keep}, falls_back=True)


def test_division_stays_exact_before_rounding():
    feeds = {"x": np.arange(3000, dtype=np.float32)}
    nodes = [node("Div", "x d", "q"), node("Floor", "q")]
    check_twin(make_model(nodes, feeds, weights={"d": np.float32(41)}), feeds)


def test_broadcasting_in_any_layout(target):
    rng = np.random.default_rng(1)
    for _ in range(25):
        shape = rng.choice([1, 2, 3, 17, 33], rng.integers(0, 5))
        nodes, feeds = [], {}
        for name in "abc":
            own = np.where(rng.random(len(shape)) < 0.3, 1, shape)[rng.integers(0, 2) :]
            order = rng.permutation(len(own))
            feeds[f"{name}0"] = whole_numbers(rng, tuple(own[order]))
            perm = {"perm": np.argsort(order).tolist()} if len(own) else {}
            nodes.append(node("Transpose", f"{name}0", name, **perm))
        nodes += [node("Mul", "a b", "p"), node("Sub", "p c")]
        check_twin(make_model(nodes, any_shape(feeds)), feeds, threads=2)


@pytest.mark.parametrize("op_type", ["Tanh", "Softmax"])
def test_rows_of_every_length(target, op_type):
    rng = np.random.default_rng(0)
    attributes = {"axis": 0} if op_type == "Softmax" else {}
    nodes = [node("Add", "x column", "sums"), node(op_type, "sums", **attributes)]
    shapes = [{"x": (3, length), "column": (3, 1)} for length in range(1, 135)]
    feeds = [{n: rng.standard_normal(s, np.float32) for n, s in each.items()} for each in shapes]
    check_twin(make_model(nodes, any_shape(feeds[0])), *feeds, rtol=1e-5, atol=1e-6)


def test_a_literal_can_raise_the_rank():
    feeds = {"x": VALUES}
    weights = {"k": np.full((1, 1, 1), 2, np.float32)}
    check_twin(make_model([node("Mul", "x k")], feeds, weights=weights), feeds)


@pytest.mark.parametrize(
    "op_type",
    ["ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceL2", "Softmax", "LogSoftmax"],
)
def test_reductions_along_every_axis(target, op_type):
    rng = np.random.default_rng(2)
    shapes = [(1, 1, 1), (3, 17, 33), (2, 1, 70), (5, 130, 1), (1, 3, 16)]
    feeds = [{"x": 5 * rng.standard_normal(shape, np.float32)} for shape in shapes]
    feeds[1]["x"][1, 2, 3] = np.nan
    for axis in range(3):
        listed = op_type.startswith("Reduce")
        reduction = node(op_type, "x axes") if listed else node(op_type, "x", axis=axis)
        model = make_model(
            [reduction], any_shape(feeds[0]), weights={"axes": np.array([axis])}, opset=18
        )
        assert kernels(check_twin(model, *feeds, threads=2, rtol=2e-5, atol=2e-5)) == [op_type]


@pytest.mark.parametrize("op_type", ["LayerNormalization", "RMSNormalization"])
@pytest.mark.parametrize("perm", [[0, 1, 2], [1, 2, 0], [0, 2, 1]])
def test_normalizations(target, op_type, perm):
    rng = np.random.default_rng(3)
    weights = {name: rng.standard_normal(35, np.float32) for name in ("scale", "bias")}
    inputs = "x scale bias" if op_type == "LayerNormalization" else "x scale"
    nodes = [node("Transpose", "stored", "x", perm=perm), node(op_type, inputs, epsilon=1e-3)]
    feeds = [
        {"stored": 100 + rng.standard_normal(np.array([*tokens, 35])[np.argsort(perm)], np.float32)}
        for tokens in itertools.product([1, 3], [1, 37])
    ]
    model = make_model(nodes, any_shape(feeds[0]), weights=weights, opset=23)
    assert kernels(check_twin(model, *feeds, rtol=1e-4, atol=1e-4)) == [op_type]


def test_a_reduction_of_a_broadcast_operand_counts_it_once():
    feeds = {"x": np.ones((2, 5), np.float32), "z": np.full((2, 1), 3, np.float32)}
    nodes = [node("ReduceSum", "z axes", "total"), node("Add", "x total")]
    model = make_model(nodes, any_shape(feeds), weights={"axes": np.array([1])})
    check_twin(model, feeds, falls_back=None)


@pytest.mark.parametrize(
    "body",
    [
        "p = Mul(x, z) q = Mul(z, x) y = Sub(p, q)",
        "p = Pow(x, two) q = Mul(x, x) y = Sub(p, q)",
        "s = Mul(z, z) r = Sqrt(s) y = Div(z, r)",
        "t = Mul(z, tiny) q = Div(t, t) y = Tanh(q)",
        "t = Sub(z, z) q = Div(t, tiny) y = Tanh(q)",
    ],
)
def test_nodes_round_as_they_are_written(body):
    model = parse_model(
        f"g (float[n] x, float[n] z) => (float[n] y) {{ {body} }}",
        {"two": np.float32(2), "tiny": np.float32(1e-42)},
    )
    z = np.arange(1, 100, dtype=np.float32)
    check_twin(model, {"x": np.sqrt(z), "z": z}, rtol=1e-6 if "Tanh" in body else 0)


@pytest.mark.parametrize(("exponent", "expected"), [(0.5, [0, np.inf]), (-0.5, [np.inf, 0])])
def test_half_powers_drop_the_sign_of_zero_and_infinity(exponent, expected):
    feeds = {"x": np.array([-0.0, -np.inf], np.float32)}
    model = make_model([node("Pow", "x e")], feeds, weights={"e": np.float32(exponent)})
    (y,) = ortlite.InferenceSession(model).run(None, feeds)
    assert y.tobytes() == np.array(expected, np.float32).tobytes()


def test_clip_keeps_its_rank_and_its_old_default_bounds():
    feeds = {"x": np.array(-1, np.float32)}
    check_twin(make_model([node("Clip", "x low")], feeds, weights={"low": VALUES[:1]}), feeds)
    feeds = {"x": VALUES}
    assert kernels(check_twin(make_model([node("Clip", "x", min=0.0)], feeds, opset=9), feeds))
