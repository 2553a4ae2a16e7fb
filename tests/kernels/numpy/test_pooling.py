import numpy as np
import pytest

from ortlite.framework.status import Error
from ortlite.kernels.numpy import pooling
from tests.support.convolution import random_pooling
from tests.support.models import assert_same, make_model, node, run_ort


def in_ort(op_type, feeds, outputs=("y",), **attributes):
    only = node(op_type, list(feeds), list(outputs), **attributes)
    return run_ort(make_model([only], feeds, outputs, opset=19), feeds)


@pytest.mark.parametrize("seed", range(30))
def test_windows_agree_with_ort(seed):
    x, attributes = random_pooling(seed)
    for run, op_type, outputs, extra in [
        (pooling.max_pool, "MaxPool", ["y", "i"], {"storage_order": seed % 2}),
        (pooling.average_pool, "AveragePool", ["y"], {"count_include_pad": seed % 2}),
        (pooling.lp_pool, "LpPool", ["y"], {"p": 1 + seed % 3}),
    ]:
        expected = in_ort(op_type, {"x": x}, outputs, **attributes, **extra)
        if len(outputs) == 2:
            assert_same(run(x, **attributes, **extra, output_count=2), expected)
        else:
            assert_same([run(x, **attributes, **extra)], expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("auto_pad", ["SAME_UPPER", "SAME_LOWER", "VALID"])
def test_auto_pad_on_integers(auto_pad):
    x = np.random.default_rng(0).integers(-128, 0, (1, 2, 7, 8), np.int8)
    attributes = {"kernel_shape": [2, 3], "strides": [2, 2], "auto_pad": auto_pad}
    assert_same([pooling.max_pool(x, **attributes)], in_ort("MaxPool", {"x": x}, **attributes))


def test_global_pooling():
    x = np.random.default_rng(0).standard_normal((2, 3, 4, 5), np.float32)
    for run, op_type, attributes in [
        (pooling.global_max_pool, "GlobalMaxPool", {}),
        (pooling.global_average_pool, "GlobalAveragePool", {}),
        (pooling.global_lp_pool, "GlobalLpPool", {"p": 3}),
    ]:
        assert_same([run(x, **attributes)], in_ort(op_type, {"x": x}, **attributes), atol=1e-6)


def test_half_precision_is_summed_in_single():
    x = np.full((1, 1, 4000), 100, np.float16)
    assert_same(pooling.average_pool(x, kernel_shape=[4000]), x[..., :1])
    assert_same(pooling.global_average_pool(x), x[..., :1])


@pytest.mark.parametrize("size", [4, 5])
def test_max_unpool_puts_maxima_back(size):
    x = np.random.default_rng(size).random((2, 3, size, 6), np.float32)
    attributes = {"kernel_shape": [2, 2], "strides": [2, 2]}
    y, indices = pooling.max_pool(x, **attributes, output_count=2)
    feeds = {"y0": y, "i": indices} | ({"shape": np.array(x.shape)} if size % 2 else {})
    restored = pooling.max_unpool(*feeds.values(), **attributes)
    assert_same([restored], in_ort("MaxUnpool", feeds, **attributes))
    assert_same(restored[restored != 0], x[restored != 0])


def test_errors_name_the_fault():
    x = np.ones((1, 1, 3), np.float32)
    with pytest.raises(Error, match="covers 5 along spatial dimension 0"):
        pooling.max_pool(x, kernel_shape=[5])
    with pytest.raises(Error, match="kernel_shape"):
        pooling.average_pool(x, kernel_shape=[1, 1])
    with pytest.raises(Error, match=r"pads .* must be at most"):
        pooling.average_pool(x, kernel_shape=[2], pads=[2**63 - 1] * 2, strides=[2**30])
    with pytest.raises(Error, match="index 9 is outside"):
        pooling.max_unpool(x, np.array([[[0, 9, 1]]]), kernel_shape=[2])
