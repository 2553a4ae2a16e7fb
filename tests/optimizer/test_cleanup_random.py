"""Random graphs of shape arithmetic, constants and repeats, against ONNX Runtime."""

import random

import numpy as np
import pytest

import ortlite
from ortlite.graph.facts import Symbol
from ortlite.graph.inference import infer_types
from ortlite.graph.load import load_model
from tests.support.models import assert_same, make_model, node, run_ort, sparse_initializer


class RandomGraph:
    """Grows by steps that are valid for every size of the inputs' first two axes."""

    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.nodes, self.dense, self.sparse = [], {}, {}
        self.ranks = {"x": 3, "other": 3}
        for _ in range(2):
            self.ranks[self.weight((3, 2, 4))] = 3
        for _ in range(14):
            self.grow(self.rng.choice(list(self.ranks)))

    def add(self, op_type, *inputs, **attributes):
        output = f"v{len(self.nodes)}"
        self.nodes.append(node(op_type, inputs, output, **attributes))
        return output

    def constant(self, value):
        name = f"c{len(self.dense)}"
        self.dense[name] = np.asarray(value)
        return name

    def weight(self, shape):
        values = self.rng.choices([0, 0, 0, 1, -2, 3], k=np.prod(shape))
        name = self.constant(np.float32(values).reshape(shape))
        self.sparse[name] = sparse_initializer(self.dense[name])
        return name

    def size(self, x, axis):
        if self.rng.random() < 0.5:
            return self.add("Shape", x, start=axis, end=axis + 1)
        size = self.add("Gather", self.add("Shape", x), self.constant(axis - self.ranks[x]))
        return self.add("Unsqueeze", size, self.constant([0]))

    def grow(self, x):
        rng, add, constant, rank = self.rng, self.add, self.constant, self.ranks[x]
        axis, order = rng.randrange(rank), rng.sample(range(rank), rank)
        match rng.randrange(13):
            case 0:
                y = add(rng.choice(["Identity", "Dropout", "Neg", "Relu"]), x)
            case 1:
                y = add("CastLike", add("Cast", x, to=rng.choice([1, 6, 11])), "x")
            case 2:
                y = add("Transpose", x, perm=order)
            case 3:
                y = add(rng.choice(["Add", "Mul", "Sub"]), add("Abs", x), add("Abs", x))
            case 4:
                y = add("Mul", x, constant(np.float32(rng.choice([0, 1, 2]))))
            case 5:
                sizes = [self.size(x, each) for each in order]
                sizes[axis] = rng.choice([sizes[axis], constant([-1])])
                y = add("Reshape", x, add("Concat", *sizes, axis=0))
            case 6 if rank < 5:
                source = rng.choice(["x", "other"])
                target = add("Concat", self.size(source, axis % 3), constant([1] * rank), axis=0)
                y, rank = add("Expand", x, target), rank + 1
            case 7:
                y = add("Concat", x, x, axis=axis - rank)
            case 8:
                bounds = rng.choice([(0, 2**63 - 1, 1), (0, 2, 1), (-1, -9, -2), (-3, 9, 2)])
                start, end, step = (constant([bound]) for bound in bounds)
                end = self.size(x, axis) if bounds[2] > 0 and rng.random() < 0.3 else end
                y = add("Slice", x, start, end, constant([axis]), step)
            case 9 if rank > 1:
                keep = rng.randrange(2)
                y, rank = add("ReduceSum", x, constant([axis]), keepdims=keep), rank - 1 + keep
            case 10:
                operation = rng.choice(["Add", "Sub", "Mul", "Div"])
                size = add(operation, self.size(x, axis), constant([rng.choice([1, 2, -3, 5])]))
                y = add("Add", x, add("Cast", size, to=1))
            case 11:
                y = add(rng.choice(["Tile", "Pad"]), x, "")
                count = rank if self.nodes[-1].op_type == "Tile" else 2 * rank
                amounts = [int(count == rank) + (each == axis) for each in range(count)]
                self.nodes[-1].input[1] = constant(amounts)
            case _:
                y, rank = add("Flatten", x, axis=axis), 2
        self.ranks[y] = rank

    def model(self, outputs, *, sparse):
        declared = (np.float32, ["batch", "length", 4])
        weights = self.dense | (self.sparse if sparse else {})
        return make_model(self.nodes, {"x": declared, "other": declared}, outputs, weights)


def feeds_of(seed):
    rng = np.random.default_rng(seed)
    shapes = {name: (*rng.integers(1, 4, 2), 4) for name in ("x", "other")}
    return {name: rng.integers(-3, 4, shape).astype(np.float32) for name, shape in shapes.items()}


@pytest.mark.parametrize("seed", range(60))
def test_results_do_not_change(seed):
    graph = RandomGraph(seed)
    names = [each.output[0] for each in graph.nodes]
    outputs = list(dict.fromkeys([*list(graph.ranks)[-4:], *graph.rng.sample(names, 3)]))
    feeds = feeds_of(seed)
    expected = run_ort(graph.model(outputs, sparse=False), feeds)
    for level in ("ORT_DISABLE_ALL", "ORT_ENABLE_ALL"):
        level = ortlite.GraphOptimizationLevel[level]
        options = ortlite.SessionOptions(graph_optimization_level=level)
        session = ortlite.InferenceSession(graph.model(outputs, sparse=seed % 2), options)
        assert_same(session.run(None, feeds), expected)


@pytest.mark.parametrize("seed", range(60))
def test_every_inferred_fact_holds_in_a_run(seed):
    graph = RandomGraph(seed)
    names = [each.output[0] for each in graph.nodes]
    model = graph.model(names, sparse=False)
    facts = infer_types(load_model(model).graph)
    sizes = {}
    for name, value in zip(names, run_ort(model, feeds_of(seed)), strict=True):
        assert facts[name].type.dtype == value.dtype
        claims = list(zip(facts[name].shape, value.shape, strict=True))
        claims += zip(facts[name].items or (), value.flat, strict=False)
        for claim, actual in claims:
            known = sizes.setdefault(claim, actual) if isinstance(claim, Symbol) else claim
            assert known is None or known == actual, name
