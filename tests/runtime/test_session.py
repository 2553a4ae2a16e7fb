import gc
import json
import multiprocessing
import pickle
import signal
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest
import scipy.sparse

import ortlite
from ortlite.graph.load import load_model
from tests.support.models import assert_same, parse_model, prune, sparse_initializer

RANDOM = np.random.default_rng(3)
W1 = prune(RANDOM.integers(-9, 9, (96, 200)).astype(np.float32), 0.9)
W2 = RANDOM.integers(-3, 3, (200, 24)).astype(np.float32)
MLP = parse_model(
    """g (float[batch, 96] x) => (float[batch, 24] y) {
        h = MatMul(x, w1)
        r = Relu(h)
        y = MatMul(r, w2)
    }""",
    {"w1": W1, "w2": W2},
)
TWO_THREADS = ortlite.SessionOptions(intra_op_num_threads=2)
LEVELS = ortlite.GraphOptimizationLevel


def check_mlp(session, batch=150, seed=0):
    x = np.random.default_rng(seed).integers(-4, 4, (batch, 96)).astype(np.float32)
    assert_same(session.run(None, {"x": x}), [np.maximum(x @ W1, 0) @ W2])


@pytest.fixture
def path(tmp_path):
    onnx.save(MLP, tmp_path / "mlp.onnx")
    return tmp_path / "mlp.onnx"


def test_every_source_loads_and_pickles(path):
    data = path.read_bytes()
    for source in (path, str(path), data, bytearray(data), MLP):
        session = ortlite.InferenceSession(source, TWO_THREADS)
        check_mlp(session)
        check_mlp(pickle.loads(pickle.dumps(session)))


def test_a_pickle_outlasts_changes_to_what_the_session_was_made_from(path, monkeypatch):
    monkeypatch.chdir(path.parent)
    model, options = onnx.load(path), ortlite.SessionOptions(sparse_kernels="off")
    sessions = [ortlite.InferenceSession(source, options) for source in (path.name, model)]
    monkeypatch.chdir(path.parent.parent)
    model.Clear()
    options.sparse_kernels = "auto"
    for session in pickle.loads(pickle.dumps(sessions)):
        check_mlp(session)
        assert "sparse" not in [row.kind for row in session.explain()]


def test_the_graph_is_not_kept(path, monkeypatch):
    graphs = []

    def spy(source, **options):
        model = load_model(source, **options)
        graphs.append(weakref.ref(model.graph))
        return model

    monkeypatch.setattr("ortlite.runtime.session.load_model", spy)
    gc.disable()  # it must go at once, or its pages are not handed back
    try:
        session = ortlite.InferenceSession(path)
        assert [graph() for graph in graphs] == [None]
    finally:
        gc.enable()
    check_mlp(session)


def test_inputs_and_outputs():
    text = """g (float[n, 2, ?] x, seq(int64[m]) s, optional(string[3]) o) => (float[n, 2, ?] y) {
        y = Abs(x)
    }"""
    session = ortlite.InferenceSession(parse_model(text))
    assert session.get_inputs() == [
        ortlite.NodeArg("x", "tensor(float)", ["n", 2, None]),
        ortlite.NodeArg("s", "seq(tensor(int64))", []),
        ortlite.NodeArg("o", "optional(tensor(string))", [3]),
    ]
    assert session.get_outputs() == [ortlite.NodeArg("y", "tensor(float)", ["n", 2, None])]


def test_only_the_requested_outputs_are_computed_and_a_failure_does_no_harm():
    text = """g (float[n] x, int64[2] shape) => (float[n] negated, float[a, b] folded) {
        negated = Neg(x)
        folded = Reshape(negated, shape)
    }"""
    step_by_step = ortlite.SessionOptions(graph_optimization_level=LEVELS.ORT_DISABLE_ALL)
    session = ortlite.InferenceSession(parse_model(text), step_by_step)
    x = np.arange(6, dtype=np.float32)
    assert_same(session.run(["negated"], {"x": x, "shape": [4, 4]}), [-x])
    for either in (session, ortlite.InferenceSession(parse_model(text))):
        with pytest.raises(ortlite.Error, match="Reshape node"):
            either.run(None, {"x": x, "shape": [4, 4]})
        results = either.run(("folded", "negated"), {"x": x, "shape": [2, 3]})
        assert_same(results, [-x.reshape(2, 3), -x])


def test_an_unknown_operator_is_refused_at_load():
    with pytest.raises(ortlite.Error, match="Frobnicate"):
        ortlite.InferenceSession(parse_model("g (float x) => (float y) { y = Frobnicate(x) }"))


@pytest.mark.parametrize(
    "option",
    [
        {"intra_op_num_threads": -1},
        {"intra_op_num_threads": 1.5},
        {"intra_op_num_threads": 10**6},
        {"sparse_kernels": False},
        {"graph_optimization_level": 7},
    ],
)
def test_a_bad_option_is_named(option):
    with pytest.raises(ortlite.Error, match=next(iter(option))):
        ortlite.InferenceSession(MLP, ortlite.SessionOptions(**option))


def test_options_of_the_wrong_class_and_misspelt_ones():
    with pytest.raises(ortlite.Error, match=r"pass an ortlite\.SessionOptions"):
        ortlite.InferenceSession(MLP, {"intra_op_num_threads": 1})
    with pytest.raises(ortlite.Error, match=r"pass an ortlite\.RunOptions"):
        ortlite.InferenceSession(MLP).run(None, {}, {"terminate": True})
    with pytest.raises(AttributeError):
        ortlite.SessionOptions().sparse_kernel = "off"


@pytest.mark.parametrize("level", [LEVELS.ORT_DISABLE_ALL, LEVELS.ORT_ENABLE_ALL])
@pytest.mark.parametrize("stored", [W1, sparse_initializer(W1)], ids=["dense", "sparse"])
def test_with_sparse_kernels_off_infinity_times_zero_is_nan(stored, level):
    model = parse_model("g (float[n, 96] x) => (y) { y = MatMul(x, w) }", {"w": stored})
    options = ortlite.SessionOptions(sparse_kernels="off", graph_optimization_level=level)
    x = np.zeros((2, 96), np.float32)
    x[1, 5] = np.inf
    with np.errstate(invalid="ignore"):
        expected = x @ W1
    assert np.isnan(expected).any()
    session = ortlite.InferenceSession(model, options)
    for feed in (x, scipy.sparse.csr_array(x)):
        assert_same(session.run(None, {"x": feed}), [expected])


def test_disable_all_runs_the_graph_as_written():
    options = ortlite.SessionOptions(graph_optimization_level=LEVELS.ORT_DISABLE_ALL)
    session = ortlite.InferenceSession(MLP, options)
    check_mlp(session)
    steps = [(row.op_type, row.kind) for row in session.explain()]
    assert steps == [("MatMul", "numpy"), ("Relu", "numpy"), ("MatMul", "numpy")]


def test_a_profile_has_every_step_within_its_run(tmp_path):
    options = ortlite.SessionOptions(enable_profiling=True, profile_file_prefix=f"{tmp_path}/p")
    session, twin = (ortlite.InferenceSession(MLP, options) for _ in range(2))
    check_mlp(session)
    trace = session.end_profiling()
    assert twin.end_profiling() != trace
    loading, *steps, run = json.loads(Path(trace).read_text())
    assert (loading["name"], run["name"]) == ("session_initialization", "model_run")
    assert {step["name"] for step in steps} >= {row.name for row in session.explain()}
    for step in steps:
        assert step["ph"] == "X"
        assert run["ts"] <= step["ts"] <= step["ts"] + step["dur"] <= run["ts"] + run["dur"]
    assert session.end_profiling() == ""


def test_a_profile_that_cannot_be_written_is_kept(tmp_path):
    options = ortlite.SessionOptions(enable_profiling=True, profile_file_prefix=f"{tmp_path}/a/p")
    session = ortlite.InferenceSession(MLP, options)
    with pytest.raises(ortlite.Error, match="cannot write the profile"):
        session.end_profiling()
    (tmp_path / "a").mkdir()
    assert Path(session.end_profiling()).parent == tmp_path / "a"


def test_release_memory_returns_the_workspaces():
    session = ortlite.InferenceSession(MLP, TWO_THREADS)
    arena = ortlite.allocators.get_allocator("cpu")
    session.release_memory()
    before = arena.stats().bytes_reserved
    check_mlp(session, batch=4_000)
    session.release_memory()
    assert arena.stats().bytes_reserved <= before
    check_mlp(session)


def test_a_deleted_session_returns_its_workspaces():
    arena = ortlite.allocators.get_allocator("cpu")
    session = ortlite.InferenceSession(MLP, TWO_THREADS)
    check_mlp(session, batch=4_000)  # A larger one would go in pieces.
    held = arena.stats().bytes_reserved
    del session
    assert arena.stats().bytes_reserved <= held - 4_000 * W1[0].nbytes


def test_eight_threads_at_once():
    session = ortlite.InferenceSession(MLP, TWO_THREADS)

    def work(seed):
        check_mlp(session, batch=1 + 37 * (seed % 5), seed=seed)
        if seed % 40 == 0:
            session.release_memory()

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(240)))


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_after_fork():
    session = ortlite.InferenceSession(MLP, TWO_THREADS)
    check_mlp(session)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: [check_mlp(session, batch) for batch in (150, 33)], daemon=True
    )
    child.start()
    child.join(60)
    assert child.exitcode == 0
    check_mlp(session)


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs interval timers")
def test_after_ctrl_c_at_any_moment():
    session = ortlite.InferenceSession(MLP, TWO_THREADS)
    x = np.ones((150, 96), np.float32)
    check_mlp(session)

    def run_until_interrupted(delay):
        signal.setitimer(signal.ITIMER_REAL, delay)
        while True:
            session.run(None, {"x": x})

    former = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for delay in np.random.default_rng(0).uniform(1e-5, 2e-3, 60):
            with pytest.raises(KeyboardInterrupt):
                run_until_interrupted(delay)
            check_mlp(session)
    finally:
        signal.signal(signal.SIGALRM, former)


def test_importing_ortlite_loads_nothing_heavy():
    code = "import sys, ortlite; print(*sys.modules)"
    root = Path(ortlite.__file__).parents[1]
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True, cwd=root).split()
    assert "ortlite.runtime.session" in loaded
    assert not {"scipy", "rich", "onnx.reference", "pyopencl", "cupy", "onnxruntime"} & set(loaded)
