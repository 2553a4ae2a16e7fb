"""Matrices that are fed, or too large to be dense."""

from functools import partial

import numpy as np
from onnx import TensorProto, helper, numpy_helper

import ortlite
from benchmarks.cache import cached
from benchmarks.figures import Figure, beside_function, memory_of
from ortlite.tools.bench.engines import ORTLITE, EngineProcess

NODES, EDGES, FEATURES = 100_000, 1_000_000, 64


def adjacency_product(features: int, at_least: float | None = None) -> Figure:
    """Through `run()`, so the time includes validating the feed."""
    a, x = _random_csr(NODES, NODES, EDGES), _dense(NODES, features)
    options = ortlite.SessionOptions()
    options.intra_op_num_threads = 1
    session = ortlite.InferenceSession(_product_model({"a": a.shape, "b": x.shape}), options)
    feeds = {"a": a, "b": x}
    return beside_function(
        lambda: session.run(None, feeds)[0], lambda: a @ x, "scipy", at_least=at_least
    )


def large_weight_memory(weight: str) -> Figure:
    """`weight` names the side of `a @ b` that is a sparse initializer."""
    fed, shape = ("b", (NODES, FEATURES)) if weight == "a" else ("a", (FEATURES, NODES))

    def build():
        matrix, model = _random_csr(NODES, NODES, EDGES).tocoo(), _product_model({fed: shape})
        values = numpy_helper.from_array(matrix.data, weight)
        indices = numpy_helper.from_array(np.ravel_multi_index(matrix.coords, matrix.shape))
        model.graph.sparse_initializer.append(
            helper.make_sparse_tensor(values, indices, matrix.shape)
        )
        return model

    return _peak_memory(cached(f"large-weight-{weight}", build), {fed: _dense(*shape)}, 500)


def text_classifier_memory() -> Figure:
    """A LogisticRegression of 20 classes, converted by skl2onnx, scores a TF-IDF batch."""
    batch = _random_csr(267_712, 14_525, 2_700_000)

    def build():
        import skl2onnx
        from sklearn.linear_model import LogisticRegression

        estimator = LogisticRegression().fit(batch[:2000], np.arange(2000) % 20)
        return skl2onnx.to_onnx(estimator, batch[:1].toarray())

    return _peak_memory(cached("logistic-regression", build), {"X": batch}, 1000)


def _peak_memory(model, feeds, at_most: float) -> Figure:
    with EngineProcess(ORTLITE, model, [feeds], threads=1) as process:
        return Figure(memory_of(process).peak / 1e6, "MB", at_most=at_most, note="process peak")


def _product_model(inputs):
    declare = partial(helper.make_tensor_value_info, elem_type=TensorProto.FLOAT)
    graph = helper.make_graph(
        [helper.make_node("MatMul", ["a", "b"], ["y"])],
        "product",
        [declare(name, shape=shape) for name, shape in inputs.items()],
        [declare("y", shape=None)],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)])


def _random_csr(rows: int, columns: int, entries: int):
    import scipy.sparse

    rng = np.random.default_rng(0)
    positions = rng.choice(rows * columns, entries, replace=False)
    points = tuple(axis.astype(np.int32) for axis in np.divmod(positions, columns))
    return scipy.sparse.csr_array((rng.random(entries, np.float32), points), (rows, columns))


def _dense(*shape: int) -> np.ndarray:
    return np.random.default_rng(1).standard_normal(shape, np.float32)


CASES = {
    "adjacency-times-64-features": partial(adjacency_product, FEATURES, at_least=2),
    "adjacency-times-16-features": partial(adjacency_product, 16),
    "adjacency-times-a-vector": partial(adjacency_product, 1),
    "large-weight-on-the-left-memory": partial(large_weight_memory, "a"),
    "large-weight-on-the-right-memory": partial(large_weight_memory, "b"),
    "text-classifier-memory": text_classifier_memory,
}
