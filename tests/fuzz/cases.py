"""One numbered case of each kind: damage something, use it, and judge what happened."""

import random
import re
import threading
import traceback

import numpy as np
import onnx

import ortlite
from ortlite.graph.load import load_model
from ortlite.ops import ConvolutionProblem, convolve
from tests.fuzz.mutations import mutate_bytes, mutate_fields, mutate_identifier

LOOP_SECONDS = 1  # A damaged Loop may rightly never end, so it is stopped as a user would stop it.

# Python's words for a mistake in the code. In an Error they name no fault of the model.
_INTERNAL = re.compile(
    r"has no attribute|'NoneType'|unsupported operand|positional argument|keyword argument"
    r"|values to unpack|zip\(\) argument|(list|tuple)( assignment)? index out of range"
    r"|object is not|has no len|division (or modulo )?by zero|modulo by zero|unsized object"
    r"|0-d array|Python scalar|too large to convert|cannot be interpreted as|cannot convert float"
)

IDENTIFIERS = {
    "ConvolutionForward_NCHW_KCYX_NCHW_filter:3x1_padStart:1x0_padEnd:1x0_groups:1_stride:2x2": (
        (2, 3, 6, 5),
        (4, 3, 3, 1),
    ),
    "ConvolutionForward_NWC_KXC_CNW_groups:2_dilation:2": ((1, 9, 4), (6, 3, 2)),
    "ConvolutionForward_NCDHW_KCZYX_NDHWC_padEnd:0x1x1": ((1, 2, 3, 4, 3), (2, 2, 2, 2, 1)),
    "ConvolutionBackwardData_NHWC_KYXC_NHWC_filter:3x3_stride:1x2": ((1, 2, 4, 3), (3, 3, 3, 2)),
    "ConvolutionBackwardData_NCW_CKX_NCW_spatial:7": ((1, 2, 5), (3, 2, 3)),
    "ConvolutionBackwardWeights_NCHW_NCHW_KCYX_spatialDims:1_indices:X.Y.C.K.HW.N_padStart:0x0": (
        (2, 3, 6, 7),
        (2, 4, 4, 3),
    ),
}


class Finding(Exception):
    pass


def judge(case, *arguments):
    """The stage that the case reached, or a line that begins with "finding"."""
    stage = ["refused"]
    try:
        case(stage, *arguments)
    except ortlite.Error as error:
        if "reference evaluator cannot run it" in str(error):
            return "refused by onnx.reference"  # in its words, which may not name the fault
        if len(str(error)) < 12 or _INTERNAL.search(str(error)):
            return f"finding: {_place(error.__cause__ or error)}: unclear Error {str(error)!r}"
    except Exception as error:  # noqa: BLE001 - whatever else escapes is what the fuzzer looks for
        return f"finding: {_place(error)}: {type(error).__name__} {str(error)[:300]!r}"
    return stage[-1]


def _place(error):
    frames = [f for f in traceback.extract_tb(error.__traceback__) if "ortlite/" in f.filename]
    return f"{frames[-1].filename.rpartition('ortlite/')[2]}:{frames[-1].lineno}" if frames else "-"


def write_model(seed, folder, damage=lambda model: model.SerializeToString()):
    name, model, _ = seed
    if name == "external":
        model = onnx.ModelProto.FromString(model.SerializeToString())
        [sparse] = model.graph.sparse_initializer
        stored = b""
        for tensor in (sparse.values, sparse.indices, *model.graph.initializer):
            onnx.external_data_helper.set_external_data(
                tensor, "weights.bin", len(stored), len(tensor.raw_data)
            )
            stored += tensor.raw_data
            tensor.ClearField("raw_data")
        (folder / "weights.bin").write_bytes(stored)
    (folder / "model.onnx").write_bytes(damage(model))
    return folder / "model.onnx"


def model_case(stage, number, seeds, folder):
    rng = random.Random(number)
    seed = rng.choice(seeds)

    def damage(model):
        if number % 2:
            return mutate_fields(model, rng)
        return mutate_bytes(model.SerializeToString(), rng)

    path = write_model(seed, folder, damage)
    options = ortlite.SessionOptions()
    options.intra_op_num_threads = rng.choice([1, 1, 2])
    session = ortlite.InferenceSession(path, options)
    str(session.explain())
    session.get_outputs()
    graph = load_model(path).graph
    feeds = {each.name: _feed(each.name, graph, seed[2]) for each in session.get_inputs()}

    stage.append("run refused")
    run_options = ortlite.RunOptions()
    timer = threading.Timer(LOOP_SECONDS, setattr, (run_options, "terminate", True))
    if any(node.op_type == "Loop" for node in graph.nodes):
        timer.start()
    try:
        results = session.run(None, feeds, run_options)
    finally:
        timer.cancel()
    for name, result in zip(graph.outputs, results, strict=True):
        _check_inferred(name, graph.type_of(name), result)
    stage.append("ran")


def _feed(name, graph, originals):
    """The seed's own feed, made to fit the input where the damage changed that."""
    feed, wanted = originals.get(name, np.float32(1)), graph.type_of(name)
    if not wanted.is_tensor or not isinstance(feed, np.ndarray | np.generic):
        return feed
    feed = np.asarray(feed)
    if wanted.shape is not None:
        known = dict(enumerate(feed.shape))
        shape = [d if isinstance(d, int) else known.get(i, 2) for i, d in enumerate(wanted.shape)]
        if np.prod([max(size, 1) for size in shape], dtype=float) < 1e5:
            feed = np.resize(feed, shape)
    if wanted.dtype is None or wanted.dtype == feed.dtype:
        return feed
    if wanted.dtype.kind == "O" or feed.dtype.kind == "O":
        return np.full(feed.shape, "1" if wanted.dtype.kind == "O" else 1, wanted.dtype)
    return feed.astype(np.float32).astype(wanted.dtype)


def _check_inferred(name, inferred, result):
    """Passes and generated code rely on inference, so a run must never contradict it."""
    if not isinstance(result, np.ndarray):
        return
    shape = result.shape if inferred.shape is None else inferred.shape
    fits = len(shape) == result.ndim and all(
        size == dim or not isinstance(dim, int)
        for size, dim in zip(result.shape, shape, strict=True)
    )
    if not fits or (inferred.dtype is not None and inferred.dtype != result.dtype):
        raise Finding(f"{name!r} is {result.dtype} {result.shape}, but inference said {inferred}")


def identifier_case(stage, number):
    rng = random.Random(number)
    original, shapes = rng.choice(list(IDENTIFIERS.items()))
    text = mutate_identifier(original, list(IDENTIFIERS), rng)
    problem = ConvolutionProblem.from_identifier(text)
    if ConvolutionProblem.from_identifier(problem.identifier) != problem:
        raise Finding(f"{text!r} does not come back from {problem.identifier!r}")
    problem.description()
    stage.append("run refused")
    result = convolve(problem, *(np.ones(shape, np.float32) for shape in shapes))
    if result.shape != problem.result_shape(*shapes):
        raise Finding(f"{text!r} gives the shape {result.shape}")
    stage.append("ran")
