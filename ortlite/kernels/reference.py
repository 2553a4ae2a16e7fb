"""The long tail: operators that run, one node at a time, on onnx's reference evaluator."""

import math
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from ortlite.framework.allocator import check_allocation
from ortlite.framework.element_types import as_element_array
from ortlite.framework.status import not_implemented
from ortlite.graph.ir import Graph, Node, ValueType
from ortlite.graph.save import graph_to_proto
from ortlite.graph.schemas import find_schema, newest_opsets
from ortlite.graph.type_rules import output_types

# The first opset at which each operator is offered. The evaluator often knows only an operator's
# newest meaning, so an entry needs a test against ONNX Runtime at every version that it covers.
REFERENCE_OPERATORS: dict[str, dict[str, int]] = {
    "": {
        "AffineGrid": 20,
        "BlackmanWindow": 17,
        "CausalConvWithState": 27,
        "CenterCropPad": 18,
        "Col2Im": 18,
        "DFT": 17,
        "DeformConv": 19,
        "DequantizePacked": 29,
        "GroupedMatMul": 29,
        "HammingWindow": 17,
        "HannWindow": 17,
        "ImageDecoder": 20,
        "LinearAttention": 27,
        "MelWeightMatrix": 17,
        "NegativeLogLikelihoodLoss": 12,
        "Pack": 29,
        "RegexFullMatch": 20,
        "SoftmaxCrossEntropyLoss": 12,
        "StringConcat": 20,
        "TfIdfVectorizer": 9,
        "Unpack": 29,
    },
    "ai.onnx.ml": {
        "FeatureVectorizer": 1,
        "Imputer": 1,
        "OneHotEncoder": 1,
        "TreeEnsemble": 5,
    },
    "ai.onnx.preview": {"FlexAttention": 1},
    "ai.onnx.preview.training": {"Adagrad": 1, "Adam": 1, "Momentum": 1},
}

# The inputs whose values multiply to the size of the result, or to a good part of it.
_SIZE_INPUTS = {
    "AffineGrid": slice(1, 2),
    "BlackmanWindow": slice(0, 1),
    "CenterCropPad": slice(1, 2),
    "Col2Im": slice(1, 2),
    "DFT": slice(1, 2),
    "HammingWindow": slice(0, 1),
    "HannWindow": slice(0, 1),
    "MelWeightMatrix": slice(0, 2),
}

_MOST_SKIPS = 4096  # the evaluator tries every skip, however short the input

# The evaluator checks little, so a bad node or operand can surface as any of these.
_REFUSALS = (
    *(RuntimeError, AssertionError, ImportError, OSError, re.error),
    *(ValueError, LookupError, TypeError, ArithmeticError, AttributeError),
)


def reference_kernel(node: Node) -> Callable[..., tuple[Any, ...]]:
    """A function from the node's inputs to its outputs. Refuses an operator that is not offered."""
    since = REFERENCE_OPERATORS.get(node.domain, {}).get(node.op_type)
    schema = find_schema(node.domain, node.op_type, node.version)
    if since is None or node.version < since or schema is None:
        raise not_implemented(
            f"{node}: ortlite has no kernel for {node.domain or 'ai.onnx'}.{node.op_type} "
            f"at opset {node.version}; docs/operators.md lists what it runs"
        )
    if gap := _known_gap(node):
        raise not_implemented(f"{node}: ortlite does not run {gap}")
    from onnx.reference import ReferenceEvaluator

    # As a graph, since the evaluator gives a bare node its operator's newest meaning.
    outputs = [f"{node.name}:{position}" for position in range(len(node.outputs))]
    graph = Graph([replace(node, outputs=outputs)], [name for name in node.inputs if name], outputs)
    nested = [inner for subgraph in node.subgraphs() for inner in subgraph.nodes]
    opsets = newest_opsets() | {each.domain: each.version for each in (*nested, node)}
    try:
        evaluator = ReferenceEvaluator(graph_to_proto(graph), opsets)
    except _REFUSALS as error:
        raise not_implemented(f"{node}: onnx's reference evaluator refuses it: {error}") from error

    def run(*inputs: Any) -> tuple[Any, ...]:
        sizes = [
            each for each in inputs[_SIZE_INPUTS.get(node.op_type, slice(0))] if each is not None
        ]
        count = math.prod(size for each in sizes for size in each.ravel().tolist())
        check_allocation((count,), np.float64, "the result")
        feeds = {name: value for name, value in zip(node.inputs, inputs, strict=True) if name}
        try:
            results = evaluator.run(outputs, feeds)
        except _REFUSALS as error:
            raise ValueError(
                f"onnx's reference evaluator cannot run it with these attributes and operands "
                f"({type(error).__name__}: {error})"
            ) from error
        # The evaluator is careless of element types: it may widen floats, and pads its strings.
        given = [ValueType("tensor", None if each is None else each.dtype) for each in inputs]
        return tuple(map(_typed, results, output_types(node, schema, given)))

    return run


def _known_gap(node: Node) -> str | None:
    """Attributes with which the evaluator gives a wrong result or none, and the way round them."""
    get = node.attributes.get
    if node.op_type == "TreeEnsemble" and (
        get("post_transform") or get("aggregate_function", 1) > 1
    ):
        return "a post_transform, or a minimum or maximum of trees; export for ai.onnx.ml opset 3"
    if node.op_type == "TfIdfVectorizer" and get("max_skip_count", 0) > _MOST_SKIPS:
        return f"a max_skip_count over {_MOST_SKIPS}; lower it to the longest input's length"
    return None


def _typed(result: Any, declared: ValueType) -> Any:
    array = as_element_array(result)
    return array if declared.dtype is None else array.astype(declared.dtype, copy=False)
