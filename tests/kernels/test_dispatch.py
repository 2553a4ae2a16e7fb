"""What `prepare` refuses at load, and what a prepared node makes of its kernel's results."""

import warnings

import numpy as np
import pytest

from ortlite import Error, SparseTensor, StatusCode
from ortlite.graph.ir import Node
from ortlite.kernels.dispatch import prepare
from tests.support.models import assert_same
from tests.support.operator_cases import f32, floats, ints


def prepared(op_type, inputs="x", outputs="y", version=21, **attributes):
    return prepare(Node(op_type, list(inputs), list(outputs), attributes, "", version, "n"))


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "fault"),
    [
        ("Sparkle", "x", {}, "no kernel for ai.onnx.Sparkle at opset 21"),
        ("Relu", "x", {"alpha": 1.0}, "unknown attribute 'alpha'; it takes none"),
        ("Concat", "x", {}, "lacks its attribute 'axis'"),
        ("Gelu", "x", {"approximate": "fast"}, "approximate='fast'; use one of 'none', 'tanh'"),
        ("Elu", "x", {"alpha": "big"}, "alpha='big'; use a number"),
        ("Transpose", "x", {"perm": 1}, "perm=1; use a list of integers"),
        ("Add", "x", {}, "has 1 inputs, but needs 2"),
        ("Abs", "xz", {}, "has 2 inputs, but takes at most 1"),
    ],
)
def test_a_node_that_does_not_fit_is_refused_at_load(op_type, inputs, attributes, fault):
    with pytest.raises(Error, match=f"{op_type} node 'n'.*{fault}"):
        prepared(op_type, inputs, **attributes)


def test_an_operator_without_a_schema_needs_its_inputs_too():
    with pytest.raises(Error, match="leaves out its required input 'newshape'"):
        prepare(Node("reshape", ["x", ""], ["y"], domain="ai.ortlite"))


def test_a_complaint_names_the_node_and_its_operands():
    with pytest.raises(Error) as caught:
        prepared("MatMul", "ab")(floats(2, 3), floats(4, 5))
    assert caught.value.status.code is StatusCode.INVALID_ARGUMENT
    assert str(caught.value) == (
        "MatMul node 'n': the inner dimensions 3 and 4 differ; "
        "given 'a' float32 (2, 3), 'b' float32 (4, 5)"
    )


def test_there_is_one_array_for_each_output():
    (total,) = prepared("Add", "ab")(f32(1), f32(2))
    assert type(total) is np.ndarray
    assert_same(total, f32(3))
    assert len(prepared("LayerNormalization", "xs")(floats(2, 3), floats(3))) == 1
    with pytest.raises(Error, match="has 2 outputs, but the operator gives 1"):
        prepared("Abs", outputs="yz")(f32(1))


def test_floating_point_faults_are_silent_whatever_the_callers_settings():
    with warnings.catch_warnings(action="error"), np.errstate(all="raise"):
        assert_same(prepared("Log")(f32([0, -1])), [f32([-np.inf, np.nan])])
        assert np.geterr()["divide"] == "raise"


def test_a_sparse_operand_is_made_dense_only_if_no_kernel_keeps_it():
    x = SparseTensor.from_coo(f32([-2, 3]), ints([1, 5]), (2, 3))
    absolute, exponential = prepared("Abs"), prepared("Exp")
    assert isinstance(absolute(x)[0], SparseTensor)
    assert_same(exponential(x), [np.exp(f32([[0, -2, 0], [0, 0, 3]]))])
    assert (absolute.kept_sparse, exponential.kept_sparse) == (True, False)

    huge = SparseTensor.from_coo(f32([1]), ints([0]), (10**6, 10**6))
    with pytest.raises(Error, match=r"Exp node 'n'.*sparse 'x' would take 3\.6 TiB") as caught:
        exponential(huge)
    assert caught.value.status.code is StatusCode.OUT_OF_MEMORY
