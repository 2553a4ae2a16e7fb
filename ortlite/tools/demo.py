"""A small pruned network from file to result, with everything measured on the spot."""

import itertools
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from onnx import ModelProto, TensorProto, helper, numpy_helper

from ortlite.framework.arrays import Array
from ortlite.framework.sparse_tensor import SparseTensor
from ortlite.framework.status import Error, StatusCode
from ortlite.runtime.explain import Explanation
from ortlite.runtime.options import SessionOptions
from ortlite.runtime.session import InferenceSession
from ortlite.sparse.everyday import to_sparse
from ortlite.tools.bench.agreement import relative_error
from ortlite.tools.bench.timing import time_functions
from ortlite.tools.conversion import sparsify
from ortlite.tools.pruning import prune_by_magnitude

WIDTHS = (512, 2048, 512, 128)
SPARSITY = 0.9
BATCH = 128
TOLERANCE = 1e-4


@dataclass(frozen=True)
class DemoResult:
    """The `dense_` figures are those of the same model with `sparse_kernels="off"`."""

    file_bytes: int
    dense_file_bytes: int
    converted: SparseTensor
    steps: Explanation
    error: float
    weight_bytes: int
    dense_weight_bytes: int
    seconds: float
    dense_seconds: float
    speedup: float


def run_demo() -> DemoResult:
    random = np.random.default_rng(0)
    layers = [
        (
            prune_by_magnitude(random.standard_normal(shape, np.float32) / 16, SPARSITY),
            random.standard_normal(shape[1], np.float32),
        )
        for shape in itertools.pairwise(WIDTHS)
    ]
    model = _perceptron(layers)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "demo.onnx")
        sparsify(model, path)
        file_bytes = path.stat().st_size
        sparse = InferenceSession(path, SessionOptions(intra_op_num_threads=1))
        dense = InferenceSession(path, SessionOptions(intra_op_num_threads=1, sparse_kernels="off"))

    feeds = {"x": random.standard_normal((BATCH, WIDTHS[0]), np.float32)}
    expected = feeds["x"].astype(np.float64)
    for weight, bias in layers:
        # Not `@`: BLAS would leave threads spinning while the sessions are timed.
        expected = np.maximum(np.einsum("ik,kj->ij", expected, weight.astype(np.float64)) + bias, 0)
    error = max(relative_error(session.run(None, feeds), [expected]) for session in (sparse, dense))
    if not error <= TOLERANCE:
        raise Error(StatusCode.FAIL, f"the demo's result is off NumPy's by {error:.1e}: a bug")

    timing, dense_timing = time_functions(
        lambda: sparse.run(None, feeds), lambda: dense.run(None, feeds), seconds=0.5
    )
    return DemoResult(
        file_bytes=file_bytes,
        dense_file_bytes=model.ByteSize(),
        converted=to_sparse(layers[0][0], "csr"),
        steps=sparse.explain(),
        error=error,
        weight_bytes=sum(row.weight_bytes for row in sparse.explain()),
        dense_weight_bytes=sum(row.weight_bytes for row in dense.explain()),
        seconds=timing.seconds,
        dense_seconds=dense_timing.seconds,
        speedup=timing.speedup,
    )


def _perceptron(layers: list[tuple[Array, Array]]) -> ModelProto:
    nodes, weights, value = [], [], "x"
    for number, arrays in enumerate(layers, 1):
        layer = f"fc{number}"
        names = [f"{layer}.weight", f"{layer}.bias"]
        weights += list(map(numpy_helper.from_array, arrays, names))
        nodes.append(helper.make_node("Gemm", [value, *names], [layer], layer))
        value = f"relu{number}"
        nodes.append(helper.make_node("Relu", [layer], [value], value))
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, ["batch", WIDTHS[0]])
    y = helper.make_tensor_value_info(value, TensorProto.FLOAT, ["batch", WIDTHS[-1]])
    graph = helper.make_graph(nodes, "demo", [x], [y], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
