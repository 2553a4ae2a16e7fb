import numpy as np
import onnx
import pytest
import scipy.sparse

import ortlite
from ortlite.tools import attach
from tests.support.models import assert_same, make_model, node, run_ort, sparse_initializer

MATRIX = scipy.sparse.csc_array([[0, 2.0, 0], [0, 0, 0], [5.0, 0, 0], [0, 7.0, -1.0]])
X = np.arange(8, dtype=np.float32).reshape(2, 4)
ONES = np.ones((4, 3), np.float32)
Y = {"y": (np.float32, (2, 3))}
PRODUCT = node("MatMul", "x w")
HOLDERS = {
    "input": make_model([PRODUCT], {"x": X, "w": (np.float32, [4, "n"])}, Y),
    "initializer": make_model([PRODUCT], {"x": X}, Y, {"w": ONES}),
    "sparse initializer": make_model([PRODUCT], {"x": X}, Y, {"w": sparse_initializer(ONES)}),
    "default": make_model([PRODUCT], {"x": X, "w": ONES}, Y, {"w": ONES}),
    "constant": make_model([node("Constant", "", "w", value=ONES), PRODUCT], {"x": X}, Y),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_the_matrix_becomes_a_constant_of_the_models_type(holder):
    before = HOLDERS[holder].SerializeToString()
    model = attach(HOLDERS[holder], "w", MATRIX)
    assert HOLDERS[holder].SerializeToString() == before
    onnx.checker.check_model(model)
    assert [info.name for info in model.graph.input] == ["x"]
    assert (len(model.graph.initializer), len(model.graph.sparse_initializer)) == (0, 1)
    expected = [(X @ MATRIX).astype(np.float32)]
    assert_same(run_ort(model, {"x": X}), expected)
    assert_same(ortlite.InferenceSession(model).run(None, {"x": X}), expected)


def test_a_huge_matrix_is_never_dense():
    size = 10**6
    matrix = scipy.sparse.coo_array(([3.0], ([size - 1], [5])), (size, size))
    model = attach(make_model([PRODUCT], {"x": X, "w": (np.float32, [size, size])}), "w", matrix)
    assert model.ByteSize() < 1000


@pytest.mark.parametrize(
    ("name", "matrix", "dtype", "message"),
    [
        ("v", MATRIX, np.float32, "no input or initializer 'v'; its inputs are 'x', 'w'"),
        ("w", MATRIX.T, np.float32, r"\(3, 4\); pass its transpose"),
        ("w", MATRIX / 2, np.int32, "int32, which 2.5 does not fit"),
        ("w", MATRIX * 1e300, np.float32, "does not fit"),
        ("w", MATRIX * 1j, np.float32, "complex128 cannot become"),
    ],
)
def test_a_misfit_is_refused(name, matrix, dtype, message):
    with pytest.raises(ortlite.Error, match=message):
        attach(make_model([PRODUCT], {"x": X, "w": (dtype, (4, 3))}), name, matrix)
