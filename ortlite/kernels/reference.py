"""The long tail: operators that run, one node at a time, on onnx's reference evaluator."""

import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from ortlite.framework.allocator import check_allocation
from ortlite.framework.element_types import as_element_array
from ortlite.framework.status import not_implemented
from ortlite.graph.ir import Node, ValueType
from ortlite.graph.save import node_to_proto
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
        "RoiAlign": 16,
        "STFT": 17,
        "SoftmaxCrossEntropyLoss": 12,
        "StringConcat": 20,
        "StringNormalizer": 10,
        "StringSplit": 20,
        "TfIdfVectorizer": 9,
        "Unpack": 29,
    },
    "ai.onnx.ml": {
        "DictVectorizer": 1,
        "FeatureVectorizer": 1,
        "Imputer": 1,
        "LabelEncoder": 2,
        "OneHotEncoder": 1,
        "SVMClassifier": 1,
        "SVMRegressor": 1,
        "TreeEnsemble": 5,
        "TreeEnsembleClassifier": 1,
        "TreeEnsembleRegressor": 1,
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

# How the evaluator refuses a node or its operands, besides the ways that NumPy does.
_REFUSALS = (RuntimeError, AssertionError, ImportError, OSError, re.error)


def reference_kernel(node: Node) -> Callable[..., tuple[Any, ...]]:
    """A function from the node's inputs to its outputs. Refuses an operator that is not offered."""
    since = REFERENCE_OPERATORS.get(node.domain, {}).get(node.op_type)
    schema = find_schema(node.domain, node.op_type, node.version)
    if since is None or node.version < since or schema is None:
        raise not_implemented(
            f"{node}: ortlite has no kernel for {node.domain or 'ai.onnx'}.{node.op_type} "
            f"at opset {node.version}; docs/operators.md lists what it runs"
        )
    from onnx.reference import ReferenceEvaluator

    proto = node_to_proto(node)
    proto.output[:] = [f"{node.name}:{position}" for position in range(len(node.outputs))]
    try:
        evaluator = ReferenceEvaluator(proto, opsets=newest_opsets() | {node.domain: node.version})
    except (*_REFUSALS, ValueError, LookupError, TypeError, AttributeError) as error:
        raise not_implemented(f"{node}: onnx's reference evaluator refuses it: {error}") from error

    def run(*inputs: Any) -> tuple[Any, ...]:
        sizes = [
            each for each in inputs[_SIZE_INPUTS.get(node.op_type, slice(0))] if each is not None
        ]
        count = math.prod(size for each in sizes for size in each.ravel().tolist())
        check_allocation((count,), np.float64, "the result")
        feeds = {name: value for name, value in zip(node.inputs, inputs, strict=True) if name}
        try:
            results = evaluator.run(list(proto.output), feeds)
        except _REFUSALS as error:
            raise ValueError(str(error)) from error
        # The evaluator is careless of element types: it may widen floats, and pads its strings.
        given = [ValueType("tensor", getattr(each, "dtype", None)) for each in inputs]
        return tuple(map(_typed, results, output_types(node, schema, given)))

    return run


def _typed(result: Any, declared: ValueType) -> Any:
    array = as_element_array(result)
    return array if declared.dtype is None else array.astype(declared.dtype, copy=False)
