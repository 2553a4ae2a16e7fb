import numpy as np
import pytest
import scipy.sparse

from ortlite.framework.status import Error
from ortlite.kernels import convolve as host
from ortlite.kernels.convolution_problem import ConvolutionProblem
from ortlite.kernels.device import relay
from ortlite.sparse.everyday import to_device, to_sparse
from tests.support.devices import fetch, small_integers
from tests.support.models import assert_same


def _forms(weight, device):
    for options in {"format": "coo"}, {"format": "csr"}, {"format": "bsr", "block_shape": (4, 4)}:
        yield to_sparse(weight, **options)
        yield to_device(to_sparse(weight, **options), device)


def test_products_and_sums_in_every_format(device):
    rng = np.random.default_rng(0)
    weight, x = small_integers(rng, (12, 20), 0.3), small_integers(rng, (2, 5, 20))
    addend = small_integers(rng, weight.shape)
    there = to_device(addend, device)
    for matrix in _forms(weight, device):
        assert_same(fetch(relay.sparse_dense(x, matrix, device)), x @ weight.T)
        assert_same(fetch(relay.sparse_dense(x, matrix, device, padded=True)), x @ weight.T)
        y = relay.sparse_dense(x[0], matrix, device, sparse_lhs=True)
        assert_same(fetch(y), weight @ x[0].T)
        assert_same(fetch(relay.sparse_add(there, matrix, device)), addend + weight)
    assert_same(fetch(there), addend)


@pytest.mark.parametrize("dtype", [np.float64, np.int64])
def test_wide_elements_keep_their_digits(device, dtype):
    rng = np.random.default_rng(1)
    weight = small_integers(rng, (6, 9), 0.5, dtype)
    x = small_integers(rng, (7, 9), 1, dtype) * (2**40 + 1)
    assert_same(fetch(relay.sparse_dense(x, to_sparse(weight), device)), x @ weight.T)


def test_other_element_types_are_refused(device):
    ones = np.ones((2, 2), np.float16)
    with pytest.raises(Error, match="take float32, float64, int32, int64, not float16"):
        relay.sparse_dense(ones, to_sparse(ones), device)


@pytest.mark.parametrize(("shape", "density"), [((3, 5), 0), ((1, 1), 1), ((70, 601), 0.2)])
def test_transpose(device, shape, density):
    weight = small_integers(np.random.default_rng(2), shape, density)
    weight[1::4] = 0
    expected = scipy.sparse.csr_array(weight.T)
    parts = relay.sparse_transpose(to_device(to_sparse(weight), device), device)
    assert_same([fetch(part) for part in parts], [expected.data, expected.indices, expected.indptr])


def _random_problem(rng):
    rank, groups = rng.integers(1, 4), rng.integers(1, 4)
    space, taps = "DHW"[-rank:], "ZYX"[-rank:]
    x_format, y_format = (rng.choice(["NC{}", "N{}C", "CN{}"]).format(space) for _ in range(2))
    w_format = rng.choice(["KC{}", "CK{}", "K{}C", "C{}K"]).format(taps)
    stride, dilation, start, end = (tuple(rng.integers(low, low + 3, rank)) for low in (1, 1, 0, 0))
    problem = ConvolutionProblem(
        *("ConvolutionForward", x_format, w_format, y_format),
        stride=stride,
        dilation=dilation,
        pad_start=start,
        pad_end=end,
        groups=int(groups),
    )
    channels = rng.integers(1, 6)
    sizes = {"N": rng.integers(1, 3), "C": groups * channels}
    sizes |= {axis: rng.integers(7, 7 + 60 // rank**2) for axis in space}
    filters = {"K": groups * rng.choice([1, 5, 17, 67]), "C": channels}
    filters |= {axis: rng.integers(1, 4) for axis in taps}
    return problem, [sizes[axis] for axis in x_format], [filters[axis] for axis in w_format]


def test_random_convolutions_in_every_format(device):
    rng = np.random.default_rng(3)
    for _ in range(40):
        problem, x_shape, w_shape = _random_problem(rng)
        x, weight = small_integers(rng, x_shape), small_integers(rng, w_shape, 0.3)
        expected = host.convolve(problem, x.astype(np.float64), weight.astype(np.float64))
        for given in weight, to_sparse(weight, "coo"):
            y = relay.convolve(problem, x, given, weight.shape, device)
            assert_same(fetch(y), expected.astype(np.float32))


@pytest.mark.parametrize(("x_format", "w_format"), [("NHWC", "KYXC"), ("NCHW", "KCYX")])
def test_a_matrix_as_a_convolutions_weight(device, x_format, w_format):
    rng = np.random.default_rng(4)
    problem = ConvolutionProblem("ConvolutionForward", x_format, w_format, x_format, pad_end=(1, 2))
    x = small_integers(rng, [{"N": 2, "C": 4, "H": 5, "W": 7}[axis] for axis in x_format])
    weight = small_integers(rng, [{"K": 8, "C": 4}.get(axis, 3) for axis in w_format], 0.3)
    expected = host.convolve(problem, x.astype(np.float64), weight.astype(np.float64))
    for matrix in _forms(weight.reshape(8, -1), device):
        y = relay.convolve(problem, x, matrix, weight.shape, device)
        assert_same(fetch(y), expected.astype(np.float32))
