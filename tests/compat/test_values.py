import functools

import numpy as np
import pytest
from onnx import TensorProto

from ortlite import Device, compat
from ortlite.devices.discovery import get_driver
from tests.support.devices import DEVICES, require
from tests.support.models import (
    assert_same,
    make_model,
    node,
    parse_model,
    public_model,
    sparse_type,
)

X = np.float32([[1, -2], [-3, 4], [5, 6]])
MODEL = parse_model(
    "g (float[n, 2] x) => (float[n, 2] y, float[n, 2] z) { y = Abs(x) z = Neg(x) }"
).SerializeToString()
PROVIDERS = {"opencl": "OpenCLExecutionProvider", "cuda": "CUDAExecutionProvider"}
VALUES = np.float32([7, 8, 9])
DENSE = np.float32([[0, 7, 0], [0, 0, 0], [8, 0, 9], [0, 0, 0]])


def coo(ort, indices=(1, 6, 8), device="cpu"):
    return ort.SparseTensor.sparse_coo_from_numpy(
        np.array([4, 3]), VALUES, np.array(indices), ort.OrtDevice.make(device, 0)
    )


def csr(ort):
    columns, pointer = np.array([1, 0, 2]), np.array([0, 1, 1, 3, 3])
    cpu = ort.OrtDevice.make("cpu", 0)
    return ort.SparseTensor.sparse_csr_from_numpy([4, 3], VALUES, columns, pointer, cpu)


def test_an_ortvalue_shares_its_array(ort):
    x = X.copy()
    value = ort.OrtValue.ortvalue_from_numpy(x)
    assert (value.shape(), value.data_type(), value.device_name()) == (
        [3, 2],
        "tensor(float)",
        "cpu",
    )
    assert (value.element_type(), value.tensor_size_in_bytes()) == (TensorProto.FLOAT, 24)
    assert (value.has_value(), value.is_tensor(), value.is_sparse_tensor()) == (True, True, False)
    assert value.data_ptr() == x.ctypes.data
    value.update_inplace(2 * X)
    assert_same([x, value.numpy(), np.from_dlpack(value)], [2 * X] * 3)
    assert_same(ort.OrtValue.from_dlpack(x).numpy(), 2 * X)
    with pytest.raises(RuntimeError):
        value.update_inplace(X[:1])
    with pytest.raises(RuntimeError):
        value.as_sparse_tensor()


def test_element_types(ort):
    for given in (np.int32, TensorProto.INT32):
        value = ort.OrtValue.ortvalue_from_shape_and_type([2, 5], given)
        assert (value.shape(), value.data_type()) == ([2, 5], "tensor(int32)")
    bits = np.uint16([0x3F80])
    value = ort.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, TensorProto.BFLOAT16)
    assert value.data_type() == "tensor(bfloat16)"


def test_devices(ort):
    devices = [ort.OrtDevice.make("cpu", 0), ort.OrtDevice.make("cuda", 1)]
    assert [(each.device_type(), each.device_id()) for each in devices] == [(0, 0), (1, 1)]


def test_running_with_ortvalues(ort):
    session, feeds = ort.InferenceSession(MODEL), {"x": ort.OrtValue.ortvalue_from_numpy(X)}
    assert_same([value.numpy() for value in session.run_with_ort_values(["z"], feeds)], [-X])
    assert_same(session.run(None, feeds), [abs(X), -X])


def test_a_sequence_result(ort):
    model = parse_model("g (float[3, 2] x) => (seq(float[3, 2]) y) { y = SequenceConstruct(x, x) }")
    session = ort.InferenceSession(model.SerializeToString())
    (value,) = session.run_with_ort_values(None, {"x": ort.OrtValue.ortvalue_from_numpy(X)})
    assert (value.is_tensor_sequence(), value.data_type()) == (True, "seq(tensor(float))")


@pytest.mark.parametrize("indices", [[1, 6, 8], [[0, 1], [2, 0], [2, 2]]])
def test_coo(ort, indices):
    tensor = coo(ort, indices)
    assert tensor.format() == ort.OrtSparseFormat.ORT_SPARSE_COO
    assert (tensor.dense_shape(), tensor.data_type()) == ([4, 3], "sparse_tensor(float)")
    assert_same([tensor.values(), tensor.as_coo_view().indices()], [VALUES, np.array(indices)])
    for other_view in (tensor.as_csrc_view, tensor.as_blocksparse_view):
        with pytest.raises(RuntimeError):
            other_view()


def test_csr_inside_an_ortvalue(ort):
    value = ort.OrtValue.ort_value_from_sparse_tensor(csr(ort))
    assert (value.is_sparse_tensor(), value.shape()) == (True, [4, 3])
    tensor = value.as_sparse_tensor()
    assert (tensor.format(), tensor.device_name()) == (ort.OrtSparseFormat.ORT_SPARSE_CSRC, "cpu")
    view = tensor.as_csrc_view()
    assert_same([view.inner(), view.outer()], [np.array([1, 0, 2]), np.array([0, 1, 1, 3, 3])])
    with pytest.raises(RuntimeError):
        value.numpy()


def test_a_sparse_operand(ort):
    product = node("SparseToDenseMatMul", "a b", domain="com.microsoft")
    model = make_model([product], {"a": sparse_type(np.float32, (4, 3)), "b": X})
    session = ort.InferenceSession(model.SerializeToString())
    for tensor in (csr(ort), coo(ort, [[0, 1], [2, 0], [2, 2]])):
        feeds = {
            "a": ort.OrtValue.ort_value_from_sparse_tensor(tensor),
            "b": ort.OrtValue.ortvalue_from_numpy(X),
        }
        assert_same(session.run_with_ort_values(None, feeds)[0].numpy(), DENSE @ X)


def test_a_sparse_result_is_onnxruntimes():
    path = public_model("sparse_initializer_as_output.onnx")
    (expected,) = (
        pytest.importorskip("onnxruntime").InferenceSession(path).run_with_ort_values([], {})
    )
    theirs = expected.as_sparse_tensor()
    session = compat.InferenceSession(path)
    (value,) = session.run_with_ort_values(None, {})
    for ours in (value.as_sparse_tensor(), *session.run(None, {})):
        assert (ours.dense_shape(), ours.data_type()) == (theirs.dense_shape(), theirs.data_type())
        assert_same(ours.values(), theirs.values())
        assert_same(ours.as_coo_view().indices(), theirs.as_coo_view().indices())


def test_sparse_factories_add_repeats_and_check_indices():
    tensor = coo(compat, [6, 1, 6])
    assert_same(tensor.values(), np.float32([8, 16]))
    with pytest.raises(compat.InvalidArgument, match="12"):
        coo(compat, [1, 6, 12])


def test_a_binding_gives_outputs_in_the_order_bound(ort):
    session = ort.InferenceSession(MODEL)
    binding = session.io_binding()
    binding.bind_cpu_input("x", X)
    binding.bind_output("z")
    binding.bind_output("y", "cpu")
    session.run_with_iobinding(binding)
    binding.synchronize_outputs()
    assert_same(binding.copy_outputs_to_cpu(), [-X, abs(X)])
    assert_same([value.numpy() for value in binding.get_outputs()], [-X, abs(X)])
    with pytest.raises(RuntimeError):
        binding.bind_cpu_input("q", X)
    binding.clear_binding_outputs()
    with pytest.raises(RuntimeError):
        session.run_with_iobinding(binding)


def test_a_binding_gives_what_is_bound_now(ort):
    session = ort.InferenceSession(MODEL)
    binding = session.io_binding()
    binding.bind_cpu_input("x", X)
    random, expected = np.random.default_rng(0), {}
    for turn in range(60):
        name, action = str(random.choice(["y", "z"])), random.choice(["buffer", "device", "run"])
        if action == "buffer":
            expected[name] = np.full_like(X, turn)
            binding.bind_ortvalue_output(name, ort.OrtValue.ortvalue_from_numpy(expected[name] + 0))
        elif action == "device":
            expected[name] = None
            binding.bind_output(name)
        elif expected:
            session.run_with_iobinding(binding)
            expected = {name: {"y": abs(X), "z": -X}[name] for name in expected}
        for value, wanted in zip(binding.get_outputs(), expected.values(), strict=True):
            assert value.has_value() == (wanted is not None)
            if wanted is not None:
                assert_same(value.numpy(), wanted)


def test_an_output_that_has_not_been_made_cannot_be_copied():
    binding = compat.InferenceSession(MODEL).io_binding()
    binding.bind_output("y")
    with pytest.raises(compat.RuntimeException, match="'y' has no value yet"):
        binding.copy_outputs_to_cpu()


@pytest.mark.parametrize("computes_there", [True, False])
@pytest.mark.parametrize("device", DEVICES)
def test_a_binding_waits_for_the_device(device, computes_there, monkeypatch):
    require(device)
    session = compat.InferenceSession(MODEL, providers=[PROVIDERS[device]] * computes_there)
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", compat.OrtValue.ortvalue_from_numpy(X, device, 0))
    binding.bind_output("y", device)
    waits = []
    monkeypatch.setattr(get_driver(Device(device)), "synchronize", lambda: waits.append(device))
    run = functools.partial(session.run_with_iobinding, binding)
    for call in (binding.synchronize_inputs, run, binding.synchronize_outputs):
        waits.clear()
        call()
        assert waits, call


def test_a_binding_reads_and_writes_the_callers_memory(ort):
    session = ort.InferenceSession(MODEL)
    x, y, z = X.copy(), np.zeros_like(X), ort.OrtValue.ortvalue_from_numpy(np.zeros_like(X))
    binding = ort.IOBinding(session)
    binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    binding.bind_output("y", "cpu", 0, TensorProto.FLOAT, y.shape, y.ctypes.data)
    binding.bind_ortvalue_output("z", z)
    for _ in range(2):
        x *= 2
        session.run_with_iobinding(binding)
        assert_same([y, z.numpy()], [abs(x), -x])
    binding.bind_ortvalue_input("x", ort.OrtValue.ortvalue_from_numpy(X[:2]))
    with pytest.raises(RuntimeError):
        session.run_with_iobinding(binding)
    assert_same(y, abs(x))


def test_raw_pointers_that_cannot_be_used_are_refused():
    binding = compat.InferenceSession(MODEL).io_binding()
    with pytest.raises(compat.InvalidArgument, match="address 0"):
        binding.bind_input("x", "cpu", 0, np.float32, X.shape, 0)
    with pytest.raises(compat.NotImplemented, match="OpenCL has none"):
        binding.bind_input("x", "opencl", 0, np.float32, X.shape, X.ctypes.data)


@pytest.mark.parametrize("computes_there", [True, False])
@pytest.mark.parametrize("device", DEVICES)
def test_values_on_a_device(device, computes_there):
    require(device)
    provider = PROVIDERS[device]
    session = compat.InferenceSession(MODEL, providers=[provider] if computes_there else None)
    x = compat.OrtValue.ortvalue_from_numpy(X, device, 0)
    x.update_inplace(2 * X)
    z = compat.OrtValue.ortvalue_from_shape_and_type(X.shape, np.float32, device)
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", x)
    binding.bind_ortvalue_output("z", z)
    for place in (device, "cpu"):
        binding.bind_output("y", place)
        session.run_with_iobinding(binding)
        assert [value.device_name() for value in binding.get_outputs()] == [device, place]
        assert_same(binding.copy_outputs_to_cpu(), [-2 * X, abs(2 * X)])
    assert_same(z.numpy(), -2 * X)
    tensor = coo(compat, device=device)
    assert tensor.device_name() == device
    assert_same(tensor.values(), VALUES)


def test_coordinates_may_be_flattened(ort):
    indices = coo(ort, indices=(0, 1, 2, 0, 2, 2)).as_coo_view().indices()
    assert indices.tolist() == [[0, 1], [2, 0], [2, 2]]


def test_a_strided_array_can_be_bound_by_its_address(ort):
    value, session = ort.OrtValue.ortvalue_from_numpy(X[::-1]), ort.InferenceSession(MODEL)
    binding = session.io_binding()
    binding.bind_input("x", "cpu", 0, np.float32, X.shape, np.intp(value.data_ptr()))
    binding.bind_output("z")
    session.run_with_iobinding(binding)
    assert_same(binding.copy_outputs_to_cpu(), [-X[::-1]])


def test_arguments_of_the_wrong_class_are_named():
    session = compat.InferenceSession(MODEL)
    with pytest.raises(compat.InvalidArgument, match="OrtValue, not ndarray"):
        session.io_binding().bind_ortvalue_output("y", X)
    with pytest.raises(compat.InvalidArgument, match="IOBinding, not dict"):
        session.run_with_iobinding({"x": X})
    with pytest.raises(compat.InvalidArgument, match="OrtDevice, not str"):
        compat.SparseTensor.sparse_coo_from_numpy(DENSE.shape, VALUES, [1, 6, 8], "cpu")
