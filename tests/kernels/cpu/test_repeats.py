from unittest import mock

import numpy as np
import pytest

from ortlite.kernels.cpu.binder import Binder
from ortlite.kernels.cpu.products.attention import Attention
from ortlite.kernels.cpu.products.matmul import WeightProduct
from tests.support.models import make_model, node, parse_model
from tests.support.twins import any_shape, check_twin, whole_numbers

SIZE = 12  # of tokens and of features, so that any two values can meet
CLOSE = {"rtol": 1e-3, "atol": 1e-4}


class Layers:
    """Adds layers that look alike, each with constants of its own."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.nodes, self.weights = [], {}
        self.feeds = {name: self.normal(2, SIZE, SIZE) for name in ("x", "mask", "other_mask")}

    def normal(self, *shape):
        return self.rng.standard_normal(shape, np.float32)

    def choose(self, *options):
        return options[self.rng.integers(len(options))]

    def constant(self, value):
        name = f"c{len(self.weights)}"
        self.weights[name] = value
        return name

    def add(self, op_type, *inputs, **attributes):
        name = f"v{len(self.nodes)}"
        self.nodes.append(node(op_type, " ".join(inputs), name, **attributes))
        return name

    def product(self, x, kept=None, on_left=False):
        kept = self.rng.random((SIZE, SIZE)) < 0.3 if kept is None else kept
        operands = [x, self.constant(self.normal(SIZE, SIZE) * kept / 2)]
        sums = self.add("MatMul", *(operands[::-1] if on_left else operands))
        return self.add("Add", sums, self.constant(self.normal(SIZE)))

    def attention(self, x, mask):
        keys = self.add("Transpose", self.product(x), perm=[0, 2, 1])
        scores = self.add("Add", self.add("MatMul", self.product(x), keys), mask)
        return self.add("MatMul", self.add("Softmax", scores), self.product(x))

    def any_layer(self, x, earlier):
        choose, constant = self.choose, self.constant
        match choose("product", "product", "attention", "formula", "softmax", "view", "slice"):
            case "product":
                in_blocks = (self.rng.random((SIZE, 3)) < 0.4).repeat(4, axis=1)
                sums = self.product(x, choose(None, True, in_blocks), choose(False, True))
                return self.add(choose("Tanh", "Sigmoid"), sums)
            case "attention":
                return self.attention(x, choose("mask", "other_mask"))
            case "formula":
                scaled = self.add("Mul", x, constant(self.normal()))
                return self.add("Softsign", self.add("Sub", scaled, choose(x, earlier)))
            case "softmax":
                return self.add("Softmax", x, axis=choose(-1, -2))
            case "view":
                return self.add("Transpose", x, perm=choose([0, 2, 1], [0, 1, 2]))
        backwards = (-1, -SIZE - 1, choose(1, 2), -1)
        return self.add("Slice", x, *(constant(np.array([each])) for each in backwards))

    def check(self, outputs):
        model = make_model(self.nodes, any_shape(self.feeds), outputs, self.weights)
        check_twin(model, self.feeds, **CLOSE)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("memory", ["guard_pages", "workspace"])
def test_layers_that_are_nearly_alike(seed, memory, request):
    if memory == "guard_pages":
        request.getfixturevalue(memory)
    layers, values = Layers(seed), ["x"]
    for _ in range(40):
        # Starting again from the input keeps the layers' results apart.
        x = layers.choose("x", *values[-2:])
        values.append(layers.any_layer(x, layers.choose(*values)))
    negated = [layers.add("Neg", value) for value in values[1:]]
    layers.check([*negated, *values[5::5]])


def test_one_value_twice_is_unlike_two_values():
    layers = Layers(0)
    layers.check([layers.add("MatMul", "x", other) for other in ("x", "mask")])


def test_a_copy_that_a_node_needs_may_also_be_its_input():
    model = parse_model(
        """g (float[n, 12, 5] x, float[n, 12, 5] z) => (float[n, 5, 12] y1, float[n, 5, 12] y2)
        <int64[2] flat = {-1, 12}, int64[3] back = {-1, 5, 12}> {
            t = Transpose<perm=[0, 2, 1]>(x)
            t_flat = Reshape(t, flat)
            t_copy = Reshape(t_flat, back)
            u = Transpose<perm=[0, 2, 1]>(z)
            u_flat = Reshape(u, flat)
            u_copy = Reshape(u_flat, back)
            p1 = MatMul(t, w1)
            y1 = Add(p1, t_copy)
            p2 = MatMul(t, w2)
            y2 = Add(p2, u_copy)
        }""",
        {"w1": np.eye(12, k=1, dtype=np.float32), "w2": np.eye(12, k=-2, dtype=np.float32)},
    )
    rng = np.random.default_rng(0)
    check_twin(model, {name: whole_numbers(rng, (2, 12, 5)) for name in "xz"})


def test_later_layers_reuse_the_stages_and_the_copies_of_the_first():
    def counted(depth):
        layers, x = Layers(0), "x"
        for _ in range(depth):
            x = layers.attention(x, "mask")
        methods = [(WeightProduct, "bind"), (Attention, "bind"), (Binder, "copy")]
        spies = [mock.patch.object(*at, autospec=True, side_effect=getattr(*at)) for at in methods]
        with spies[0] as products, spies[1] as attentions, spies[2] as copies:
            layers.check([x])
        return products.call_count, attentions.call_count, copies.call_count

    assert min(counted(3)) > 0
    assert counted(9) == counted(3)
