"""Seeded random graphs, full of near misses, against the same graphs as written."""

import numpy as np
import pytest

from tests.support.models import make_model, node, parse_model
from tests.support.twins import any_shape, check_twin, kernels

CLOSE = {"rtol": 2e-3, "atol": 2e-3}


class RandomGraph:
    """Its values have rank 3, and sizes that the caller's lengths may replace."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.nodes, self.weights = [], {}
        self.shapes = {"x": ("batch", "length", 12)}
        steps = [self.unary, self.binary, self.binary, self.product, self.product, self.reduce]
        steps += [
            self.spelled_norm,
            self.transpose,
            self.self_product,
            self.reshape,
            self.numpy_only,
        ]
        for _ in range(self.rng.integers(4, 14)):
            names = list(self.shapes)
            self.pick(steps)(names[-1] if self.rng.random() < 0.7 else self.pick(names))
        names = list(self.shapes)[1:]
        self.outputs = list(dict.fromkeys([names[-1], self.pick(names), self.pick(names[-3:])]))

    def pick(self, choices):
        return choices[self.rng.integers(len(choices))]

    def add(self, op_type, inputs, shape=None, **attributes):
        name = f"v{len(self.nodes)}"
        self.nodes.append(node(op_type, inputs, name, **attributes))
        if shape is not None:
            self.shapes[name] = tuple(shape)
        return name

    def constant(self, value):
        name = f"c{len(self.weights)}"
        self.weights[name] = value
        return name

    def random(self, shape):
        return np.asarray(self.rng.standard_normal(shape), np.float32)

    def unary(self, x):
        self.add(
            self.pick(["Relu", "Tanh", "Erf", "Sigmoid", "Neg", "Softsign"]), [x], self.shapes[x]
        )

    def binary(self, x):
        shape = self.shapes[x]
        fits = [
            n
            for n, own in self.shapes.items()
            if all(a in (1, b) for a, b in zip(own, shape, strict=True))
        ]
        sizes = [size if isinstance(size, int) and self.rng.random() < 0.6 else 1 for size in shape]
        constant = self.constant(self.random(sizes[self.rng.integers(4) :]))
        inputs = [x, self.pick([constant, self.pick(fits)])]
        self.add(self.pick(["Add", "Sub", "Mul", "Max"]), inputs[:: self.pick([1, -1])], shape)

    def product(self, x):
        shape, axis, size = list(self.shapes[x]), self.pick([1, 2]), self.pick([1, 12, 17])
        if isinstance(shape[axis], str):
            return self.unary(x)
        weight = self.random((shape[axis], size)) / 3
        weight *= self.rng.random(weight.shape) < self.pick([0.2, 1])
        shape[axis] = size
        inputs = [x, self.constant(weight)] if axis == 2 else [self.constant(weight.T), x]
        return self.add("MatMul", inputs, shape)

    def self_product(self, x):
        batch, rows, _ = self.shapes[x]
        bounded = self.add("Tanh", [x], self.shapes[x])
        flipped = self.add("Transpose", [bounded], perm=[0, 2, 1])
        scores = self.add("MatMul", [bounded, flipped], (batch, rows, rows))
        weights = self.add("Softmax", [scores], (batch, rows, rows), axis=self.pick([-1, -1, 1]))
        self.add("MatMul", [weights, x], self.shapes[x])

    def reduce(self, x, op_type=None, axis=None):
        axis = self.pick([0, 1, -1]) if axis is None else axis
        shape = list(self.shapes[x])
        shape[axis] = 1
        op_type = op_type or self.pick(["ReduceMean", "ReduceMax"])
        return self.add(op_type, [x, self.constant(np.array([axis]))], shape)

    def spelled_norm(self, x):
        shape, axis = self.shapes[x], self.pick([-1, -1, 1])
        centred = self.add("Sub", [x, self.reduce(x, "ReduceMean", axis)], shape)
        power = self.add("Pow", [centred, self.constant(np.float32(self.pick([2, 2, 4])))], shape)
        variance = self.reduce(power, "ReduceMean", self.pick([axis, axis, 0]))
        padded = self.add("Add", [variance, self.constant(np.float32(self.pick([0.1, 1])))])
        self.add("Div", [centred, self.add("Sqrt", [padded])], shape)

    def transpose(self, x):
        perm = self.rng.permutation(3).tolist()
        self.add("Transpose", [x], [self.shapes[x][axis] for axis in perm], perm=perm)

    def reshape(self, x):
        flat = self.add("Flatten", [x], axis=self.pick([1, 2]))
        self.add("Reshape", [self.add("Neg", [flat]), self.add("Shape", [x])], self.shapes[x])

    def numpy_only(self, x):
        self.add("Atan", [x], self.shapes[x])


@pytest.mark.parametrize("seed", range(60))
def test_random_graph(seed, request):
    if seed % 2:  # The others test the memory plan, which the guard pages replace.
        request.getfixturevalue("guard_pages")
    graph = RandomGraph(seed)
    feeds = [{"x": graph.random((*sizes, 12))} for sizes in [(1, 1), (3, 19), (2, 67)]]
    model = make_model(graph.nodes, any_shape(feeds[0]), graph.outputs, graph.weights, opset=18)
    assert kernels(check_twin(model, *feeds, threads=1 + seed % 3, falls_back=None, **CLOSE))


def test_a_feed_forward_block_is_three_kernels():
    rng = np.random.default_rng(0)
    weights = {"up": (8, 20), "down": (20, 8), "bias": (20,), "gain": (8,)}
    weights = {name: rng.standard_normal(shape, np.float32) for name, shape in weights.items()}
    model = parse_model(
        """g (float[b, n, 8] x) => (float[b, n, 8] y)
        <float root = {1.41421356}, float one = {1}, float half = {0.5}, float two = {2}> {
            product = MatMul(x, up)
            hidden = Add(bias, product)
            scaled = Div(hidden, root)
            step = Erf(scaled)
            raised = Add(step, one)
            doubled = Mul(hidden, raised)
            gelu = Mul(doubled, half)
            change = MatMul(gelu, down)
            sum = Add(change, x)
            mean = ReduceMean<axes=[-1]>(sum)
            centred = Sub(sum, mean)
            square = Pow(centred, two)
            variance = ReduceMean<axes=[-1]>(square)
            deviation = Sqrt(variance)
            normal = Div(centred, deviation)
            y = Mul(normal, gain)
        }""",
        weights,
        opset=14,
    )
    rows = check_twin(
        model, {"x": rng.standard_normal((2, 21, 8), np.float32)}, rtol=1e-4, atol=1e-5
    )
    assert [row.op_type for row in rows] == ["MatMul", "MatMul", "ReduceMean"]
