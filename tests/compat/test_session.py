import pickle
import queue

import numpy as np
import onnx
import pytest
from onnx import helper

import ortlite
from ortlite import compat
from tests.support.devices import require
from tests.support.models import assert_same, make_model, node, parse_model

X = np.float32([[1, -2], [-3, 4], [5, 6]])
PROTO = parse_model(
    """g (float[n, 2] x, float[2] bias) => (float[n, 2] y, float[n, 2] z) {
        y = Add(x, bias)
        z = Neg(x)
    }""",
    {"bias": X[0]},
)
PROTO.producer_name, PROTO.domain, PROTO.doc_string, PROTO.model_version = "me", "org", "text", 3
PROTO.graph.doc_string = "a graph"
helper.set_model_props(PROTO, {"labels": "a,b"})
MODEL = PROTO.SerializeToString()
EXPECTED = [X + X[0], -X]
CPU, OPENCL = "CPUExecutionProvider", "OpenCLExecutionProvider"


def error_named(ort, name):
    return getattr(ort if ort is compat else ort.capi.onnxruntime_pybind11_state, name)


def described(arguments):
    return [(each.name, each.type, each.shape) for each in arguments]


def test_an_ordinary_program(ort):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.execution_mode = ort.ExecutionMode.ORT_PARALLEL
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.enable_mem_pattern = False
    options.log_severity_level = 3
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = ort.InferenceSession(
        MODEL, sess_options=options, providers=[CPU], provider_options=[{}], disabled_optimizers=[]
    )
    assert_same(session.run([], input_feed={"x": X}, run_options=ort.RunOptions()), EXPECTED)
    assert described(session.get_inputs()) == [("x", "tensor(float)", ["n", 2])]
    assert described(session.get_outputs())[1] == ("z", "tensor(float)", ["n", 2])
    assert described(session.get_overridable_initializers()) == [("bias", "tensor(float)", [2])]
    assert session.get_providers() == [CPU]
    assert session.get_provider_options() == {CPU: {}}
    kept = session.get_session_options()
    assert kept.get_session_config_entry("session.intra_op.allow_spinning") == "0"
    assert session.end_profiling() == ""
    assert CPU in ort.get_available_providers()
    assert (ort.get_device() == "GPU") == ("CUDAExecutionProvider" in ort.get_available_providers())


def test_metadata(ort):
    meta = ort.InferenceSession(MODEL).get_modelmeta()
    assert (meta.producer_name, meta.domain, meta.description) == ("me", "org", "text")
    assert (meta.graph_name, meta.graph_description, meta.version) == ("g", "a graph", 3)
    assert meta.custom_metadata_map == {"labels": "a,b"}


@pytest.mark.parametrize("name", ["SessionOptions", "RunOptions"])
def test_options_have_onnxruntimes_attributes_and_defaults(name):
    theirs, ours = getattr(pytest.importorskip("onnxruntime"), name)(), getattr(compat, name)()
    names = [name for name in dir(theirs) if name[0] != "_" and not callable(getattr(theirs, name))]
    assert "logid" in names
    for name in set(names) - {"profile_file_prefix"}:
        default = getattr(theirs, name)
        assert getattr(ours, name) == getattr(default, "value", default), name


def test_a_fixed_dimension(ort):
    options = ort.SessionOptions()
    options.add_free_dimension_override_by_name("n", 3)
    session = ort.InferenceSession(MODEL, options)
    assert session.get_inputs()[0].shape == session.get_outputs()[0].shape == [3, 2]
    assert_same(session.run(None, {"x": X}), EXPECTED)
    with pytest.raises(error_named(ort, "InvalidArgument")):
        session.run(None, {"x": X[:2]})


def test_exception_names(ort, tmp_path):
    with pytest.raises(error_named(ort, "NoSuchFile")):
        ort.InferenceSession(tmp_path / "absent.onnx")
    with pytest.raises(error_named(ort, "InvalidProtobuf")):
        ort.InferenceSession(b"junk")
    session = ort.InferenceSession(MODEL)
    for names, feeds in [(["q"], {"x": X}), (None, {"x": X, "q": X}), (None, {"x": X[0]})]:
        with pytest.raises(error_named(ort, "InvalidArgument")):
            session.run(names, feeds)
    with pytest.raises(ValueError, match="'x'"):
        session.run(None, {})
    options = ort.RunOptions()
    options.terminate = True
    with pytest.raises(error_named(ort, "Fail"), match="terminate"):
        session.run(None, {"x": X}, options)
    options.terminate = False
    assert_same(session.run(None, {"x": X}, options), EXPECTED)


def test_exceptions_are_errors_with_a_status_and_cross_processes():
    with pytest.raises(ortlite.Error) as caught:
        compat.InferenceSession(MODEL).run(None, {})
    copy = pickle.loads(pickle.dumps(caught.value))
    assert isinstance(copy, compat.InvalidArgument)
    assert isinstance(copy, ValueError)
    assert copy.status == caught.value.status
    assert copy.status.code is ortlite.StatusCode.INVALID_ARGUMENT


def test_run_async():
    session, calls = compat.InferenceSession(MODEL), queue.Queue()
    session.run_async(None, {"x": X}, lambda *call: calls.put(call), "tag")
    results, tag, error = calls.get(timeout=60)
    assert_same(results, EXPECTED)
    assert (tag, error) == ("tag", "")
    session.run_async(None, {}, lambda *call: calls.put(call), None)
    assert "'x'" in calls.get(timeout=60)[2]


class Scaled(compat.InferenceSession):
    def __init__(self, scale, **kwargs):
        super().__init__(MODEL, **kwargs)
        self.scale = scale

    def run(self, names, feeds):
        return [self.scale * result for result in super().run(names, feeds)]


def test_a_subclass_pickles_with_its_attributes_and_options():
    options = compat.SessionOptions()
    options.add_free_dimension_override_by_name("n", 3)
    session = pickle.loads(pickle.dumps(Scaled(2, sess_options=options)))
    assert_same(session.run(["z"], {"x": X}), [-2 * X])
    assert session.get_inputs()[0].shape == [3, 2]


def test_an_unknown_provider_warns_and_falls_back(ort):
    with pytest.warns(UserWarning, match="Imaginary"):
        session = ort.InferenceSession(MODEL, providers=["ImaginaryExecutionProvider", CPU])
    assert session.get_providers() == [CPU]


def test_set_providers():
    require("opencl")
    session = compat.InferenceSession(MODEL)
    session.set_providers(["OpenCLExecutionProvider"], [{"device_id": "0"}])
    assert session.get_provider_options() == {
        "OpenCLExecutionProvider": {"device_id": "0"},
        CPU: {},
    }
    assert_same(session.run(None, {"x": X}), EXPECTED)
    with pytest.raises(compat.InvalidArgument, match="as many of each"):
        session.set_providers([CPU], [{}, {}])
    assert pickle.loads(pickle.dumps(session)).get_providers() == ["OpenCLExecutionProvider", CPU]


def options_with(ort, key, value):
    options = ort.SessionOptions()
    options.add_session_config_entry(f"session.{key}", value)
    return options


def test_the_cpu_can_be_forbidden(ort):
    options = options_with(ort, "disable_cpu_ep_fallback", "1")
    with pytest.raises(error_named(ort, "Fail"), match="CPU"):
        ort.InferenceSession(MODEL, options)
    with pytest.raises(error_named(ort, "InvalidArgument"), match="CPU"):
        ort.InferenceSession(MODEL, options, [CPU])
    session = ort.InferenceSession(MODEL, options_with(ort, "disable_cpu_ep_fallback", "0"))
    assert_same(session.run(None, {"x": X}), EXPECTED)


def test_without_the_cpu_a_device_must_take_every_node():
    require("opencl")
    options, providers = options_with(compat, "disable_cpu_ep_fallback", "1"), [OPENCL]
    session = compat.InferenceSession(MODEL, options, providers)
    with pytest.raises(compat.Fail, match="on the CPU"):
        session.set_providers([])
    assert session.get_providers()[0] == OPENCL
    assert_same(session.run(None, {"x": X}), EXPECTED)
    nodes = [node("Neg", "x", "a", name="there"), node("NonZero", "a", name="here")]
    with pytest.raises(compat.Fail, match=r"CPU: 'here'$"):
        compat.InferenceSession(make_model(nodes, {"x": X}), options, providers)


@pytest.mark.parametrize("as_bytes", [True, False])
def test_external_data_from_a_chosen_folder(ort, as_bytes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder, weight in [("beside", X), ("chosen", 2 * X)]:
        (tmp_path / folder).mkdir()
        model = make_model([node("Neg", "w")], weights={"w": weight})
        onnx.save(model, f"{folder}/m", save_as_external_data=True, location="w", size_threshold=0)
    options = options_with(ort, "model_external_initializers_file_folder_path", "chosen")
    path = tmp_path / "beside/m"
    session = ort.InferenceSession(path.read_bytes() if as_bytes else path, options)
    assert session._model_path == (None if as_bytes else str(path))
    assert_same(session.run(None, {}), [-2 * X])
    if ort is compat:
        monkeypatch.chdir("beside")
        assert_same(pickle.loads(pickle.dumps(session)).run(None, {}), [-2 * X])


def test_the_shrinkage_entry_releases_memory(monkeypatch):
    session, calls = compat.InferenceSession(MODEL), []
    monkeypatch.setattr(session, "release_memory", lambda: calls.append("released"))
    options = compat.RunOptions()
    session.run(None, {"x": X}, options)
    options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
    session.run(None, {"x": X}, options)
    assert calls == ["released"]


def test_what_cannot_be_honoured_is_not_silent(tmp_path):
    options = compat.SessionOptions()
    with pytest.raises(compat.NotImplemented, match=r"ops\.so"):
        options.register_custom_ops_library("ops.so")
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    with pytest.warns(UserWarning, match="optimized_model_filepath"):
        compat.InferenceSession(MODEL, options)


@pytest.mark.parametrize(
    ("providers", "provider_options"), [(CPU, None), ([CPU], []), ([CPU], {}), ([CPU], [None])]
)
@pytest.mark.filterwarnings("ignore:.*provider")  # ORT takes a lone name letter by letter
def test_loose_spellings_that_programs_get_away_with(ort, providers, provider_options):
    options = ort.SessionOptions()
    options.intra_op_num_threads = -1
    session = ort.InferenceSession(MODEL, options, providers, provider_options)
    assert session.get_providers() == [CPU]
    assert_same(session.run(None, {"x": X}), EXPECTED)
