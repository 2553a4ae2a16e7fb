"""Generated convolution, pooling and Resize against their NumPy twins, with guard pages."""

import functools

import numpy as np
import pytest

from ortlite.codegen.team import Team
from ortlite.framework.arrays import address_of
from ortlite.kernels.cpu.binder import Binder
from ortlite.kernels.cpu.spatial.convolution import Convolution
from ortlite.kernels.cpu.spatial.pooling import GlobalPooling, Pooling
from ortlite.kernels.cpu.spatial.resize import NearestResize
from ortlite.kernels.cpu.spatial.transposed import TransposedConvolution, phases_of
from ortlite.kernels.numpy import pooling
from ortlite.kernels.numpy.convolution import conv, conv_transpose
from ortlite.kernels.numpy.resize import resize
from ortlite.kernels.onnx_convolution import lower_conv, lower_conv_transpose
from ortlite.sparse.host import as_coo
from tests.support.convolution import random_case, random_pooling, whole_numbers
from tests.support.guards import guarded
from tests.support.models import assert_same

pytestmark = pytest.mark.usefixtures("target")


def run(operation, x, seed=0):
    """The input, the result, each buffer and the scratch lie against guard pages, full of NaN."""
    side = ("start", "end")[seed % 2]

    def poisoned(nbytes):
        return guarded(np.full(max(nbytes // 4, 1), np.nan, np.float32), side)

    binder, x = Binder(threads=1 + seed % 3), guarded(x, side)
    view = operation.bind(binder, [binder.input(x)], leaves=seed % 4 < 2)
    binding = binder.finish([view])
    (output,) = binding.outputs
    memory = {slot: poisoned(buffer.nbytes) for slot, buffer in binder.buffers.items()}
    memory |= {binding.input_slots[0]: x, output.slot: poisoned(4 * output.size)}
    slots, scratch = np.zeros_like(binding.offsets), poisoned(binding.script.scratch_bytes)
    slots[list(memory)] = [address_of(array) for array in memory.values()]
    Team().run(binding.script, address_of(slots), address_of(scratch))
    return memory[output.slot].reshape(output.shape)


def check_conv(x, w, seed=0, **attributes):
    lower = functools.partial(lower_conv, **attributes)
    stored = as_coo(w) if seed % 3 == 0 else w
    operation = Convolution("w", stored, attributes.get("group", 1), lower)
    assert_same(run(operation, x, seed), conv(x, w, **attributes))


def check_conv_transpose(x, w, seed=0, **attributes):
    lower = functools.partial(lower_conv_transpose, **attributes)
    phases = phases_of(w.shape[2:], attributes["strides"], attributes.get("dilations"))
    stored = as_coo(w) if seed % 3 == 0 else w
    operation = TransposedConvolution("w", stored, attributes.get("group", 1), phases, lower)
    assert_same(run(operation, x, seed), conv_transpose(x, w, **attributes))


@pytest.mark.parametrize("density", [0.2, 1.0])
def test_random_convolutions(density):
    for seed in range(32):
        case = random_case(seed, size=16, channels=25, density=density)
        check_conv(case.x, case.w, seed, **case.attributes)


def test_random_depthwise_convolutions():
    for seed in range(32):
        case, random = random_case(seed, size=32), np.random.default_rng(seed)
        channels = int(random.integers(1, 40))
        x = whole_numbers(random, (2, channels, *case.x.shape[2:]))
        w = whole_numbers(random, (channels, 1, *case.w.shape[2:]), 0.8)
        check_conv(x, w, seed, **case.attributes | {"group": channels})


@pytest.mark.parametrize("density", [0.2, 1.0])
def test_random_transposed_convolutions(density):
    for seed in range(32):
        case = random_case(seed, size=12, channels=12, density=density)
        if phases_of(case.w.shape[2:], case.stride, case.dilation) is not None:
            extra = {"output_padding": [stride - 1 for stride in case.stride]}
            y = conv(case.x, case.w, **case.attributes)
            check_conv_transpose(y, case.w, seed, **case.attributes, **extra)


@pytest.mark.parametrize(
    ("x_shape", "w_shape", "attributes"),
    [
        ((2, 23, 7, 7), (401, 23, 3, 3), {"pads": [1] * 4}),
        ((1, 6, 9, 8), (2 * 211, 3, 3, 3), {"pads": [1] * 4, "group": 2}),
        ((1, 3, 33, 35), (5, 3, 11, 11), {"strides": [11, 11]}),
        ((3, 100, 5, 13), (7, 100, 1, 1), {}),
        ((3, 100, 1, 1), (7, 100, 1, 1), {}),
        ((1, 9, 13, 67), (7, 9, 1, 1), {"strides": [2, 2]}),
        ((1, 2, 1, 131), (3, 2, 1, 5), {}),
        ((1, 2, 3), (3, 2, 3), {"dilations": [70], "pads": [70, 70]}),
        ((1, 2, 1), (3, 2, 1), {"strides": [2], "pads": [1, 0]}),
        ((1, 4, 3), (4, 1, 2), {"strides": [2**30], "group": 4}),
        ((1, 9, 1501), (9, 1, 31), {"pads": [15, 15], "group": 9}),
    ],
    ids=str,
)
def test_shapes_at_the_edges(x_shape, w_shape, attributes):
    for seed, density in enumerate([0.1, 1.0]):
        random = np.random.default_rng(seed)
        x, w = whole_numbers(random, x_shape), whole_numbers(random, w_shape, density)
        check_conv(x, w, seed, **attributes)


@pytest.mark.parametrize("stride", [4, 5, 8, 16])
def test_long_strides_are_woven(stride):
    random = np.random.default_rng(stride)
    x, w = whole_numbers(random, (2, 5, 51)), whole_numbers(random, (5, 3, 2 * stride), 0.3)
    for seed, pad in enumerate([0, stride // 2, stride + 1]):
        check_conv_transpose(x, w, seed, strides=[stride], pads=[pad, 1])


def test_random_pooling():
    for seed in range(32):
        x, attributes = random_pooling(seed, size=20)
        x.flat[seed % x.size] = [np.nan, -np.inf, np.inf][seed % 3]
        largest = run(Pooling(attributes, average=False), x, seed)
        assert_same(largest, pooling.max_pool(x, **attributes))
        attributes["count_include_pad"] = seed // 2 % 2
        mean = run(Pooling(attributes, average=True), x, seed)
        assert_same(mean, pooling.average_pool(x, **attributes))


@pytest.mark.parametrize("shape", [(2, 3, 1, 1), (2, 5, 7, 7), (1, 2, 65), (1, 1, 2, 3, 5)])
def test_global_pooling(shape):
    x = whole_numbers(np.random.default_rng(0), shape)
    assert_same(run(GlobalPooling("ReduceMean"), x), pooling.global_average_pool(x))
    assert_same(run(GlobalPooling("ReduceMax"), x, 1), pooling.global_max_pool(x))


@pytest.mark.parametrize("scales", [(2, 2), (1.5, 0.5), (3,), (1, 2, 4)])
def test_nearest_resize(scales):
    twin = functools.partial(resize, scales=np.array([1, 1, *scales], np.float32))
    x = np.random.default_rng(0).random((2, 5, *(3, 5, 19)[-len(scales) :]), np.float32)
    for seed in range(2):
        assert_same(run(NearestResize(twin), x, seed), twin(x))
