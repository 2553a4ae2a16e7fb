"""onnx's backend node cases: how to run one, and which are known to fail."""

import functools
import re
import warnings

import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests

from ortlite import backend
from ortlite.kernels.reference import REFERENCE_OPERATORS
from tests.support.models import assert_same

# The release that the failures below, and the counts in docs/operators.md, belong to.
ONNX_RELEASE = "1.24"

_GENERATED_GELU = "The generated `Gelu` is 3e-7 off at -4, where the case allows 2e-7."
KNOWN_FAILURES = {
    "test_bernoulli.*": "They expect one particular draw of NumPy's random generator.",
    "test_logsoftmax_small_log_probability_.*_expanded(_ver18)?": (
        "The expanded graph takes `Log` of a sum that has already rounded to 1, so it gives 0 "
        "where the case expects a tiny number."
    ),
    "test_geglu(_approximate_none)?_expanded": _GENERATED_GELU,
    "test_geglu_float16_expanded": _GENERATED_GELU,
    "test_attention_4d_causal_fp16_expanded": (
        "Two float16 results are one unit in the last place off, which is more than the case "
        "allows. ortlite computes Softmax in float32 and rounds once."
    ),
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
        "It counts the overhang of `ceil_mode` as padding. ortlite agrees with ONNX Runtime, "
        "which does not."
    ),
}


def has_documented_onnx():
    return onnx.__version__.startswith(f"{ONNX_RELEASE}.")


def is_known_failure(case):
    return any(re.fullmatch(pattern, case.name) for pattern in KNOWN_FAILURES)


@functools.cache
def load_cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the generators overflow on purpose
        return load_model_tests(kind="node")


def run_case(case):
    """Raises if the case fails."""
    prepared = backend.prepare(case.model)
    for inputs, outputs in case.data_sets:
        actual = prepared.run(_plain(inputs))
        assert len(actual) == len(outputs)
        for ours, expected in zip(actual, _plain(outputs), strict=True):
            # onnx's own runner allows bfloat16 two units in the last place.
            coarse = isinstance(expected, np.ndarray) and expected.dtype.name == "bfloat16"
            assert_same(ours, expected, rtol=max(case.rtol, coarse * 2**-6), atol=case.atol)


def uses_reference(graph):
    """Not by explain(), which would miss a node that was folded into a constant."""
    return any(
        node.op_type in REFERENCE_OPERATORS.get(node.domain, ())
        or any(uses_reference(attribute.g) for attribute in node.attribute)
        for node in graph.node
    )


def _plain(value):
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    if isinstance(value, np.ndarray) and value.dtype.kind == "U":
        return value.astype(object)
    return None if value is None else np.asarray(value)
