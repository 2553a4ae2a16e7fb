import numpy as np
import onnx
import pytest

from ortlite.framework.element_types import as_element_array, code_of, dtype_of, nonzero_mask
from ortlite.framework.status import Error
from tests.support.tensors import every_dtype


@pytest.mark.parametrize("code", sorted(onnx.helper.get_all_tensor_dtypes()))
def test_codes_agree_with_onnx(code):
    assert dtype_of(code) == onnx.helper.tensor_dtype_to_np_dtype(code)
    assert code_of(dtype_of(code)) == code


@pytest.mark.parametrize("code", [0, -1, 999])
def test_an_unknown_code_is_refused(code):
    with pytest.raises(Error, match=str(code)):
        dtype_of(code)


@every_dtype
def test_zero_is_what_equals_zero(dtype):
    if dtype.kind == "O":
        assert nonzero_mask(np.array(["", "0", " "], object)).tolist() == [False, True, True]
        return
    if dtype.itemsize <= 2 and dtype.kind != "b":
        array = np.arange(256**dtype.itemsize, dtype=f"u{dtype.itemsize}").view(dtype)
    else:
        array = np.array([0, -0.0, 1, 100]).astype(dtype)
    assert nonzero_mask(array).tolist() == [value != 0 for value in array.tolist()]


def test_nan_and_subnormals_are_not_zero():
    array = np.array([np.nan, -0.0, 1e-45, -np.inf], np.float32)
    assert nonzero_mask(array).tolist() == [True, False, True, True]


@pytest.mark.parametrize(
    "text",
    [["é", ""], np.array(["é".encode(), b""]), np.array(["é", ""], np.dtypes.StringDType())],
)
def test_text_becomes_objects(text):
    array = as_element_array(text)
    assert (array.dtype, array.tolist()) == (object, ["é", ""])


def test_byte_order_becomes_native():
    array = as_element_array(np.array([1, 258], np.dtype(np.int32).newbyteorder()))
    assert (array.dtype, array.tolist()) == (np.int32, [1, 258])


@pytest.mark.parametrize(
    ("value", "fault"),
    [
        (np.zeros(2, "M8[s]"), "not an ONNX element type"),
        (np.zeros(2, "i4,f4"), "not an ONNX element type"),
        ([1, None], "holds a int"),
        (None, "holds a NoneType"),
        ([[1], [2, 3]], "cannot make an array"),
    ],
)
def test_other_data_is_refused(value, fault):
    with pytest.raises(Error, match=fault):
        as_element_array(value)
