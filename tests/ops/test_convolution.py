import ml_dtypes
import numpy as np
import pytest

import ortlite
from ortlite.ops import ConvolutionProblem, convolve
from tests.support.convolution import plain_loop, random_case, whole_numbers
from tests.support.devices import DEVICES, require
from tests.support.models import assert_same

ACTIVATIONS = ["NC{}", "N{}C", "CN{}"]
WEIGHTS = ["KC{}", "CK{}", "K{}C", "C{}K"]


class Operands:
    """A random case with each tensor in a format of its own. 36 seeds meet every combination."""

    def __init__(self, seed, density=1.0):
        self.case = case = random_case(seed, density=density)
        rank = case.x.ndim - 2
        spatial, filter = "DHW"[-rank:], "ZYX"[-rank:]
        self.formats = {
            "x": ACTIVATIONS[seed % 3].format(spatial),
            "w": WEIGHTS[seed // 3 % 4].format(filter),
            "y": ACTIVATIONS[seed // 12 % 3].format(spatial),
        }
        self.x = np.einsum(f"NC{spatial}->{self.formats['x']}", case.x).copy()
        self.w = np.einsum(f"KC{filter}->{self.formats['w']}", case.w).copy()
        self.y = np.einsum(f"NC{spatial}->{self.formats['y']}", plain_loop(case)).astype(np.float32)
        self.dy = whole_numbers(np.random.default_rng(seed), self.y.shape)

    def problem(self, operation, roles):
        return ConvolutionProblem(
            operation,
            *(self.formats[role] for role in roles),
            spatial=self.case.x.shape[2:],
            filter=self.case.w.shape[2:],
            stride=self.case.stride,
            dilation=self.case.dilation,
            pad_start=self.case.pad_start,
            pad_end=self.case.pad_end,
            groups=self.case.groups,
        )


def dot(a, b):
    assert a.shape == b.shape
    return np.sum(a.astype(np.float64) * b)


@pytest.mark.parametrize("seed", range(36))
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_forward_is_the_plain_loop_and_the_backward_forms_are_its_adjoints(seed, dtype):
    given = Operands(seed)
    x, w, dy = (value.astype(dtype) for value in (given.x, given.w, given.dy))
    forward = given.problem("ConvolutionForward", "xwy")
    assert forward.result_shape(x.shape, w.shape) == given.y.shape
    assert_same(convolve(forward, x, w), given.y.astype(dtype))
    dx = convolve(given.problem("ConvolutionBackwardData", "ywx"), dy, w)
    dw = convolve(given.problem("ConvolutionBackwardWeights", "xyw"), x, dy)
    assert dot(dx, x) == dot(dw, w) == dot(dy, given.y)


@pytest.mark.parametrize("seed", range(36, 60))
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_sparse_weight(seed, dtype):
    given = Operands(seed, density=0.25)
    x, w, dy = (value.astype(dtype) for value in (given.x, given.w, given.dy))
    sparse = ortlite.to_sparse(w, "coo")
    forward = given.problem("ConvolutionForward", "xwy")
    assert_same(convolve(forward, x, sparse), given.y.astype(dtype))
    dx = convolve(given.problem("ConvolutionBackwardData", "ywx"), dy, sparse)
    assert dot(dx, x) == dot(dy, given.y)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.int32])
def test_other_element_types(dtype):
    given = Operands(1)
    problem = given.problem("ConvolutionForward", "xwy").identifier
    y = convolve(problem, given.x.astype(dtype), given.w.astype(dtype))
    assert_same(y, given.y.astype(dtype))


@pytest.mark.parametrize(("batch", "inputs", "outputs"), [(0, 2, 3), (1, 0, 3), (1, 2, 0)])
def test_empty_operands(batch, inputs, outputs):
    x, w = np.ones((batch, inputs, 4, 5), np.float32), np.ones((outputs, inputs, 2, 2), np.float32)
    y = convolve(ConvolutionProblem(), x, w)
    assert_same(y, np.zeros((batch, outputs, 3, 4), np.float32))


def test_bad_operands():
    x = np.ones((1, 1, 2, 2), np.float32)
    weights = "ConvolutionBackwardWeights_NCHW_NCHW_KCYX"
    for arguments, fault in [
        ((ConvolutionProblem(), x, x.astype(np.float64)), "A is float32, but B is float64"),
        ((ConvolutionProblem(), x.astype(bool), x.astype(bool)), "operands are bool"),
        ((ConvolutionProblem(), ortlite.to_sparse(x, "coo"), x), "A is sparse"),
        ((weights, x, ortlite.to_sparse(x, "coo")), "B is sparse"),
        ((x, x, x), "ConvolutionProblem"),
    ]:
        with pytest.raises(ortlite.Error, match=fault):
            convolve(*arguments)


@pytest.mark.parametrize("device", DEVICES)
def test_the_result_is_where_the_operands_are(device):
    require(device)
    given = Operands(7, density=0.5)
    weight = ortlite.to_device(ortlite.to_sparse(given.w, "coo"), device)
    forward = given.problem("ConvolutionForward", "xwy")
    y = convolve(forward, given.x, weight)
    dx = convolve(given.problem("ConvolutionBackwardData", "ywx"), given.dy, weight)
    assert y.device == dx.device == weight.device
    assert_same(ortlite.to_device(y, "cpu").numpy(), given.y)
    assert dot(ortlite.to_device(dx, "cpu").numpy(), given.x) == dot(given.dy, given.y)
