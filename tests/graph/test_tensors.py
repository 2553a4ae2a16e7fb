import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

from ortlite import Error
from ortlite.framework.element_types import DTYPES
from ortlite.graph.payloads import Payloads
from ortlite.graph.tensors import read_tensor
from tests.support.models import assert_same


def read(proto):
    return read_tensor(proto, Payloads(), "tensor 't'")


@pytest.mark.parametrize("raw", [True, False])
@pytest.mark.parametrize("shape", [(), (0, 2), (1, 7)])
@pytest.mark.parametrize("code", DTYPES.keys() - {TensorProto.STRING}, ids=lambda c: str(DTYPES[c]))
def test_every_element_type_raw_and_typed(code, shape, raw):
    array = np.resize(np.float32([1, 1, -2, -1, 1, -2, -1]), shape)
    is_unsigned = DTYPES[code].name.startswith(("u", "float8_e8m0"))
    array = (np.abs(array) if is_unsigned else array).astype(DTYPES[code])
    proto = numpy_helper.from_array(array) if raw else helper.make_tensor("t", code, shape, array)
    assert_same(read(proto), array if raw else numpy_helper.to_array(proto))
    assert not read(proto).flags.writeable


def test_strings_keep_trailing_nul():
    proto = TensorProto(data_type=TensorProto.STRING, dims=[2], string_data=[b"a\0", "é".encode()])
    assert read(proto).tolist() == ["a\0", "é"]


def test_any_non_zero_byte_is_true():
    proto = TensorProto(data_type=TensorProto.BOOL, dims=[3], raw_data=b"\0\2\1")
    assert read(proto).tobytes() == b"\0\1\1"


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (
            {"dims": [2, 3], "raw_data": bytes(20)},
            r"20 bytes, but float32 of shape \(2, 3\) needs 24",
        ),
        ({"dims": [2], "raw_data": bytes(9)}, "9 bytes"),
        ({"dims": [2], "float_data": [1, 2, 3]}, "3 values"),
        ({"dims": [2], "int64_data": [1, 2]}, "0 values"),
        ({"dims": [10**6, 10**6]}, "0 values"),
        ({"dims": [-1], "float_data": [1]}, "negative size"),
        ({"dims": [0, 2**62, 4]}, "too large"),
        ({"dims": [1] * 33, "float_data": [1]}, "rank, 33"),
        ({"data_type": 0}, "0 is not an ONNX element type"),
        ({"data_type": TensorProto.INT4, "dims": [3], "raw_data": bytes(3)}, "needs 2"),
        ({"data_type": TensorProto.STRING, "string_data": [b"\xff"]}, "not UTF-8"),
        ({"data_type": TensorProto.STRING, "raw_data": bytes(8)}, "0 strings"),
    ],
)
def test_payload_that_disagrees_is_refused(fields, message):
    with pytest.raises(Error, match=f"tensor 't'.*{message}"):
        read(TensorProto(**{"data_type": TensorProto.FLOAT} | fields))
