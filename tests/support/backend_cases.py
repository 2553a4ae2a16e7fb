"""onnx's backend node cases: how to run one, and which are known to fail."""

import functools
import warnings

import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests

from ortlite import backend
from ortlite.kernels.reference import REFERENCE_OPERATORS
from tests.support.models import assert_same

# The release that the failures below, and the counts in docs/operators.md, belong to.
ONNX_RELEASE = "1.24"

# Each draws ten values, so now and then it passes.
BY_CHANCE = [
    f"test_bernoulli{variant}{form}"
    for variant in ("", "_double", "_seed")
    for form in ("", "_expanded")
]
# Each reason, with the exact names of its cases.
KNOWN_FAILURES = {
    "They expect one particular draw of NumPy's random generator.": BY_CHANCE,
    "The expanded graph takes `Log` of a sum that has already rounded to 1, so as written it gives "
    "0. They expect the tiny number that `LogSoftmax` itself gives.": [
        f"test_logsoftmax_small_log_probability_float{bits}_axis_{axis}_expanded{version}"
        for bits in (32, 64)
        for axis in (0, 1, -1)
        for version in ("", "_ver18")
    ],
    "Rounding: `1 + erf` cancels in float32, so `Gelu` of -4 is 3e-7 off, and they allow 2e-7.": [
        f"test_geglu{variant}_expanded" for variant in ("", "_approximate_none", "_float16")
    ],
    "It counts the overhang of `ceil_mode` as padding. ortlite agrees with ONNX Runtime, which "
    "does not.": ["test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"],
}
FAILING = {name for names in KNOWN_FAILURES.values() for name in names}


def has_documented_onnx():
    return onnx.__version__.startswith(f"{ONNX_RELEASE}.")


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
