"""The onnx.backend interface, and onnx's own node cases run through it."""

import numpy as np
import pytest

import ortlite
from ortlite import backend
from tests.support import backend_cases, operator_tables
from tests.support.models import assert_same, node, parse_model
from tests.support.operator_cases import floats

X, Z = floats(2, 3), floats(3)


def test_onnx_node_cases():
    cases, failures = backend_cases.load_cases(), {}
    for case in cases:
        try:
            backend_cases.run_case(case)
        except (ortlite.Error, AssertionError) as error:
            failures[case.name] = str(error)
    assert {name: failures[name] for name in failures.keys() - backend_cases.FAILING} == {}
    if backend_cases.has_documented_onnx():  # another release has other cases
        passing = backend_cases.FAILING - failures.keys() - set(backend_cases.BY_CHANCE)
        assert not passing, "they pass: take them off the list"
        assert operator_tables.conformance() in operator_tables.PAGE.read_text("utf-8")


def test_the_support_table_is_current():
    """If not, run `python -m tests.support.operator_tables`."""
    assert operator_tables.support() in operator_tables.PAGE.read_text("utf-8")


def test_inputs_go_by_position_or_name_and_so_do_outputs():
    model = parse_model("g (float[2,3] x, float[3] z) => (float[2,3] y) { y = Sub(x, z) }")
    prepared = backend.prepare(model)
    assert_same(prepared.run([X, Z])[0], X - Z)
    assert_same(prepared.run({"z": Z, "x": X})["y"], X - Z)
    assert_same(backend.run_model(model, (X, Z)), [X - Z])
    with pytest.raises(ortlite.Error, match=r"1 inputs are given, but \['x', 'z'\] are needed"):
        prepared.run(X)


def test_run_node_takes_an_opset_and_omitted_inputs():
    softmax = node("Softmax", "x", axis=0)
    assert backend.run_node(softmax, X)[0].sum() == pytest.approx(3)
    assert backend.run_node(softmax, X, opset_version=11)[0].sum() == pytest.approx(1)
    clip = node("Clip", ["x", "", "high"])
    assert_same(backend.run_node(clip, [X, np.float32(1)]), [np.minimum(X, 1)])


def test_only_the_cpu_is_offered():
    assert backend.supports_device("CPU")
    assert not backend.supports_device("CUDA:0")
    with pytest.raises(ortlite.Error, match="not on 'CUDA'"):
        backend.run_node(node("Abs", "x"), X, "CUDA")
