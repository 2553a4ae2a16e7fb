"""The passes' order gives each what it needs, and what they claim to keep is kept."""

import numpy as np
import pytest

from ortlite.graph.fused import FusedNode
from ortlite.graph.load import load_model
from ortlite.kernels.cpu.elementwise import formulas
from ortlite.optimizer.pipeline import EXPAND, FUSE, SIMPLIFY, State
from ortlite.plan import expression
from tests.support.models import parse_model

PASSES = (*EXPAND, *SIMPLIFY, *FUSE)
BODY = """
    dead = Neg(x)
    padded = Pad(x, pads)
    turned = Transpose<perm = [1, 0, 2]>(filters)
    planes = Conv(padded, turned, vector)
    normal = BatchNormalization(planes, vector, vector, vector, vector)
    mixed = Einsum<equation = "bcn,bcm->bnm">(normal, normal)
    pooled = GlobalAveragePool(mixed)
    flat = Flatten(pooled)
    rows = Gather(matrix, ids)
    sums = Gemm<alpha = 2.0>(flat, matrix, rows)
    y = Relu(sums)
"""


def operators(graph):
    return {node.op_type for node in graph.nodes if not isinstance(node, FusedNode)}


def is_lean(graph):
    readers = graph.read_counts()
    return all(any(readers[name] for name in node.outputs) for node in graph.nodes)


def computes_in_float32(graph):
    nodes = (node for node in graph.nodes if node.op_type in ("Conv", "Gemm", "Relu"))
    return all(graph.type_of(node.outputs[0]).dtype == np.float32 for node in nodes)


def is_folded(graph):
    nodes = (node for node in graph.nodes if node.op_type != "Cast")
    return not any(graph.constants.keys() >= set(node.inputs) for node in nodes)


def has_bare_gemms(graph):
    return not any(node.op_type == "Gemm" and node.attributes for node in graph.nodes)


def lacks(*op_types):
    return lambda graph: operators(graph).isdisjoint(op_types)


HOLDS = {
    State.LEAN: is_lean,
    State.FLOAT32: computes_in_float32,
    State.BASIC: lacks("Einsum"),
    State.FOLDED: is_folded,
    State.NO_BATCH_NORMS: lacks("BatchNormalization"),
    State.BARE_GEMMS: has_bare_gemms,
    State.PRODUCTS: lacks("Gemm", "MatMul"),
    State.WINDOWS: lacks("Conv", "GlobalAveragePool"),
    State.GROUPS: lacks("Add", "Mul", "Relu"),
    State.LOOKUPS: lacks("Gather"),
}


@pytest.mark.parametrize(("name", "dtype"), [("float", np.float32), ("float16", np.float16)])
def test_each_pass_gets_what_it_needs_and_keeps_what_it_says(name, dtype):
    shapes = {"filters": (2, 3, 3), "vector": 3, "matrix": (5, 4)}
    weights = {weight: np.ones(shape, dtype) for weight, shape in shapes.items()}
    weights["pads"] = np.array([0, 0, 1, 0, 0, 1])
    text = f"g ({name}[b, 2, 5] x, int64[b] ids) => ({name}[b, 4] y) {{ {BODY} }}"
    graph, state = load_model(parse_model(text, weights)).graph, State.NOTHING
    for each in PASSES:
        assert each.needs in state, f"{each.run.__name__} lacks {each.needs & ~state}"
        each.run(graph)
        state = state & ~each.spoils | each.gives
        untrue = [claim for claim, holds in HOLDS.items() if claim in state and not holds(graph)]
        assert not untrue, f"after {each.run.__name__}"


def test_the_cpu_has_a_formula_for_each_word_of_an_expression():
    attributes = {
        name: tuple(getattr(formula, "__kwdefaults__", None) or ())
        for name, formula in formulas.FORMULAS.items()
        if name[0].isupper()
    }
    assert attributes.items() <= expression.FUNCTIONS.items()
    assert formulas.FORMULAS.keys() == expression.FUNCTIONS.keys()
    assert formulas.REDUCTIONS.keys() == set(expression.REDUCTIONS)
