import numpy as np
import pytest

from ortlite.framework.status import Error
from ortlite.kernels.numpy.convolution import conv, conv_transpose
from tests.support.convolution import plain_loop, random_case, whole_numbers
from tests.support.models import assert_same, make_model, node, run_ort


def in_ort(op_type, x, w, b, **attributes):
    model = make_model([node(op_type, "x w b", **attributes)], {"x": x}, weights={"w": w, "b": b})
    return run_ort(model, {"x": x})[0]


@pytest.mark.parametrize("seed", range(20))
def test_conv_and_its_transpose(seed):
    case, random = random_case(seed), np.random.default_rng(seed)
    y = plain_loop(case).astype(np.float32)
    b = whole_numbers(random, len(case.w))
    assert_same(conv(case.x, case.w, b, **case.attributes), (y.T + b[:, None]).T)
    b = whole_numbers(random, case.x.shape[1])
    attributes = case.attributes | {"output_padding": [stride - 1 for stride in case.stride]}
    expected = in_ort("ConvTranspose", y, case.w, b, **attributes)
    assert_same(conv_transpose(y, case.w, b, **attributes), expected)


@pytest.mark.parametrize(
    ("op_type", "attributes"),
    [
        *(
            (op_type, {"auto_pad": auto_pad, "strides": strides})
            for op_type in ("Conv", "ConvTranspose")
            for auto_pad in ("SAME_UPPER", "SAME_LOWER", "VALID")
            for strides in ([1, 1], [2, 3])
        ),
        ("ConvTranspose", {"output_shape": [11, 19], "strides": [2, 3]}),
        ("ConvTranspose", {"output_shape": [11, 19], "strides": [2, 3], "auto_pad": "SAME_UPPER"}),
        ("ConvTranspose", {"output_shape": [13, 20], "strides": [2, 3], "output_padding": [1, 0]}),
    ],
    ids=str,
)
def test_derived_padding(op_type, attributes):
    random = np.random.default_rng(0)
    x, w, b = (whole_numbers(random, shape) for shape in [(2, 3, 5, 7), (3, 3, 4, 4), 3])
    run = conv if op_type == "Conv" else conv_transpose
    assert_same(run(x, w, b, **attributes), in_ort(op_type, x, w, b, **attributes))


def test_output_padding_may_reach_the_stride_under_dilation():
    x, w = np.array([[[1.0, 2.0]]]), np.array([[[3.0, 5.0]]])
    y = conv_transpose(x, w, dilations=[3], output_padding=[2])
    assert_same(y, np.array([[[3.0, 6, 0, 5, 10, 0, 0]]]))


@pytest.mark.parametrize("run", [conv, conv_transpose])
@pytest.mark.parametrize(
    ("change", "fault"),
    [
        ({"strides": [1]}, "strides"),
        ({"dilations": [0, 1]}, "dilations"),
        ({"pads": [0, 0, -1, 0]}, "pads"),
        ({"auto_pad": "SAME"}, "auto_pad"),
        ({"group": 0}, "group"),
        ({"kernel_shape": [3, 3]}, "kernel_shape"),
        ({"b": np.ones(1)}, "bias"),
        ({"w": np.ones((2, 2, 2))}, "rank"),
        ({"x": np.ones((1, 3, 4, 4))}, "3 channels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_errors_name_the_fault(run, change, fault):
    with pytest.raises(Error, match=fault):
        run(**{"x": np.ones((1, 2, 4, 4)), "w": np.ones((2, 2, 2, 2))} | change)
