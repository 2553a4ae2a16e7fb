"""One-node cases, each run against ONNX Runtime at every version of its operator."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import ortlite
from ortlite.graph.load import load_model
from ortlite.kernels.dispatch import prepare
from tests.support.models import assert_same, make_graph, node, run_ort

OLDEST_OPSET = 7


def floats(*shape, low=-3.0, high=3.0):
    """Distinct float32 values. The same arguments give the same ones."""
    random = np.random.default_rng([*shape, abs(int(low * 100)), abs(int(high * 100))])
    return np.asarray(random.uniform(low, high, shape), np.float32)


def ints(values, dtype=np.int64):
    return np.array(values, dtype)


def f32(values):
    return np.array(values, np.float32)


def strings(values):
    return np.array(values, object)


@dataclass
class Case:
    op_type: str
    inputs: tuple[Any, ...]
    attributes: dict[str, Any]
    since: int
    until: int
    outputs: int
    domain: str
    tolerance: float

    def versions(self):
        """The opsets in the case's range at which the operator changed, and the first of them."""
        changes = operator_versions().get((self.domain, self.op_type), [1])
        first = max(self.since, min(changes), 1 if self.domain else OLDEST_OPSET)
        return [first, *(version for version in changes if first < version <= self.until)]

    def model(self, version, inputs=None):
        inputs = self.inputs if inputs is None else inputs
        names = ["" if value is None else f"x{index}" for index, value in enumerate(inputs)]
        feeds = {name: value for name, value in zip(names, inputs, strict=True) if name}
        outputs = [f"y{index}" for index in range(self.outputs)]
        only = node(self.op_type, names, outputs, domain=self.domain, name="n", **self.attributes)
        graph = make_graph([only], {name: _type(value) for name, value in feeds.items()}, outputs)
        opsets = {"": 21, self.domain: version}
        imports = [helper.make_opsetid(*item) for item in opsets.items()]
        return helper.make_model(graph, opset_imports=imports, ir_version=10), feeds

    def prepare(self, version, inputs=None):
        return prepare(load_model(self.model(version, inputs)[0]).graph.nodes[0])

    def run(self, version=None, inputs=None):
        """On read-only operands, so that a kernel that writes to one fails."""
        prepared = self.prepare(version or self.versions()[-1], inputs)
        results = prepared(*map(_read_only, self.inputs if inputs is None else inputs))
        assert all(isinstance(result, np.ndarray | list) for result in results)
        return results

    def in_sessions(self, version=None, fed=None):
        """The results without optimisation, and with it. Inputs after `fed` are constants."""
        model, feeds = self.model(version or self.versions()[-1])
        for name in list(feeds)[fed or len(feeds) :]:
            model.graph.initializer.append(numpy_helper.from_array(feeds.pop(name), name))
            model.graph.input.pop()
        return run_both_ways(model, feeds)

    def in_ort(self, version=None):
        return run_ort(*self.model(version or self.versions()[-1]))

    def __str__(self):
        return self.op_type


def run_both_ways(model, feeds):
    """The results without optimisation, and with it."""
    levels = ortlite.GraphOptimizationLevel
    for level in (levels.ORT_DISABLE_ALL, levels.ORT_ENABLE_ALL):
        options = ortlite.SessionOptions(graph_optimization_level=level)
        yield ortlite.InferenceSession(model, options).run(None, feeds)


def check_sessions(case, expected=None, version=None, fed=None):
    """With optimisation and without, the case gives `expected`, or what ONNX Runtime gives."""
    expected = case.in_ort(version) if expected is None else expected
    for actual in case.in_sessions(version, fed):
        assert_same(actual, expected, rtol=case.tolerance, atol=case.tolerance)


def case(op_type, *inputs, since=1, until=1000, outputs=1, domain="", tolerance=1e-5, **attributes):
    return Case(op_type, inputs, attributes, since, until, outputs, domain, tolerance)


@functools.cache
def operator_versions():
    versions = {}
    for schema in sorted(onnx.defs.get_all_schemas_with_history(), key=lambda s: s.since_version):
        if not schema.deprecated or schema.name == "GroupNormalization":
            versions.setdefault((schema.domain, schema.name), []).append(schema.since_version)
    return versions


def check_against_ort(case):
    """Where ONNX Runtime lacks a version, its answer at the one before stands."""
    expected, answered = None, False
    waiting = []
    for version in case.versions():
        waiting.append(version)
        expected = _ask_ort(*case.model(version)) or expected
        while expected and waiting:
            answered = True
            actual = case.run(waiting.pop())
            assert_same(actual, expected, rtol=case.tolerance, atol=case.tolerance)
    if not answered:
        pytest.skip(f"ONNX Runtime has no such {case}")


def _ask_ort(model, feeds):
    try:
        return run_ort(model, feeds)
    except Exception as error:
        unknown = ("NOT_IMPLEMENTED", "ValidateOpsetForDomain", "No Op registered")
        if any(sign in str(error) for sign in unknown):
            return None
        raise


def check_in_precision(case, dtype, tolerance):
    """With float operands in `dtype`, the result has that type, and float32's values."""

    def converted(values, target, source):
        return [
            value.astype(target) if getattr(value, "dtype", None) == source else value
            for value in values
        ]

    operands = converted(case.inputs, dtype, np.float32)
    expected = case.run(inputs=converted(operands, np.float32, dtype))
    expected = converted(expected, dtype, np.float32)
    assert_same(case.run(inputs=operands), expected, rtol=tolerance, atol=tolerance)


def _type(value):
    if isinstance(value, list):
        code = helper.np_dtype_to_tensor_dtype(value[0].dtype)
        return helper.make_sequence_type_proto(helper.make_tensor_type_proto(code, None))
    return value


def _read_only(value):
    if isinstance(value, np.ndarray):
        value = value.view()
        value.flags.writeable = False
    return value
